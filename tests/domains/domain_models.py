"""Small random models of the real architectures."""

import pytest
import torch

TEXTS = ["It's an UNWATCHABLE mess, café 3.5!", "good fun", "a long and rather dull film that goes on"]
WORDS = ["good", "bad", "fun", "dull", "not", "film", "very", "the"]


def text_model(family, task="AutoModelForSequenceClassification", **settings):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    if family == "gpt2":
        special, names = ["<end>"], {"eos_token": "<end>", "unk_token": "<end>"}
    else:
        special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
        names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), special, strict=True))
    by_bytes = family in ("gpt2", "roberta")
    made = tokenizers.ByteLevelBPETokenizer() if by_bytes else tokenizers.BertWordPieceTokenizer()
    # Only what occurs twice is merged, so the WORDS are whole, and most others come in pieces.
    corpus = [*TEXTS, *[" " + " ".join(WORDS)] * 2]
    made.train_from_iterator(corpus, vocab_size=400, special_tokens=special, show_progress=False)
    if family != "gpt2":
        made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    backend = tokenizers.Tokenizer.from_str(made.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    if family == "bert":
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "id2label": {0: "bad", 1: "good"},
    }
    if family == "xlnet":  # It has no limit.
        del sizes["max_position_embeddings"]
    if family != "gpt2":
        sizes |= {"intermediate_size": 16, "pad_token_id": 1, "embedding_size": 16}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), initializer_range=0.3, **sizes | settings
    )
    torch.manual_seed(0)
    return getattr(transformers, task).from_config(config).eval(), tokenizer


def timm_model(architecture="test_resnet"):
    torch.manual_seed(0)
    return pytest.importorskip("timm").create_model(architecture).eval()


def save_timm(model, folder):
    pytest.importorskip("timm.models._hub").save_for_hf(model, folder, safe_serialization=True)
    return folder
