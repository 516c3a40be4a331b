import math

import numpy as np
import pytest
import torch
from core_cases import NORMS, linear, linear_optimum, mlp, seeded
from scipy import stats

import fastrob as fr
from fastrob.criteria import Judge, evaluate_together
from fastrob.criteria.ranking import ranks_of, tie_seeds
from fastrob.demo import assets
from fastrob.solver import open_problem

PERCENTS = np.arange(5, 50, 5)


def case(device, rows=3, n=40):
    return (
        torch.rand(rows, n, generator=seeded(0)).to(device),
        torch.randn(rows, n, generator=seeded(1)).to(device),
    )


def top(scores, count):
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(count).indices, True)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
def test_robustness_curves_are_the_exact_optima(device, criterion, norm):
    model, (x, scores) = linear(40, 3).to(device), case(device)
    curve = fr.evaluate(fr.Classifier(model, bounds=(0, 1)), x, scores, criterion, norm=norm)
    masks = [top(scores, 2 * point) == (criterion == "necessity") for point in range(1, 10)]
    exact = np.array([[linear_optimum(model, x[i], mask[i], norm) for mask in masks] for i in range(3)])
    assert np.array_equal(curve.capped.cpu(), np.isinf(exact))
    exact = np.minimum(exact, curve.cap.cpu().numpy()[:, None])
    np.testing.assert_allclose(curve.values.cpu(), exact, rtol=1.5e-3)
    np.testing.assert_allclose(
        curve.auc.cpu(), 5 * (exact.sum(1) - (exact[:, 0] + exact[:, -1]) / 2), rtol=1.5e-3
    )
    assert curve.higher_is_better == (criterion == "sufficiency") and curve.settings.norm == norm


@pytest.mark.parametrize("bounds", [(0, 1), None])
@pytest.mark.parametrize(("criterion", "sign"), [("necessity", -1), ("sufficiency", 1)])
def test_curves_are_monotone_even_under_a_loose_solver(device, criterion, sign, bounds):
    x, scores = case(device, rows=8, n=24)
    curve = fr.evaluate(
        fr.Classifier(mlp().to(device), bounds=bounds), x, scores, criterion, solver=fr.Search(0.1)
    )
    assert (
        (sign * curve.values.diff() >= 0).all() and (curve.values > 0).all() and curve.values.isfinite().all()
    )


def test_a_failure_counts_as_the_largest_norm_that_the_box_allows(device):
    model, (x, scores) = linear(40, 2).to(device), case(device)
    model.bias.data[0] = 100
    curve = fr.evaluate(fr.Classifier(model, bounds=(0, 1)), x, scores, "necessity")
    assert curve.capped_share == 1
    torch.testing.assert_close(
        curve.values, x.maximum(1 - x).topk(18).values.norm(dim=1, keepdim=True).expand(-1, 9)
    )


def test_rankings_judged_together_share_witnesses(device):
    x, scores = case(device, rows=6, n=20)
    # The two rankings differ only in the order of their top 9, which is the last grid point.
    other = scores.where(~top(scores, 9), 100 - scores)
    classifier = fr.Classifier(mlp(20).to(device), bounds=(0, 1))
    first, second = evaluate_together(classifier, x, [scores, other], "necessity", solver=fr.Search(0.1))
    assert torch.equal(first.values[:, -1], second.values[:, -1]) and torch.equal(first.cap, second.cap)


def test_a_ranking_judged_apart_does_not_depend_on_its_company(device):
    x, scores = case(device, n=200)
    classifier, other = fr.Classifier(mlp(200).to(device), bounds=(0, 1)), scores + 0.01 * scores.flip(1)
    with open_problem(classifier, x) as problem:
        together = Judge().curves(problem, [other, scores], "sufficiency", apart=True)[1]
    torch.testing.assert_close(together.values, fr.evaluate(classifier, x, scores, "sufficiency").values)


@pytest.mark.parametrize("output", ["logit", "probability"])
@pytest.mark.parametrize("criterion", ["insertion", "deletion"])
def test_removal_curves_match_a_plain_loop(device, criterion, output):
    model, (x, scores) = mlp(40).to(device), case(device)
    curve = fr.evaluate(
        fr.Classifier(model, bounds=(0, 1)), x, scores, criterion, reference=0.25, output=output, chunk_size=4
    )
    label = model(x).argmax(1, keepdim=True)
    for point in range(9):
        logits = model(x.where(top(scores, 2 * point + 2) == (criterion == "insertion"), 0.25))
        expected = (logits if output == "logit" else logits.softmax(1)).gather(1, label)[:, 0]
        torch.testing.assert_close(curve.values[:, point], expected, atol=1e-4, rtol=1e-4)
    assert (curve.settings.reference, curve.settings.output) == ("0.25", output)


def test_the_default_reference_is_uniform_within_the_bounds(device):
    model, (x, scores) = linear(40, 3).to(device), case(device)
    classifier = fr.Classifier(model, bounds=(-1, 3))
    noisy = fr.evaluate(classifier, x, scores, "deletion", draws=1000)
    middle = fr.evaluate(classifier, x, scores, "deletion", reference=1.0)
    assert noisy.settings.reference == "uniform"
    torch.testing.assert_close(noisy.values, middle.values, atol=0.06, rtol=0)


def test_scores_are_ranked_as_given_and_pooling_is_explicit(device):
    model, (x, scores) = linear(40, 3).to(device), case(device)
    grouped = fr.Classifier(model, bounds=(0, 1), groups=torch.arange(40) // 2)

    def values(scores, **options):
        return fr.evaluate(grouped, x, scores, "deletion", **options).values

    with pytest.raises(ValueError, match="pool="):
        values(scores)
    pairs = scores.view(3, 20, 2)
    assert torch.equal(values(scores, pool="sum"), values(pairs.sum(2)))
    assert torch.equal(values(scores, pool="abs-max"), values(pairs.abs().amax(2)))
    assert not torch.equal(values(pairs.sum(2)), values(pairs.sum(2).abs()))
    assert fr.evaluate(grouped, x, scores, "deletion", pool="mean").settings.pool == "mean"


def test_ties_fall_in_an_order_of_each_inputs_own_whatever_its_place_or_device(device):
    def ranks(x, seed=5):
        space = fr.explain(fr.Classifier(linear(20, 3).to(x.device), bounds=(0, 1)), x, "grad").space
        return ranks_of(torch.zeros_like(space.x), space.counted, tie_seeds(space, seed)).cpu()

    x = torch.rand(2000, 20, generator=seeded(0))
    tied = ranks(x.to(device))
    assert torch.equal(tied[7:9], ranks(x[7:9])) and not torch.equal(tied[:9], ranks(x[:9], seed=6))
    places = torch.nn.functional.one_hot(tied).sum(0)
    assert stats.chisquare(places.flatten(), ddof=38).pvalue > 1e-3


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
def test_without_bounds_separate_calls_keep_the_order_of_epsilons_up_to_failure(device, criterion):
    values, x = [], torch.ones(1, 4, device=device)
    for weak in (0.5, 0.02, 1e-3, 1e-5, 0):
        weights = torch.tensor([1.0, weak, 0, 0], device=device)
        classifier = fr.Classifier(lambda x, w=weights: (x - 1) @ w + 1, bounds=None, threshold=0)
        scores = torch.tensor([[0.0, 3, 2, 1]]) * (1 if criterion == "necessity" else -1)
        curve = fr.evaluate(classifier, x, scores, criterion, fractions=(0.25, 0.5))
        assert curve.capped.all() == (weak == 0) and (curve.values <= curve.cap).all()
        values.append(float(curve.values[0, 0]))
    assert values[:2] == pytest.approx([2, 50], rel=2e-3) and values == sorted(set(values))


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
def test_a_curves_witnesses_flip_within_their_masks_at_its_values(device, criterion):
    model, (x, scores) = mlp(40).to(device), case(device)
    rankings = [scores, scores + scores.flip(1)]
    curves = evaluate_together(fr.Classifier(model, bounds=(0, 1)), x, rankings, criterion, witnesses=True)
    for ranking, curve in zip(rankings, curves, strict=True):
        change, solved = curve.witnesses - x[:, None], ~curve.capped
        free = torch.stack([top(ranking, count) for count in range(2, 20, 2)], 1) == (
            criterion == "necessity"
        )
        assert not change[~free].any() and not change[curve.capped].any() and solved.any()
        assert (model(curve.witnesses.flatten(0, 1)).argmax(1).view(3, 9) != model(x).argmax(1)[:, None])[
            solved
        ].all()
        torch.testing.assert_close(change.norm(dim=2)[solved], curve.values[solved])


def test_an_explanation_is_judged_for_what_it_was_made_for(device):
    model, x = linear(40, 3).to(device), case(device)[0]
    classifier, contrast = fr.Classifier(model, bounds=(0, 1)), (model(x).argmax(1) + 1) % 3
    question = {"criterion": "sufficiency", "norm": 1, "contrast": contrast}
    made = fr.explain(classifier, x, budget=100, **question)
    assert torch.equal(
        *(
            one.values
            for one in (fr.evaluate(classifier, x, made), fr.evaluate(classifier, x, made.scores, **question))
        )
    )
    for inputs, more, cause in (
        (x.flip(0), {}, "input 0 is not the input that was explained"),
        (x[:2], {}, "one for each of 2 inputs|of 3 inputs"),
        (x, {"contrast": (contrast + 1) % 3}, "another contrast"),
    ):
        with pytest.raises(ValueError, match=cause):
            fr.evaluate(classifier, inputs, made, "deletion", **more)
    with pytest.raises(ValueError, match="another prediction"):
        fr.evaluate(fr.Classifier(lambda x: -model(x), bounds=(0, 1)), x, made, "deletion")


@pytest.mark.parametrize(
    ("criterion", "argument"),
    [
        ("necessity", {"reference": 0}),
        ("sufficiency", {"draws": 4}),
        ("deletion", {"norm": 1}),
        ("insertion", {"solver": fr.Search()}),
    ],
)
def test_an_argument_that_the_criterion_does_not_read_is_refused(criterion, argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))} is for"):
        fr.evaluate(fr.Classifier(linear(40, 3), bounds=(0, 1)), *case("cpu"), criterion, **argument)


def test_each_input_has_its_own_grid(device):
    model, (x, scores) = linear(40, 3).to(device), case(device, rows=2)
    frozen = torch.arange(40) >= torch.tensor([[3], [40]])
    curve = fr.evaluate(fr.Classifier(model, bounds=None), fr.Batch(x, frozen=frozen), scores, "necessity")
    assert curve.counts.tolist() == [[1] * 9, list(range(2, 20, 2))]
    mask = top(scores[0].masked_fill(frozen[0].to(device), -math.inf), 1)
    exact = linear_optimum(model, x[0], mask, 2, (-math.inf, math.inf))
    assert curve.values[0].tolist() == pytest.approx([exact] * 9, rel=1e-3)


def test_a_curve_plots_its_mean(device):
    pytest.importorskip("matplotlib")
    x, scores = case(device)
    curve = fr.evaluate(fr.Classifier(linear(40, 3).to(device), bounds=(0, 1)), x, scores, "insertion")
    (line,) = curve.plot(label="$mine$").axes[0].lines
    np.testing.assert_allclose(line.get_xydata().T, [PERCENTS, curve.values.mean(0).cpu()], rtol=1e-5)


def test_a_wholly_frozen_input_is_refused_rather_than_given_a_perfect_score():
    x, scores = case("cpu", rows=2)
    batch = fr.Batch(x, frozen=torch.tensor([[False], [True]]))
    with pytest.raises(ValueError, match="input 1 is wholly frozen"):
        fr.evaluate(fr.Classifier(linear(40, 3), bounds=(0, 1)), batch, scores)


@pytest.mark.long
def test_the_judge_spends_most_on_the_ranking_that_blocks_flips_and_matches_a_search_of_every_mask(device):
    classifier, x = fr.Classifier(assets.network().to(device), bounds=(0, 1)), assets.digits(2)[0].to(device)
    blocking, spent = fr.explain(classifier, x, criterion="sufficiency", budget=600), []
    for explanation in (fr.explain(classifier, x, "random"), blocking):
        curve = fr.evaluate(classifier, x, explanation, "sufficiency")
        masks = explanation.ranks().flatten(1)[:, None] >= curve.counts[..., None]
        each = fr.robustness(classifier, x, masks.view(2, 9, 1, 28, 28), solver=fr.Search(3)).epsilon
        # Point by point: either search can miss a rare basin at the last, which would dominate a sum.
        assert (curve.values / each.minimum(curve.cap[:, None])).mean() <= 1.02
        spent.append(curve.gradients.float().mean())
    assert spent[0] < 700 and spent[1] > 2 * spent[0]


def test_a_hard_curve_with_one_basin_gets_only_the_first_wave():
    weights = torch.logspace(0, -3, 400, dtype=torch.float64)

    def model(x):
        return torch.stack([torch.zeros_like(x[:, 0]), (x @ weights - 1).tanh()], 1)

    x = torch.zeros(1, 400, dtype=torch.float64)
    curve = fr.evaluate(fr.Classifier(model, bounds=None), x, weights[None], "sufficiency")
    exact = torch.stack([1 / weights[count:].norm() for count in curve.counts[0]])
    assert torch.allclose(curve.values[0], exact, rtol=3e-3)
    assert curve.gradients < 900  # Both waves take over 1,500.


def photo_sized(scores):
    """A classifier of one unbounded input that counts as a large image, from `scores` of its flat rows."""
    x = torch.zeros(1, 3, 96, 96, dtype=torch.float64)
    return fr.Classifier(lambda x: scores(x.flatten(1)), bounds=None), x


def exact_norms(weights, scores, curve):
    order = scores.argsort(descending=True)
    tops = [(order[:count], order[count:])[curve.criterion == "sufficiency"] for count in curve.counts[0]]
    return torch.stack([1 / weights[..., free].norm(dim=-1).max() for free in tops])


@pytest.mark.parametrize("criterion", ["necessity", "sufficiency"])
def test_a_photo_with_a_flat_boundary_is_judged_exactly_with_hardly_a_gradient_beyond_its_nearest_flip(
    criterion,
):
    weights = torch.randn(3 * 96 * 96, generator=seeded(0), dtype=torch.float64)
    classifier, x = photo_sized(lambda x: torch.stack([0 * x[:, 0], (x @ weights - 1).tanh()], 1))
    curve = fr.evaluate(classifier, x, weights.abs().view_as(x), criterion, witnesses=True)
    assert torch.allclose(curve.values[0], exact_norms(weights, weights.abs(), curve), rtol=3e-3)
    assert (classifier.model(curve.witnesses[0]).argmax(1) == 1).all()
    nearest = fr.robustness(classifier, x, solver=fr.Search(3)).gradients
    assert curve.gradients < nearest + 60  # A descent for every mask takes 117.


@pytest.mark.parametrize("curved", [False, True])
def test_a_ranking_that_blocks_only_the_nearest_class_of_a_photo_is_not_flattered(curved):
    weights = torch.randn(5, 3 * 96 * 96, generator=seeded(1), dtype=torch.float64)
    weights[0] *= 1.2

    def scores(x):
        rivals = x @ weights.T - 1
        return torch.cat([0 * x[:, :1], rivals.tanh() if curved else rivals], 1)

    classifier, x = photo_sized(scores)
    curve = fr.evaluate(classifier, x, weights[0].abs().view_as(x), "sufficiency")
    assert torch.allclose(curve.values[0], exact_norms(weights, weights[0].abs(), curve), rtol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_a_photo_whose_walk_drifts_far_is_searched_until_an_unlikely_class_shows(seed):
    """The first rival is the nearest, the second overtakes it in the narrowest mask, and the last is best."""
    weights = torch.randn(10, 3 * 96 * 96, generator=seeded(seed), dtype=torch.float64)
    place, gaps = torch.arange(weights.shape[1]), torch.linspace(1, 1.2, 10, dtype=torch.float64)
    top = place < len(place) // 20
    weights[1] += top * (3 * weights[1] + weights[0])
    weights[0] *= torch.where(top, 0.05, 3)
    weights[-1] *= 200 * top
    gaps[-1] = 30
    classifier, x = photo_sized(lambda x: torch.cat([0 * x[:, :1], (x @ weights.T - gaps).asinh()], 1))
    curve = fr.evaluate(classifier, x, -place.view_as(x), "necessity")
    assert torch.allclose(curve.values[0], exact_norms(weights / gaps[:, None], -place, curve), rtol=0.01)


@pytest.mark.parametrize("bend", [-0.1, 0.1])
def test_a_photo_whose_boundary_curves_is_not_left_at_a_stretched_optimum(bend):
    """The boundary is w.x + bend |x|^2 = 1, so the optimum lies along the free part of w."""
    weights = torch.randn(3 * 96 * 96, generator=seeded(2), dtype=torch.float64)
    weights *= 2 / weights.norm()
    classifier, x = photo_sized(
        lambda x: torch.stack([0 * x[:, 0], x @ weights + bend * x.square().sum(1) - 1], 1)
    )
    curve = fr.evaluate(classifier, x, weights.abs().view_as(x), "necessity")
    slope = 1 / exact_norms(weights, weights.abs(), curve)
    assert torch.allclose(curve.values[0], 2 / (slope + (slope**2 + 4 * bend).sqrt()), rtol=6e-3)
