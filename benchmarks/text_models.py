"""Wraps each text architecture of transformers, built small, and compares it with the model itself."""

import warnings
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

import fastrob as fr
from benchmarks import record

TASKS = {
    "classifiers": (
        transformers.AutoModelForSequenceClassification,
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "language models": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
}
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
WORDS = ["it", "is", "not", "a", "good", "one", ",", "and", "that", "all", "to", "bad", "film", "very"]
TEXTS = ["it is a very good film , and that is all", "not a good film", "it is [SEP] bad", "a [PAD] bad one"]
SAME, NOT_BUILT = "gives the model's own outputs", "could not be built small, or fails without fastrob"
# Every config names its sizes in its own way. A size is set wherever a config has it.
_SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size intermediate_size d_ff ffn_dim n_inner "
    "encoder_ffn_dim decoder_ffn_dim hidden_dim moe_intermediate_size shared_expert_intermediate_size dff "
    "d_inner word_embed_proj_dim pooler_hidden_size ffn_hidden_size input_embedding_size "
    "output_embedding_size shared_intermediate_size true_hidden_size intra_bottleneck_size lru_width "
    "attention_hidden_size",
    16: "head_dim d_head d_kv kv_lora_rank q_lora_rank v_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok",
    4: "num_experts num_local_experts n_routed_experts",
    1: "n_group topk_group pad_token_id pad_index",
    0: "bos_token_id decoder_start_token_id",
    len(SPECIAL) + len(WORDS): "vocab_size",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()} | {"eos_token_id": 2}
# Where a config ties these to its other fields, they keep their defaults.
_LEFT_ALONE = ((), ("head_dim",), ("num_hidden_layers", "num_layers"))
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "t5": {"decoder_start_token_id": 0},
    "reformer": {"axial_pos_embds": False, "attention_head_size": 8},
    "luke": {"entity_vocab_size": 4},
    "xmod": {"default_language": "en_XX"},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 4},
}
_MOST_PARAMETERS = 20_000_000


def tokenizer_of_words() -> Any:
    vocabulary = {token: number for number, token in enumerate(SPECIAL + WORDS)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, **names)


def small_settings(config: Any, left_alone: Collection[str]) -> dict[str, Any]:
    """Keywords for a small config of the same class."""
    own = config.to_dict()
    settings = {name: size for name, size in _SETTINGS.items() if name in own and name not in left_alone}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = {"model_type": part.model_type, **small_settings(part, left_alone)}
    return settings


def small_model(auto: Any, family: str, left_alone: Collection[str]) -> Any:
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**small_settings(kind(), left_alone) | _OWN_SETTINGS.get(family, {}))
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise MemoryError
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32).eval()


def outcome(auto: Any, family: str, tokenizer: Any) -> str:
    def own(text: str) -> torch.Tensor:
        tokens = tokenizer(text, return_tensors="pt")
        logits = model(tokens["input_ids"], attention_mask=tokens["attention_mask"]).logits
        return logits[:, -1] if logits.ndim == 3 else logits

    for left_alone in _LEFT_ALONE:
        with suppress(Exception):
            model = small_model(auto, family, left_alone)
            expected = torch.cat([own(text) for text in TEXTS])
            if expected.isfinite().all() and expected[:1].equal(own(TEXTS[0])):
                break
    else:
        return NOT_BUILT
    try:
        classifier = fr.text_classifier(model, tokenizer)
        batch = classifier.encode(TEXTS)
        found = [classifier.model(x, **batch.kwargs) for x in (batch.x, None)]
        fr.explain(classifier, TEXTS[:2], "loo")
    except Exception as error:
        return f"is refused: {type(error).__name__}: {str(error).splitlines()[0][:90]}"
    noise = 1e-4 * float(expected.abs().max())
    if not all(one.allclose(expected, 1e-4, noise) for one in found):
        return "**gives other outputs**"
    try:
        fr.explain(classifier, TEXTS[:2], "grad")
    except AssertionError:
        return f"{SAME}, but has no gradient"
    return SAME


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument("--only", nargs="*", help="model types, such as bert")
    args, tokenizer, rows = parser.parse_args(), tokenizer_of_words(), []
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for task, (auto, families) in TASKS.items():
        found = defaultdict(list)
        for family in (one for one in families if not args.only or one in args.only):
            with torch.no_grad():
                found[outcome(auto, family, tokenizer)].append(family)
        for what, names in sorted(found.items(), key=lambda item: -len(item[1])):
            rows.append([task, what, len(names), "" if what == SAME else ", ".join(names)])
    text = (
        f"Random models from the configs of transformers {transformers.__version__}. Texts of different "
        "lengths, two with a special token typed in, go through fastrob together, and through the model one "
        f"by one; outputs must agree to 1e-4, and LOO and Grad must run. {record.provenance()}"
    )
    table = record.table(["kind", "wrapped, it", "architectures", "which"], rows)
    record.report("text-models", f"{text}\n\n{table}", args.publish)


if __name__ == "__main__":
    main()
