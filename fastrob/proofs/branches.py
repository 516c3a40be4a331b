"""Parts of a region, in each of which some ReLUs are held on or off, and the search for their best bounds.

The multipliers are those of alpha- and beta-CROWN (Xu et al., 2021; Wang et al., 2021).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import vecdot

from fastrob.proofs.relaxation import Bound, Lines, Relaxation

# A branch inherits its parent's knobs, so a few shrinking steps are enough.
_STEPS, _RATE, _DECAY = 8, 0.3, 0.8
_MEMORY = 0.9  # of the mean square of each knob's gradient
_BLEND_RATE = 3
# A chord loses the whole gap. A line under the ReLU can be tilted, and so loses about this share of it.
_LOWER_LINE_SHARE = 0.1
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Branches:
    """N branches of a network with H ReLUs and R margins."""

    sides: Tensor  # (N, H) 1 where a ReLU is held on, -1 where it is held off, and otherwise 0
    knobs: Tensor  # (N, H) the multiplier of a ReLU that is held, and otherwise the slope of its lower line
    blend: Tensor  # (N, R) logits of the weights with which the margins are summed
    retries: Tensor  # (N,) rounds that it has spent with nothing left to split

    def __len__(self) -> int:
        return len(self.sides)

    def __getitem__(self, rows: Tensor | slice) -> "Branches":
        return self._map(lambda part: part[rows])

    def __add__(self, other: "Branches") -> "Branches":
        return self._map(lambda *parts: torch.cat(parts), other)

    def split(self, losses: Tensor, wanted: int) -> "Branches":
        """Splits each at its ReLU of the largest loss (N, H), and again until there are `wanted`."""
        branches = replace(self, retries=self.retries + ~losses.any(1))
        while losses.any():
            loss, relu = losses.max(1)
            parents = torch.arange(len(loss), device=loss.device).repeat_interleave(1 + (loss > 0))
            branches, losses = branches[parents], losses[parents]
            children = (loss[parents] > 0).nonzero()[:, 0]
            held = children, relu[parents[children]]
            branches.sides[held] = branches.sides.new_tensor([1, -1]).repeat(len(children) // 2)
            branches.knobs[held] = losses[held] = 0
            if len(branches) >= wanted:
                break
        return branches

    def _map(self, change: Callable[..., Tensor], *others: "Branches") -> "Branches":
        return Branches(*map(change, *(vars(one).values() for one in (self, *others))))


class Ascent:
    """Raises the bounds of branches by RMSprop on their knobs."""

    def __init__(self, relaxation: Relaxation, blend: Tensor) -> None:
        """`blend` (N, R) makes the roots. One that leaves a margin out, at -inf, leaves it out for good."""
        self._relaxation = relaxation
        self._root = root = relaxation.lines_below(-1)
        knobs = root.below.expand(len(blend), -1)
        zero = blend.new_zeros((), dtype=torch.int8)
        self.roots = Branches(zero.expand(knobs.shape), knobs, blend, zero.expand(len(blend)))
        # A multiplier of 1 gives a ReLU as much say in the bound as the mean one in doubt has.
        widths, in_doubt = (root.high - root.low).clamp(min=_TINY), root.gap > 0
        say = relaxation.bound(blend[-1:].softmax(1), root).costs.abs() * widths * in_doubt
        mean_say = say.sum() / in_doubt.sum().clamp(min=1)
        self._unit = (mean_say.where(mean_say > 0, 1) / widths).where(in_doubt, 0)

    def lines(self, branches: Branches) -> Lines:
        """With a multiplier of 1 on each ReLU that is held."""
        sides, root = branches.sides, self._root
        lines = Lines.over(root.low.where(sides <= 0, 0), root.high.where(sides >= 0, 0))
        return replace(lines, push=-sides * self._unit)

    def __call__(self, branches: Branches) -> tuple[Branches, Bound, Tensor]:
        """The branches with better knobs, their best bounds, and (N, H) what each ReLU's relaxation loses."""
        lines, knobs, blend = self.lines(branches), branches.knobs, branches.blend
        in_doubt, held = (lines.gap > 0).to(knobs.dtype), branches.sides.abs().to(knobs.dtype)
        settled, push, ceiling = lines.above * (1 - in_doubt), lines.push, 1 / (1 - held)
        rate = _RATE * 0.5 ** branches.retries[:, None].to(knobs.dtype)
        squares, costs = torch.zeros_like(knobs), torch.zeros_like(knobs)
        best = knobs.new_full((len(knobs),), -math.inf)
        for step in range(1, _STEPS + 1):
            lines = replace(lines, below=torch.addcmul(settled, knobs, in_doubt), push=knobs * push)
            bound = self._relaxation.bound(weights := blend.softmax(1), lines)
            best = best.maximum(bound.value)
            if (best > 0).all():
                break
            inputs, margins = self._relaxation.follow(bound, lines)
            gradient = inputs * torch.addcmul(push, bound.costs.relu(), in_doubt)
            squares.lerp_(gradient.square(), 1 - _MEMORY)
            direction = gradient / (squares / (1 - _MEMORY**step)).sqrt_().clamp_(min=_TINY)
            # A slope stays within 1. A multiplier may have far to go, so its steps grow with it.
            knobs = torch.addcmul(knobs, rate * (1 + held * knobs), direction).relu_().minimum(ceiling)
            blend = blend + _BLEND_RATE * rate * _towards_highest(margins, weights)
            costs += (-bound.costs).maximum(_LOWER_LINE_SHARE * bound.costs)
            rate = rate * _DECAY
        improved = replace(branches, knobs=knobs, blend=blend)
        return improved, replace(bound, value=best), lines.gap * costs / _STEPS


def _towards_highest(margins: Tensor, weights: Tensor) -> Tensor:
    """A step of mirror ascent on the weights (N, R), which raises none of their logits by more than 1."""
    lead = margins - vecdot(margins, weights)[:, None]
    size = vecdot(lead.abs(), weights).maximum(lead.amax(1)).clamp(min=_TINY)
    return (lead / size[:, None]).clamp(min=-1)
