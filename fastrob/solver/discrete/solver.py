"""The smallest change that flips a row and leaves it valid."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.solver.continuous import ContinuousSolver
from fastrob.solver.discrete.beam import DOUBT, Beam
from fastrob.solver.discrete.finishing import complete, polish
from fastrob.solver.discrete.lattice import Incumbents, Lattice
from fastrob.solver.protocol import Jobs, Solved, Starts, Status
from fastrob.solver.settings import SolverSettings
from fastrob.solver.verification import Candidates, verified

# At an effort of 1: rows kept at each depth of the beam, rows then solved in full, and rival classes.
_WIDTH, _SOLVED, _RIVALS = 4, 2, 3
_DISAPPOINTING = 1.03
_RANDOM_ROWS = 24  # for each row of the beam's width
_BLOCK_ELEMENTS = 2**22
_MOST_BLOCK = 2048


class DiscreteSolver(ContinuousSolver):
    """Its prices are those of the relaxation, in which a tenth of a switch of category looks cheap."""

    def solve(self, jobs: Jobs, starts: Starts | None = None) -> Iterator[Solved]:
        problem, settings, space = self.problem, self.settings, self.problem.space
        lattice = Lattice(problem.classifier.variables or (), space.device)
        settings.policy(problem)  # Refuses a norm that the solver does not have, even if no column is fine.
        effort = getattr(settings, "effort", 1.0)
        width, solved = max(2, math.ceil(_WIDTH * effort)), math.ceil(_SOLVED * effort)
        rivals = min(math.ceil(_RIVALS * effort), problem.rivals.shape[1])
        row_size = rivals * width * (3 * len(lattice.place) + len(lattice.move_column)) + 32 * len(
            lattice.unit
        )
        block = min(_MOST_BLOCK, max(1, _BLOCK_ELEMENTS // row_size))
        for ids in torch.arange(len(jobs), device=space.device).split(block)[: len(jobs)]:
            known = Incumbents(problem, lattice, jobs.source[ids], jobs.masks(ids))
            asked = (known.free.any(1) & (problem.goal.label[known.source] >= 0)).nonzero()[:, 0]
            if starts is not None and starts.delta is not None:
                points = space.x[known.source[asked]] + starts.delta(ids[asked]) * space.scale
                _begin_at(known, asked, points, settings)
            asked = asked if jobs.effort is None else asked[jobs.effort[ids[asked]] > 0]
            complete(known, asked, known.origin[asked], settings)
            misled = _try_coarse_moves(known, asked, Beam(known, width, wary=False), solved, rivals, settings)
            doubted = (
                asked if effort >= 1 else torch.cat([misled, asked[known.least[asked].isinf()]]).unique()
            )
            _try_at_random(known, doubted, _RANDOM_ROWS * width, settings)
            _try_coarse_moves(known, doubted, Beam(known, 2 * width, wary=True), 2 * solved, rivals, settings)
            polish(known)
            yield verified(problem, _candidates(known, ids))


def _begin_at(known: Incumbents, jobs: Tensor, starts: Tensor, settings: SolverSettings) -> None:
    lattice = known.lattice
    rows = lattice.values(starts.double())
    rows = rows.round().where(lattice.whole, rows).clamp(known.lower[jobs], known.upper[jobs])
    upper = known.problem.space.upper.expand_as(known.problem.space.x)[known.source[jobs]]
    enterable = upper.gather(1, lattice.first + rows.where(lattice.categorical, 0).long()) > 0
    rows = rows.where(enterable | ~lattice.categorical, known.origin[jobs])
    known.offer(jobs, rows)
    switched = ((rows != known.origin[jobs]) & lattice.coarse).any(1)
    complete(known, jobs[switched], rows[switched], settings)


def _try_coarse_moves(
    known: Incumbents, jobs: Tensor, beam: Beam, solved: int, rivals: int, settings: SolverSettings
) -> Tensor:
    """Returns the jobs that did not flip as cheaply as the beam expected, or at all."""
    jobs = jobs[known.free[jobs][:, known.lattice.move_column].any(1)]
    against = known.problem.rivals[known.source[jobs], :rivals].long()
    jobs, against = jobs[:, None].expand_as(against)[against >= 0], against[against >= 0]
    if len(jobs) == 0:
        return jobs
    pool, hopes = beam.search(jobs, against, solved)
    # Where nothing is expected to flip, the rows that come nearest are tried all the same.
    worth = hopes < DOUBT * known.least[jobs, None].minimum(hopes[:, :1])
    complete(known, jobs[worth.nonzero()[:, 0]], pool[worth], settings)
    return jobs[known.least[jobs] > _DISAPPOINTING * hopes[:, 0]].unique()


def _try_at_random(known: Incumbents, jobs: Tensor, count: int, settings: SolverSettings) -> None:
    """Finds flips that no gradient points to. Every job meets the same draws, from few changes to many."""
    lattice, random = known.lattice, generator(known.problem.seed)
    changes, places = torch.rand(2, count, len(lattice.unit), generator=random).to(known.origin)
    changes = changes < torch.linspace(0.15, 1, count).to(changes)[:, None]
    choices = lattice.move_column.bincount(minlength=len(lattice.unit))
    gained = [jobs[:0]]
    for some in jobs.split(max(1, _BLOCK_ELEMENTS // (count * len(lattice.place)))):
        lower, origin, upper = (one[some, None] for one in (known.lower, known.origin, known.upper))
        numbers = lower.lerp(upper, (1.5 * places - 0.25).clamp(0, 1))  # A third lie at a bound.
        rows = (places * choices).floor().where(lattice.categorical, numbers)
        rows = rows.round().where(lattice.whole, rows).where(changes & known.free[some, None], origin)
        gained.append(known.offer(some.repeat_interleave(count), rows.flatten(0, 1)))
    jobs = torch.cat(gained)
    complete(known, jobs, known.best[jobs], settings)


def _candidates(known: Incumbents, ids: Tensor) -> Candidates:
    def points(jobs: Tensor, share: float) -> Tensor:
        rows = known.best[jobs]
        return known.points(jobs, known.stretched(jobs, rows, 1 + share, 0.5) if share else rows)

    status = torch.full_like(ids, Status.NOT_FOUND).masked_fill_(~known.free.any(1), Status.EMPTY_MASK)
    status.masked_fill_(known.problem.goal.label[known.source] < 0, Status.NONFINITE)
    status.masked_fill_(known.least.isfinite(), Status.UNVERIFIED)
    return Candidates(ids, known.source, status, known.gradients, points)
