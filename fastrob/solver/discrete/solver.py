"""The smallest change that flips a row and leaves it valid.

The search runs in stages, each wider than the last. Effort only says how many, so more never loses a flip.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from fastrob.solver.continuous import ContinuousSolver
from fastrob.solver.discrete.beam import DOUBT, Beam
from fastrob.solver.discrete.finishing import complete, polish
from fastrob.solver.discrete.lattice import BLOCK_ELEMENTS, Incumbents, Lattice
from fastrob.solver.discrete.measured import MeasuredBeam
from fastrob.solver.discrete.retracting import follow_slopes, retract
from fastrob.solver.discrete.scattering import exhaust, random_flips
from fastrob.solver.protocol import Jobs, Solved, Starts, Status
from fastrob.solver.settings import Search, SolverSettings
from fastrob.solver.verification import Candidates, verified

# At an effort of 1, with gradients: rows kept at each depth of the beam, and rows then solved in full.
_WIDTH, _SOLVED = 8, 4
# The same without gradients, with the random flips that are taken back towards x.
_MEASURED_WIDTH, _RESTARTS = 3, 4
_RIVALS, _RANDOM_ROWS = 3, 192
# The second stage is the default's last. Each further one doubles the effort, up to the widest.
_FIRST_SHARE, _WIDEST_SHARE = 0.25, 8
_DISAPPOINTING = 1.03
# Changes are taken back to within these shares in the first stage, and after it.
_ROUGHLY, _CLOSELY = 0.03, 1e-3
_FEW_ROUNDS, _MANY_ROUNDS = 3, 24
_MOST_BLOCK = 8192
_SEED_STRIDE = 256


class DiscreteSolver(ContinuousSolver):
    """Its prices are those of the relaxation, in which a tenth of a switch of category looks cheap."""

    def solve(self, jobs: Jobs, starts: Starts | None = None) -> Iterator[Solved]:
        problem, settings, space = self.problem, self.settings, self.problem.space
        lattice = Lattice(problem.classifier.variables or (), space.device)
        settings.policy(problem)  # Refuses a norm that the solver does not have, even if no column is fine.
        if lattice.blind and not isinstance(settings, Search):
            raise ValueError(
                "BisectionPGD needs a gradient in every column, which this model lacks; use Search"
            )
        moves = len(lattice.move_column) + 20 * len(lattice.unit) + len(lattice.landmark_value) // 8
        row_size = min(_RIVALS, problem.rivals.shape[1]) * (3 * len(lattice.place) + moves)
        block = min(_MOST_BLOCK, max(1, 2 * BLOCK_ELEMENTS // row_size))
        search = _measure if lattice.blind else partial(_follow_gradients, settings)

        def solved(ids: Tensor) -> Iterable[Tensor]:
            known = Incumbents(problem, lattice, jobs.source[ids], jobs.masks(ids))
            asked = (known.free.any(1) & (problem.goal.label[known.source] >= 0)).nonzero()[:, 0]
            if starts is not None and starts.delta is not None:
                points = space.x[known.source[asked]] + starts.delta(ids[asked]) * space.scale
                _begin_at(known, asked, points, _scaled(settings, 1))
            asked = asked if jobs.effort is None else asked[jobs.effort[ids[asked]] > 0]
            for stage, share in enumerate(_stages(settings)):
                asked = exhaust(known, asked) if stage else asked
                # A wide stage takes few jobs at a time.
                for some in asked.split(max(1, int(block / (4 * share))))[: len(asked)]:
                    known.once(some, partial(search, known, some, stage, share))
            return vars(verified(problem, _candidates(known, ids))).values()

        for ids in torch.arange(len(jobs), device=space.device).split(block)[: len(jobs)]:
            yield Solved(*problem.journal.once(partial(solved, ids)))


def _stages(settings: SolverSettings) -> list[float]:
    """Each one's width, as a multiple of that at an effort of 1."""
    effort = settings.effort if isinstance(settings, Search) else 1.0
    shares = [1.0] * (effort >= 1)
    while shares and sum(shares) + (wider := min(sum(shares), _WIDEST_SHARE)) <= effort:
        shares.append(wider)
    return [_FIRST_SHARE, *shares]


def _scaled(settings: SolverSettings, share: float) -> SolverSettings:
    return Search(share) if isinstance(settings, Search) else settings


def _begin_at(known: Incumbents, jobs: Tensor, starts: Tensor, settings: SolverSettings) -> None:
    lattice = known.lattice
    rows = lattice.values(starts.double())
    rows = rows.round().where(lattice.whole, rows)
    enterable = (rows < lattice.choices) | ~lattice.categorical
    rows = rows.where(enterable, known.origin[jobs]).clamp(known.lower[jobs], known.upper[jobs])
    known.offer(jobs, rows)
    if lattice.blind:
        _tighten(known, jobs)
    else:
        switched = ((rows != known.origin[jobs]) & lattice.coarse).any(1)
        complete(known, jobs[switched], rows[switched], settings)
        polish(known, jobs)


def _measure(known: Incumbents, jobs: Tensor, stage: int, share: float) -> None:
    """One stage without gradients. The first tries random rows only where it has found nothing else."""
    if stage:
        owners, rows = _random_flips(known, jobs, stage, share, math.ceil(_RESTARTS * share))
        # Each is cut back on its own, since the cheapest at first is seldom the cheapest in the end.
        others, each = known.afresh(owners), torch.arange(len(owners), device=owners.device)
        others.offer(each, rows)
        retract(others, each, _ROUGHLY, _FEW_ROUNDS)
        known.offer(owners, others.best)
    MeasuredBeam(known, *_lanes(known, jobs, share), stage).search(math.ceil(_MEASURED_WIDTH * share))
    if stage:
        _tighten(known, jobs)
    else:
        known.offer(*_random_flips(known, jobs[known.least[jobs].isinf()], stage, share / 3, 1))
        retract(known, jobs, _ROUGHLY, _FEW_ROUNDS - 1)


def _tighten(known: Incumbents, jobs: Tensor) -> None:
    follow_slopes(known, jobs, _CLOSELY)
    retract(known, jobs, _CLOSELY, _MANY_ROUNDS)


def _random_flips(
    known: Incumbents, jobs: Tensor, stage: int, share: float, keep: int
) -> tuple[Tensor, Tensor]:
    seed = known.problem.seed * _SEED_STRIDE + stage
    return random_flips(known, jobs, math.ceil(_RANDOM_ROWS * share), keep, seed)


def _follow_gradients(
    settings: SolverSettings, known: Incumbents, jobs: Tensor, stage: int, share: float
) -> None:
    """One stage with gradients. The first trusts its linearisation until that has misled it."""
    settings, doubted, unmoved, width = _scaled(settings, share), jobs, jobs, share
    if stage == 0:
        owners, rows, hopes = _coarse_moves(known, jobs, share, share, wary=False)
        complete(known, torch.cat([jobs, owners]), torch.cat([known.origin[jobs], rows]), settings)
        misled = (known.least[jobs] > _DISAPPOINTING * hopes[jobs]) | known.least[jobs].isinf()
        doubted, unmoved, width = jobs[misled], jobs[:0], 2 * share
    gained = known.offer(*_random_flips(known, doubted, stage, share, 1))
    starts = [known.origin[unmoved], known.best[gained]]
    owners, rows, _ = _coarse_moves(known, doubted, share, width, wary=True)
    # In one batch, since a small model takes as long for one row as for hundreds.
    complete(known, torch.cat([unmoved, gained, owners]), torch.cat([*starts, rows]), settings)
    if stage and (failed := jobs[known.least[jobs].isinf()]).numel():
        _measure(known, failed, stage, share)
    polish(known, jobs)


def _lanes(known: Incumbents, jobs: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Each job with each of its likeliest rivals. A tolerance has two that tie, up and down."""
    against = known.problem.rivals[known.source[jobs], : max(2, math.ceil(_RIVALS * share))].long()
    return jobs[:, None].expand_as(against)[against >= 0], against[against >= 0]


def _coarse_moves(
    known: Incumbents, jobs: Tensor, share: float, width: float, *, wary: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The jobs and rows that a beam finds worth completing, and the norm that it expects of every job."""
    jobs, against = _lanes(known, jobs[known.free[jobs][:, known.lattice.move_column].any(1)], share)
    expected = torch.full_like(known.least, math.inf)
    if len(jobs) == 0:
        return jobs, known.origin[jobs], expected
    beam = Beam(known, math.ceil(_WIDTH * width), wary=wary)
    pool, hopes = beam.search(jobs, against, math.ceil(_SOLVED * width))
    # Where nothing is expected to flip, the rows that come nearest are tried all the same.
    worth = hopes < DOUBT * known.least[jobs, None].minimum(hopes[:, :1])
    return jobs[worth.nonzero()[:, 0]], pool[worth], expected.scatter_reduce_(0, jobs, hopes[:, 0], "amin")


def _candidates(known: Incumbents, ids: Tensor) -> Candidates:
    def points(jobs: Tensor, share: float) -> Tensor:
        rows = known.best[jobs]
        return known.points(jobs, known.stretched(jobs, rows, 1 + share, 0.5) if share else rows)

    status = torch.full_like(ids, Status.NOT_FOUND).masked_fill_(~known.free.any(1), Status.EMPTY_MASK)
    status.masked_fill_(known.problem.goal.label[known.source] < 0, Status.NONFINITE)
    status.masked_fill_(known.least.isfinite(), Status.UNVERIFIED)
    return Candidates(ids, known.source, status, known.gradients, points)
