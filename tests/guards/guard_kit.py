"""Small models, and every public call reduced to one tensor per input."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr

SHAPE = (2, 4, 4)
QUICK = fr.Search(effort=0.25)
GRID = (0.25, 0.75)


def seeded(build, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return build()


def inputs(count=3, shape=SHAPE, seed=3):
    return 0.2 + 0.6 * torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))


def affine(classes=3):
    layer = nn.Linear(math.prod(SHAPE), classes)
    with torch.no_grad():
        layer.weight.mul_(8)
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
    return layer


def linear(classes=3):
    return seeded(lambda: nn.Sequential(nn.Flatten(), affine(classes))).eval()


def convnet():
    """In train mode, with dropout and running statistics."""

    def build():
        head = nn.Linear(64, 3)
        head.weight.data.mul_(10)
        return nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.5), nn.Flatten(), head
        )

    return seeded(build)


def exact_epsilon(model, x):
    """The L2 distance to the nearest boundary of `linear()`, without bounds, in float64."""
    weight, bias = model[1].weight.detach().double(), model[1].bias.detach().double()
    logits = x.flatten(1).double() @ weight.T + bias
    top, label = logits.max(1)
    distance = (top[:, None] - logits) / (weight[label, None] - weight).norm(dim=2)
    return distance.nan_to_num(math.inf).amin(1)


def close(actual, expected, rtol=1e-3):
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=rtol, atol=0)


def true_float32():
    """The precision at which witnesses hold. Torch's default on a GPU rounds convolutions to TF32."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def assert_flips(model, x, bounds=(0, 1), **options):
    """Every input gets a witness, which the caller's own model confirms."""
    found = fr.robustness(fr.Classifier(model, bounds=bounds), x, solver=QUICK, **options)
    assert found.solved.all(), found
    if isinstance(model, nn.Module) and not isinstance(model, torch.fx.GraphModule):
        model.eval()
    with torch.no_grad(), true_float32():
        before, after = (model(one.clone()) for one in (x, found.adversarial))
    before, after = (getattr(one, "logits", one).reshape(len(x), -1).argmax(1) for one in (before, after))
    assert torch.equal(before, found.label) and (after != before).all()
    return found


def state_of(model, x):
    tensors = [*model.parameters(), *model.buffers(), x]
    backends = torch.backends
    return {
        "modules": [
            (one.training, sorted(vars(one)), list(one._forward_hooks), list(one._forward_pre_hooks))
            for one in model.modules()
        ],
        "tensors": [
            (id(one), one.tolist(), one.stride(), one.requires_grad, one._version, str(one.grad))
            for one in tensors
        ],
        "global hooks": len(nn.modules.module._global_forward_pre_hooks),
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1:3][1], random.getstate()),
        "flags": (
            backends.cudnn.enabled,
            backends.cudnn.benchmark,
            backends.cudnn.allow_tf32,
            backends.cuda.matmul.allow_tf32,
            torch.is_grad_enabled(),
            torch.get_num_threads(),
        ),
    }


def _evaluate(criterion, **judge):
    def call(clf, x, **options):
        shape = tuple((x.x if isinstance(x, fr.Batch) else x).shape)
        scores = torch.arange(math.prod(shape[1:])).view(shape[1:]).expand(shape)
        return fr.evaluate(clf, x, scores, criterion, fractions=GRID, **judge, **options).values

    return call


def _one_element(clf, x, **options):
    """Its search begins with forward passes along rays."""
    free = (torch.arange(math.prod(SHAPE)) == 1).view(SHAPE)
    return fr.robustness(clf, x, free, solver=QUICK, **options).epsilon.clamp(max=1)


def _explain(method, **own):
    return lambda clf, x, **options: fr.explain(clf, x, method, **own, **options).scores


CALLS = {
    "robustness": lambda clf, x, **options: fr.robustness(clf, x, solver=QUICK, **options).epsilon,
    "one element": _one_element,
    **{name: _evaluate(name, solver=QUICK) for name in ("necessity", "sufficiency")},
    **{name: _evaluate(name) for name in ("insertion", "deletion")},
    "greedy-as": _explain("greedy-as", budget=100, rounds=2),
    "regression": _explain("greedy-as", estimator="regression", subsets=8, rounds=1),
    "greedy": _explain("greedy", criterion="sufficiency", rounds=1),
    "grad": _explain("grad"),
    "ig": _explain("ig", samples=4),
    "eg": _explain("eg", samples=4, background=inputs(4, seed=9)),
    "shap": _explain("shap", samples=80),
    "loo": _explain("loo"),
    "bbmp": _explain("bbmp", samples=4),
    "cfx": _explain("cfx"),
    "anchor": _explain("anchor", samples=200),
}


def over(*names):
    return pytest.mark.parametrize("call", [CALLS[name] for name in names], ids=names)


every_call = over(*CALLS)
main_calls = over("robustness", "sufficiency", "deletion", "greedy-as")
