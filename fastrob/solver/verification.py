"""Checks every witness on a fresh pass, and on what the caller's own model really returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastrob.model.batch import Arguments
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Solved, Status

# The share of the clearance that a discrete search asks for: less than a descent, and more than verification.
CLEAR_SHARE = 0.75
# A witness that fails its check is stretched by these shares before it is given up.
_STRETCHES = (0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@dataclass(frozen=True, eq=False)
class Candidates:
    """What a solver found for k jobs."""

    ids: Tensor  # (k,) job numbers
    source: Tensor  # (k,)
    status: Tensor  # (k,) UNVERIFIED where there is a candidate, and otherwise why there is none
    gradients: Tensor  # (k,)
    points: Callable[[Tensor, float], Tensor]  # some of the k, with their change stretched by a share


def verified(problem: Problem, found: Candidates, stretches: Sequence[float] = _STRETCHES) -> Solved:
    space, source, status = problem.space, found.source, found.status.clone()
    witness, reached, rival = space.x[source], problem.goal.unflipped(source), torch.full_like(source, -1)
    rows = (status == Status.UNVERIFIED).nonzero()[:, 0]
    for stretch in stretches:
        if len(rows) == 0:
            break
        points = found.points(rows, stretch).to(space.dtype).to(witness.dtype)
        holds, classes, rivals = _check(problem, points, source[rows])
        passed = holds.nonzero()[:, 0]
        done, rows = rows[passed], rows[~holds]
        witness[done], reached[done], rival[done] = points[passed], classes[passed], rivals[passed]
        status[done] = Status.SOLVED
    epsilon = space.distance(witness, source, problem.norm).where(status == Status.SOLVED, math.inf)
    return Solved(found.ids, epsilon, witness, reached, rival, status, found.gradients)


def _check(problem: Problem, points: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each point is flipped by more than numeric noise, its class, and its rival."""
    model, goal, rows = problem.model, problem.goal, problem.batch_rows[source]
    if original := problem.classifier.original(problem.batch):
        model = replace(model, forward=original, arguments=Arguments({0: problem.batch_rows}))
    logits = model.logits(points, rows)
    margin, rival = goal.decisive(logits, source)
    # Half of what the search demands, so that noise alone does not reject its witnesses.
    holds = margin < -problem.clearance[source] / 2
    if ending := model.ending.as_returned():
        logits = replace(model, ending=ending).logits(points, rows)
        holds &= goal.decisive(logits, source)[0] < 0
    return holds, goal.reached(logits, source), rival
