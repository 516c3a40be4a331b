"""What each feature does to the margin. It ranks the features that no epsilon tells apart."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fastrob.solver import Problem
from fastrob.solver.discrete.falls import Falls

# The effect of a feature that has one, but not near x or not towards a flip.
_LEAST = 1e-3


class Effects:
    """For the B inputs `owners`. A table's columns are measured, and other features go by their gradient.

    Attributes:
        any: (B, F) the features that have been seen to change the model's output, at x or at a witness.
        least_step: (F,) the norm of the smallest change to each.
    """

    def __init__(self, problem: Problem, owners: Tensor) -> None:
        space, variables = problem.space, problem.classifier.variables
        self._problem, self._owners = problem, owners
        self.least_step = space.x.new_tensor(
            [one.whole / one.unit for one in variables] if variables else [0]
        )
        self._falls = Falls.measured(problem, owners) if variables else None
        self._shares = space.x.new_zeros(len(owners), space.features)
        if self._falls is None and problem.model.no_gradient is None:
            x = space.x[owners]
            nearest = one_hot(problem.rivals[owners, 0].clamp(min=0).long(), problem.goal.margin_count).to(x)
            slope = problem.gradient(x, owners, problem.goal.logit_weights(nearest, owners))[1]
            sizes = space.pool((slope * space.scale).abs().nan_to_num(0, 0), owners)
            self._shares = normalize(sizes, 1, eps=torch.finfo(x.dtype).tiny)
        self.any = self._shares > 0 if self._falls is None else self._falls.matters

    def within(self, radius: Tensor) -> Tensor:
        """(B, F) from above 0 to 1, for changes of up to `radius` (B,)."""
        shares = self._shares if self._falls is None else self._falls.within(radius).to(self._shares)
        return shares + _LEAST * shares.amax(1, keepdim=True).clamp(min=_LEAST)

    def moved(self, rows: Tensor, witness: Tensor) -> Tensor:
        """(k, F) the features with an effect that each witness moves. `rows` (k,) are among the owners.

        A feature that has shown no effect yet is put back in one witness, to see if it has one there.
        """
        problem, space, source = self._problem, self._problem.space, self._owners[rows]
        x = space.x[source]
        moved = space.changed(witness, source)
        at, feature = (moved & ~self.any[rows]).nonzero().unbind(1)
        tried = torch.full_like(self.any, -1, dtype=at.dtype).view(-1)
        tried = tried.scatter_reduce_(0, rows[at] * space.features + feature, at, "amax").view_as(self.any)
        pairs = (tried >= 0).nonzero()
        for some in pairs.split(problem.model.chunk)[: len(pairs)]:
            row, feature = some.unbind(1)
            at = tried[row, feature]
            alone = torch.arange(space.features, device=at.device) == feature[:, None]
            back = x[at].where(space.elements(alone, source[at]), witness[at])
            change = problem.logits(back, source[at]) - problem.logits(witness[at], source[at])
            self.any[row, feature] = (change.abs() > problem.clearance[source[at], None] / 2).any(1)
        return moved & self.any[rows]
