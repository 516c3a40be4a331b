"""The exact cheapest way to lower a linear margin with the fine columns."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrob.solver.discrete.lattice import Incumbents

_TINY = 1e-300


class Descent:
    """The cheapest ways to lower a linear margin within a box; `pull` and `room` (..., F) are scaled.

    They form one path, along which the gain is piecewise linear in a level.
    """

    def __init__(self, pull: Tensor, room: Tensor, norm: float) -> None:
        pull, room = pad(pull, (1, 0)), pad(room * (pull > 0), (1, 0))  # The path starts at zero.
        self._norm, self._room = norm, room
        self._rate = pull if norm == 2 else torch.ones_like(pull)
        full_at = room / self._rate.clamp(min=_TINY)
        order = ((-pull).where(room > 0, -math.inf) if norm == 1 else full_at).argsort(-1)
        pull, room, rate = (one.gather(-1, order) for one in (pull, room, self._rate))
        self._gains = (pull * room).cumsum(-1)
        if norm == 1:
            self._levels = room.cumsum(-1)
            self._waits = torch.empty_like(room).scatter_(-1, order, self._levels - room)
        else:
            self._levels, self._waits = full_at.gather(-1, order), torch.zeros_like(room)
            self._moving = pad((pull * rate).flip(-1).cumsum(-1).flip(-1)[..., 1:], (0, 1))
            self._gains = self._gains + self._levels * self._moving
        self._spent = room.square().cumsum(-1)

    def reach(self, need: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For needs (..., M): the level, its norm, and the need that is left at the end of the path."""
        met = need.clamp(min=0).minimum(self._gains[..., -1:])
        after = torch.searchsorted(self._gains, met.contiguous()).clamp(max=self._gains.shape[-1] - 1)
        before = (after - 1).clamp(min=0)
        start = self._gains.gather(-1, before)
        share = (met - start) / (self._gains.gather(-1, after) - start).clamp(min=_TINY)
        level = cost = self._levels.gather(-1, before).lerp(self._levels.gather(-1, after), share)
        if self._norm == 2:
            cost = (self._spent.gather(-1, before) + level.square() * self._moving.gather(-1, before)).sqrt()
        return level, cost, (need - met).clamp(min=0)

    def move(self, level: Tensor) -> Tensor:
        """(..., F) how far each column has gone at `level` (..., 1)."""
        return (level * self._rate - self._waits).clamp(min=0).minimum(self._room)[..., 1:]


class FineDescent(Descent):
    """From x, for k jobs, down the `slope` (k, K, fine columns)."""

    def __init__(self, known: Incumbents, jobs: Tensor, slope: Tensor) -> None:
        self._fine, self._down = known.lattice.fine, -slope.sign()
        lower, self._origin, upper = (
            one[jobs, None][..., self._fine] for one in (known.lower, known.origin, known.upper)
        )
        self._unit = known.lattice.unit[self._fine]
        room = torch.where(slope > 0, self._origin - lower, upper - self._origin) / self._unit
        super().__init__(slope.abs() * self._unit, room, known.problem.norm)

    def moved(self, rows: Tensor, level: Tensor) -> Tensor:
        """The rows (k, K, C) with their fine columns at `level` (k, K, 1)."""
        return rows.index_copy(2, self._fine, self._origin + self._down * self.move(level) * self._unit)
