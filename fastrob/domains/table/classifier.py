"""A model of table rows, whose features are the original columns and whose witnesses are real rows."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastrob.domains.table.columns import Category, Column, Number
from fastrob.domains.table.differences import Differenced
from fastrob.domains.table.routes import Route
from fastrob.domains.table.rulers import Ruler
from fastrob.domains.table.table import Table
from fastrob.model import Batch, Classifier
from fastrob.solver import Robustness

if TYPE_CHECKING:
    from pandas import DataFrame


class TabularClassifier(Classifier):
    """Made by `tabular_classifier`. `columns` describes the features, and `template` is an empty input."""

    def __init__(
        self, table: Table, route: Route, sample: "DataFrame", frozen: Collection[Hashable], **options: Any
    ) -> None:
        self.table, self.columns, self.template, self._route = table, table.columns, table.template, route
        self.encoder = route.encoder
        self._sample = torch.from_numpy(table.points(sample))
        blind = route.blind(self._sample)
        self.variables = [
            replace(one.variable, blind=is_blind) for one, is_blind in zip(self.columns, blind, strict=True)
        ]
        self.rows_per_pass = route.rows_per_pass
        super().__init__(
            Differenced(route.model, self.columns, blind) if any(blind) else route.model,
            bounds=None,
            groups=self._each_element(range(len(self.columns))),
            frozen=self._each_element([one.name in frozen or _is_constant(one) for one in self.columns]),
            **options,
        )
        route.check(sample, self._sample)

    def __repr__(self) -> str:
        return f"TabularClassifier({getattr(self.network, '__name__', type(self.network).__name__)})"

    @property
    def network(self) -> Any:
        return self._route.network

    def place(self, weight: Tensor) -> None:
        self._route.place(weight)

    def encode(self, inputs: Any) -> Batch:
        """Takes a DataFrame with the training columns, or one row of it as a Series."""
        import pandas as pd

        if isinstance(inputs, Batch):
            return inputs
        inputs = inputs.to_frame().T.infer_objects() if isinstance(inputs, pd.Series) else inputs
        frame = checked_frame("x", inputs, pd.api.types.is_integer_dtype(self.template.columns))
        need_columns("x", frame, self.template.columns)
        points = self.table.points(frame)
        lower, upper, frozen = map(torch.from_numpy, self.table.limits(frame, points))
        x = torch.from_numpy(points)
        if len(x):
            self._route.check(frame, x)
        names = [[str(column.name) for column in self.columns]] * len(x)
        return Batch(x, bounds=(lower, upper), frozen=frozen, feature_names=names, raw=frame.copy())

    def decode(self, batch: Batch, points: Tensor, source: Tensor) -> "DataFrame":
        """Rows like the caller's, with their index, dtypes and any columns that the model does not read."""
        rows = source.cpu().numpy()
        return self.table.changed(batch.raw.iloc[rows], batch.x.cpu().numpy()[rows], points.cpu().numpy())

    def changes(self, result: Robustness) -> list[list[str]]:
        """For each row of `result.decoded()`, what it changes, as in "duration 48 → 31"."""
        after = self.table.dummies.collapse(result.decoded())
        before = self.table.dummies.collapse(result.batch.raw)
        repeats = len(after) // max(1, len(before))
        lines: list[list[str]] = [[] for _ in range(len(after))]
        for column in self.columns:
            olds, news = before[column.name].repeat(repeats), after[column.name]
            changed = (column.elements(olds) != column.elements(news)).any(1)
            for row, old, new in zip(np.flatnonzero(changed), olds[changed], news[changed], strict=True):
                lines[row].append(f"{column.name} {_shown(column, old)} → {_shown(column, new, old)}")
        return lines

    def scale_for(self, norm: float) -> Tensor:
        # A switch moves two one-hot elements by 1 each.
        units = [one.scale if isinstance(one, Number) else 2 ** (1 / norm) / one.cost for one in self.columns]
        return self._each_element(units)

    def references(self, batch: Batch, draws: int, generator: torch.Generator) -> Tensor:
        """Training rows."""
        return self._sample[torch.randint(len(self._sample), (draws,), generator=generator)]

    def original(self, batch: Batch) -> Callable[[Tensor, Tensor], Any]:
        return lambda points, source: self._route.original(self.decode(batch, points, source))

    def shown(self, batch: Batch, points: Tensor, source: Tensor) -> list[list[str]]:
        cells = self.table.dummies.collapse(self.decode(batch, points, source))
        columns = [[_shown(column, value) for value in cells[column.name]] for column in self.columns]
        return [list(row) for row in zip(*columns, strict=True)]

    def _each_element(self, values: Sequence[float]) -> Tensor:
        return torch.from_numpy(np.repeat(values, [column.width for column in self.columns]))


def _is_constant(column: Column) -> bool:
    return (
        column.lower == column.upper
        if isinstance(column, Number)
        else column.choices + column.may_be_missing <= 1
    )


def _shown(column: Column, value: Any, beside: Any = None) -> str:
    """A number gets a thousandth of its column's scale in digits, and enough to differ from `beside`."""
    import pandas as pd

    if isinstance(column, Category) or pd.isna(value):
        return str(value)
    if type(column.ruler) is not Ruler:
        return str(value).removesuffix(" 00:00:00")
    detail = (
        column.scale / 1000
        if beside is None
        else min(column.scale / 1000, abs(float(value) - float(beside)) / 10)
    )
    digits = 0 if column.whole else max(0, math.ceil(-math.log10(detail)))
    return np.format_float_positional(float(value), digits, trim="-")


def checked_frame(name: str, frame: Any, arrays: bool) -> "DataFrame":
    import pandas as pd

    if arrays and isinstance(frame, np.ndarray | Tensor) and frame.ndim == 2:
        return pd.DataFrame(frame.cpu().numpy() if isinstance(frame, Tensor) else frame)
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"{name} must be a pandas DataFrame with the columns before encoding, not {type(frame).__name__}"
        )
    if frame.columns.has_duplicates:
        raise ValueError(f"{name} has the column {frame.columns[frame.columns.duplicated()][0]!r} twice")
    return frame


def need_columns(name: str, frame: "DataFrame", names: Any) -> None:
    if missing := [one for one in names if one not in frame.columns]:
        raise ValueError(f"{name} lacks the columns {missing}; it has {list(frame.columns)!r:.300}")
