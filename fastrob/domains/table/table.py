"""Between the caller's DataFrames and the points that the solver moves."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrob.domains.table.columns import Category, Column, as_cells, as_points, by_column, refuse
from fastrob.domains.table.dummies import Dummies
from fastrob.domains.table.rulers import Floats

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False)
class Table:
    columns: Sequence[Column]  # the features, with each group of one-hot columns as one
    dummies: Dummies
    template: "DataFrame"  # no rows, and the columns of the features as the model takes them
    stated: Mapping[Hashable, Any]  # the bounds that the caller gave
    example: "DataFrame"  # one row of all that the model takes, with any columns that it needs and ignores

    def taken(self, frame: "DataFrame") -> "DataFrame":
        """The columns that the model takes, in its order. Any that it ignores are filled in if absent."""
        if frame.columns.equals(self.example.columns):
            return frame
        frame = frame.copy(deep=False)
        for name in self.example.columns.difference(frame.columns, sort=False):
            frame[name] = self.example[name].repeat(len(frame)).array
        return frame[list(self.example.columns)]

    def points(self, frame: "DataFrame") -> Floats:
        return as_points(self.columns, self.dummies.collapse(frame))

    def frame(self, points: Floats) -> "DataFrame":
        """The nearest valid rows, with the dtypes of the training rows."""
        import pandas as pd

        parts = zip(self.columns, by_column(self.columns, points), strict=True)
        cells = pd.DataFrame({column.name: column.cells(part) for column, part in parts}, copy=False)
        return self.dummies.expand(cells, self.template)

    def changed(self, frame: "DataFrame", before: Floats, after: Floats) -> "DataFrame":
        """`frame`, whose points are `before`, with only the cells that differ in `after` replaced."""
        cells = self.dummies.collapse(frame).copy()
        parts = zip(
            self.columns, by_column(self.columns, before), by_column(self.columns, after), strict=True
        )
        for column, old, new in parts:
            if (moved := (old != new).any(1)).any():
                merged = cells[column.name].to_numpy(object, copy=True)
                merged[moved] = column.cells(new[moved]).to_numpy(object)
                cells[column.name] = as_cells(merged, cells[column.name].dtype).set_axis(cells.index)
        return self.dummies.expand(cells, frame)

    def limits(self, frame: "DataFrame", points: Floats) -> list[Any]:
        """Each element's lower and upper bound, and whether it is frozen, for rows with these `points`."""
        parts = zip(self.columns, by_column(self.columns, points), strict=True)
        each = [self._limits(column, part, frame) for column, part in parts]
        return [np.concatenate(sides, 1) for sides in zip(*each, strict=True)]

    def _limits(self, column: Column, x: Floats, frame: "DataFrame") -> tuple[Floats, Floats, Any]:
        """A row outside the training range may move towards it."""
        frozen = np.zeros(x.shape, bool)
        if isinstance(column, Category):
            return np.zeros_like(x), np.maximum(x, np.arange(column.width) < column.choices), frozen
        if column.may_be_missing:
            frozen[:, 0], frozen[:, 1] = x[:, 1] > 0, True
        stated = self.stated.get(column.name, (None, None))
        for side, outside in zip(stated, (x[:, 0] < column.lower, x[:, 0] > column.upper), strict=True):
            if side is not None:
                refuse(frame[column.name], outside & ~frozen[:, 0], f"its bounds are {stated}")
        lower, upper = (
            np.array([side, flag])[: column.width] for side, flag in ((column.lower, 0), (column.upper, 1))
        )
        return np.minimum(x, lower), np.maximum(x, upper), frozen
