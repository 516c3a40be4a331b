"""Other people's methods and maps answer the question that fastrob's own do."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastrob as fr

attr = pytest.importorskip("captum.attr")
X = torch.rand(4, 3, 8, 12, generator=torch.Generator().manual_seed(0))


def network(seed=0):
    """Sure of class 0, whatever the input."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(96, 3)).eval()
    model[3].bias.data[0] = 20
    return model


def images(model, **options):
    return fr.image_classifier(model, mean=(0.5,) * 3, std=(0.2,) * 3, **options)


def saliency(model, x, target):
    return torch.autograd.grad(model(x.requires_grad_()).gather(1, target[:, None]).sum(), x)[0].abs()


@pytest.mark.parametrize("contrast", [None, [1, 2, 2, 1]])
def test_every_form_of_a_method_gives_the_built_in_scores(contrast, device):
    clf = images(network().to(device))
    forms = [
        ("ig", attr.IntegratedGradients, None),
        ("ig", attr.IntegratedGradients(clf.model), None),
        ("ig", attr.IntegratedGradients(functools.partial(clf.model)), None),
        ("grad", attr.NoiseTunnel(attr.Saliency(clf.model)), {"stdevs": 0.0, "nt_samples": 2}),
        ("grad", saliency, None),
    ]
    for name, method, options in forms:
        found = fr.explain(clf, X, method, options=options, pool="sum", contrast=contrast)
        wanted = fr.explain(clf, X, name, contrast=contrast)
        torch.testing.assert_close(found.scores.float(), wanted.scores, atol=1e-5, rtol=1e-3)


def test_a_method_that_draws_at_random_follows_the_seed():
    clf, state = images(network()), torch.get_rng_state()
    first, again, other = (fr.explain(clf, X, lambda x: torch.rand(len(x), 8, 12), seed=s) for s in (1, 1, 2))
    assert first.scores.equal(again.scores) and not first.scores.equal(other.scores)
    assert torch.get_rng_state().equal(state)


def test_another_network_is_refused_though_both_are_confident():
    clf = images(network())
    for function in (images(network(seed=1)).model, clf.network):
        assert (function(X).softmax(1) - clf.model(X).softmax(1)).abs().max() < 1e-6
        with pytest.raises(ValueError, match="outputs are not the classifier's"):
            fr.explain(clf, X, attr.Saliency(function), pool="sum")
    for function in (copy.deepcopy(clf.model), nn.Sequential(clf.model, nn.Softmax(1))):
        assert fr.explain(clf, X, attr.Saliency(function), pool="sum").scores.any()


def test_options_that_nothing_reads_are_refused():
    with pytest.raises(ValueError, match="a function takes no samples"):
        fr.explain(images(network()), X, saliency, samples=3)
    with pytest.raises(ValueError, match="options is for Captum"):
        fr.explain(images(network()), X, "ig", options={"samples": 3})


@pytest.mark.parametrize("patch", [None, 4])
def test_maps_are_taken_as_people_have_them(patch):
    clf, coarse = images(network(), patch=patch), torch.rand(4, 1, 4, 6, dtype=torch.float64)
    large = attr.LayerAttribution.interpolate(coarse, (8, 12), "bilinear")
    wanted = functional.avg_pool2d(large, patch or 1)[:, 0]
    for maps in (coarse, coarse[:, 0], large, large[:, 0], wanted[:, None]):
        torch.testing.assert_close(fr.explain(clf, X, lambda x, maps=maps: maps[: len(x)]).scores, wanted)
    assert fr.evaluate(clf, X, large, "deletion").auc.equal(fr.evaluate(clf, X, wanted, "deletion").auc)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((4, 3, 8, 12, 3), "last axis of 3 as if for each class"),
        ((4, 8, 12, 5), "last axis of 5 as if for each class"),
        ((4, 8, 12, 3), "channels last"),
        ((4, 12, 8), "in the image's proportions"),
        ((4, 8, 2), "in the image's proportions"),
    ],
)
def test_scores_that_are_no_map_say_what_is_wrong(shape, message):
    with pytest.raises(ValueError, match=message):
        fr.evaluate(images(network()), X, torch.rand(shape), "deletion")
