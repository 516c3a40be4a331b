"""Pairs, language models and unusual architectures give the outputs of the caller's own model."""

import pytest
import torch
from domain_models import TEXTS, WORDS, text_model
from torch import nn
from torch.nn.functional import cosine_similarity

import fastrob as fr
from tests.guards.guard_kit import seeded, true_float32

QUICK = fr.Search(effort=0.3)
PAIRS = [("a dull film", "not very good, the film"), ("good fun, and not bad", "UNWATCHABLE")]


def wrapped(classifier, texts):
    batch = classifier.encode(texts)
    return classifier.model(batch.x, **batch.kwargs)


def own(model, tokenizer, texts):
    parts = ((text,) if isinstance(text, str) else text for text in texts)
    return [model(**tokenizer(*one, return_tensors="pt").to(model.device)).logits for one in parts]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@true_float32()
def test_a_pair_has_its_segment_ids_and_either_text_can_change(device):
    model, tokenizer = text_model("bert")
    classifier = fr.text_classifier(model, tokenizer, tolerance=1e-3, device=device)
    assert classifier.encode(PAIRS).kwargs["token_type_ids"].any()
    assert_same(wrapped(classifier, PAIRS), torch.cat(own(model, tokenizer, PAIRS)))
    found = fr.robustness(classifier, PAIRS[:1], torch.eye(9)[None, 2:4] > 0, solver=QUICK)
    first, second = (change.split(" → ")[1] for (change,) in classifier.changes(found))
    assert found.decoded() == [
        (f"a dull {first}", PAIRS[0][1]),
        ("a dull film", f"{second} very good, the film"),
    ]


class Encoder(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.words, self.gru = nn.Embedding(size, 4), nn.GRU(4, 4, batch_first=True)

    def forward(self, ids):
        return self.gru(self.words(ids))[0].mean(1)


@pytest.mark.parametrize("perturb", ["words", "embeddings"])
@true_float32()
def test_similarity_is_the_cosine_of_texts_read_apart(perturb, device):
    tokenizer = text_model("bert")[1]
    model = seeded(lambda: Encoder(len(tokenizer))).to(device)

    def cosines(pairs):
        vectors = (
            [model(torch.tensor([tokenizer(one)["input_ids"]], device=device)) for one in pair]
            for pair in pairs
        )
        return torch.stack([cosine_similarity(*two) for two in vectors])

    classifier = fr.text_classifier(model, tokenizer, similarity=True, tolerance=0.02, perturb=perturb)
    assert_same(wrapped(classifier, PAIRS), cosines(PAIRS))
    found = fr.robustness(classifier, PAIRS[:1], solver=QUICK)
    assert found.solved.all()
    assert perturb == "embeddings" or (cosines(found.decoded()) - cosines(PAIRS[:1])).abs() > 0.02
    with pytest.raises(TypeError, match="needs a pair"):
        classifier.encode(["a film"])


@true_float32()
def test_a_language_model_predicts_the_next_token_from_one_position_of_its_head(tmp_path, device):
    model, tokenizer = text_model("gpt2", "AutoModelForCausalLM")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    classifier, widths = fr.text_classifier(tmp_path, device=device), set()
    classifier.network.lm_head.register_forward_hook(lambda head, args, output: widths.add(output.shape[1]))
    expected = torch.cat([one[:, -1] for one in own(model.to(device), tokenizer, TEXTS)])
    assert_same(wrapped(classifier, TEXTS), expected)
    assert classifier.class_names[tokenizer.encode(" dull")[0]] == " dull"

    reached = [one[0, -1].argmax() for one in own(model, tokenizer, [f"good {word}" for word in WORDS])]
    rival = next(token for token in reached if token != expected[1].argmax())
    found = fr.robustness(classifier, TEXTS[1], contrast=classifier.class_names[rival])
    assert own(model, tokenizer, found.decoded())[0][0, -1].argmax() == rival and widths == {1}


BART = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_layers": 1, "decoder_attention_heads": 2}
UNUSUAL = {
    "longformer": {"attention_window": 8},  # pads its ids
    "xlnet": {"d_head": 8, "d_inner": 8},  # transposes them
    "bart": BART | {"scale_embedding": True, "eos_token_id": 2},  # calls a tied copy, and counts its [SEP]s
}


@pytest.mark.parametrize("family", UNUSUAL)
def test_unusual_architectures_and_typed_special_tokens(family):
    model, tokenizer = text_model(family, **UNUSUAL[family])
    texts = [*TEXTS, "good [SEP] fun", "good bad fun", "a [PAD] [CLS] film"]
    classifier = fr.text_classifier(model, tokenizer)
    assert_same(wrapped(classifier, texts), torch.cat(own(model, tokenizer, texts)))
    square = ["good fun", "bad film", "not dull", "the fun"]  # as many rows as tokens
    assert_same(wrapped(classifier, square), torch.cat(own(model, tokenizer, square)))
    assert fr.explain(classifier, texts[3], "grad").scores.all()


def test_an_adapter_on_the_embeddings_counts_once_and_gets_the_segment_ids():
    peft = pytest.importorskip("peft")
    base, tokenizer = text_model("bert")
    layers = ["word_embeddings", "query"]
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, target_modules=layers)
    model = peft.get_peft_model(base, config).eval()
    assert_same(wrapped(fr.text_classifier(model, tokenizer), PAIRS), torch.cat(own(model, tokenizer, PAIRS)))


def test_a_model_whose_function_would_change_is_refused():
    class Reversed(Encoder):
        def forward(self, ids):
            return super().forward(ids.flip(1))

    class Masked(Encoder):
        def forward(self, tokens, mask):
            return super().forward(tokens)

    words = {"vocabulary": {"a": 0, "good": 1, "film": 2}}
    with pytest.raises(ValueError, match="would not give its own outputs"):
        fr.explain(fr.text_classifier(Reversed(3), str.split, **words), "a good film")
    with pytest.raises(TypeError, match=r"needs 'mask'.*attention_mask"):
        fr.text_classifier(Masked(3), str.split, **words)


def test_separate_labels_are_read_from_the_config():
    model, tokenizer = text_model("bert", problem_type="multi_label_classification")
    found = fr.robustness(fr.text_classifier(model, tokenizer, perturb="embeddings"), TEXTS[1], solver=QUICK)
    before, after = (model(inputs_embeds=x).logits > 0 for x in (found.batch.x, found.adversarial))
    assert (before != after).any()
