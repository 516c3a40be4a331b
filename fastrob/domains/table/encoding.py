"""The caller's encoder, and a differentiable copy of it that is measured one column at a time."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrob.domains.table.columns import Category, Column, Floats, Number, as_points, numbers_of, with_cells

if TYPE_CHECKING:
    from pandas import DataFrame

Encode = Callable[["DataFrame"], Floats]

_CATEGORY_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
# A curve, such as a logarithm, is copied as straight pieces that miss it by this share of its height.
_CURVE_TOLERANCE = 1e-6
_FIRST_KNOTS, _MOST_KNOTS, _HALVINGS = 257, 50_000, 20
# Knots reach out from the training range by these multiples of it.
_REACH = 2.0 ** np.arange(-12, 21)


def run_encoder(encoder: Any, frame: "DataFrame") -> Floats:
    if encoder is None:
        return frame.to_numpy(np.float64, na_value=np.nan)
    encoded = getattr(encoder, "transform", encoder)(frame)
    encoded = encoded.toarray() if hasattr(encoded, "toarray") else encoded
    return np.asarray(encoded.cpu() if isinstance(encoded, Tensor) else encoded).astype(np.float64)


def columns_read(encoder: Any, train: "DataFrame") -> tuple[list[Hashable], set[Hashable]]:
    """The columns that a scikit-learn encoder reads, and those of them that it takes as categories."""
    import pandas as pd

    fitted = pd.Index(getattr(encoder, "feature_names_in_", train.columns))
    first = encoder.steps[0][1] if hasattr(encoder, "steps") else encoder
    if hasattr(first, "transformers") and not hasattr(first, "transformers_"):
        raise ValueError("encoder is not fitted; give the one that made the model's training inputs")
    read: set[Hashable] = set()
    coded: set[Hashable] = set()
    for _, step, key in getattr(first, "transformers_", [("", encoder, slice(None))]):
        if isinstance(step, str) and step == "drop":
            continue
        by_name = (
            isinstance(key.start or key.stop, str)
            if isinstance(key, slice)
            else np.asarray(key).dtype.kind in "UO"
        )
        key = key if isinstance(key, slice) else list(np.atleast_1d(key))
        names = set(fitted.to_series().loc[key] if by_name else fitted[key])
        read |= names
        if any(type(one).__name__ in _CATEGORY_ENCODERS for _, one in getattr(step, "steps", [("", step)])):
            coded |= names
    return [name for name in fitted if name in read], coded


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
        self.columns: list[Column] = []
        self.curves = nn.ModuleList()
        blocks = []
        for column in columns:
            if isinstance(column, Category):
                column, block = self._categories(column)
            else:
                block = self._number(column, numbers_of(train[column.name]), origin)
            self.columns.append(column)
            blocks.append(block)
        weight = np.concatenate(blocks)
        self.register_buffer("weight", torch.tensor(weight))
        self.register_buffer("bias", torch.tensor(origin - as_points(self.columns, self._base) @ weight))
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
        if isinstance(column, Category):
            values = with_cells(frame[column.name], np.ones(len(frame), bool), np.fromiter(values, object))
        frame[column.name] = values
        return self._encode(frame)

    def _try(self, column: Column, values: Any) -> Floats | None:
        """For values that the encoder has never met, and may refuse."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._vary(column, values)
        except (ValueError, KeyError, TypeError):
            return None

    def _categories(self, column: Category) -> tuple[Category, Floats]:
        block, choices = self._vary(column, column.values), column.values[: column.choices]
        _need_finite(column, block)
        strangers = _strangers(choices) if column.takes_unseen else []
        unseen = self._try(column, strangers) if strangers else None
        # One stranger stands for every unseen value only if the encoder treats two of them alike.
        if unseen is not None and np.array_equal(*unseen):
            column = replace(column, values=(*column.values, strangers[0]))
            block = np.concatenate([block, unseen[:1]])
        else:
            column = replace(column, takes_unseen=False)
        # Any shift gives the same function of valid rows. This one gives a one-hot encoder its own gradients.
        return column, block - block.min(0)

    def _number(self, column: Number, values: Floats, origin: Floats) -> Floats:
        low, high = np.nanmin(values), np.nanmax(values)
        inner = _knots(column, np.linspace(low, high, _FIRST_KNOTS), [column.typical])
        knots, heights = inner, self._vary(column, inner) - origin
        _need_finite(column, heights)
        steps = np.diff(heights, axis=0).any(1)
        if not column.few_steps and 0 < steps.sum() < (len(knots) - 1) / 2:
            raise ValueError(
                f"encoder cuts column {column.name!r} into bins, which have no gradient; bin it in the "
                "DataFrame instead, so that it is a categorical column"
            )
        reach = ((high - low) or 1.0) * _REACH
        # Some encoders take only positive numbers, so the way down to zero is tried on its own.
        for side in (high + reach, low - reach, low * 0.5 ** np.arange(1, 20)):
            knots, heights = self._added(column, knots, heights, side, origin)

        slope = (heights[-1] - heights[0]) / ((knots[-1] - knots[0]) or 1.0)
        line = (knots - column.typical)[:, None] * slope
        tolerance = _CURVE_TOLERANCE * np.abs(heights[(knots >= low) & (knots <= high)]).max(0)
        if (np.abs(heights - line) > tolerance + _CURVE_TOLERANCE * np.abs(line + origin)).any():
            element = sum(one.width for one in self.columns)
            self.curves.append(_Curve(element, *self._refined(column, knots, heights, origin, tolerance)))
            slope = np.zeros_like(slope)
        if not column.may_be_missing:
            return slope[None]
        return np.concatenate([slope[None], _need_finite(column, self._vary(column, [np.nan]) - origin)])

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


def _strangers(choices: Sequence[Any]) -> list[Any]:
    for kinds, extra in (((str,), "?"), ((int, float), 1)):
        if choices and all(type(one) in kinds for one in choices):
            return [max(choices) + extra, max(choices) + 2 * extra]
    return []


def _knots(column: Number, *parts: Any) -> Floats:
    values = np.concatenate(parts)
    return np.unique(values.round() if column.whole else values)


def _need_finite(column: Column, encoded: Floats) -> Floats:
    if not np.isfinite(encoded).all():
        raise ValueError(
            f"column {column.name!r} reaches the model as NaN or infinity; fill in missing values, in the "
            "DataFrame or in the encoder"
        )
    return encoded
