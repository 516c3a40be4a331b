"""Tiny networks, and their exact optima by a route that shares nothing with the proofs."""

import itertools
import math

import numpy as np
import torch
from scipy.optimize import linprog, nnls
from torch import nn

from fastrob.proofs.prover import Prover
from fastrob.solver import open_problem

NORMS = [1, 2, math.inf]


def built(make, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return make().eval().requires_grad_(False)


def uniform(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def perceptron(*widths, seed=0):
    """Its biases are set so that, about the middle of [0, 1], every ReLU and every class is in play."""

    def make():
        pairs = ([nn.Linear(*pair), nn.ReLU()] for pair in itertools.pairwise(widths))
        return nn.Sequential(*itertools.chain(*pairs))[:-1]

    model, sample = built(make, seed), uniform(64, widths[0], seed=seed)
    for depth in range(0, len(model), 2):
        model[depth].weight *= 3
        model[depth].bias -= model[: depth + 1](sample).mean(0)
    return model


def enumerated_optimum(model, x, low, high, scale, norm, ways):
    """The least norm of (point - x) / scale within [low, high], over every pattern of ReLUs.

    Each of `ways` is (weights, limits): a flip is any point with weights @ logits <= limits.
    """
    x, low, high, scale = (one.double().numpy() for one in (x, low, high, scale))
    *hidden, head = [(one.weight.double().numpy(), one.bias.double().numpy()) for one in model[::2]]
    least = math.inf
    for pattern in itertools.product(*(itertools.product((0, 1), repeat=len(bias)) for _, bias in hidden)):
        slopes, value = np.diag(scale), x
        rows, limits = [np.eye(len(x)), -np.eye(len(x))], [(high - x) / scale, (x - low) / scale]
        for (weight, bias), on in zip(hidden, map(np.array, pattern), strict=True):
            slopes, value, sign = weight @ slopes, weight @ value + bias, 1 - 2 * on
            rows.append(sign[:, None] * slopes)
            limits.append(-sign * value)
            slopes, value = on[:, None] * slopes, on * value
        slopes, value = head[0] @ slopes, head[0] @ value + head[1]
        for weights, limit in ways:
            a, b = np.vstack([*rows, weights @ slopes]), np.hstack([*limits, limit - weights @ value])
            finite = np.isfinite(b)
            # L2 is quick, and no norm is below it by more than the root of the dimension.
            if (shortest := _least_l2(a[finite], b[finite])) / math.sqrt(len(x)) < least:
                least = min(least, shortest if norm == 2 else _least_linear(a[finite], b[finite], norm))
    return least


def ways_to_flip(logits, contrast=None):
    classes, label = np.eye(len(logits)), int(logits.argmax())
    if contrast is not None:
        return [(classes - classes[contrast], 0)]
    return [(classes[[label]] - classes[rival], 0) for rival in range(len(logits)) if rival != label]


def _least_l2(a, b):
    """Of u with a @ u <= b: least distance programming, from Lawson and Hanson, chapter 23."""
    system, target = -np.vstack([a.T, b]), np.eye(a.shape[1] + 1)[-1]
    residual = system @ nnls(system, target, maxiter=1000)[0] - target
    return math.inf if np.linalg.norm(residual) < 1e-6 else np.linalg.norm(residual[:-1] / residual[-1])


def _least_linear(a, b, norm):
    n = a.shape[1]
    sizes = np.eye(n) if norm == 1 else np.ones((n, 1))
    rows = np.block([[a, np.zeros((len(a), sizes.shape[1]))], [np.eye(n), -sizes], [-np.eye(n), -sizes]])
    found = linprog(
        np.r_[np.zeros(n), np.ones(sizes.shape[1])], rows, np.r_[b, np.zeros(2 * n)], bounds=(None, None)
    )
    return found.fun if found.success else math.inf


def is_ever_proved(classifier, x, free, radii, **question):
    """Whether any input is proved at its radius. `robustness` never tries a radius beyond its own witness."""
    with open_problem(classifier, x, **question) as problem:
        provers = [Prover(problem, row, mask.flatten()) for row, mask in enumerate(free)]
    return any(
        prover.attempt(radius, math.inf, quick).proved
        for prover, radius in zip(provers, radii.tolist(), strict=True)
        for quick in (True, False)
        if radius < math.inf
    )
