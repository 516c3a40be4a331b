"""The caller's encoder, and a differentiable copy of it that is measured one column at a time."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from fastrob.domains.table.columns import Category, Column, Number, as_cells, as_points, numbers_of
from fastrob.domains.table.rulers import Floats

if TYPE_CHECKING:
    from pandas import DataFrame

Encode = Callable[["DataFrame"], Floats]

# A curve, such as a logarithm, is copied as straight pieces that miss it by this share of its height.
_CURVE_TOLERANCE = 1e-6
_FIRST_KNOTS, _MOST_KNOTS, _HALVINGS = 257, 50_000, 20
# Knots reach out from the training range by these multiples of it.
_REACH = 2.0 ** np.arange(-12, 21)


def run_encoder(encoder: Any, frame: "DataFrame") -> Floats:
    if encoder is None:
        return frame.to_numpy(np.float64, na_value=np.nan)
    return dense(getattr(encoder, "transform", encoder)(frame)).astype(np.float64)


def dense(output: Any) -> npt.NDArray[Any]:
    """From a sparse matrix, a tensor, a DataFrame or an array."""
    output = output.toarray() if hasattr(output, "toarray") else output
    return np.asarray(output.cpu() if isinstance(output, Tensor) else output)


class NoCopyError(Exception):
    """The encoder has steps, or lets values through that are not finite."""


class _Curve(nn.Module):
    """Adds a piecewise linear function of one element to some outputs."""

    knots: Tensor
    heights: Tensor
    outputs: Tensor

    def __init__(self, element: int, knots: Floats, heights: Floats) -> None:
        super().__init__()
        outputs = np.flatnonzero(heights.any(0))
        self.element = element
        for name, values in (("knots", knots), ("heights", heights[:, outputs]), ("outputs", outputs)):
            self.register_buffer(name, torch.tensor(values))

    def forward(self, x: Tensor, encoded: Tensor) -> Tensor:
        value = x[:, self.element].contiguous()
        right = torch.searchsorted(self.knots, value.detach()).clamp(1, len(self.knots) - 1)
        share = (value - self.knots[right - 1]) / (self.knots[right] - self.knots[right - 1])
        return encoded.index_add(
            1, self.outputs, self.heights[right - 1].lerp(self.heights[right], share[:, None])
        )


class EncoderCopy(nn.Module):
    """From rows as `columns` lays them out to the network's inputs, worked out in float64."""

    output_dtype = torch.float32
    weight: Tensor
    bias: Tensor

    def __init__(self, encode: Encode, columns: Sequence[Column], train: "DataFrame") -> None:
        super().__init__()
        self._encode, self._base = encode, train.iloc[[0]].copy()
        for column in columns:
            if isinstance(column, Number):
                self._base[column.name] = column.typical
        origin = encode(self._base)
        self.curves = nn.ModuleList()
        blocks: list[Floats] = []
        for column in columns:
            if isinstance(column, Category):
                blocks.append(self._categories(column))
            else:
                values = numbers_of(train[column.name], column.ruler)
                blocks.append(self._number(column, values, origin, sum(map(len, blocks))))
        weight = np.concatenate(blocks)
        self.register_buffer("weight", torch.tensor(weight))
        self.register_buffer("bias", torch.tensor(origin - as_points(columns, self._base) @ weight))
        del self._encode, self._base

    def forward(self, x: Tensor) -> Tensor:
        return self.exactly(x).to(self.output_dtype)

    def exactly(self, x: Tensor) -> Tensor:
        x = x.to(self.weight)
        encoded = torch.addmm(self.bias, x, self.weight)
        for curve in self.curves:
            encoded = curve(x, encoded)
        return encoded

    def _vary(self, column: Column, values: Any) -> Floats:
        """The encoding of one row with each of `values` in the column."""
        frame = self._base.iloc[np.zeros(len(values), int)].reset_index(drop=True)
        frame[column.name] = as_cells(values, column.dtype) if isinstance(column, Category) else values
        return self._encode(frame)

    def _try(self, column: Column, values: Any) -> Floats | None:
        """For values that the encoder has never met, and may refuse."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._vary(column, values)
        except (ValueError, KeyError, TypeError):
            return None

    def _categories(self, column: Category) -> Floats:
        block = _finite(self._try(column, column.values))
        # Any shift gives the same function of valid rows. This one gives a one-hot encoder its own gradients.
        return block - block.min(0)

    def _number(self, column: Number, values: Floats, origin: Floats, element: int) -> Floats:
        low, high = np.nanmin(values), np.nanmax(values)
        inner = _knots(column, np.linspace(low, high, _FIRST_KNOTS), [column.typical])
        knots, heights = inner, _finite(self._vary(column, inner) - origin)
        steps = np.diff(heights, axis=0).any(1)
        if not column.few_steps and 0 < steps.sum() < (len(knots) - 1) / 2:
            raise NoCopyError
        reach = ((high - low) or 1.0) * _REACH
        # Some encoders take only positive numbers, so if the sides fail together each is tried on its own.
        sides = [high + reach, low - reach, low * 0.5 ** np.arange(1, 20)]
        for side in (np.concatenate(sides), *sides):
            knots, heights = self._added(column, knots, heights, side, origin)

        slope = (heights[-1] - heights[0]) / ((knots[-1] - knots[0]) or 1.0)
        line = (knots - column.typical)[:, None] * slope
        tolerance = _CURVE_TOLERANCE * np.abs(heights[(knots >= low) & (knots <= high)]).max(0)
        if (np.abs(heights - line) > tolerance + _CURVE_TOLERANCE * np.abs(line + origin)).any():
            self.curves.append(_Curve(element, *self._refined(column, knots, heights, origin, tolerance)))
            slope = np.zeros_like(slope)
        if not column.may_be_missing:
            return slope[None]
        return np.concatenate([slope[None], _finite(self._vary(column, [np.nan]) - origin)])

    def _added(
        self, column: Number, knots: Floats, heights: Floats, more: Floats, origin: Floats
    ) -> tuple[Floats, Floats]:
        more = np.setdiff1d(_knots(column, more), knots)
        if len(more) == 0 or (found := self._try(column, more)) is None:
            return knots, heights
        finite = np.isfinite(found).all(1)
        knots, heights = (
            np.concatenate([knots, more[finite]]),
            np.concatenate([heights, found[finite] - origin]),
        )
        return np.sort(knots), heights[knots.argsort()]

    def _refined(
        self, column: Number, knots: Floats, heights: Floats, origin: Floats, tolerance: Floats
    ) -> tuple[Floats, Floats]:
        """Halves the pieces on either side of each bend."""
        used = np.flatnonzero(heights.any(0))
        for _ in range(_HALVINGS):
            widths, own = np.diff(knots)[:, None], heights[:, used]
            bends = (
                np.abs(np.diff(np.diff(own, axis=0) / widths, axis=0))
                * np.maximum(widths[1:], widths[:-1])
                / 8
            )
            bent = (bends > tolerance[used] + _CURVE_TOLERANCE * np.abs(own[1:-1])).any(1)
            halved = np.append(bent, False) | np.append(False, bent)
            before = len(knots)
            if before + halved.sum() <= _MOST_KNOTS:
                knots, heights = self._added(
                    column, knots, heights, (knots[1:] + knots[:-1])[halved] / 2, origin
                )
            if len(knots) == before:
                break
        return knots, heights


def _knots(column: Number, *parts: Any) -> Floats:
    values = np.concatenate(parts)
    return np.unique(values.round() if column.whole else values)


def _finite(encoded: Floats | None) -> Floats:
    if encoded is None or not np.isfinite(encoded).all():
        raise NoCopyError
    return encoded
