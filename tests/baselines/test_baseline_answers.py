"""Each baseline against an answer that is known in closed form, or worked out without fastrob."""

import itertools
import math

import pytest
import torch
from torch import nn

import fastrob as fr

WEIGHT = torch.tensor([[3, -2, 0.5, 1, 0, 4], [1, 1, -1, 2, 0, -3], [0, 2, 1, -1, 0, 1]], dtype=torch.float64)
X = torch.tensor([[0.9, 0.2, 0.6, 0.4, 0.3, 0.8], [0.7, 0.1, 0.0, 0.9, 0.5, 0.6]], dtype=torch.float64)
REFERENCE = torch.tensor([0.1, 0.5, 0.3, 0.2, 0.9, 0.4], dtype=torch.float64)
GROUPS = torch.tensor([0, 0, 1, 2, 2, 1])


def linear(device="cpu", bounds=(0, 1), **space):
    weight = WEIGHT.to(device)
    return fr.Classifier(lambda x: x @ weight.T, bounds=bounds, **space)


def against_zero(score, bounds=(0, 1), **space):
    return fr.Classifier(lambda x: torch.stack([score(x), 0 * x[:, 0]], 1), bounds=bounds, **space)


def smooth_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).double().requires_grad_(False)


def test_grad_is_the_size_of_the_weights_per_unit_of_scale(device):
    scale = torch.arange(1.0, 7.0)
    scores = fr.explain(linear(device, scale=scale), X.to(device), "grad", contrast=1).scores
    torch.testing.assert_close(scores.cpu(), ((WEIGHT[0] - WEIGHT[1]).abs() * scale).expand(2, -1))


@pytest.mark.parametrize("contrast", [None, 2])
@pytest.mark.parametrize("method", ["ig", "eg", "loo", "shap"])
def test_a_linear_model_gives_weight_times_the_way_from_the_reference(device, method, contrast):
    frozen = torch.arange(6) == 1
    given = {"background": REFERENCE[None]} if method == "eg" else {"reference": REFERENCE}
    classifier = linear(device, groups=GROUPS, frozen=frozen)
    scores = fr.explain(classifier, X.to(device), method, contrast=contrast, **given).scores
    elements = (WEIGHT[0] - (0 if contrast is None else WEIGHT[contrast])) * (X - REFERENCE) * ~frozen
    expected = X.new_zeros(2, 3).index_add(1, GROUPS, elements)
    torch.testing.assert_close(scores.cpu(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["ig", "loo", "shap"])
def test_the_default_reference_is_zero_or_the_nearest_bound(method):
    for bounds, reference in [(None, 0), ((-5, 5), 0), ((1, 2), 1)]:
        scores = fr.explain(linear(bounds=bounds), X + 1, method).scores
        torch.testing.assert_close(scores, WEIGHT[0] * (X + 1 - reference), atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["ig", "shap"])
def test_scores_add_up_to_the_rise_from_the_reference(method):
    model = smooth_network()
    found = fr.explain(fr.Classifier(model, bounds=(0, 1)), X, method, reference=REFERENCE)
    rise = (model(X) - model(REFERENCE)).gather(1, found.label[:, None])[:, 0]
    torch.testing.assert_close(found.scores.sum(1), rise, atol=1e-5, rtol=0)


def test_eg_converges_to_the_mean_over_the_background():
    background = torch.rand(50, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    classifier = against_zero(lambda x: x.square().sum(1))
    scores = fr.explain(classifier, X, "eg", background=background, samples=20_000).scores
    torch.testing.assert_close(scores, X.square() - background.square().mean(0), atol=0.015, rtol=0)


def test_eg_repeats_a_shorter_text_without_its_padding():
    words = torch.tensor([[[9.0, 9], [1, 2], [3, 4], [9, 9]]])
    background = fr.Batch(words, frozen=(words == 9))
    classifier = fr.Classifier(lambda x: torch.stack([x.sum((1, 2)), -x.sum((1, 2))], 1), bounds=None)
    scores = fr.explain(classifier, torch.full((1, 5, 2), 10.0), "eg", background=background).scores
    torch.testing.assert_close(scores, 10 - words[:, [1, 2, 1, 2, 1]])


def shapley_values(score, x):
    values = torch.zeros_like(x)
    for flags in itertools.product([0, 1], repeat=len(x)):
        kept = torch.tensor(flags).to(x)
        for i in (kept == 0).nonzero()[:, 0]:
            more = kept.index_fill(0, i, 1)
            gain = score((x * more)[None]) - score((x * kept)[None])
            values[i] += gain[0] / (len(x) * math.comb(len(x) - 1, sum(flags)))
    return values


def pairs(x):
    return 1 + x[:, 0] * x[:, 1] - 2 * x[:, 2] * x[:, 3] + x[:, 4] + 3 * x[:, 0] * x[:, 5]


def triples(x):
    return 1 + 5 * x[:, [0, 3, 5]].prod(1) + x[:, 1:4].amax(1)


@pytest.mark.parametrize(("score", "samples", "error"), [(pairs, 2, 1e-5), (triples, 4000, 0.02)])
def test_shap_gives_the_exact_shapley_values(score, samples, error):
    scores = fr.explain(against_zero(score), X, "shap", samples=samples).scores
    torch.testing.assert_close(scores, torch.stack([shapley_values(score, x) for x in X]), atol=error, rtol=0)


def test_loo_is_the_fall_from_removing_each_feature():
    model = smooth_network()
    found = fr.explain(fr.Classifier(model, bounds=(0, 1)), X, "loo", reference=REFERENCE)
    for x, label, scores in zip(X, found.label, found.scores, strict=True):
        falls = model(x)[label] - model(REFERENCE.where(torch.eye(6, dtype=torch.bool), x))[:, label]
        torch.testing.assert_close(scores, falls, atol=1e-6, rtol=0)


def test_a_large_constant_in_the_logits_does_not_swamp_loo():
    scores = fr.explain(against_zero(lambda x: 1e9 + x @ WEIGHT[0]), X, "loo").scores
    torch.testing.assert_close(scores, WEIGHT[0] * X, atol=1e-5, rtol=0)


def test_cfx_is_the_size_of_the_projection_onto_the_boundary(device):
    weight = WEIGHT[0].to(device)
    classifier = against_zero(lambda x: x @ weight, bounds=None, groups=GROUPS)
    change = (X @ WEIGHT[0])[:, None] * WEIGHT[0] / WEIGHT[0].square().sum()
    expected = X.new_zeros(2, 3).index_add(1, GROUPS, change.square()).sqrt()
    scores = fr.explain(classifier, X.to(device), "cfx").scores
    torch.testing.assert_close(scores.cpu(), expected, rtol=0.02, atol=1e-3)


def test_cfx_warns_where_nothing_flips():
    with pytest.warns(UserWarning, match="no counterfactual for 2 of 2"):
        assert not fr.explain(against_zero(lambda x: 100 + x.sum(1)), X, "cfx").scores.any()


@pytest.mark.parametrize("side", [12, 56])
def test_bbmp_marks_the_patch_that_holds_the_class(device, side):
    patch = torch.zeros(1, side, side, dtype=torch.bool, device=device)
    patch[:, side // 4 : side // 2, side // 2 : 3 * side // 4] = True
    classifier = fr.Classifier(
        lambda x: torch.stack([30 * x[:, patch].mean(1), 3 + 0 * x[:, 0, 0, 0]], 1), bounds=(0, 1)
    )
    x = torch.ones(1, 1, side, side, device=device)
    scores = fr.explain(classifier, x, "bbmp", reference="zero", samples=60).scores[0]
    # A smooth mask rounds the patch's corners.
    assert patch.flatten()[scores.flatten().topk(int(patch.sum())).indices].float().mean() > 0.95


def test_bbmp_marks_what_favours_the_class_over_the_contrast():
    classifier = fr.Classifier(
        lambda x: torch.stack([10 + 0 * x[:, 0], 12 - 9 * x[:, 1], 12 - 9 * x[:, 4]], 1), bounds=(0, 1)
    )
    found = fr.explain(classifier, torch.ones(2, 6), "bbmp", reference=0, contrast=[1, 2], samples=60)
    assert found.top(1) == [[1], [4]]


def test_anchor_is_the_features_that_the_rule_needs(device):
    classifier = against_zero(lambda x: x[:, [1, 4]].amin(1) - 0.5)
    scores = fr.explain(classifier, torch.ones(1, 8, device=device), "anchor").scores[0]
    assert (scores > 1).nonzero()[:, 0].tolist() == [1, 4]


def test_anchor_needs_only_one_of_two_features_that_each_suffice():
    classifier = against_zero(lambda x: x[:, [2, 5]].amax(1) - 0.5)
    scores = fr.explain(classifier, torch.ones(1, 8), "anchor", background=torch.zeros(3, 8)).scores[0]
    assert (scores > 1).nonzero()[:, 0].tolist() in ([2], [5])


def test_anchor_with_a_contrast_holds_against_that_class_alone():
    classifier = fr.Classifier(
        lambda x: torch.stack([0 * x[:, 0], 0.5 - x[:, 1], 0.5 - x[:, 4]], 1), bounds=(0, 1)
    )
    scores = fr.explain(classifier, torch.ones(2, 6), "anchor", contrast=[1, 2]).scores
    assert (scores > 1).nonzero().tolist() == [[0, 1], [1, 4]]


def test_random_is_uniform_and_differs_between_inputs_and_seeds():
    x = torch.rand(3000, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    scores, others = (fr.explain(linear(), x, "random", seed=seed).scores for seed in (0, 1))
    assert (scores.argmax(1).bincount() / len(x) - 1 / 6).abs().max() < 0.03
    assert (scores.argmax(1) == others.argmax(1)).float().mean() < 0.2


@pytest.mark.parametrize(("method", "name"), [("ig", "IntegratedGradients"), ("loo", "FeatureAblation")])
def test_captum_gives_the_same_scores(device, method, name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3))
    x, start = torch.rand(2, 4, 6)
    expected = getattr(pytest.importorskip("captum.attr"), name)(model).attribute(
        x, start, model(x).argmax(1)
    )
    found = fr.explain(fr.Classifier(model.to(device), bounds=(0, 1)), x, method, reference=start)
    torch.testing.assert_close(found.scores.cpu(), expected.float(), rtol=1e-4, atol=1e-6)
