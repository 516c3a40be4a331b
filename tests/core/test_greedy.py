import itertools
import math

import pytest
import torch
from core_cases import NORMS, RowByRow, linear, linear_optimum, mlp, seeded
from scipy.stats import spearmanr

import fastrob as fr
from fastrob.demo.assets import digits, network


def banzhaf_values(model, x, criterion):
    """By enumeration, with exact epsilons and the documented cap."""
    n, cap = len(x), float(x.maximum(1 - x).norm())
    values = torch.zeros(n, dtype=torch.float64)
    for bits in itertools.product([False, True], repeat=n):
        held = torch.tensor(bits)
        epsilon = min(cap, linear_optimum(model, x, held == (criterion == "necessity"), 2))
        values += (2 * held - 1) * (-epsilon if criterion == "necessity" else epsilon) / 2 ** (n - 1)
    return values


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
def test_the_regression_gives_banzhaf_values(device, criterion):
    model, x = linear(7, 2, seed=0).to(device), torch.rand(1, 7, generator=seeded(0)).to(device)
    classifier, exact = fr.Classifier(model, bounds=(0, 1)), banzhaf_values(model, x[0].cpu(), criterion)
    enumerated = fr.explain(classifier, x, "banzhaf", criterion=criterion).scores[0].cpu().double()
    torch.testing.assert_close(enumerated, exact, atol=2e-3 * float(exact.max()), rtol=0)
    sampled = [
        fr.explain(classifier, x, "banzhaf", criterion=criterion, subsets=120, seed=seed)
        for seed in range(12)
    ]
    mean = torch.stack([one.scores[0] for one in sampled]).mean(0).cpu().double()
    torch.testing.assert_close(mean, exact, atol=0.1 * float(exact.max()), rtol=0)


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
def test_the_dual_estimator_agrees_with_the_regression(device, criterion):
    model, x = linear(40, 2).to(device), torch.rand(2, 40, generator=seeded(0)).to(device)
    classifier = fr.Classifier(model, bounds=(-2, 3))
    dual, regression = (
        fr.explain(classifier, x, criterion=criterion, estimator=name) for name in ("dual", "regression")
    )
    for row in range(2):
        assert spearmanr(dual.scores[row].cpu(), regression.scores[row].cpu()).statistic > 0.9
    areas = [fr.evaluate(classifier, x, one, criterion).auc for one in (dual, regression)]
    torch.testing.assert_close(*areas, rtol=0.03, atol=0)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("criterion", ["necessity", "sufficiency", "both"])
def test_on_a_linear_model_the_steepest_features_come_first(device, criterion, norm):
    model, x = linear(60, 2).to(device), torch.rand(2, 60, generator=seeded(0)).to(device)
    found = fr.explain(fr.Classifier(model, bounds=None), x, criterion=criterion, norm=norm)
    steepest = (model.weight[0] - model.weight[1]).abs().topk(6).indices.tolist()
    assert [set(ids) for ids in found.top(6)] == [set(steepest)] * 2


def two_roads(x):
    """Features 0 and 1 are equal roads to a flip, so fixing one alone gains nothing. Features 2 and 3 help a
    little on both roads, so fixing either gains a little at once."""
    help_ = 0.3 * x[:, 2:4].sum(1) + 0.05 * x[:, 4:].sum(1)
    return torch.stack([torch.ones_like(help_), x[:, 0] + help_, x[:, 1] + help_], 1)


@pytest.mark.parametrize(
    "options", [{"estimator": "regression", "solver": fr.Search()}, {"estimator": "dual"}]
)
def test_greedy_misses_features_that_matter_together_and_greedy_as_finds_them(device, options):
    classifier, x = fr.Classifier(two_roads, bounds=(-9, 9)), torch.zeros(1, 6, device=device)
    greedy = fr.explain(classifier, x, "greedy", criterion="sufficiency", solver=fr.Search())
    aggregated = fr.explain(classifier, x, "greedy-as", criterion="sufficiency", **options)
    assert set(greedy.top(2)[0]) == {2, 3}
    assert set(aggregated.top(2)[0]) == {0, 1}


def test_the_contrast_class_decides_which_features_count(device):
    classifier, x = fr.Classifier(two_roads, bounds=(-9, 9)), torch.zeros(2, 6, device=device)
    assert fr.explain(classifier, x, contrast=[1, 2]).top(1) == [[0], [1]]


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency", "both"])
@pytest.mark.parametrize("budget", [100, 700])
def test_the_budget_holds_and_frozen_features_are_never_ranked(device, criterion, budget):
    frozen, x = torch.arange(48) < 8, torch.rand(1, 48, generator=seeded(0)).to(device)
    classifier = fr.Classifier(mlp(48).to(device), bounds=(0, 1), frozen=frozen)
    found = fr.explain(classifier, x, criterion=criterion, budget=budget, chunk_size=1)
    assert 0.3 * budget < found.gradients <= budget
    assert sorted(found.top(48)[0]) == list(range(8, 48))
    assert (found.scores[0, :8] == 0).all() and (found.scores[0, 8:] > 0).all()


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
def test_an_explanation_does_not_depend_on_its_neighbours(criterion):
    classifier, x = fr.Classifier(RowByRow(), bounds=(0, 1)), torch.rand(4, 24, generator=seeded(0))
    frozen = torch.arange(24) >= torch.tensor([[24], [15], [24], [9]])
    together = fr.explain(classifier, fr.Batch(x, frozen=frozen), criterion=criterion)
    for row in (1, 2):
        alone = fr.explain(classifier, fr.Batch(x[row, None], frozen=frozen[row, None]), criterion=criterion)
        assert alone.top(5)[0] == together.top(5)[row]


@pytest.mark.long
@pytest.mark.parametrize(
    ("criterion", "low", "high"), [("sufficiency", 1.3, math.inf), ("necessity", 0, 0.903)]
)
def test_greedy_as_beats_the_papers_ratios_on_real_digits(device, criterion, low, high):
    classifier, x = fr.Classifier(network().to(device), bounds=(0, 1)), digits(4)[0].to(device)
    ours, grad = (
        fr.explain(classifier, x, criterion=criterion, budget=1500),
        fr.explain(classifier, x, "grad"),
    )
    areas = [
        fr.evaluate(classifier, x, one, criterion, solver=fr.Search()).auc.mean() for one in (ours, grad)
    ]
    assert low < areas[0] / areas[1] < high


@pytest.mark.parametrize("method", ["greedy", "banzhaf"])
def test_one_dominant_feature_does_not_flatten_the_others(device, method):
    weight = torch.tensor([1000.0, *range(1, 6)], device=device)
    classifier = fr.Classifier(lambda x: torch.stack([torch.ones_like(x[:, 0]), x @ weight], 1), bounds=None)
    found = fr.explain(classifier, torch.zeros(1, 6, device=device), method, criterion="sufficiency")
    assert found.top(3) == [[0, 5, 4]]


@pytest.mark.parametrize(
    ("method", "options"),
    [("banzhaf", {"budget": 500}), ("greedy-as", {"subsets": 9})],
)
def test_an_option_that_would_be_ignored_is_refused(method, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fr.explain(fr.Classifier(linear(8, 2), bounds=None), torch.ones(1, 8), method, **options)


def with_hidden_switch(switch, weight):
    """All elements tilt the margin a little. Those of `switch` overturn it, with no gradient near zero."""

    def model(x):
        margin = 1 - weight * x.flatten(1).sum(1) - 40 * (x[:, switch] - 0.6).relu().mean(1)
        return torch.stack([margin, torch.zeros_like(margin)], 1)

    return model


@pytest.mark.parametrize(
    ("shape", "place"),
    [((1, 12, 12), (0, 3, 7)), ((3, 56, 56), (1, slice(20, 22), slice(8, 10))), ((1500,), slice(700, 702))],
)
def test_a_few_features_that_flip_alone_come_first_though_they_have_no_gradient(device, shape, place):
    switch = torch.zeros(shape, dtype=torch.bool, device=device)
    switch[place] = True
    x, weight = torch.zeros(1, *shape, device=device), 40 / switch.numel()
    frozen = torch.arange(switch.numel(), device=device).view(shape) == 0
    classifier = fr.Classifier(with_hidden_switch(switch, weight), bounds=(0, 1), frozen=frozen)
    found = fr.explain(classifier, x)
    top = found.top(12 if shape[0] == 3 else int(switch.sum()))[0]  # A cell spans the channels.
    assert set(switch.flatten().nonzero()[:, 0].tolist()) <= set(top)
    assert found.gradients <= 1000 and found.scores.flatten()[0] == 0
    assert float(found.scores.sum()) == pytest.approx(1, abs=1e-4)


def test_a_feature_with_no_effect_is_not_drawn_into_the_fewest_that_flip(device):
    used = torch.arange(200, device=device) % 50 == 0

    def model(x):
        return torch.stack([2.5 - x[:, used].sum(1), torch.zeros_like(x[:, 0])], 1)

    found = fr.explain(fr.Classifier(model, bounds=(0, 1)), torch.zeros(1, 200, device=device))
    assert torch.equal(found.scores[0] > 0, used)


def test_a_feature_with_no_effect_scores_zero_though_its_cell_flips_unforeseen(device):
    switch = torch.arange(1500, device=device) == 700
    classifier = fr.Classifier(with_hidden_switch(switch, 0), bounds=(0, 1))
    found = fr.explain(classifier, torch.zeros(1, 1500, device=device))
    assert torch.equal(found.scores[0] > 0, switch)


@pytest.mark.parametrize("contrast", [None, 2])
def test_on_a_wide_linear_model_no_cell_displaces_the_steepest_features(device, contrast):
    weight, x = torch.randn(8000, generator=seeded(0)).to(device), torch.full((1, 8000), 0.5, device=device)

    def model(z):
        moved = (z - 0.5) @ weight
        return torch.stack([torch.full_like(moved, 25), 0 * moved, moved], 1)

    found = fr.explain(fr.Classifier(model, bounds=(0, 1)), x, contrast=contrast)
    assert set(found.top(50)[0]) == set(weight.abs().topk(50).indices.tolist())
