import math

import numpy as np
import pytest
import torch

import fastrob as fr
from tests.guards.guard_kit import GRID, inputs, linear, main_calls

X = inputs()
PIXELS = torch.arange(16).view(4, 4)


def poked(tensor, value):
    tensor = tensor.clone()
    tensor[1, 0, 0, 0] = value
    return tensor


@pytest.fixture
def refuses():
    """Expects an error before any long work, from a call that takes a classifier."""
    net, rows = linear(), []

    def model(x):
        rows.append(len(x))
        return net(x)

    def check(call, words, **settings):
        with pytest.raises((ValueError, TypeError), match=words):
            call(fr.Classifier(model, **{"bounds": (0, 1), **settings}))
        assert sum(rows) <= 20

    return check


@main_calls
@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (poked(X, 255), {}, r"\[0, 1\].*ranges from 0.2\d* to 255"),
        (poked(X, math.nan), {}, "input 1 holds NaN or infinity"),
        (poked(X, math.inf), {}, "NaN or infinity"),
        (X.byte(), {}, "floating point.*uint8"),
        (X.cfloat(), {}, "floating point"),
        (X.to(torch.float8_e5m2), {}, "16 bits or more"),
        (X.flatten(), {}, r"x\[None\]"),
        (X.to_sparse(), {}, "dense"),
        (X.to("meta"), {}, "dense"),
        (np.ma.masked_greater(X.numpy(), 0.7), {}, "missing values"),
        (np.array([["a"]]), {}, "array of numbers"),
        (X, {"contrast": 3}, "out of range.*0 to 2"),
        (X, {"contrast": -1}, "out of range"),
        (X, {"contrast": 1.0}, "class number"),
        (X, {"contrast": [0, 1]}, "one for each of 3"),
        (X, {"norm": 3}, "1, 2, math.inf"),
        (X, {"norm": "l2"}, "1, 2, math.inf"),
        (X, {"seed": 1.5}, "seed must be a whole number"),
        (X, {"chunk_size": 0}, "chunk_size must be at least 1"),
        (X, {"chunk_size": np.array([1.5])}, "chunk_size must be a whole number"),
    ],
)
def test_bad_shared_arguments(refuses, call, x, options, words):
    refuses(lambda clf: call(clf, x, **options), words)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bounds": (1, 0)}, "reversed"),
        ({"bounds": (math.inf, math.inf)}, "reversed"),
        ({"bounds": (0, math.nan)}, "NaN"),
        ({"bounds": 1}, "a pair"),
        ({"bounds": torch.tensor(1.0)}, "a pair"),
        ({"bounds": {0, 1}}, "a pair"),
        ({"bounds": [(0, 1), (0, 5)]}, "one pair for each of two features"),
        ({"bounds": ([0, 0], [1, 1])}, r"per channel has shape \(2, 1, 1\)"),
        ({"bounds": ([0] * 4, 1)}, "ambiguous"),
        ({"scale": [1, 2, 3, 4]}, "ambiguous"),
        ({"scale": 0}, "positive"),
        ({"scale": 1e-60}, "positive"),
        ({"scale": torch.ones(3, 2, 4, 4)}, "does not fit"),
        ({"groups": PIXELS.float()}, "integer ids"),
        ({"groups": PIXELS - 1}, "from 0 up"),
        ({"groups": PIXELS * 10**9}, "number the groups"),
        ({"groups": PIXELS[:2, :2]}, "does not fit"),
        ({"groups": torch.arange(32).view(4, 4, 2)}, "does not fit"),
        ({"frozen": X[0]}, "only True and False"),
        ({"threshold": "0.5"}, "finite number"),
        ({"class_names": "abc"}, "must be a list"),
        ({"class_names": ["a"]}, "1 names.*3 classes"),
        ({"class_names": {"a": 0, "b": 1, "c": 2}}, "must map the numbers"),
    ],
)
def test_bad_classifier_settings(refuses, settings, words):
    refuses(lambda clf: fr.robustness(clf, X), words, **settings)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda clf: fr.robustness(clf.model, X), "wrap the model"),
        (lambda clf: fr.Classifier(torch.nn.Linear, bounds=None), "the class Linear"),
        (lambda clf: fr.robustness(clf, [X[0], X[1, :1]]), "different shapes"),
        (lambda clf: fr.robustness(clf, X, X), "soft mask"),
        (lambda clf: fr.robustness(clf, X, torch.ones(3, 4, 4, 2)), "mask has shape"),
        (lambda clf: fr.robustness(clf, X, torch.ones(3, 2, 2)), "mask has shape"),
        (lambda clf: fr.robustness(clf, X, torch.ones(2, 2, 4, 4)), "mask has shape"),
        (lambda clf: fr.robustness(clf, X, solver="pgd"), "solver must be"),
        (lambda clf: fr.evaluate(clf, X, poked(X, math.nan)), "scores that hold NaN"),
        (lambda clf: fr.evaluate(clf, X, X.permute(0, 2, 3, 1)), "channels last"),
        (lambda clf: fr.evaluate(clf, X, X[:, :1, :, :1]), "proportions"),
        (lambda clf: fr.evaluate(clf, X, X[:2]), "scores have shape"),
        (lambda clf: fr.evaluate(clf, X, X, "faith"), "'necessity', 'sufficiency'"),
        (lambda clf: fr.evaluate(clf, X, X, fractions=[5, 10]), "from 0 to 1"),
        (lambda clf: fr.evaluate(clf, X, X, "deletion", reference="blur"), "'uniform'"),
        (lambda clf: fr.explain(clf, X, "limes"), "'greedy-as'.*'ig'"),
    ],
)
def test_bad_masks_scores_and_names(refuses, call, words):
    refuses(call, words)


def test_class_names_may_be_a_mapping_from_numbers():
    for names in ({2: "c", 0: "a", 1: "b"}, {"1": "b", "0": "a", "2": "c"}):
        assert fr.Classifier(linear(), bounds=None, class_names=names).class_names == ["a", "b", "c"]


def test_a_constant_score_map_is_scored_like_a_random_ranking():
    weights = torch.linspace(1, 0, 400) ** 4
    clf = fr.Classifier(lambda x: torch.stack([x @ weights, 0 * x[:, 0]], 1), bounds=(0, 1))
    x = torch.ones(1, 400)
    left = [
        fr.evaluate(clf, x, 0 * x, "deletion", fractions=GRID, reference=0, seed=seed).values[0]
        for seed in range(20)
    ]
    torch.testing.assert_close(
        torch.stack(left).mean(0) / weights.sum(), 1 - torch.tensor(GRID), atol=0.03, rtol=0
    )
