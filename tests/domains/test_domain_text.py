import pytest
import torch
from domain_models import TEXTS, text_model
from torch import nn

import fastrob as fr
from tests.guards.guard_kit import true_float32

QUICK = fr.Search(effort=0.3)
VOCABULARY = {word: place for place, word in enumerate(["<unk>", "<s>", "good", "fun", "a", "dull", "film"])}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.dropout = nn.Embedding(len(VOCABULARY), 6), nn.Dropout()
        self.lstm, self.head = (
            nn.LSTM(6, 5, batch_first=True, bidirectional=True),
            nn.Linear(10, 2, bias=False),
        )

    def forward(self, ids):
        return self.from_vectors(self.words(ids))

    def from_vectors(self, vectors):
        return self.head(self.dropout(self.lstm(vectors)[0].mean(1)))


def plain(model, **options):
    def split(text):
        return ["<s>", *text.lower().split()]

    return fr.text_classifier(
        model, split, vocabulary=VOCABULARY, unknown="<unk>", special=["<s>"], **options
    )


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "convbert"])
@true_float32()
def test_each_text_gets_the_models_own_answer_and_a_witness_that_holds_alone(family, device):
    model, tokenizer = text_model(family)
    classifier = fr.text_classifier(model, tokenizer, perturb="embeddings", device=device)
    batch = classifier.encode(TEXTS)
    assert batch.feature_names[0] == ["It's", "an", "UNWATCHABLE", "mess", ",", "café", "3.5", "!"]
    assert classifier.encode(batch) is batch
    assert classifier.model.takes_padding == (family in ("bert", "roberta"))
    logits, found = classifier.model(batch.x, **batch.kwargs), fr.robustness(classifier, TEXTS, solver=QUICK)
    assert found.solved.any()
    for row, text in enumerate(TEXTS):
        ids = torch.tensor([tokenizer(text)["input_ids"]], device=device)
        torch.testing.assert_close(logits[row], model(ids).logits[0], atol=1e-4, rtol=1e-4)
        witness, length = found.adversarial[row], ids.shape[1]
        flipped = model(inputs_embeds=witness[None, :length]).logits.argmax() != found.label[row]
        assert flipped == found.solved[row]
        fixed = [*([] if family == "gpt2" else [0, length - 1]), *range(length, len(witness))]
        assert torch.equal(witness[fixed], batch.x[row, fixed])
    assert (model.config.pad_token_id is None) == (family == "gpt2")


def test_padding_is_trimmed_and_long_texts_are_never_cut_silently(tmp_path):
    model, tokenizer = text_model("roberta")
    classifier, seen = fr.text_classifier(model, tokenizer), []
    batch = classifier.encode(TEXTS)
    with model.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[1])):
        classifier.model(batch.x[1:2], **{name: value[1:2] for name, value in batch.kwargs.items()})
    assert seen == [len(tokenizer(TEXTS[1])["input_ids"])]
    with pytest.raises(ValueError, match="input 1 is longer than the 62 tokens"):
        classifier.encode(["fine", "good " * 100])
    cut = fr.explain(fr.text_classifier(model, tokenizer, truncate=True), "good " * 100, "grad")
    assert cut.batch.x.shape[1] == 62 and "[truncated]" in cut._repr_html_()
    model.base_model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no trained weights"):
        fr.text_classifier(tmp_path)


def test_a_plain_recurrent_model_never_meets_padding(device):
    model = Recurrent().to(device)
    classifier, texts = plain(model, perturb="embeddings"), ["Good FUN", "a dull film about nothing"]
    together, alone = fr.robustness(classifier, texts), fr.robustness(classifier, texts[0])
    assert together.solved.all() and model.training and not model.words._forward_hooks
    assert float(together.epsilon[0]) == pytest.approx(float(alone.epsilon), rel=1e-2)
    assert model.eval().from_vectors(together.adversarial[:1, :3]).argmax() != together.label[0]
    found = fr.explain(classifier, texts)
    assert sorted(found.top(5)[0]) == ["FUN", "Good"]
    assert fr.evaluate(classifier, texts, found).counts[:, -1].tolist() == [1, 2]


def test_text_stays_text_in_pages_and_plots():
    pytest.importorskip("matplotlib")
    found = fr.explain(plain(Recurrent()), [r"<script> $\bad$ film", "dull " * 300], "grad")
    assert "&lt;script&gt;" in found._repr_html_() and "<script>" not in found._repr_html_()
    figure = found.plot()
    figure.canvas.draw()
    assert [one.get_text() for one in figure.axes[0].texts] == ["<script>", r"$\bad$", "film"]


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["good", float("nan")], "input 1 must be a str"), ([" "], "no words"), (["a" * 1_000_001], "limit")],
    ids=["nan", "blank", "huge"],
)
def test_bad_texts_are_named(texts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plain(Recurrent()).encode(texts)
