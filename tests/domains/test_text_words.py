"""Replaced words, against brute force and the caller's own tokenizer and model."""

import itertools
import math

import pytest
import torch
from domain_models import TEXTS, WORDS, text_model
from torch import nn

import fastrob as fr
from fastrob.criteria import evaluate_together
from tests.guards.guard_kit import seeded, true_float32

# What each word adds to the logit of class 1.
WEIGHTS = {"<pad>": -50, "<unk>": 0, "a": 0, "film": 0, "fine": 1, "good": 2, "zq": 6, "dull": -1, "bad": -2}
VOCABULARY = {word: number for number, word in enumerate(WEIGHTS)}


class Bag(nn.Module):
    """Sums the weights of the first `reads` words."""

    def __init__(self, reads=None):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(torch.tensor([[one] for one in WEIGHTS.values()]).float())
        self.reads, self.seen = reads, []

    def forward(self, ids):
        self.seen += map(tuple, ids.tolist())
        return self.words(ids)[:, : self.reads].sum(1) + 0.25


def bag(model=None, split=str.split, **options):
    options = options if "tolerance" in options else {"threshold": 0} | options
    return fr.text_classifier(model or Bag(), split, vocabulary=VOCABULARY, unknown="<unk>", **options)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.gru = nn.Embedding(len(VOCABULARY), 4), nn.GRU(4, 6, batch_first=True)
        self.head = nn.Linear(6, 3, bias=False)

    def forward(self, ids):
        return 4 * self.head(self.gru(self.words(ids))[0].sum(1))


@pytest.mark.parametrize("norm", [1, 2])
def test_epsilon_counts_the_words_and_the_witness_is_a_sentence(norm):
    classifier, texts = bag(), ["a good film", "a good good  film good"]
    found = fr.robustness(classifier, texts, norm=norm)
    assert found.epsilon.tolist() == pytest.approx([1, 2 ** (1 / norm)])
    assert classifier.changes(found) == [["good → bad"], ["good → bad"] * 2]
    assert found.decoded()[0] == "a bad film" and "  film" in found.decoded()[1]
    assert classifier.shown(found.batch, found.adversarial[:1], torch.tensor([0])) == [["a", "bad", "film"]]


def test_a_failure_is_named_and_counts_as_one_word_more_than_the_mask():
    classifier, text = bag(), "zq a film fine"
    found = fr.robustness(classifier, text, torch.tensor([[[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]]]) > 0)
    assert found.status.tolist() == [[fr.Status.NOT_FOUND, fr.Status.EMPTY_MASK, fr.Status.SOLVED]]
    assert found.decoded() == [text, text, "bad a film fine"]
    curve = fr.evaluate(classifier, text, torch.tensor([[0.0, 3, 2, 1]]), fractions=(0.25, 0.5), norm=1)
    assert curve.capped.all() and curve.values.tolist() == [[3, 3]]


def test_curves_count_the_last_word_by_the_share_of_its_effect_that_is_needed():
    scores = [torch.tensor([[1.0, 2, 3]]), torch.tensor([[2.0, 3, 1]]), torch.tensor([[3.0, 2, 1]])]
    curves = evaluate_together(bag(), "good a fine", scores, "necessity", fractions=(0.3, 0.7), norm=1)
    # The margin is 3.25, and "bad" takes 4, 2 and 3 from it in the three places.
    expected = [[3, 1 + 0.25 / 2], [3, 3.25 / 4], [3.25 / 4, 3.25 / 4]]
    torch.testing.assert_close(
        torch.cat([one.values for one in curves]), torch.tensor(expected), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("goal", ["flip", "contrast", "tolerance", "multi_label"])
def test_the_count_is_that_of_brute_force_for_every_goal(goal, device):
    model, words = seeded(Recurrent).eval(), list(VOCABULARY)[2:]
    random = torch.Generator().manual_seed(0)
    ids, masks = torch.randint(2, 9, (4, 4), generator=random), torch.rand(4, 2, 4, generator=random) < 0.7
    everything = torch.tensor(list(itertools.product(range(2, 9), repeat=4)))
    with torch.no_grad():
        clean, logits = model(ids)[:, None], model(everything)
    contrast = clean[:, 0].argmin(1) if goal == "contrast" else None
    flips = {
        "flip": logits.argmax(1) != clean.argmax(2),
        "contrast": logits.argmax(1) == clean.argmin(2),
        "tolerance": ((logits - clean).abs() > 2).any(2),
        "multi_label": ((logits > 0) != (clean > 0)).any(2),
    }[goal]
    changed = everything != ids[:, None]
    allowed = flips[:, None] & ~(changed[:, None] & ~masks[:, :, None]).any(3)
    fewest = changed.sum(2)[:, None].float().where(allowed, math.inf).amin(2)

    head = {"tolerance": {"tolerance": 2}, "multi_label": {"multi_label": True}}.get(goal, {})
    classifier = fr.text_classifier(model, str.split, vocabulary=VOCABULARY, device=device, **head)
    texts = [" ".join(words[one - 2] for one in row) for row in ids]
    found = fr.robustness(classifier, texts, masks, norm=1, contrast=contrast)
    assert fewest.isfinite().any() and found.epsilon.tolist() == fewest.tolist()


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2"])
@true_float32()
def test_a_word_of_many_pieces_is_replaced_and_the_real_tokenizer_confirms_it(family, device):
    model, tokenizer = text_model(family)
    classifier = fr.text_classifier(model, tokenizer, tolerance=0.02, device=device)
    words = classifier.encode(TEXTS[0]).feature_names[0]
    found = fr.robustness(classifier, TEXTS[0], torch.eye(len(words))[None, 2:5] > 0, solver=fr.Search(0.3))
    assert len(tokenizer.tokenize("UNWATCHABLE")) > 3 and found.solved.all()
    new = [change.split(" → ")[1] for (change,) in classifier.changes(found)]
    assert set(new) <= {*WORDS, "and", "fil", "goo", "dul", "ver"}
    assert found.decoded() == [
        f"It's an {new[0]} mess, café 3.5!",
        f"It's an UNWATCHABLE {new[1]}, café 3.5!",
        f"It's an UNWATCHABLE mess {new[2]} café 3.5!",
    ]
    clean, *others = (
        model(**tokenizer(text, return_tensors="pt").to(device)).logits
        for text in [TEXTS[0], *found.decoded()]
    )
    assert all((one - clean).abs().max() > 0.02 for one in others)


def test_replacements_of_the_callers_own_may_have_many_pieces():
    classifier = fr.text_classifier(*text_model("bert"), tolerance=1e-3, replacements={"goal", "gaol"})
    for word in ("goal", "gaol"):
        alone = fr.text_classifier(*text_model("bert"), tolerance=1e-3, replacements=[word])
        found = fr.robustness(alone, "good")
        assert (
            found.decoded() == classifier.decode(found.batch, found.adversarial, torch.tensor([0])) == [word]
        )


def test_tokens_that_are_not_as_typed_and_truncated_texts_are_written_out():
    def stems(text):
        return [word.removesuffix("ly") for word in text.lower().replace("great", "good").split()]

    assert fr.robustness(bag(split=stems), ["A GOODLY film", "a great film"]).decoded() == [
        "A bad film",
        "a bad film",
    ]
    cut = bag(max_length=3, truncate=True)
    assert fr.robustness(cut, "a good film zq zq").decoded() == ["a bad film"]


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency", "both"])
def test_greedy_as_names_the_trigger_and_gives_nothing_to_words_that_are_not_read(criterion):
    found = fr.explain(bag(Bag(reads=4)), "dull a zq fine good zq", criterion=criterion)
    assert found.top(6) == [["zq", "fine", "a", "dull"]] and found.scores[0, 4:].tolist() == [0, 0]
    assert found.scores[0, 2] > 2 * found.scores[0, 3] and "bad" in found._repr_html_()


def test_two_words_that_only_matter_together_are_found_without_a_gradient():
    class Either(Bag):
        def forward(self, ids):
            return (self.words(ids) > 5).any(1).float() - 0.5

    text = "a film zq " + "a dull film " * 4 + "zq fine"
    found = fr.explain(bag(Either()), text)
    assert found.top(5) == [["zq", "zq"]] and fr.robustness(bag(Either()), text, norm=1).epsilon == 2


def test_rankings_share_the_sentences_that_were_tried():
    model, text, scores = Bag(), "a good good film good fine", torch.arange(6.0)[None]
    passes = []
    for copies in (1, 4):
        model.seen.clear()
        evaluate_together(bag(model), text, [scores] * copies, "sufficiency")
        passes.append(len(model.seen))
    assert passes[1] < 1.2 * passes[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fr.robustness(bag(), "a", norm=math.inf), "use norm 1 or 2"),
        (lambda: fr.robustness(bag(), "a", solver=fr.BisectionPGD()), "cannot replace words"),
        (lambda: fr.explain(bag(), "a", budget=100), "budget is not an option"),
        (lambda: fr.explain(bag(), "a film", estimator="dual"), "perturb='embeddings'"),
        (lambda: fr.explain(bag(), "a " * 2001), "limited to 2,000"),
        (lambda: bag(perturb="letters"), "perturb"),
        (lambda: bag(replacements="good"), "list of words"),
        (lambda: bag(replacements=["very good"]), "single words"),
        (lambda: bag(replacements=["good"], perturb="embeddings"), "replacements is for"),
        (lambda: bag().encode([("a", "film")]), "is a pair"),
        (
            lambda: fr.robustness(bag(), fr.Batch(**vars(bag().encode("a")) | {"x": torch.ones(1, 1, 1)})),
            "not those",
        ),
    ],
)
def test_what_cannot_be_done_with_words_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_mask_that_cannot_flip_is_given_up_soon():
    model, text = Bag(), "zq " * 10 + "a " * 12
    found = fr.robustness(bag(model), text, torch.arange(22) >= 10)
    assert found.status.tolist() == [fr.Status.NOT_FOUND] and len(model.seen) < 20 * 12
