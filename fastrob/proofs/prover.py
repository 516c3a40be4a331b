"""From one input of a problem and a mask to a network of margins, which is checked against the model."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from fastrob.checks import generator
from fastrob.model.space import rows_of
from fastrob.proofs.affine import Affine, Source, UnsupportedError
from fastrob.proofs.branching import Verdict, prove
from fastrob.proofs.domains import least_steps, need_true_model
from fastrob.proofs.network import layers_of, outputs_at
from fastrob.proofs.region import Region
from fastrob.proofs.tracing import traced
from fastrob.solver.problem import Problem

TIME_LIMIT = 10.0
MOST_OUTPUTS = 4096
# Radii and scales are rounded to float32 on their way in and out.
_RADIUS_SLACK = 1 + 1e-6
# The traced network is compared with the model at random moves of these shares of the room.
_CHECKED_SHARES = (0, 0.01, 0.03, 0.1, 0.3, 1, 1, 1)
# They agree within this share of the largest margin, and this many times the model's own noise.
_AGREEMENT, _CLEARANCES = 1e-3, 4


class Prover:
    """Proves that no move of the features `mask` (F,) flips input `row`. Raises UnsupportedError at once."""

    def __init__(self, problem: Problem, row: int, mask: Tensor) -> None:
        space = problem.space
        need_true_model(problem)
        self._problem, self._source = problem, space.everyone[row : row + 1]
        self._free = space.elements(mask[None], self._source)[0].nonzero()[:, 0]
        self._x, self._scale = space.x[row].double(), space.scale[self._free].double()
        # Without bounds, an input is still a finite number of its type.
        largest = torch.finfo(space.dtype).max
        lower, upper = (
            (rows_of(side, self._source)[0].double().clamp(-largest, largest) - self._x)[self._free]
            for side in (space.lower, space.upper)
        )
        self._low, self._high = (lower / self._scale).clamp(max=0), (upper / self._scale).clamp(min=0)
        self._least_steps = least_steps(problem, row)[self._free]

        move = Source(torch.zeros_like(self._scale), torch.zeros_like(self._scale))
        point = (move.through(self._placed, self._scale) + self._x).through(lambda one: one[None])
        logits, rounding = traced(lambda at: problem.logits(at, self._source), space.x[self._source], point)
        margins, self._rivals = self._margins(logits)
        if problem.classifier.variables is not None:  # A table's own columns may be float32.
            rounding = max(rounding, torch.finfo(torch.float32).eps)
        self._layers = layers_of(margins, move, rounding)
        self._check()

    @property
    def reach(self) -> float:
        """The norm of the longest move within bounds."""
        return float(vector_norm(self._high.maximum(-self._low), self._problem.norm))

    def attempt(self, radius: float, deadline: float, quick: bool = False) -> Verdict:
        """For moves up to `radius`, which may be inf. A verdict's move is over all elements, (n,)."""
        radius *= _RADIUS_SLACK
        low, high = (side.where(self._least_steps <= radius, 0) for side in (self._low, self._high))
        region = Region.within(low, high, self._problem.norm, radius)
        verdict = prove(self._layers, region, self._problem.goal.needs_all, deadline, quick)
        if verdict.move is None:
            return verdict
        # Part of a switch of category or of a whole step is no real input, and so has no margin.
        margin = math.inf if (verdict.move * self._least_steps).any() else verdict.margin
        return Verdict(False, self._placed(verdict.move, 1).to(self._problem.space.x.dtype), margin)

    def _placed(self, move: Tensor, scale: Tensor | float) -> Tensor:
        return torch.zeros_like(self._x).index_add(0, self._free, move * scale)

    def _margins(self, logits: Affine) -> tuple[Affine, Tensor]:
        """The goal's finite margins, less the clearance within which the model's scores could tie."""
        problem, classes = self._problem, logits.shape[1]
        if classes > MOST_OUTPUTS:
            raise UnsupportedError(
                f"the model has {classes:,} outputs, and proofs take up to {MOST_OUTPUTS:,}"
            )
        corners = torch.eye(classes + 1, dtype=torch.float64, device=self._x.device)[:, 1:]
        margins = problem.goal.margins(corners, self._source.expand(classes + 1))
        rivals = margins[0].isfinite().nonzero()[:, 0]
        at_zero, weights = margins[0, rivals], (margins[1:, rivals] - margins[0, rivals]).T
        return logits.through(linear, weights) + (at_zero - problem.clearance[self._source]), rivals

    def _check(self) -> None:
        problem, source = self._problem, self._source.expand(len(_CHECKED_SHARES))
        # Bounds may be far wider than any real input, and the model may overflow out there.
        span = float((self._x / problem.space.scale).abs().max()) or 1.0
        draws = torch.rand(len(source), len(self._free), generator=generator(0)).to(self._x)
        moves = self._low.clamp(min=-span).lerp(self._high.clamp(max=span), draws)
        moves *= moves.new_tensor(_CHECKED_SHARES)[:, None]
        points = self._x.repeat(len(source), 1).index_add_(1, self._free, moves * self._scale)
        points = points.to(problem.space.x.dtype)
        moves = (points - self._x)[:, self._free] / self._scale

        logits, clearance = problem.logits(points, source).double(), problem.clearance[self._source]
        real = problem.goal.margins(logits, source)[:, self._rivals]
        miss = (outputs_at(self._layers, moves) + clearance - real).abs().max()
        if not miss <= _AGREEMENT * real.abs().max() + _CLEARANCES * clearance:
            raise UnsupportedError(
                f"the traced network misses the model's margins by {float(miss):.3g}, so the model does "
                "something that fastrob could not follow"
            )


def checked_time_limit(seconds: Any) -> float:
    if seconds is None:
        return TIME_LIMIT
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) >= 0:
        raise ValueError(f"time_limit must be a number of seconds from 0 up, not {seconds!r}")
    return float(seconds)
