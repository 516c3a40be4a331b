"""Makes flipping rows cheaper without a gradient: by cutting their changes back, and by measured slopes."""

import torch
from torch import Tensor

from fastrob.solver.discrete.descent import FineDescent
from fastrob.solver.discrete.lattice import Incumbents, Moves

# Each change is cut by these shares. Those below the tolerance are left out.
_CUTS = (1, 0.8, 0.5, 0.25, 0.1, 0.04, 0.015, 0.005, 0.001)
# The first few cuts are tried together, and all of them.
_TOGETHER = (2, 3, 5, 10**9)
# A slope is measured over this share of the best flip's norm, and followed for these multiples of the margin.
_SLOPE_STEP, _AIMS = 0.01, (1 + 1e-6, 1.002, 1.01, 1.04)
_SLOPE_ROUNDS = 4


def retract(known: Incumbents, jobs: Tensor, tolerance: float, rounds: int) -> None:
    """Until a round gains less than a share `tolerance`, and puts no column back."""
    cuts = known.origin.new_tensor([cut for cut in _CUTS if cut >= tolerance])
    jobs = jobs[known.least[jobs].isfinite()]
    for _ in range(rounds):
        if len(jobs) == 0:
            return
        before = known.lattice.steps(known.best[jobs], known.origin[jobs])
        _cut_back(known, jobs, cuts)
        after = known.lattice.steps(known.best[jobs], known.origin[jobs])
        gained = after.sum(1) < before.sum(1) * (1 - tolerance)
        jobs = jobs[gained | ((after == 0) & (before > 0)).any(1)]


def _cut_back(known: Incumbents, jobs: Tensor, cuts: Tensor) -> None:
    """Finds each column's deepest cut that still flips. Then tries those together, and all numbers cut."""
    lattice, rows, origin = known.lattice, known.best[jobs], known.origin[jobs]
    size = (rows - origin).abs()[:, None] * (1 - cuts[:, None])
    shorter = origin[:, None] + (rows - origin).sign()[:, None] * size.floor().where(lattice.whole, size)
    shorter = shorter.where(~lattice.categorical | (cuts[:, None] == 1), rows[:, None])  # (k, cuts, C)
    at, cut, column = (shorter != rows[:, None]).nonzero().unbind(1)
    logits, _ = known.try_moves(jobs, rows, Moves(at, column, shorter[at, cut, column]))
    margin = torch.zeros_like(shorter).index_put_((at, cut, column), known.decisive(jobs[at], logits)[0])

    deepest = (margin < 0).byte().argmax(1, keepdim=True)
    margin, cut_back = (one.gather(1, deepest)[:, 0] for one in (margin, shorter))
    # Those that leave the most margin go first.
    ranks = margin.argsort(dim=1, stable=True).argsort(1)[:, None]
    together = (ranks < ranks.new_tensor(_TOGETHER)[:, None]) & (margin < 0)[:, None]
    tried = torch.cat(
        [cut_back[:, None].where(together, rows[:, None]), _all_shorter(known, jobs, rows, cuts)], 1
    )
    known.offer(jobs.repeat_interleave(tried.shape[1]), tried.flatten(0, 1))


def _all_shorter(known: Incumbents, jobs: Tensor, rows: Tensor, cuts: Tensor) -> Tensor:
    """(k, cuts, C) with every fine change cut by one share, or in L-infinity to one length."""
    lattice, origin = known.lattice, known.origin[jobs, None]
    change = rows[:, None] - origin
    size = change.abs() * (1 - cuts[:, None])
    if known.problem.norm == torch.inf:
        longest = (size / lattice.unit * ~lattice.coarse).amax(2, keepdim=True)
        size = change.abs().minimum(longest * lattice.unit)
    moved = origin + change.sign() * size.round().where(lattice.whole, size)
    return rows[:, None].where(lattice.coarse | (size == change.abs()), moved)


def follow_slopes(known: Incumbents, jobs: Tensor, tolerance: float) -> None:
    """Shares each best flip out again between the fine columns, by their slopes there. Trees have none."""
    fine = known.lattice.fine
    jobs = jobs[known.least[jobs].isfinite() & known.free[jobs][:, fine].any(1)]
    for _ in range(_SLOPE_ROUNDS):
        if len(jobs) == 0:
            return
        before, rows = known.least[jobs], known.best[jobs]
        need = known.needs(jobs, known.rival[jobs], known.logits(jobs, rows))
        slope = _slopes(known, jobs, need)[:, fine]
        from_x = need - (slope * (rows - known.origin[jobs])[:, fine]).sum(1)
        descent = FineDescent(known, jobs, slope[:, None].expand(-1, len(_AIMS), -1))
        level = descent.reach((from_x[:, None] * need.new_tensor(_AIMS))[..., None])[0]
        aimed = descent.moved(rows[:, None].expand(-1, len(_AIMS), -1), level).flatten(0, 1)
        owners = jobs.repeat_interleave(len(_AIMS))
        known.offer(owners, known.stretched(owners, aimed, 1, 0.5))
        jobs = jobs[known.least[jobs] < before * (1 - tolerance)]


def _slopes(known: Incumbents, jobs: Tensor, need: Tensor) -> Tensor:
    """(k, C) of the `need` (k,) at each best flip, by a step within bounds in each free fine column."""
    lattice, rows = known.lattice, known.best[jobs]
    step = _SLOPE_STEP * known.least[jobs, None] * lattice.unit
    step = step.ceil().where(lattice.whole, step)
    beside = (rows + step).where(rows + step <= known.upper[jobs], (rows - step).maximum(known.lower[jobs]))
    at, column = ((beside != rows) & ~lattice.coarse).nonzero().unbind(1)
    logits = known.logits_after(jobs, rows, Moves(at, column, beside[at, column]))
    rise = known.needs(jobs[at], known.rival[jobs[at]], logits) - need[at]
    return torch.zeros_like(rows).index_put_(
        (at, column), (rise / (beside - rows)[at, column]).nan_to_num(0, 0, 0)
    )
