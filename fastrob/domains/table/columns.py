"""What each column may hold, and how a row of them lies in a tensor.

A number is one element in its own units, followed by a flag if it can be missing. A category is one-hot.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from fastrob.checks import InputError
from fastrob.model.classifier import Variable

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Floats = npt.NDArray[np.float64]

MOST_CATEGORIES = 2000
# An integer column with no wider a range than this is searched value by value, like a category.
FEW_STEPS = 12


@dataclass(frozen=True)
class Number:
    name: Hashable
    whole: bool
    lower: float
    upper: float
    scale: float
    typical: float  # a training value, which also fills the place of a missing one
    may_be_missing: bool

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
        return Variable(self.width, self.scale, False, self.whole, steps)

    def elements(self, cells: "Series[Any]") -> Floats:
        values = numbers_of(cells)
        missing = np.isnan(values)
        if not self.may_be_missing:
            refuse(cells, missing, "no training row misses it; fill it in as the model expects")
        if self.whole:
            refuse(
                cells, ~missing & (values % 1 != 0), "it holds whole numbers; or say which do with integer="
            )
        return np.stack([np.where(missing, self.typical, values), missing], 1)[:, : self.width]

    def cells(self, elements: Floats) -> Floats:
        return (
            np.where(elements[:, -1] > 0, np.nan, elements[:, 0]) if self.may_be_missing else elements[:, 0]
        )


@dataclass(frozen=True)
class Category:
    """`values` are the `choices` that a row may switch to, then those it may only leave: missing, unseen."""

    name: Hashable
    values: tuple[Any, ...]
    choices: int
    cost: float
    may_be_missing: bool
    takes_unseen: bool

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

    def cells(self, elements: Floats) -> npt.NDArray[Any]:
        return np.fromiter(self.values, object)[elements.argmax(1)]


Column = Number | Category


def refuse(cells: "Series[Any]", wrong: npt.NDArray[np.bool_], why: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(row, f"has {cells.tolist()[row]!r} in column {cells.name!r}, but {why}")


def numbers_of(cells: "Series[Any]") -> Floats:
    import pandas as pd

    values: Floats = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    refuse(cells, ~np.isfinite(values) & cells.notna().to_numpy(), "it must hold finite numbers")
    return values


def number_column(cells: "Series[Any]", whole: bool | None, bounds: Any, scale: float | None) -> Number:
    """The range, spread and wholeness are those of the training values, unless given."""
    values = numbers_of(cells)
    known = np.sort(values[~np.isnan(values)])
    if len(known) == 0:
        raise ValueError(f"column {cells.name!r} is empty in every training row; drop it")
    whole = bool((known % 1 == 0).all()) if whole is None else whole
    if np.shape(bounds) != (2,):
        raise TypeError(f"bounds for {cells.name!r} must be a pair (lower, upper), not {bounds!r}")
    lower, upper = (
        float(own if side is None else side) for side, own in zip(bounds, known[[0, -1]], strict=True)
    )
    if whole:
        lower, upper = float(np.ceil(lower)), float(np.floor(upper))
    if not lower <= upper:
        raise ValueError(f"bounds for {cells.name!r} leave no value: they are ({lower:g}, {upper:g})")
    if scale is None:
        scale = float(known.std()) if known[0] < known[-1] else 1.0
    return Number(
        cells.name, whole, lower, upper, scale, float(known[len(known) // 2]), len(known) < len(values)
    )


def category_column(cells: "Series[Any]", cost: float, takes_unseen: bool) -> Category:
    choices, missing = cells.dropna().drop_duplicates().tolist(), cells[cells.isna()].head(1).tolist()
    if len(choices) > MOST_CATEGORIES:
        raise ValueError(
            f"column {cells.name!r} has {len(choices):,} categories, past the limit of {MOST_CATEGORIES:,}; "
            "drop it if it is an identifier, convert it if it holds numbers or dates, or merge rare values"
        )
    return Category(cells.name, (*choices, *missing), len(choices), cost, bool(missing), takes_unseen)


def as_points(columns: Sequence[Column], frame: "DataFrame") -> Floats:
    return np.concatenate([column.elements(frame[column.name]) for column in columns], 1)


def by_column(columns: Sequence[Column], points: Floats) -> list[Floats]:
    return np.split(points, np.cumsum([column.width for column in columns])[:-1], 1)


def with_cells(
    cells: "Series[Any]", changed: npt.NDArray[np.bool_], values: npt.NDArray[Any]
) -> "Series[Any]":
    """`cells` with new values where `changed`, in their own dtype if that holds them exactly."""
    import pandas as pd

    merged = pd.Series(np.where(changed, values, cells.to_numpy(object)), cells.index, object, cells.name)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        added = [
            one for one in dict.fromkeys(values[changed]) if one not in cells.cat.categories and pd.notna(one)
        ]
        return merged.astype(cells.cat.add_categories(added).dtype)
    try:
        typed = merged.astype(cells.dtype)
    except (TypeError, ValueError, OverflowError):
        return merged.infer_objects()
    exact = (typed.astype(object).eq(merged) | (typed.isna() & merged.isna())).all()
    return typed if exact else merged.infer_objects()
