"""The fewest features that, held fixed, keep a prediction: attacks propose, and a proof confirms."""

import time
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fastrob.explainers import Explanation
from fastrob.explainers.explain import explained
from fastrob.explainers.options import Options
from fastrob.model import Classifier
from fastrob.progress import progress
from fastrob.proofs.affine import UnsupportedError
from fastrob.proofs.prover import Prover, checked_time_limit
from fastrob.proofs.result import SufficientSet
from fastrob.proofs.sets import Sets
from fastrob.solver import Problem, open_problem
from fastrob.solver.choice import replaces_words

# Of Greedy-AS, which by default takes over twice as many, for sets that are about 1 % smaller.
_ROUNDS = 24
# A proof also fails at a move that all but flips. It is worth more features if the margin left there is
# less than this share of the input's own; a larger one means that the rounding cannot be bounded well.
_NEAR_MISS = 0.05
_OUT_OF_TIME = "the time limit passed; raise time_limit"
_TOO_LOOSE = "the bounds on this network are too loose at this radius"


def sufficient_set(
    classifier: Classifier,
    x: Any,
    radius: float,
    *,
    norm: float = 2,
    contrast: Any = None,
    budget: int | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
) -> SufficientSet:
    """Finds few features to hold fixed, so that no change to the others within `radius` flips a prediction.

    Any model gets a set that withstands attacks. A ReLU network also gets a proof, if one is found in time.

    Args:
        radius: the largest norm of a change, in the units of epsilon.
        norm, contrast, seed, chunk_size: as for `robustness`.
        budget: the most gradients per input for Greedy-AS, which orders the features.
        time_limit: seconds for the proof of each input; 10 by default, and 0 for attacks alone.
    """
    radius, seconds = checked_radius(radius), checked_time_limit(time_limit)
    with open_problem(
        classifier, x, norm=norm, contrast=contrast, seed=seed, chunk_size=chunk_size
    ) as problem:
        return smallest_sets(problem, radius, budget, seconds)


def checked_radius(radius: Any) -> float:
    if isinstance(radius, Tensor) and radius.ndim == 0:
        radius = radius.item()
    if isinstance(radius, bool) or not isinstance(radius, Real) or not float(radius) > 0:
        raise ValueError(f"radius must be one number above 0, or math.inf for any change, not {radius!r}")
    return float(radius)


def smallest_sets(problem: Problem, radius: float, budget: int | None, seconds: float) -> SufficientSet:
    space, before = problem.space, problem.model.gradients
    is_continuous = problem.classifier.variables is None and not replaces_words(problem)
    options = Options("sufficiency", budget=budget, rounds=_ROUNDS if is_continuous else None)
    sets = Sets(problem, radius, explained(problem, "greedy-as", options).ranks())
    sets.propose()

    reasons: list[str | None] = [None] * len(space)
    time_left, unsettled = [seconds] * len(space), space.everyone
    with progress(len(space), "prove", "input") as advance:
        while len(unsettled):
            refuted = []
            for row in unsettled.tolist():
                began = time.monotonic()
                reasons[row], move = _attempt(problem, row, sets.free(row), radius, began + time_left[row])
                time_left[row] -= time.monotonic() - began
                if move is None:
                    advance(1)
                else:
                    sets.refute(row, move)
                    refuted.append(row)
            sets.grow(unsettled := unsettled.new_tensor(refuted))

    proved = torch.tensor([reason is None for reason in reasons], dtype=torch.bool, device=space.device)
    sets.harden((~proved).nonzero()[:, 0])
    gradients = (problem.model.gradients - before) / max(1, len(space))
    marks = Explanation.of(problem, sets.held, "sufficient set", None, gradients)
    return SufficientSet(proved, reasons, radius, marks)


def _attempt(
    problem: Problem, row: int, free: Tensor, radius: float, deadline: float
) -> tuple[str | None, Tensor | None]:
    """Why there is no proof, if there is none; and a move (n,) that the set must first block."""
    if not free.any():
        return None, None
    if time.monotonic() >= deadline:
        return _OUT_OF_TIME, None
    try:
        verdict = Prover(problem, row, free).attempt(radius, deadline)
    except UnsupportedError as error:
        return str(error), None
    if verdict.proved:
        return None, None
    source = problem.space.everyone[row : row + 1]
    at_x = float(problem.goal.decisive(problem.clean[source], source)[0])
    reason = _OUT_OF_TIME if time.monotonic() >= deadline else _TOO_LOOSE
    return reason, verdict.move if verdict.margin <= _NEAR_MISS * at_x else None
