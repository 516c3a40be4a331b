"""From a choice of coarse values to a valid row on the boundary: solve, round, and polish."""

import math

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.solver.discrete.lattice import Incumbents
from fastrob.solver.protocol import Jobs, Status
from fastrob.solver.search import Found, search
from fastrob.solver.settings import SolverSettings

# A witness is rounded in this many ways, each followed along its ray for this many steps.
_ROUNDINGS, _RAY_STEPS = 4, 8
_POLISH_ROUNDS = 12
# A polish changes one of this many columns, and makes up for it with one of that many.
_CHANGED, _MAKING_UP = 8, 4
_WORTH_POLISHING = 1e-4


def complete(known: Incumbents, jobs: Tensor, rows: Tensor, settings: SolverSettings) -> None:
    """Offers the cheapest flips that have the coarse values of `rows` (k, C)."""
    lattice = known.lattice
    rows = rows.where(lattice.coarse, known.origin[jobs])
    known.offer(jobs, rows)
    masks = known.free[jobs] & ~lattice.coarse
    worth = masks.any(1) & (known.price(jobs, rows) < known.least[jobs])
    jobs, rows, masks = jobs[worth], rows[worth], masks[worth]
    if len(jobs) == 0:
        return

    fine = known.problem.around(known.points(jobs, rows), known.source[jobs])
    each = Jobs(fine.space.everyone, lambda ids: masks[ids])
    found = Found.joined(list(search(fine, each, None, settings.policy(fine))))
    known.gradients.index_add_(0, jobs[found.ids], found.gradients)
    flipped = found.status == Status.UNVERIFIED
    _round(known, jobs[found.ids[flipped]], lattice.values(found.witness[flipped].double()))


def _round(known: Incumbents, jobs: Tensor, rows: Tensor) -> None:
    valid = ((rows == rows.round()) | ~known.lattice.whole).all(1)
    known.offer(jobs[valid], rows[valid])
    worth = known.price(jobs, rows) < known.least[jobs]
    jobs, rows = (one[worth].repeat_interleave(_ROUNDINGS, 0) for one in (jobs, rows))
    if len(jobs) == 0:
        return
    lift = torch.rand(_ROUNDINGS, rows.shape[1], generator=generator(known.problem.seed)).to(rows)
    lift[0], lift[1] = 1 - 1e-6, 0.5
    lift = lift.repeat(len(jobs) // _ROUNDINGS, 1)
    stretch = torch.ones_like(rows[:, :1])
    short, far = 0 * stretch, math.inf * stretch
    for step in range(_RAY_STEPS):
        flipped = known.flips(jobs, known.stretched(jobs, rows, stretch, lift))[0][:, None]
        short, far = short.where(flipped, stretch), stretch.where(flipped, far)
        # Rounding seldom moves the boundary far, so the bracket starts narrow.
        factor = 1 + 0.04 * 3**step
        stretch = torch.where(
            short == 0, far / factor, torch.where(far.isinf(), short * factor, (short + far) / 2)
        )
    found = far[:, 0].isfinite()
    known.offer(jobs[found], known.stretched(jobs[found], rows[found], far[found], lift[found]))


def polish(known: Incumbents, jobs: Tensor) -> None:
    """Steps one column of each best row, or puts it back, and lets a fine column make up the difference."""
    jobs = jobs[known.least[jobs].isfinite()]
    for _ in range(_POLISH_ROUNDS):
        if len(jobs) == 0:
            return
        before, rows = known.least[jobs], _neighbours(known, jobs)
        known.offer(jobs.repeat_interleave(rows.shape[1]), rows.flatten(0, 1))
        jobs = jobs[
            known.least[jobs]
            < before * (1 - 1e-12 if known.problem.norm == math.inf else 1 - _WORTH_POLISHING)
        ]


def _neighbours(known: Incumbents, jobs: Tensor) -> Tensor:
    """(k, candidates, C)"""
    lattice = known.lattice
    best, origin, lower, upper = (
        one[jobs, None] for one in (known.best, known.origin, known.lower, known.upper)
    )
    need, slope = known.linearise(jobs, best[:, 0], known.rival[jobs])
    rate = slope[:, None, lattice.first]
    steps = lattice.steps(best, origin)
    fine = known.free[jobs, None] & ~lattice.coarse

    def leading(score: Tensor, most: int) -> Tensor:
        """(k, count, C) flags on one each of the columns with the highest positive scores."""
        top = score.topk(min(most, max(1, int((score > 0).sum(-1).max()))))
        return (top.indices.mT == torch.arange(score.shape[-1], device=score.device)) & (top.values.mT > 0)

    pull = rate.abs() * lattice.unit * fine
    changed = leading(steps + 1e-6 * pull / pull.amax(-1, keepdim=True).clamp(min=1e-300), _CHANGED)
    step = (lattice.whole & ~lattice.categorical).double()
    targets = (origin, (best - step).maximum(lower), (best + step).minimum(upper))
    rows = torch.cat([best, *(target.where(changed, best) for target in targets)], 1)
    if not fine.any():
        return rows

    slope = slope[:, None]
    terms = lattice.linear(slope.expand(-1, rows.shape[1], -1), rows) - lattice.linear(slope, best)
    level = rows - (need[:, None, None] + terms.sum(-1, keepdim=True)) / rate.where(pull > 0, 1)
    level = torch.where(rate > 0, level.floor(), level.ceil()).where(lattice.whole, level)
    level = torch.where(rate > 0, level.minimum(origin), level.maximum(origin)).clamp(lower, upper)
    has_room = torch.where(rate > 0, best > lower, best < upper)
    made_up = level[:, None].where(leading(pull * (0.1 + has_room), _MAKING_UP)[:, :, None], rows[:, None])
    return torch.cat([rows, made_up.flatten(1, 2)], 1)
