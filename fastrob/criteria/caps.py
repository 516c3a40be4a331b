"""What a point of a curve counts as where no flip is found."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrob.criteria.nearest import nearest_flips
from fastrob.model.space import rows_of
from fastrob.solver import Problem, Search
from fastrob.solver.choice import replaces_words

_BLOCK_ELEMENTS = 2**23
# Without bounds no norm is the largest, and a failure counts as this many times the unmasked epsilon.
_UNBOUNDED_CAP = 200


def mask_sizes(problem: Problem, counts: Tensor, criterion: str) -> Tensor:
    """(B, G) the features that may change when the top `counts` (B, G) are judged."""
    return counts if criterion == "necessity" else problem.space.counted.sum(1, keepdim=True) - counts


def largest_norms(problem: Problem, sizes: Tensor) -> Tensor:
    """(B, G) the largest norm that any `sizes` (B, G) features allow within bounds; inf without bounds."""
    space, norm = problem.space, problem.norm
    if replaces_words(problem):  # Where all the words are not enough, it takes at least one more.
        return (sizes + 1).to(space.x) ** (1 / norm)
    norms = []
    for source in problem.space.everyone.split(max(1, _BLOCK_ELEMENTS // space.x.shape[1])):
        x = space.x[source]
        room = (
            (rows_of(space.upper, source) - x).maximum(x - rows_of(space.lower, source)) / space.scale
        ).double()
        shares = space.pool(room, source, "amax") if norm == math.inf else space.pool(room**norm, source)
        shares = shares.sort(descending=True).values
        totals = shares[:, :1].expand_as(shares) if norm == math.inf else shares.cumsum(1) ** (1 / norm)
        norms.append(totals.gather(1, sizes[source].clamp(min=1) - 1))
    return torch.cat(norms).to(space.x.dtype)


@dataclass(frozen=True, eq=False)
class Caps:
    """For k inputs. They depend on no ranking, so that values from separate calls compare."""

    failure: Tensor  # (k,) what a failure counts as
    unbounded: Tensor  # (k,) where a solved value can be larger than that

    @classmethod
    def of(cls, problem: Problem, owners: Tensor, size: Tensor) -> "Caps":
        """For inputs `owners` (k,), among masks of up to `size` (k,) features."""
        space = problem.space
        sizes = torch.ones_like(space.everyone).index_put_((owners,), size)
        cap = largest_norms(problem, sizes[:, None])[owners, 0]
        unbounded = cap.isinf()
        if unbounded.any():
            unit = nearest_flips(problem, Search())[0].epsilon[owners]
            # An input that nothing flips has only its own size to go by.
            own_size = space.distance(torch.zeros_like(space.x[owners]), owners, problem.norm).clamp(min=1)
            cap = cap.where(~unbounded, _UNBOUNDED_CAP * unit.where(unit.isfinite(), own_size))
        return cls(cap, unbounded)

    def applied(self, epsilon: Tensor) -> Tensor:
        """Finite values for `epsilon` (..., k, G), in the same order.

        Without bounds, the values from half the cap up to infinity are squeezed into the cap's upper half.
        """
        cap, knee = self.failure[:, None], self.failure[:, None] / 2
        squeezed = cap - knee.square() / epsilon
        return squeezed.where(self.unbounded[:, None] & (epsilon > knee), epsilon.minimum(cap))
