"""The moves that a proof is about: a ball of the norm, cut by the bounds."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

# In L1 a move is spent on the steepest elements: this many times as many as it takes at their mean room.
_L1_CANDIDATES = 2
_L2_STEPS = 4


@dataclass(frozen=True, eq=False)
class Region:
    """Moves (N, k) of the free elements, in units of scale."""

    low: Tensor  # (k,) from -radius to 0
    high: Tensor  # (k,) from 0 to radius
    norm: float
    radius: float

    @classmethod
    def within(cls, low: Tensor, high: Tensor, norm: float, radius: float) -> "Region":
        low, high = low.clamp(min=-radius), high.clamp(max=radius)
        holds_the_box = vector_norm(high.maximum(-low), norm) <= radius
        return cls(low, high, math.inf if holds_the_box else norm, radius)

    @cached_property
    def middle(self) -> Tensor:
        return self.high / 2 + self.low / 2

    @cached_property
    def half(self) -> Tensor:
        return self.high / 2 - self.low / 2

    def lowest(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """(N,) a lower bound on `slopes @ move` over the region, and (N, k) a move at or near the minimum.

        In L1 and L2 the bound is the Lagrangian dual's, so it holds whatever multiplier is found.
        """
        corner = torch.addcmul(self.middle, slopes.sign(), self.half, value=-1)
        if self.norm == math.inf:
            return vecdot(slopes, corner), corner
        room = corner.abs()
        steepness = slopes.abs().mul_(room.sign())
        gain, length = (self._in_l1 if self.norm == 1 else self._in_l2)(steepness, room)
        return -gain, length.copysign_(corner)

    @cached_property
    def _candidates(self) -> int:
        needed = self.radius / float(self.half.mean())
        return min(len(self.half), 8 + math.ceil(_L1_CANDIDATES * needed))

    def _in_l1(self, steepness: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
        """A fractional knapsack, whose multiplier is the steepness at which the radius is used up."""
        steepest, places = steepness.topk(self._candidates)
        rooms = room.gather(1, places)
        left = self.radius - (rooms.cumsum(1) - rooms)
        # No element beyond the candidates is steeper than the multiplier, so none adds to the dual.
        multiplier = steepest.where(left > 0, math.inf).amin(1, keepdim=True)
        gain = self.radius * multiplier[:, 0] + vecdot((steepest - multiplier).relu_(), rooms)
        return gain, torch.zeros_like(room).scatter_(1, places, rooms.minimum(left.relu_()))

    def _in_l2(self, steepness: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
        """Elements move by `reach` times their steepness, as far as they have room."""
        tiny = torch.finfo(room.dtype).tiny ** 0.25
        squares, room_squares = steepness.square(), room.square()
        reach = self.radius / squares.sum(1, keepdim=True).sqrt().clamp(min=tiny)
        for _ in range(_L2_STEPS):
            stopped = (reach * steepness > room).to(room.dtype)
            left = self.radius**2 - vecdot(stopped, room_squares)
            moving = vecdot(1 - stopped, squares).clamp(min=tiny**2)
            reach = reach.maximum((left.relu_() / moving).sqrt()[:, None])
        length = room.minimum(reach * steepness)
        unused = self.radius**2 - vecdot(length, length)
        return vecdot(steepness, length) + unused / (2 * reach[:, 0]), length
