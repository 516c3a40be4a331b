"""What each column may hold, and how a row of them lies in a tensor.

A number is one element in its own units, followed by a flag if it can be missing. A category is one-hot.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from fastrob.checks import InputError
from fastrob.domains.table.rulers import Floats, Ruler, ruler_for
from fastrob.model.classifier import Variable

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MOST_CATEGORIES = 2000
# An integer column with no wider a range than this is searched value by value, like a category.
FEW_STEPS = 12
_LANDMARKS = 256


@dataclass(frozen=True)
class Number:
    name: Hashable
    whole: bool
    lower: float
    upper: float
    scale: float
    typical: float  # a training value, which also fills the place of a missing one
    may_be_missing: bool
    ruler: Ruler
    landmarks: Sequence[float] = field(repr=False)

    @property
    def width(self) -> int:
        return 1 + self.may_be_missing

    @property
    def few_steps(self) -> bool:
        return self.whole and self.upper - self.lower <= FEW_STEPS

    @property
    def variable(self) -> Variable:
        span = int(self.upper - self.lower) if self.few_steps else 0
        steps = [step for step in range(-span, span + 1) if step] if self.few_steps else None
        return Variable(self.width, self.scale, False, self.whole, steps, landmarks=self.landmarks)

    def elements(self, cells: "Series[Any]") -> Floats:
        values = numbers_of(cells, self.ruler)
        missing = np.isnan(values)
        if not self.may_be_missing:
            refuse(cells, missing, "no training row misses it; fill it in as the model expects")
        if self.whole:
            steps = getattr(self.ruler, "tick", None)
            held = "whole numbers" if steps is None else f"whole steps of {steps}"
            refuse(cells, ~missing & (values % 1 != 0), f"it holds {held}; or say which do with integer=")
        return np.stack([np.where(missing, self.typical, values), missing], 1)[:, : self.width]

    def cells(self, elements: Floats) -> "Series[Any]":
        """The nearest valid cells."""
        values = elements[:, 0].round() if self.whole else elements[:, 0]
        return self.ruler.cells(np.where(elements[:, 1:].sum(1) > 0.5, np.nan, values))


@dataclass(frozen=True)
class Category:
    """`values` are the `choices` that a row may switch to, then those it may only leave: missing, unseen."""

    name: Hashable
    values: tuple[Any, ...]
    choices: int
    cost: float
    may_be_missing: bool
    takes_unseen: bool
    dtype: Any = object  # of the training column

    @property
    def width(self) -> int:
        return len(self.values)

    @property
    def variable(self) -> Variable:
        return Variable(self.width, 1 / self.cost, True, True, range(self.choices))

    def elements(self, cells: "Series[Any]") -> Floats:
        places = {value: place for place, value in enumerate(self.values[: self.choices])}
        codes = np.array([places.get(cell, -1) for cell in cells.tolist()], np.int64)
        missing = cells.isna().to_numpy()
        if self.may_be_missing:
            codes[missing] = self.choices
        if self.takes_unseen:
            codes[(codes < 0) & ~missing] = self.width - 1
        refuse(cells, codes < 0, f"the training rows have only {list(places)!r:.300}")
        return (codes[:, None] == np.arange(self.width)).astype(np.float64)

    def cells(self, elements: Floats) -> "Series[Any]":
        """The nearest valid cells. Their dtype is wider than the column's own only if one needs that."""
        import pandas as pd

        places = elements.argmax(1)
        usual, every = self._typed
        values = usual if places.max(initial=0) < len(usual) else every
        return pd.Series(values.array.take(places), dtype=values.dtype, copy=False)

    @cached_property
    def _typed(self) -> tuple["Series[Any]", "Series[Any]"]:
        return as_cells(self.values[: self.choices], self.dtype), as_cells(self.values, self.dtype)


Column = Number | Category


def refuse(cells: "Series[Any]", wrong: npt.NDArray[np.bool_], why: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(row, f"has {cells.tolist()[row]!r} in column {cells.name!r}, but {why}")


def numbers_of(cells: "Series[Any]", ruler: Ruler) -> Floats:
    values = ruler.numbers(cells)
    refuse(cells, ~np.isfinite(values) & cells.notna().to_numpy(), f"it must hold {ruler.holds}")
    return values


def number_column(cells: "Series[Any]", whole: bool | None, bounds: Any, scale: Any) -> Number:
    """The range, spread and wholeness are those of the training values, unless given."""
    ruler = ruler_for(cells)
    values = numbers_of(cells, ruler)
    known = np.sort(values[~np.isnan(values)])
    if len(known) == 0:
        raise ValueError(f"column {cells.name!r} is empty in every training row; drop it")
    whole = bool((known % 1 == 0).all()) if whole is None else whole
    if np.shape(bounds) != (2,):
        raise TypeError(f"bounds for {cells.name!r} must be a pair (lower, upper), not {bounds!r}")
    lower, upper = (
        float(own if side is None else ruler.numbers(as_cells([side], cells.dtype))[0])
        for side, own in zip(bounds, known[[0, -1]], strict=True)
    )
    if np.isnan([lower, upper]).any():
        raise TypeError(f"bounds for {cells.name!r} must be {ruler.holds} or None, not {bounds!r}")
    if whole:
        lower, upper = float(np.ceil(lower)), float(np.floor(upper))
    if not lower <= upper:
        raise ValueError(f"bounds for {cells.name!r} leave no value: they are ({lower:g}, {upper:g})")
    spread = float(known.std()) if known[0] < known[-1] else 1.0
    scale = spread if scale is None else positive("scale", ruler.length(scale))
    landmarks = np.unique(np.quantile(known, np.linspace(0, 1, _LANDMARKS), method="nearest")).tolist()
    typical, missing = float(known[len(known) // 2]), len(known) < len(values)
    return Number(cells.name, whole, lower, upper, scale, typical, missing, ruler, landmarks)


def positive(name: str, value: Any) -> float:
    if not 0 < value < np.inf:
        raise ValueError(
            f"{name} must be positive and finite, not {value}; use frozen for a column that cannot change"
        )
    return float(value)


def category_column(cells: "Series[Any]", cost: float) -> Category:
    choices, missing = cells.dropna().drop_duplicates().tolist(), cells[cells.isna()].head(1).tolist()
    if len(choices) > MOST_CATEGORIES:
        raise ValueError(
            f"column {cells.name!r} has {len(choices):,} categories, past the limit of {MOST_CATEGORIES:,}; "
            "drop it if it is an identifier, convert it if it holds numbers or dates, or merge rare values"
        )
    return Category(cells.name, (*choices, *missing), len(choices), cost, bool(missing), False, cells.dtype)


def as_points(columns: Sequence[Column], frame: "DataFrame") -> Floats:
    return np.concatenate([column.elements(frame[column.name]) for column in columns], 1)


def by_column(columns: Sequence[Column], points: Floats) -> list[Floats]:
    return np.split(points, np.cumsum([column.width for column in columns])[:-1], 1)


def as_cells(values: Sequence[Any] | npt.NDArray[Any], dtype: Any) -> "Series[Any]":
    """`values` in `dtype`, if that holds them exactly, and otherwise in one that does."""
    import pandas as pd

    plain = pd.Series(np.fromiter(values, object), dtype=object)
    known = plain.notna()
    if isinstance(dtype, pd.CategoricalDtype):
        added = [one for one in plain[known].unique() if one not in dtype.categories]
        return plain.astype(pd.Categorical([], dtype=dtype).add_categories(added).dtype)
    try:
        typed = plain.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return plain.infer_objects()
    exact = typed.notna().equals(known) and typed[known].tolist() == plain[known].tolist()
    return typed if exact else plain.infer_objects()
