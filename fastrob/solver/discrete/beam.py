"""A beam search over the coarse columns, which prices the fine ones by the model's linearisation."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrob.checks import generator
from fastrob.solver.discrete.descent import Descent, FineDescent
from fastrob.solver.discrete.lattice import Incumbents

# An estimate may be this much too low, so rows are pruned only past it.
DOUBT = 1.25
# Ranks a row that the fine columns cannot flip after all that they can.
OUT_OF_REACH = 1e9
# Rows tried on the model at each depth, for each that is kept.
_TRIED = 3
# Depths without a better row after which a job is left.
_PATIENCE = 2
_WARY_LOOKS = 2


class Beam:
    """A lane is a job and a rival class. Its rows (lanes, K, C) have d coarse columns changed at depth d.

    A `wary` search follows each row to its own boundary before it believes an estimate, and prunes by none.
    """

    def __init__(self, known: Incumbents, width: int, *, wary: bool) -> None:
        self._wary = wary
        self._known, self._lattice, self._width, self._norm = known, known.lattice, width, known.problem.norm
        self._fine = known.lattice.fine
        self._salt = torch.randint(2**40, known.lattice.unit.shape, generator=generator(0)).to(
            known.source.device
        )

    def search(self, jobs: Tensor, rival: Tensor, keep: int) -> tuple[Tensor, Tensor]:
        """The `keep` most promising rows of each lane, and the norm at which each is expected to flip."""
        known, lattice = self._known, self._lattice
        pool = known.origin[jobs, None].repeat(1, keep, 1)
        hopes = torch.full_like(pool[..., 0], math.inf)
        doubt = (
            1
            + (OUT_OF_REACH if self._wary else DOUBT - 1)
            * (known.free[jobs] & ~lattice.coarse).any(1).double()
        )
        lanes, stale = torch.arange(len(jobs), device=jobs.device), torch.zeros_like(jobs)
        rows, alive = pool[:, :1], torch.ones_like(hopes[:, :1], dtype=torch.bool)
        first_need = torch.empty(0)
        for depth in range(int(lattice.coarse.sum()) + 1):
            own = jobs[lanes]
            need, slope = self._linearise(own, rival[lanes], rows, alive)
            for _ in range(_WARY_LOOKS * self._wary):
                descent = self._descent(own, slope)
                rows = descent.moved(rows, descent.reach(need[..., None])[0])
                need, slope = self._linearise(own, rival[lanes], rows, alive)
            if self._wary:
                owners = own[alive.nonzero()[:, 0]]
                known.offer(owners, known.stretched(owners, rows[alive], DOUBT, 0.5))
            steps = lattice.steps(rows, known.origin[own, None]) * lattice.coarse
            cost = torch.linalg.vector_norm(steps, self._norm, dim=-1)
            _, hope = self._estimate(own, self._descent(own, slope), need[..., None], cost[..., None])
            hope = hope[..., 0].where(alive, math.inf)
            if depth == 0:
                first_need = need
            else:
                stale[lanes] = (stale[lanes] + 1) * (hope.amin(1) >= hopes[lanes, 0])
                hopes[lanes], best = torch.cat([hopes[lanes], hope], 1).topk(keep, largest=False)
                pool[lanes] = _pick(torch.cat([pool[lanes], rows], 1), best)

            kept = self._choose(hope, first_need[lanes] - need, cost, self._width)
            rows, slope, need, cost, alive = (_pick(one, kept) for one in (rows, slope, need, cost, alive))
            alive = alive & (stale[lanes, None] < _PATIENCE)
            bound = known.least[own].minimum(hopes[lanes, 0] * doubt[lanes]) * (1 - 1e-6)
            rows, alive = self._children(own, rows, alive, need, slope, cost, bound, first_need[lanes])
            going = alive.any(1)
            if not going.any():
                break
            lanes, rows, alive = lanes[going], rows[going], alive[going]
        return pool, hopes

    def _linearise(self, jobs: Tensor, rival: Tensor, rows: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        """The need with the fine columns at their own values, as seen from the rows, and the slope."""
        known, lattice, fine = self._known, self._lattice, self._fine
        need, slope = rows.new_zeros(alive.shape), rows.new_zeros(*alive.shape, len(lattice.place))
        lane = alive.nonzero()[:, 0]
        need[alive], slope[alive] = known.linearise(jobs[lane], rows[alive], rival[lane])
        moved = (rows - known.origin[jobs, None])[..., fine]
        return need - (slope[..., lattice.first[fine]] * moved).sum(-1), slope

    def _descent(self, jobs: Tensor, slope: Tensor) -> FineDescent:
        return FineDescent(self._known, jobs, slope[..., self._lattice.first[self._fine]])

    def _estimate(self, jobs: Tensor, descent: Descent, need: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
        level, fine_cost, left = descent.reach(need)
        clearance = self._known.problem.clearance[self._known.source[jobs], None, None]
        return level, self._joined(cost, fine_cost).where(left == 0, OUT_OF_REACH + left / clearance)

    def _joined(self, first: Tensor, second: Tensor) -> Tensor:
        return (
            first + second
            if self._norm == 1
            else first.hypot(second)
            if self._norm == 2
            else first.maximum(second)
        )

    def _choose(self, hope: Tensor, gain: Tensor, cost: Tensor, count: int) -> Tensor:
        """Half for how cheaply they flip, and half for their gain per cost, which pays off later."""
        if hope.shape[1] <= count:
            return torch.arange(hope.shape[1], device=hope.device).expand_as(hope)
        cheap = hope.topk(count - count // 2, largest=False).indices
        thrift = (
            (gain / (cost.square() if self._norm == 2 else cost))
            .nan_to_num()
            .where(hope.isfinite(), -math.inf)
        )
        return thrift.scatter(1, cheap, math.inf).topk(count).indices

    def _children(
        self,
        jobs: Tensor,
        rows: Tensor,
        alive: Tensor,
        need: Tensor,
        slope: Tensor,
        cost: Tensor,
        bound: Tensor,
        first_need: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The rows one move on that the linearisation likes best, with their fine columns at its boundary."""
        known, lattice = self._known, self._lattice
        column = lattice.move_column
        lower, origin, upper = (
            one[jobs][:, None, column] for one in (known.lower, known.origin, known.upper)
        )
        value = lattice.move_value + origin.where(~lattice.categorical[column], 0)  # (lanes, 1, M)
        cost = self._joined(cost[..., None], lattice.steps(value, origin, column))
        allowed = (value != origin) & (value >= lower) & (value <= upper) & (rows[..., column] == origin)
        allowed &= alive[..., None] & (cost < bound[:, None, None])
        to, away = (lattice.linear(slope, one.expand_as(cost), column) for one in (value, origin))
        need = need[..., None] + to - away
        level, hope = self._estimate(jobs, self._descent(jobs, slope), need, cost)

        changes = (rows - known.origin[jobs, None]).where(lattice.coarse, 0).long()
        keys = (changes * self._salt).sum(-1, keepdim=True) + (value - origin).long() * self._salt[column]
        hope = hope.where(
            _firsts(keys.where(allowed, 0).flatten(1)).view_as(hope) & allowed, math.inf
        ).flatten(1)
        chosen = self._choose(hope, first_need - need.flatten(1), cost.flatten(1), _TRIED * self._width)

        parent, move = chosen // len(column), chosen % len(column)
        rows = _pick(rows, parent).scatter(2, column[move, None], value[:, 0].gather(1, move)[..., None])
        rows = self._descent(jobs, _pick(slope, parent)).moved(
            rows, level.flatten(1).gather(1, chosen)[..., None]
        )
        return rows, hope.gather(1, chosen).isfinite()


def _pick(values: Tensor, places: Tensor) -> Tensor:
    return values[torch.arange(len(values), device=values.device)[:, None], places]


def _firsts(keys: Tensor) -> Tensor:
    """Flags the first of each key in a lane: two orders of the same moves give one row."""
    ranked, order = keys.sort(dim=1, stable=True)
    fresh = pad(ranked[:, 1:] != ranked[:, :-1], (1, 0), value=True)
    return torch.empty_like(fresh).scatter_(1, order, fresh)
