"""Gradients by finite differences, for the columns whose effect autograd cannot see."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastrob.checks import generator
from fastrob.domains.table.columns import Category, Column, Number
from fastrob.model import Classifier
from fastrob.model.outputs import outputs_of
from fastrob.model.preparing import prepared

# A number's slope is that over this many scales to either side, which spans several splits of a forest.
_STEP = 0.25
# The slope over its whole range has this weight, so that a step further away does not go unnoticed.
_RANGE_WEIGHT = 0.1
_PASS_ELEMENTS = 2**20
# Outputs that differ by less than this share of their size may differ by rounding alone.
_NOISE = 1e-5


def element_slices(columns: Sequence[Column]) -> list[slice]:
    ends = torch.tensor([column.width for column in columns]).cumsum(0).tolist()
    return [slice(end - column.width, end) for column, end in zip(columns, ends, strict=True)]


class Differenced(nn.Module):
    """`model`, which sees only valid values in the `blind` columns. Their slopes come from trying others."""

    def __init__(
        self, model: Callable[[Tensor], Any], columns: Sequence[Column], blind: Sequence[bool]
    ) -> None:
        super().__init__()
        self.model = model
        pairs = zip(columns, element_slices(columns), blind, strict=True)
        self._blind = [(column, elements) for column, elements, is_blind in pairs if is_blind]

    def forward(self, x: Tensor) -> Tensor:
        valid = self._valid(x)
        scores = self._scores(valid)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return scores
        trials = sum(one.choices if isinstance(one, Category) else 4 for one, _ in self._blind)
        rows = max(1, _PASS_ELEMENTS // (trials * x.shape[1]))
        with torch.no_grad():
            slopes = torch.cat(list(map(self._slopes, valid.split(rows), scores.split(rows))))
        # Zero, with the slopes as its gradient.
        carrier = torch.einsum("kn,knc->kc", x - x.detach(), slopes.nan_to_num(0, 0, 0))
        return scores + carrier.to(scores).view_as(scores)

    def _scores(self, x: Tensor) -> Tensor:
        return outputs_of(self.model(x), len(x))

    def _valid(self, x: Tensor) -> Tensor:
        valid = x.clone()
        for column, elements in self._blind:
            part = x.detach()[:, elements]
            if isinstance(column, Category):
                part = torch.zeros_like(part).scatter_(1, part.argmax(1, keepdim=True), 1)
            valid[:, elements] = part.round() if isinstance(column, Number) and column.whole else part
        return valid

    def _slopes(self, x: Tensor, scores: Tensor) -> Tensor:
        """(k, n, outputs). That of a category's element is what a switch to it changes."""
        trials = [_trials(column, elements, x) for column, elements in self._blind]
        scores = scores.reshape(len(x), -1)
        tried = self._scores(torch.cat(trials, 1).flatten(0, 1)).reshape(len(x), -1, scores.shape[1])
        changes = (tried - scores[:, None]).to(x).split([one.shape[1] for one in trials], 1)
        slopes = x.new_zeros(*x.shape, scores.shape[1])
        for (column, elements), rows, change in zip(self._blind, trials, changes, strict=True):
            if isinstance(column, Category):
                slopes[:, elements.start : elements.start + column.choices] = change
            else:
                values = rows[:, :, elements.start, None]
                near, far = ((change[:, 2:] - change[:, :2]) / (values[:, 2:] - values[:, :2])).unbind(1)
                slopes[:, elements.start] = near.lerp(far.nan_to_num(0, 0, 0), _RANGE_WEIGHT)
        return slopes


def _trials(column: Column, elements: slice, x: Tensor) -> Tensor:
    """(k, trials, n) with each category; or with a number a step down, lowest, a step up, and highest."""
    if isinstance(column, Category):
        rows = x[:, None].repeat(1, column.choices, 1)
        rows[:, :, elements] = torch.eye(column.choices, column.width).to(x)
        return rows
    value, rows = x[:, elements.start], x[:, None].repeat(1, 4, 1)
    step = math.ceil(_STEP * column.scale) if column.whole else _STEP * column.scale
    lowest = value.clamp(max=max(column.lower, column.landmarks[0]))
    highest = value.clamp(min=min(column.upper, column.landmarks[-1]))
    sides = [(value - step).maximum(lowest), lowest, (value + step).minimum(highest), highest]
    rows[:, :, elements.start] = torch.stack(sides, 1)
    return rows


def blind_columns(model: Callable[[Tensor], Any], columns: Sequence[Column], sample: Tensor) -> list[bool]:
    """The columns that change the outputs on the `sample` of points, and yet never have a gradient."""
    # A tolerance leaves the outputs as they are, and frozen points are never jittered into invalid ones.
    plain = Classifier(model, bounds=None, frozen=True, tolerance=1.0)
    with prepared(plain, sample, 2, None) as (_, space, ready):
        if ready.no_gradient is not None:
            return [True] * len(columns)
        x, source = space.x, space.everyone
        outputs = ready.logits(x, source)
        weights = torch.randn(outputs.shape, generator=generator(0)).to(outputs)
        gradient = ready.gradient(x, source, weights)[1].nan_to_num(0)
        noise = max(_NOISE, 8 * ready.rounding) * outputs.nan_to_num(0, 0, 0).abs().max()

        def is_blind(elements: slice) -> bool:
            if gradient[:, elements].any():
                return False
            moved = x.clone()
            moved[:, elements] = x[:, elements].roll(1, 0)
            after, slope = ready.gradient(moved, source, weights)
            return bool(
                ((after - outputs).abs() > noise).any() and not slope[:, elements].nan_to_num(0).any()
            )

        return list(map(is_blind, element_slices(columns)))
