"""The baselines that draw maps, against their papers' formulas written out in plain torch and NumPy."""

import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn
from torch.nn import functional

import fastrob as fr

pytest.importorskip("captum")
X = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def convolutional():
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 6, 3, 2, 1), nn.ReLU(True), nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU(True)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(128, 3)).eval()


def pixels(model):
    return fr.image_classifier(model, mean=(0, 0, 0), std=(1, 1, 1))


def cam(model, layer, as_maps, weights):
    kept = []
    with layer.register_forward_hook(lambda module, args, output: kept.append(output) or output.clone()):
        output = model(X)
    (gradient,) = torch.autograd.grad(getattr(output, "logits", output), kept[0], weights)
    coarse = (as_maps(gradient).mean((2, 3), keepdim=True) * as_maps(kept[0])).sum(1, keepdim=True).relu()
    assert coarse.any()
    return functional.interpolate(coarse, 16, mode="bilinear")[:, 0].detach()


def test_gradcam_of_a_convolutional_network(device):
    model = convolutional()
    label = model(X).argmax(1)
    own, other = functional.one_hot(label, 3).float(), functional.one_hot((label + 1) % 3, 3).float()
    cases = [
        ({}, cam(model, model[3], torch.clone, own)),
        ({"layer": "0"}, cam(model, model[0], torch.clone, own)),
        ({"layer": model[1], "contrast": (label + 1) % 3}, cam(model, model[1], torch.clone, own - other)),
    ]
    for options, wanted in cases:
        found = fr.explain(pixels(model.to(device)), X, "gradcam", **options)
        torch.testing.assert_close(found.scores.cpu(), wanted, atol=1e-6, rtol=1e-3)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("pool", ["token", "avg"])
def test_gradcam_of_a_transformer_takes_the_last_patch_tokens_that_matter(pool):
    torch.manual_seed(0)
    vit = pytest.importorskip("timm.models.vision_transformer").VisionTransformer
    model = vit(16, 4, num_classes=3, embed_dim=12, depth=2, num_heads=2, global_pool=pool).eval()
    layer = model.blocks[-1].norm1 if pool == "token" else model.blocks[-1].norm2
    own = functional.one_hot(model(X).argmax(1), 3).float()
    wanted = cam(model, layer, lambda tokens: tokens[:, 1:].mT.reshape(2, 12, 4, 4), own)
    found = fr.explain(pixels(model), X, "gradcam").scores
    torch.testing.assert_close(found / wanted.max(), wanted / wanted.max(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (convolutional(), {"layer": "22"}, "no layer '22'; try '2'"),
        (convolutional(), {"layer": "5"}, "Linear that gives no feature map"),
        (convolutional(), {"layer": nn.ReLU()}, "ReLU that gives no feature map"),
        (nn.Sequential(nn.Flatten(), nn.Linear(768, 2)), {}, "found no layer"),
    ],
)
def test_gradcam_refuses_a_layer_that_it_cannot_use(model, options, message):
    with pytest.raises(ValueError, match=message):
        fr.explain(pixels(model), X, "gradcam", **options)


def test_smoothgrad_is_the_mean_of_a_folded_normal_for_a_quadratic():
    x = torch.tensor([[0.0, 0.2, 1.0]])
    classifier = fr.Classifier(lambda x: torch.stack([x.square().sum(1) / 2, 0 * x[:, 0]], 1), bounds=(0, 2))
    wanted = np.abs(x.numpy() + 0.3 * np.random.default_rng(0).normal(size=(10**5, 3))).mean(0)
    assert fr.explain(classifier, x, "smoothgrad", samples=3000).scores[0] == pytest.approx(wanted, abs=0.02)


def test_occlusion_is_the_mean_fall_over_the_windows():
    model, falls, covers = convolutional(), torch.zeros(16, 16), torch.zeros(16, 16)
    clean = model(X[:1])[0].detach()
    for top, left in itertools.product(range(0, 13, 2), repeat=2):
        hidden = X[:1].clone()
        hidden[..., top : top + 4, left : left + 4] = 0
        falls[top : top + 4, left : left + 4] += (clean - model(hidden)[0].detach())[clean.argmax()]
        covers[top : top + 4, left : left + 4] += 1
    found = fr.explain(pixels(model), X[:1], "occlusion", window=4).scores[0]
    torch.testing.assert_close(found, falls / covers)


def bright_spot(x):
    return torch.stack(
        [
            x[:, :, 2:7, 9:14].mean((1, 2, 3)) - x[:, :, 10:, :4].mean((1, 2, 3)) / 2,
            -1 + 0 * x.sum((1, 2, 3)),
        ],
        1,
    )


def test_rise_agrees_with_its_authors_recipe():
    random, masks = np.random.default_rng(0), []
    for cells in random.random((3000, 4, 4)) < 0.5:
        top, left = random.integers(4, size=2)
        large = ndimage.zoom(cells.astype(float), 5, order=1, grid_mode=True, mode="nearest")
        masks.append(large[top : top + 16, left : left + 16])
    masks = torch.tensor(np.array(masks)).float()
    scores = bright_spot(X[:1] * masks[:, None])[:, 0]
    wanted = torch.tensordot(scores, masks, 1) / masks.sum(0) - scores.mean()
    found = fr.explain(fr.Classifier(bright_spot, bounds=(0, 1)), X[:1], "rise", window=4).scores[0]
    assert torch.equal(found[0], found[2])
    torch.testing.assert_close(found[0] / 2, wanted, atol=0.1 * float(wanted.max()), rtol=0)


def test_lime_finds_each_cells_share_of_an_additive_score():
    x = X[:1].clone().requires_grad_()
    shares = (torch.autograd.grad(bright_spot(x)[0, 0], x)[0] * X[:1]).sum(1)
    wanted = functional.avg_pool2d(shares, 4, divisor_override=1)[0]
    found = fr.explain(fr.Classifier(bright_spot, bounds=(0, 1)), X[:1], "lime", window=4).scores[0, 0]
    torch.testing.assert_close(found, wanted.kron(torch.ones(4, 4)), atol=0.005, rtol=0)


def test_lime_agrees_with_captums_on_the_same_masks():
    from captum._utils.models.linear_model import SkLearnRidge
    from captum.attr import Lime

    seen = []

    def model(x):
        seen.extend(x)
        return torch.stack([x.cumprod(1).sum(1) + x[:, 3:].amax(1), -1 + 0 * x[:, 0]], 1)

    def nearness(whole, masked, kept, **_):
        return torch.exp(-((1 - functional.cosine_similarity(whole, masked)) ** 2) / 0.25**2 / 2)

    x = torch.ones(1, 6)
    found = fr.explain(fr.Classifier(model, bounds=(0, 1)), x, "lime", samples=200).scores
    masks = iter(seen[-200:])
    peer = Lime(model, SkLearnRidge(alpha=1), nearness, lambda whole, **_: next(masks)[None].long())
    torch.testing.assert_close(found, peer.attribute(x, target=0, n_samples=200), atol=1e-4, rtol=0)
