"""The values that a search without gradients tries in one column at a time, and their sums."""

import math

import torch
from torch import Tensor

from fastrob.solver.discrete.lattice import Incumbents, Moves, least_by

# A number is tried this many half octaves below the radius, to either side of x.
_RUNGS = (0, 1, 2, 3, 4, 6, 8)
# And at these multiples of the change that it has.
_NEAR = (0.6, 0.85, 1.2)
# The radius, in scales, until a flip is known.
_FIRST_RADIUS = 4.0
# Costs are traded against margins at up to this many octaves from the rate of the best flip.
_RATE_OCTAVES, _HALVINGS = 7.0, 6
# Moves add up to less than their sum, so a combination may aim this share of the margin past the boundary.
_OVERSHOOT = 0.5
_BARRED = 1e30
_NONE = slice(0)


def single_moves(
    known: Incumbents, jobs: Tensor, rows: Tensor, phase: float = 0.0, landmarks: slice = _NONE
) -> tuple[Moves, Tensor]:
    """The moves from `rows` (k, C) that are cheaper than their job's best flip, and what each costs alone.

    A column may be put back. A coarse one may take any value, and a fine one a rung of a ladder or one of
    these `landmarks`. Like radii have the same rungs, so that jobs share rows. `phase` shifts the rungs.
    """
    lattice, origin = known.lattice, known.origin[jobs]
    fine, ladders = _ladders(known, jobs, rows, phase)
    coarse = lattice.move_value + origin.where(~lattice.categorical, 0)[:, lattice.move_column]
    marks = lattice.landmark_value[landmarks].expand(len(jobs), -1)
    columns = torch.cat([lattice.every, lattice.move_column, fine, lattice.landmark_column[landmarks]])
    at, place = known.free[jobs][:, columns].nonzero().unbind(1)
    job, column, value = jobs[at], columns[place], torch.cat([origin, coarse, ladders, marks], 1)[at, place]
    cost = lattice.steps(value, origin[at, column], column)
    useful = (value >= known.lower[job, column]) & (value <= known.upper[job, column])
    useful &= (cost < known.least[job] * (1 - 1e-6)) & (value != rows[at, column])
    kept = useful.nonzero()[:, 0]
    return Moves(at, column, value).picked(kept), cost[kept]


def _ladders(known: Incumbents, jobs: Tensor, rows: Tensor, phase: float) -> tuple[Tensor, Tensor]:
    """Columns (m,) and values (k, m): each fine column's ends, its rungs, and some near those of `rows`."""
    lattice, fine = known.lattice, known.lattice.fine
    origin, lower, upper = (one[jobs][:, fine, None] for one in (known.origin, known.lower, known.upper))
    radius = known.least[jobs, None, None].nan_to_num(posinf=_FIRST_RADIUS)
    reach = 2 ** (((2 * radius.log2() - phase).floor() + phase) / 2) * lattice.unit[fine, None]
    ends, rungs = torch.cat([lower, upper], 2), 0.5 ** (origin.new_tensor(_RUNGS) / 2)
    steps = ((ends - origin).clamp(-reach, reach)[..., None] * rungs).flatten(2)
    near = (rows[:, fine, None] - origin) * origin.new_tensor(_NEAR)
    values = torch.cat([ends, origin + steps, origin + near], 2).clamp(lower, upper)
    values = values.round().where(lattice.whole[fine, None], values)
    return fine.repeat_interleave(values.shape[2]), values.flatten(1)


def combined(
    known: Incumbents, jobs: Tensor, rows: Tensor, need: Tensor, moves: Moves, cost: Tensor, change: Tensor
) -> Tensor:
    """(k, halvings, C) rows that would be cheapest for their margin if the `change` (m,) of moves added up.

    At a given rate of margin per cost, each column takes its own best move, if any. The rate is bisected
    until the row is as dear as the job's best, or is well past the boundary. `need` (k,) and `change` are in
    shares of x's margin.
    """
    norm, least, own = known.problem.norm, known.least[jobs], known.lattice.steps(rows, known.origin[jobs])
    radius = least.nan_to_num(posinf=_FIRST_RADIUS)[:, None]
    # A move that neither lowers the margin nor saves is never taken. The last entries stand for no move.
    kept = ((change < 0) | (cost < own[moves.at, moves.column])).nonzero()[:, 0]
    at, column, value = moves.picked(kept)
    cells = torch.cat([at * rows.shape[1] + column, torch.arange(rows.numel(), device=at.device)])
    value, cost = torch.cat([value, rows.flatten()]), torch.cat([cost[kept], own.flatten()])
    change, at = torch.cat([change[kept], rows.new_zeros(rows.numel())]), cells // rows.shape[1]
    share = cost / radius[at, 0]
    spent, level, found = share if norm == math.inf else share**norm, torch.zeros_like(least), []
    for halving in range(1, _HALVINGS + 1):
        if norm == math.inf:
            worth = change + 1e-9 * spent + _BARRED * (spent > (2 ** (level / 2))[at])
        else:
            worth = change + (2**-level)[at] * spent
        taken = least_by(cells, worth, rows.numel()).view_as(rows)
        found.append(value[taken])
        dear = torch.linalg.vector_norm(cost[taken], norm, 1) >= least
        past = need + change[taken].sum(1) < -_OVERSHOOT
        level = level + torch.where(dear | past, -1, 1) * _RATE_OCTAVES / 2**halving
    return torch.stack(found, 1)
