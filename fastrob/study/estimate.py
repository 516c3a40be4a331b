"""About how much work a comparison has left, from each method's usual cost and the model's speed."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from tqdm.auto import tqdm

from fastrob.criteria import ROBUSTNESS_CRITERIA
from fastrob.criteria.ranking import checked_fractions
from fastrob.explainers.costs import Cost
from fastrob.solver import Problem
from fastrob.solver.choice import replaces_words
from fastrob.study.runner import Runner
from fastrob.study.study import Study
from fastrob.study.survey import Survey

_LONG_SECONDS = 30.0
# The judge's gradients for each point of a curve at an effort of 1, the same on a photo, and how many times
# that it spends on a ranking that was made to block flips.
_GRADIENTS_PER_POINT, _ON_A_PHOTO, _BLOCKING = 50, 25, 4
_PASSES_PER_WORD = 10  # of a whole curve, where words are replaced
_MOST_TIMED_ROWS = 64
_UNITS = ((3600, "hours"), (60, "minutes"))
_OVERHEAD = 1.3  # Passes are not all full, and the search works between them.


@dataclass(frozen=True)
class Estimate:
    gradients: float
    passes: float  # forward only
    seconds: float

    def __str__(self) -> str:
        size, unit = next((one for one in _UNITS if self.seconds >= 2 * one[0]), (1, "seconds"))
        work = f"{_rounded(self.gradients)} gradients and {_rounded(self.passes)} forward passes"
        return f"about {work}, in about {_rounded(self.seconds / size)} {unit}"


def estimate(study: Study, runner: Runner, found: Survey) -> Estimate:
    total = Cost()
    if not found.unfinished:
        return Estimate(0, 0, 0)
    with runner.first(1) as part:
        problem = part.problem
        explaining = {one: study.contenders[one[0]].cost(problem, one[1]) for one in study.rankings}
        judging = {
            (one, name): _judging(study, problem, name, one[1])
            * (1 + study.contenders[one[0]].is_smooth(problem))
            for one, criteria in study.rankings.items()
            for name in criteria
        }
        for rows, missing in zip(runner.parts, found.missing, strict=True):
            for ranking, criteria in missing.items():
                if criteria or not study.contenders[ranking[0]].built_in:
                    total += sum((judging[ranking, name] for name in criteria), explaining[ranking]) * len(
                        rows
                    )
        forward, gradient = _seconds_per_row(problem)
    seconds = _OVERHEAD * (total.passes * forward + total.gradients * gradient) + total.seconds
    return Estimate(total.gradients, total.passes, seconds / runner.peers.size)


def announce(cost: Estimate) -> None:
    if cost.seconds >= _LONG_SECONDS:
        say(f"compare: this will take {cost}.")


def say(line: str) -> None:
    tqdm.write(line, sys.stderr)


def _judging(study: Study, problem: Problem, criterion: str, goal: str | None) -> Cost:
    points = len(checked_fractions(study.judge.fractions))
    if criterion not in ROBUSTNESS_CRITERIA:
        return Cost(passes=points * study.judge.draws)
    blocks = criterion == "sufficiency" and goal in ("sufficiency", "both")
    effort = getattr(study.judge.solver, "effort", 1)
    if replaces_words(problem):
        return Cost(passes=_PASSES_PER_WORD * effort * problem.space.features)
    each = _ON_A_PHOTO if problem.large_image else _GRADIENTS_PER_POINT
    return Cost(points * each * (_BLOCKING if blocks else 1) * (1 + effort) / 2)


def _seconds_per_row(problem: Problem) -> tuple[float, float]:
    """Of a forward pass, and of a gradient."""
    source = problem.space.everyone.repeat(min(problem.model.chunk, _MOST_TIMED_ROWS))
    points = problem.space.x[source]

    def once(run: Callable[[Tensor, Tensor], Tensor]) -> float:
        started = time.perf_counter()
        run(points, source)[0].cpu()  # Waits for a GPU.
        return (time.perf_counter() - started) / len(source)

    # The first pass of each kind is slower than the rest.
    forward = min(once(problem.logits) for _ in range(2))
    if problem.model.no_gradient is not None:
        return forward, forward
    return forward, min(once(problem.score_gradient) for _ in range(2))


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.0f}"
