"""The solver for inputs that may take any value within their bounds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from fastrob.model import Model
from fastrob.model.space import Space, rows_of
from fastrob.solver.policy import pricing_policy
from fastrob.solver.prices import priced
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Attacks, Jobs, Solved, Starts
from fastrob.solver.scan import scanning
from fastrob.solver.search import Found, search
from fastrob.solver.settings import SolverSettings
from fastrob.solver.verification import Candidates, verified


@dataclass(frozen=True)
class ContinuousSolver:
    problem: Problem
    settings: SolverSettings

    def solve(self, jobs: Jobs, starts: Starts | None = None) -> Iterator[Solved]:
        problem, policy = self.problem, self.settings.policy(self.problem)
        starts = starts if policy.radius else scanning(problem, jobs, starts)
        for found in _in_full_passes(search(problem, jobs, starts, policy), problem.model):
            source = jobs.source[found.ids]
            points = partial(stretched, problem.space, found.witness, source)
            yield verified(problem, Candidates(found.ids, source, found.status, found.gradients, points))

    def prices(
        self, jobs: Jobs, starts: Starts, steps: int, *, settle: bool = False, reach: float = 2
    ) -> Attacks:
        return priced(self.problem, jobs, starts, pricing_policy(self.problem, starts, steps, settle, reach))


def _in_full_passes(finished: Iterable[Found], model: Model) -> Iterator[Found]:
    waiting: list[Found] = []
    for found in finished:
        waiting.append(found)
        while (count := sum(len(one.ids) for one in waiting)) >= model.chunk:
            waiting = [Found.joined(waiting)]
            first, waiting[0] = waiting[0].rows(0, model.chunk), waiting[0].rows(model.chunk, count)
            yield first
    if any(len(one.ids) for one in waiting):
        yield Found.joined(waiting)


def stretched(space: Space, witness: Tensor, source: Tensor, rows: Tensor, share: float) -> Tensor:
    """Some `rows` of `witness`, further from their inputs by a `share`."""
    points, source = witness[rows], source[rows]
    if share == 0:
        return points
    x, lower, upper = space.x[source], rows_of(space.lower, source), rows_of(space.upper, source)
    return (points + share * (points - x)).clamp(lower, upper).where(points != x, x)
