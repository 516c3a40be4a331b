"""Lower bounds on epsilon: the largest radius that can be proved free of flips within a time limit."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fastrob.progress import progress
from fastrob.proofs.affine import UnsupportedError
from fastrob.proofs.branching import Verdict
from fastrob.proofs.prover import Prover
from fastrob.solver import Jobs, Problem, Solved, Starts, solver_for

# The search ends once the proved radius is within this factor of a flip, or of a radius that failed.
_CLOSE, _ROUGHLY = 1.005, 2
# Branching is expected to close the gap where quick bounds prove this share of the witness's norm.
_IN_REACH = 0.2
# No attempt gets more than this share of the time that is left, so that a smaller radius can still be tried.
_TIME_SHARE = 2 / 3
_LEAST_RADIUS, _MOST_RADIUS, _MOST_STEP = 1e-30, 1e30, 1e6


@dataclass(frozen=True, eq=False)
class Bracket:
    lower: float
    move: Tensor | None = None  # (n,) the shortest that stopped a proof, and so is near a flip or past one


def need_provable(problem: Problem) -> None:
    """Refuses a model that has no proofs, before any search has been paid for."""
    candidates = (problem.goal.label >= 0) & problem.space.counted.any(1)
    try:
        for row in candidates.nonzero()[:1, 0].tolist():
            Prover(problem, row, problem.space.counted[row])
    except UnsupportedError as error:
        raise UnsupportedError(f"this classifier cannot be certified: {error}; leave certify out") from None


def lower_bounds(
    problem: Problem, jobs: Jobs, upper: Tensor, seconds: float, nearer: Callable[[Solved], None]
) -> Tensor:
    """(J,) for jobs with witnesses at `upper`. Flips that proofs run into are refined for `nearer`."""
    lower = torch.zeros_like(upper)
    with progress(len(jobs), "certify") as advance:
        for job, (row, epsilon) in enumerate(zip(jobs.source.tolist(), upper.tolist(), strict=True)):
            ids = jobs.source.new_tensor([job])
            mask = jobs.masks(ids)
            if problem.goal.label[row] >= 0:
                found = _bracket(problem, row, mask[0], epsilon, time.monotonic() + seconds)
                lower[job] = found.lower
                if found.move is not None:
                    only = Jobs(jobs.source[ids], mask.__getitem__)
                    (solved,) = solver_for(problem).solve(
                        only, starts_at(problem, found.move[None], only.source)
                    )
                    nearer(replace(solved, ids=ids))
            advance(1)
    return lower


def starts_at(problem: Problem, moves: Tensor, source: Tensor) -> Starts:
    """At `moves` (k, n), each against the rival that is ahead there."""
    points = problem.space.x[source] + moves * problem.space.scale
    _, rival = problem.goal.decisive(problem.logits(points, source), source)
    return Starts(rival.where(moves.any(1), -1), moves.__getitem__)


def _bracket(problem: Problem, row: int, mask: Tensor, upper: float, deadline: float) -> Bracket:
    if not (mask & problem.space.counted[row]).any():
        return Bracket(math.inf)
    prover = Prover(problem, row, mask)

    def attempt(radius: float, quick: bool = False) -> Verdict:
        now = time.monotonic()
        return prover.attempt(radius, now + _TIME_SHARE * (deadline - now), quick)

    # Quick bounds come first, so that a time-out has something to show.
    ceiling = min(upper, prover.reach, _MOST_RADIUS)
    found = _bisected(partial(attempt, quick=True), Bracket(0), ceiling, 2, _ROUGHLY, deadline)
    if upper == math.inf:
        if (verdict := attempt(math.inf)).proved:
            return Bracket(math.inf)
        found = replace(found, move=verdict.move)
    # A witness is usually near the optimum. If the bounds are too, one attempt just below it closes the gap.
    step = _CLOSE if found.lower > _IN_REACH * upper else _MOST_STEP
    return _bisected(attempt, found, ceiling, step, _CLOSE, deadline)


def _bisected(
    attempt: Callable[[float], Verdict],
    found: Bracket,
    ceiling: float,
    step: float,
    factor: float,
    deadline: float,
) -> Bracket:
    """Goes down from the ceiling by growing steps, and then bisects on a log scale, to within `factor`."""
    while found.lower < ceiling / factor and ceiling > _LEAST_RADIUS and time.monotonic() < deadline:
        radius = max(ceiling / step, math.sqrt(found.lower * ceiling))
        if (verdict := attempt(radius)).proved:
            found = replace(found, lower=radius)
        elif verdict.move is None:
            ceiling, step = radius, min(max(step**2, 2), _MOST_STEP)
        else:
            ceiling, step, found = radius, min(step**3, _MOST_STEP), replace(found, move=verdict.move)
    return found
