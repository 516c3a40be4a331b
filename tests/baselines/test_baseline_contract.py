"""What holds for every baseline: its feature space, seeds, passes, counts and refusals."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastrob as fr
from fastrob.explainers import METHODS

BY_CAPTUM = ["occlusion"]
BASELINES = [
    "grad",
    "ig",
    "eg",
    "shap",
    "loo",
    "bbmp",
    "cfx",
    "anchor",
    "smoothgrad",
    "rise",
    "lime",
    *BY_CAPTUM,
    "random",
]
_random = torch.Generator().manual_seed(0)
X, BACKGROUND = torch.rand(2, 5, 2, 4, generator=_random, dtype=torch.float64)
OFFSET = 0.2 * torch.rand(5, 3, generator=_random, dtype=torch.float64)
GROUPS = torch.stack([torch.randperm(8, generator=_random) // 2 for _ in X]).view_as(X)
FROZEN = (GROUPS == 3) & (torch.arange(5) % 2 == 0)[:, None, None]


class Watched(nn.Module):
    """Takes one extra argument per row, and records what it is given."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).double()
        self.seen = []

    def forward(self, x, row):
        self.seen.append((x.detach().cpu(), row.cpu()))
        return 4 * (self.body(4 * x - 2) - self.body[-1].bias) + OFFSET.to(x)[row]


def explain(model, method, rows=slice(None), **options):
    batch = fr.Batch(X[rows], args=(torch.arange(5)[rows],), groups=GROUPS[rows], frozen=FROZEN[rows])
    defaults = {"samples": 12} if "samples" in METHODS[method].options else {}
    defaults |= {"background": BACKGROUND} if method == "eg" else {}
    classifier = fr.Classifier(model, bounds=(0, 1), scale=torch.linspace(1, 2, 4))
    return fr.explain(classifier, batch, method, **defaults | options)


@pytest.mark.parametrize("method", BASELINES)
def test_scores_do_not_depend_on_the_other_inputs_or_the_chunk(method, device):
    model = Watched().to(device)
    whole = explain(model, method).scores
    assert whole.shape == (5, 4) and whole.std(1).min() > 0
    assert not whole[::2, 3].any()
    torch.testing.assert_close(explain(model, method, slice(2, 4)).scores, whole[2:4], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(explain(model, method, chunk_size=3).scores, whole, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("method", BASELINES[1:-1])
def test_the_model_sees_small_passes_with_frozen_elements_intact(method):
    model = Watched()
    explain(model, "random", chunk_size=4)
    set_up, model.seen = len(model.seen), []
    explain(model, method, chunk_size=4)
    assert len(model.seen) > set_up
    for x, row in model.seen[set_up:]:
        assert len(x) <= 4
        assert torch.equal(x[FROZEN[row]], X[row][FROZEN[row]])


@pytest.mark.parametrize("method", ["eg", "shap", "bbmp", "anchor", "smoothgrad", "rise", "lime", "random"])
def test_the_seed_alone_decides_the_samples(method):
    model, scores = Watched(), []
    for outside, seed in [(1, 7), (2, 7), (1, 8)]:
        torch.manual_seed(outside)
        np.random.seed(outside)
        scores.append(explain(model, method, seed=seed).scores)
        assert np.random.rand() == np.random.RandomState(outside).rand()
    assert torch.equal(scores[0], scores[1]) and not torch.equal(scores[0], scores[2])


@pytest.mark.parametrize(
    ("method", "gradients"), [("grad", 1), ("ig", 12), ("eg", 12), ("bbmp", 12), ("shap", 0), ("anchor", 0)]
)
def test_gradients_are_counted(method, gradients):
    assert explain(Watched(), method).gradients == gradients


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("method", ["ig", "eg", "bbmp"])
def test_a_checkpointed_model_gives_the_same_scores(method):
    model = Watched()
    found = explain(lambda x, row: checkpoint(model, x, row, use_reentrant=True), method)
    torch.testing.assert_close(found.scores, explain(model, method).scores)


@pytest.mark.parametrize("method", BASELINES)
def test_an_empty_batch_has_no_scores(method):
    classifier = fr.Classifier(Watched().body, bounds=(0, 1))
    assert fr.explain(classifier, X[:0], method).scores.shape == (0, 2, 4)


@pytest.mark.parametrize("method", ["shap", "loo", "anchor", "occlusion", "rise", "lime"])
def test_methods_without_gradients_explain_a_model_that_has_none(method):
    classifier = fr.Classifier(
        lambda x: torch.stack([x[:, 2].round(), 0.5 + 0 * x[:, 0]], 1).detach(), bounds=(0, 1)
    )
    assert fr.explain(classifier, torch.ones(1, 4), method).top(1) == [[2]]


@pytest.mark.parametrize("method", ["ig", "shap", "loo", "bbmp", "anchor", "occlusion", "rise", "lime"])
def test_nan_at_the_reference_is_an_error(method):
    classifier = fr.Classifier(lambda x: torch.stack([(x - 0.95).sqrt().sum(1), -x[:, 0]], 1), bounds=(0, 1))
    with pytest.raises(ValueError, match="NaN"):
        fr.explain(classifier, torch.ones(1, 4), method, samples=8)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("random", {"contrast": 1}, "takes no contrast"),
        ("grad", {"samples": 3}, "takes no samples"),
        ("rise", {"window": 2}, "window is for the pixels or patches of an image"),
        ("gradcam", {}, "explains images"),
        ("eg", {"background": None}, "needs background"),
        ("eg", {"background": BACKGROUND[:0]}, "background has no input"),
        ("eg", {"background": 255 * BACKGROUND}, "background .* out of bounds"),
        ("eg", {"background": BACKGROUND[:, :1]}, r"background has inputs of shape \(1, 4\)"),
        ("anchor", {"background": BACKGROUND, "reference": 0}, "not both"),
        ("ig", {"samples": 10**6}, "limited to 2,000 samples"),
        ("shap", {"samples": 10**6}, "limited to 500,000 samples"),
    ],
)
def test_bad_options_are_refused(method, options, message):
    with pytest.raises(ValueError, match=message):
        explain(Watched(), method, **options)


@pytest.mark.parametrize("method", ["loo", "shap", "anchor"])
def test_too_many_features_are_refused_with_the_alternative(method):
    classifier = fr.Classifier(lambda x: x.mean((2, 3)), bounds=(0, 1))
    with pytest.raises(ValueError, match="has 150,528. Make larger features with groups"):
        fr.explain(classifier, torch.rand(1, 3, 224, 224), method)


def test_only_captums_own_methods_need_it(monkeypatch):
    for module in ("captum", "captum.attr"):
        monkeypatch.setitem(sys.modules, module, None)
    classifier, x = fr.Classifier(lambda x: x, bounds=(0, 1)), torch.tensor([[0.9, 0.2]])
    for method in [*BY_CAPTUM, "gradcam"]:
        with pytest.raises(ModuleNotFoundError, match=r"fastrob\[captum\]"):
            fr.explain(classifier, x, method)
    for method in (one for one in BASELINES if one not in BY_CAPTUM):
        options = {"background": 1 - x} if method == "eg" else {}
        assert fr.explain(classifier, x, method, **options).scores.any()
    assert fr.compare(classifier, x, gallery=0).methods == ["grad", "ig", "greedy-as", "random"]
