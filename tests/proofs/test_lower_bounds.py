import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import fastrob as fr
from benchmarks.exact import optimum
from fastrob.proofs import relaxation
from fastrob.proofs.prover import Prover
from fastrob.proofs.region import Region
from fastrob.solver import open_problem
from tests.proofs.proof_cases import (
    NORMS,
    built,
    enumerated_optimum,
    is_ever_proved,
    perceptron,
    uniform,
    ways_to_flip,
)

QUICK = fr.Search(0.1)
LONG = 600  # seconds, so that a busy machine changes no result


def certified(classifier, x, *mask, **options):
    return fr.robustness(classifier, x, *mask, certify=True, **{"time_limit": LONG} | options)


def assert_just_below(lower, exact, within=0.98):
    lower, exact = lower.cpu().double(), torch.as_tensor(exact, dtype=torch.float64)
    assert (lower <= exact).all() and (lower >= within * exact).all(), (lower, exact)


@pytest.mark.parametrize(("seed", "norm"), [*itertools.product(range(3), NORMS), (3, math.inf)])
def test_bounds_lie_just_below_the_optimum_of_every_pattern_of_relus(seed, norm):
    model, x, free = (
        perceptron(6, 3, 3, 3, seed=seed),
        uniform(2, 6, seed=seed),
        uniform(2, 3, seed=9 + seed) < 0.8,
    )
    groups, frozen, scale = (
        torch.arange(6) // 2,
        torch.arange(6) == seed,
        2 ** (4 * uniform(6, seed=seed) - 2),
    )
    bounds = [(0, 1), (-1, 2), (0, math.inf), (-math.inf, math.inf)][seed]
    contrast = model(x).argsort(1)[:, 1].tolist() if seed % 2 else [None, None]
    classifier = fr.Classifier(model, bounds=bounds, groups=groups, frozen=frozen, scale=scale)
    question = {"norm": norm, "contrast": contrast if seed % 2 else None}
    found = certified(classifier, x, free, **question)

    low, high = (x.where(~free[:, groups] | frozen, side) for side in bounds)
    ways = list(map(ways_to_flip, model(x), contrast))
    exact = torch.tensor(
        [enumerated_optimum(model, x[i], low[i], high[i], scale, norm, ways[i]) for i in (0, 1)]
    )
    assert (found.lower <= exact).all() and (found.lower <= found.epsilon).all()
    assert not is_ever_proved(classifier, x, free, exact, **question)
    decidable = exact.isfinite() | math.isfinite(bounds[1])
    assert_just_below(found.lower[decidable], exact[decidable])


def test_bounds_lie_just_below_the_milp_optimum(device):
    model, x, mask = perceptron(12, 6, 6, 3), uniform(1, 12), uniform(1, 12, seed=1) < 0.7
    norm = 1 if device.type == "cuda" else math.inf
    exact = optimum(model, x[0], mask[0], norm).epsilon
    classifier = fr.Classifier(model.to(device), bounds=(0, 1))
    found = certified(classifier, x.to(device), mask, norm=norm, solver=QUICK)
    assert found.lower.device == found.epsilon.device and found.lower.dtype == found.epsilon.dtype
    assert_just_below(found.lower, [exact])


@pytest.mark.parametrize("goal", ["threshold", "sigmoid", "softmax", "tolerance", "multi_label"])
def test_every_meaning_of_a_flip_is_certified(goal):
    outputs = 1 if goal in ("threshold", "sigmoid") else 2
    model, x, eye = perceptron(4, 4, outputs), uniform(1, 4, seed=3), np.eye(outputs)
    logits = model(x)[0].double().numpy()

    def crossing(level):
        return [
            (np.sign(logits - level)[j] * eye[[j]], np.sign(logits - level)[j] * level)
            for j in range(outputs)
        ]

    either_way = [(sign * eye[[j]], sign * logits[j] - 0.2) for j in range(outputs) for sign in (1, -1)]
    ending, options, ways = {
        "threshold": (nn.Identity(), {"threshold": 0.1}, crossing(0.1)),
        "sigmoid": (nn.Sigmoid(), {"threshold": 0.55}, crossing(math.log(0.55 / 0.45))),
        "softmax": (nn.Softmax(1), {}, ways_to_flip(logits)),
        "tolerance": (nn.Identity(), {"tolerance": 0.2}, either_way),
        "multi_label": (nn.Sigmoid(), {"multi_label": True}, crossing(0)),
    }[goal]
    found = certified(fr.Classifier(nn.Sequential(model, ending), bounds=(0, 1), **options), x, solver=QUICK)
    exact = enumerated_optimum(model, x[0], torch.zeros(4), torch.ones(4), torch.ones(4), 2, ways)
    assert math.isfinite(exact)
    assert_just_below(found.lower, [exact])


def test_each_input_has_its_own_arguments():
    x, offsets = torch.zeros(2, 2), torch.tensor([[1.0, 0], [3.0, 0]])
    found = certified(
        fr.Classifier(torch.add, bounds=None), fr.Batch(x, args=(offsets,)), norm=1, solver=QUICK
    )
    assert_just_below(found.lower, [1, 3])


def test_each_status_has_its_bound():
    weight = torch.tensor([[0.0, 0.0], [0.4, 2.0]])
    classifier = fr.Classifier(lambda x: x @ weight.T + torch.tensor([0.5, 0]), bounds=(0, 1))
    masks = torch.tensor([[[1, 0], [0, 1], [0, 0]]])
    found = certified(classifier, torch.zeros(2, 2), masks, contrast=[1, 0], solver=QUICK)
    assert found.status[0].tolist() == [fr.Status.CANNOT_FLIP, fr.Status.SOLVED, fr.Status.EMPTY_MASK]
    assert_just_below(found.lower, [[math.inf, 0.25, math.inf], [0, 0, 0]])
    assert (
        "cannot_flip=1" in repr(found)
        and fr.robustness(classifier, torch.zeros(1, 2), solver=QUICK).lower is None
    )


def test_features_that_the_model_ignores_cannot_flip_even_without_bounds():
    classifier = fr.Classifier(lambda x: x[:, :1].relu(), bounds=None, threshold=0.5)
    found = certified(classifier, torch.ones(1, 2), [False, True], solver=QUICK)
    assert found.status.tolist() == [fr.Status.CANNOT_FLIP]


def test_a_flip_that_the_search_misses_is_found_by_the_proof():
    # Flat everywhere, but for a narrow spike at (0.8, 0.8, 0.8, 0.8).
    def spike(x):
        return (1 - 40 * (x - 0.8).abs().sum(1, keepdim=True)).relu()

    classifier, x = fr.Classifier(spike, bounds=(0, 1), threshold=0.5), torch.full((1, 4), 0.1)
    assert fr.robustness(classifier, x, norm=math.inf).status.tolist() == [fr.Status.NOT_FOUND]
    found, exact = certified(classifier, x, norm=math.inf), 0.7 - 0.5 / 160
    assert_just_below(found.lower, [exact])
    assert spike(found.adversarial) > 0.5 and found.epsilon.item() == pytest.approx(exact, rel=0.01)


def test_the_models_own_rounding_is_allowed_for():
    # In float32 this sum moves in steps of 1/4096, and passes the threshold before x itself does.
    def coarse(x):
        return (x + 2048) - 2048

    x, flipped = torch.full((1, 1), 0.6), torch.full((1, 1), 0.70008)
    assert flipped < 0.70015 < coarse(flipped)
    with open_problem(fr.Classifier(coarse, bounds=(0, 1), threshold=0.70015), x) as problem:
        prover = Prover(problem, 0, torch.tensor([True]))
    assert prover.attempt(0.09, math.inf).proved and not prover.attempt(0.10008, math.inf).proved


def test_a_time_out_gives_the_bound_proved_so_far(monkeypatch):
    model, x, passes = perceptron(12, 6, 6, 3), uniform(1, 12), iter(range(10**9))
    classifier = fr.Classifier(model, bounds=(0, 1))
    monkeypatch.setattr(
        "fastrob.proofs.lower.time", clock := type("Clock", (), {"monotonic": passes.__next__})
    )
    monkeypatch.setattr(relaxation, "time", clock)
    none, some, full = (
        certified(classifier, x, time_limit=ticks, solver=QUICK).lower for ticks in (0, 30, 10**6)
    )
    assert 0 == none < some < full


@pytest.mark.parametrize("norm", NORMS)
def test_a_regions_bound_is_the_minimum_of_a_linear_function(norm):
    room, slopes = (
        uniform(2, 30).double() * (uniform(2, 30, seed=1) < 0.8),
        uniform(20, 30, seed=2).double() - 0.5,
    )
    region = Region.within(-room[0], room[1], norm, 0.8)
    bound, move = region.lowest(slopes * (slopes.abs() > 0.1))
    assert (move >= -room[0] - 1e-12).all() and (move <= room[1] + 1e-12).all()
    assert (move.norm(norm, 1) <= 0.8 + 1e-9).all()
    # A dual value that a feasible point attains is the minimum.
    torch.testing.assert_close(bound, (slopes * (slopes.abs() > 0.1) * move).sum(1))


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"time_limit": 1}, "pass certify=True"),
        *(({"certify": True, "time_limit": bad}, "number of seconds") for bad in (-1, math.nan, "1")),
    ],
)
def test_a_bad_time_limit_is_refused(options, fault):
    with pytest.raises(ValueError, match=fault):
        fr.robustness(fr.Classifier(built(lambda: nn.Linear(2, 2)), bounds=None), uniform(1, 2), **options)
