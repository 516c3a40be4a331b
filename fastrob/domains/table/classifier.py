"""A model of table rows, whose features are the original columns and whose witnesses are real rows."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastrob.domains.table import columns as layout
from fastrob.domains.table.columns import Category, Column, Floats, Number
from fastrob.domains.table.dummies import Dummies, read_dummies
from fastrob.domains.table.encoding import EncoderCopy, columns_read, run_encoder
from fastrob.domains.table.showing import TablePainter
from fastrob.model import Batch, Classifier
from fastrob.model.classifier import Preprocessed, Variable
from fastrob.model.modules import weights_of
from fastrob.solver import Robustness

if TYPE_CHECKING:
    from pandas import DataFrame

_KEPT_ROWS = 1024
# The copy of the encoder may miss it by this share of an output's spread.
_COPY_TOLERANCE = 1e-3


class TabularClassifier(Classifier):
    """Made by `tabular_classifier`. `columns` describes the features, and `template` is an empty input."""

    painter = TablePainter()

    def __init__(
        self,
        network: Any,
        train: "DataFrame",
        encoder: Any,
        dummies: Dummies,
        columns: Sequence[Column],
        frozen: Collection[Hashable],
        stated: Mapping[Hashable, Any],
        **options: Any,
    ) -> None:
        self.encoder, self.template = encoder, train.iloc[:0].copy()
        self._dummies, self._stated = dummies, stated
        self._copy = EncoderCopy(
            lambda frame: self._encoded(dummies.expand(frame, train)), columns, dummies.collapse(train)
        )
        self.columns = self._copy.columns
        super().__init__(
            Preprocessed(self._copy, network),
            bounds=None,
            groups=self._each_element(range(len(columns))),
            frozen=self._each_element([one.name in frozen or _is_constant(one) for one in self.columns]),
            **options,
        )
        sample = train.sample(min(len(train), _KEPT_ROWS), random_state=0)
        self._sample = torch.from_numpy(layout.as_points(self.columns, dummies.collapse(sample)))
        self._spread = self._encoded(sample).std(0)
        self._check_copy(sample, self._sample)
        self.place(next(iter(weights_of(network)), torch.empty(0)))

    @property
    def variables(self) -> list[Variable]:  # type: ignore[override]
        return [column.variable for column in self.columns]

    def place(self, weight: Tensor) -> None:
        self._copy.to(weight.device).output_dtype = weight.dtype

    def encode(self, inputs: Any) -> Batch:
        """Takes a DataFrame with the training columns, or one row of it as a Series."""
        import pandas as pd

        if isinstance(inputs, Batch):
            return inputs
        frame = _checked_frame(
            "x", inputs.to_frame().T.infer_objects() if isinstance(inputs, pd.Series) else inputs
        )
        _need_columns("x", frame, self.template.columns)
        original = self._dummies.collapse(frame)
        points = layout.as_points(self.columns, original)
        parts = zip(self.columns, layout.by_column(self.columns, points), strict=True)
        lower, upper, frozen = (
            torch.from_numpy(np.concatenate(sides, 1))
            for sides in zip(*(self._limits(column, part, original) for column, part in parts), strict=True)
        )
        x = torch.from_numpy(points)
        if len(x):
            self._check_copy(frame, x)
        names = [[str(column.name) for column in self.columns]] * len(x)
        return Batch(x, bounds=(lower, upper), frozen=frozen, feature_names=names, raw=frame.copy())

    def decode(self, batch: Batch, points: Tensor, source: Tensor) -> "DataFrame":
        """Rows like the caller's, with their index, dtypes and any columns that the model does not read."""
        rows = source.cpu().numpy()
        frame = self._dummies.collapse(batch.raw).iloc[rows].copy()
        before, after = (
            layout.by_column(self.columns, one) for one in (batch.x.cpu().numpy()[rows], points.cpu().numpy())
        )
        for column, old, new in zip(self.columns, before, after, strict=True):
            if (changed := (old != new).any(1)).any():
                frame[column.name] = layout.with_cells(frame[column.name], changed, column.cells(new)).array
        return self._dummies.expand(frame, batch.raw)

    def changes(self, result: Robustness) -> list[list[str]]:
        """For each row of `result.decoded()`, what it changes, as in "duration 48 → 31"."""
        after = self._dummies.collapse(result.decoded())
        before = self._dummies.collapse(result.batch.raw)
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
        def forward(points: Tensor, source: Tensor) -> Any:
            encoded = torch.from_numpy(self._encoded(self.decode(batch, points, source)))
            return self.network(encoded.to(self._copy.weight.device, self._copy.output_dtype))

        return forward

    def shown(self, batch: Batch, points: Tensor, source: Tensor) -> list[list[str]]:
        cells = self._dummies.collapse(self.decode(batch, points, source))
        columns = [[_shown(column, value) for value in cells[column.name]] for column in self.columns]
        return [list(row) for row in zip(*columns, strict=True)]

    def _encoded(self, frame: "DataFrame") -> Floats:
        return run_encoder(self.encoder, frame[list(self.template.columns)])

    def _each_element(self, values: Sequence[float]) -> Tensor:
        return torch.from_numpy(np.repeat(values, [column.width for column in self.columns]))

    def _limits(self, column: Column, x: Floats, frame: "DataFrame") -> tuple[Floats, Floats, Any]:
        """Bounds, and what is frozen. A row outside the training range may move towards it."""
        frozen = np.zeros(x.shape, bool)
        if isinstance(column, Category):
            return np.zeros_like(x), np.maximum(x, np.arange(column.width) < column.choices), frozen
        if column.may_be_missing:
            frozen[:, 0], frozen[:, 1] = x[:, 1] > 0, True
        stated = self._stated.get(column.name, (None, None))
        for side, outside in zip(stated, (x[:, 0] < column.lower, x[:, 0] > column.upper), strict=True):
            if side is not None:
                layout.refuse(frame[column.name], outside & ~frozen[:, 0], f"its bounds are {stated}")
        lower, upper = (
            np.array([side, flag])[: column.width] for side, flag in ((column.lower, 0), (column.upper, 1))
        )
        return np.minimum(x, lower), np.maximum(x, upper), frozen

    def _check_copy(self, frame: "DataFrame", x: Tensor) -> None:
        real = self._encoded(frame)
        miss = np.abs(self._copy.exactly(x).cpu().numpy() - real)
        if (wrong := ~(miss <= _COPY_TOLERANCE * self._spread + 1e-5 * (1e-3 + np.abs(real)))).any():
            row, output = np.argwhere(wrong)[0]
            raise ValueError(
                f"encoder's output {output} for the row with index {frame.index[row]!r} "
                "is not a sum of one term per column. Move products, ratios and row norms into the "
                "torch model, and give an encoder that is already fitted"
            )


def _is_constant(column: Column) -> bool:
    return column.lower == column.upper if isinstance(column, Number) else column.width == 1


def _shown(column: Column, value: Any, beside: Any = None) -> str:
    """A number gets a thousandth of its column's scale in digits, and enough to differ from `beside`."""
    if isinstance(column, Category):
        return str(value)
    detail = column.scale / 1000 if beside is None else min(column.scale / 1000, abs(value - beside) / 10)
    digits = 0 if column.whole else max(0, math.ceil(-math.log10(detail)))
    return np.format_float_positional(float(value), digits, trim="-")


def _checked_frame(name: str, frame: Any) -> "DataFrame":
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"{name} must be a pandas DataFrame with the columns before encoding, not {type(frame).__name__}"
        )
    if frame.columns.has_duplicates:
        raise ValueError(f"{name} has the column {frame.columns[frame.columns.duplicated()][0]!r} twice")
    return frame


def _need_columns(name: str, frame: "DataFrame", names: Any) -> None:
    if missing := [one for one in names if one not in frame.columns]:
        raise ValueError(f"{name} lacks the columns {missing}; it has {list(frame.columns)!r:.300}")


def _named(name: str, given: Any, among: Collection[Hashable], kind: str = "") -> list[Hashable]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [one for one in names if one not in among]:
        raise ValueError(f"{name} names {unknown}, but the {kind}columns are {list(among)!r:.600}")
    return names


def _positive(name: str, value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(
            f"{name} must be positive and finite, not {value}; use frozen for a column that cannot change"
        )
    return float(value)


def tabular_classifier(
    model: Any,
    train: "DataFrame",
    encoder: Any = None,
    *,
    one_hot: Any = None,
    categorical: Collection[Hashable] = (),
    integer: Collection[Hashable] | None = None,
    frozen: Collection[Hashable] = (),
    bounds: Mapping[Hashable, tuple[float | None, float | None]] | None = None,
    scale: Mapping[Hashable, float] | None = None,
    switch_cost: float | Mapping[Hashable, float] = 1.0,
    threshold: float | None = None,
    class_names: Sequence[str] | None = None,
) -> TabularClassifier:
    """A classifier of DataFrame rows. A feature is an original column, and every witness is a valid row.

    Args:
        model: takes the encoded rows as a float tensor.
        train: the training rows before `encoder`, which give each column its categories, range and spread.
        encoder: a fitted scikit-learn transformer, or a function from a DataFrame to an array. Without one,
            the model takes the columns of `train` as they are.
        one_hot: groups of 0/1 columns in `train`: their prefixes, or a dict from a name to its columns. By
            default, those named as by `pandas.get_dummies`.
        categorical: columns of numbers that are codes for categories, if `encoder` does not show it.
        integer: the columns of whole numbers; by default those whose training values all are.
        frozen: columns that never change.
        bounds: `(lower, upper)` by column, in place of its training range; None keeps that side.
        scale: by column, the change that costs 1, in place of its training standard deviation.
        switch_cost: what a change of category costs, for all columns or by column.
        threshold, class_names: as for `Classifier`.
    """
    from pandas.api.types import is_bool_dtype, is_numeric_dtype

    if not callable(model):
        raise TypeError(f"model must be a torch module or function, not {type(model).__name__}")
    if len(_checked_frame("train", train)) < 2:
        raise ValueError(
            f"train has {len(train)} rows; give the training rows, which set each column's range and spread"
        )
    read, coded = columns_read(encoder, train)
    _need_columns("train", train, read)
    train = train[read]
    dummies = read_dummies(train[[name for name in read if name not in coded]], one_hot)
    original = dummies.collapse(train)
    coded |= {*dummies.groups, *_named("categorical", categorical, original.columns)}
    texts = [
        name
        for name in original.columns
        if not is_numeric_dtype(original[name]) and name not in dummies.groups
    ]
    if encoder is None and (words := [name for name in texts if not original[name].map(np.isreal).all()]):
        raise ValueError(f"columns {words} are not numbers, so the model cannot take them; give the encoder")
    numbers = [
        name
        for name in original.columns
        if name not in {*coded, *texts} and not is_bool_dtype(original[name])
    ]
    others = [name for name in original.columns if name not in numbers]

    bounds, scale = dict(bounds or {}), dict(scale or {})
    costs = switch_cost if isinstance(switch_cost, Mapping) else dict.fromkeys(others, switch_cost)
    for name, given in (("bounds", bounds), ("scale", scale)):
        _named(name, given, numbers, "numeric ")
    _named("switch_cost", costs, others, "categorical ")
    whole = None if integer is None else _named("integer", integer, numbers, "numeric ")
    columns = [
        layout.number_column(
            original[name],
            None if whole is None else name in whole,
            bounds.get(name, (None, None)),
            _positive("scale", scale[name]) if name in scale else None,
        )
        if name in numbers
        else layout.category_column(
            original[name], _positive("switch_cost", costs.get(name, 1.0)), name not in dummies.groups
        )
        for name in original.columns
    ]
    frozen = _named("frozen", frozen, original.columns)
    return TabularClassifier(
        model, train, encoder, dummies, columns, frozen, bounds, threshold=threshold, class_names=class_names
    )
