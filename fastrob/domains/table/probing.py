"""What an encoder makes of each column, found by trying values on it, so that any encoder will do."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrob.domains.table.columns import MOST_CATEGORIES, Category, Column, Number, as_cells
from fastrob.domains.table.encoding import dense
from fastrob.domains.table.pipelines import Splits
from fastrob.domains.table.rulers import Floats, Ruler, ruler_for

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMNS_AT_ONCE = 32
_TRIED_VALUES = 8
# A step beside a code, as a share of the least gap between codes.
_NEAR = 1e-3
_REFUSALS = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError)


@dataclass(frozen=True, eq=False)
class Probe:
    """Runs `function` on the first row of `train`, with other values in one column at a time."""

    function: Callable[["DataFrame"], Any]
    train: "DataFrame"

    @cached_property
    def own(self) -> Floats | None:
        """(1, outputs) for the row itself, or None if the function cannot take it."""
        return self._run(self.train.iloc[:1])

    def outputs(self, trials: Mapping[Hashable, Sequence[Any]]) -> dict[Hashable, Floats | None]:
        """(1 + values, outputs) for the row itself and each value, or None for a column that is refused."""
        found: dict[Hashable, Floats | None] = {}
        for some in map(dict, batched(trials.items(), _COLUMNS_AT_ONCE)):
            found |= self._together(some) or {
                name: (self._together({name: values}) or {}).get(name) for name, values in some.items()
            }
        return found

    def _together(self, trials: Mapping[Hashable, Sequence[Any]]) -> dict[Hashable, Floats | None] | None:
        ends = np.cumsum([1 + len(values) for values in trials.values()])
        frame = self.train.iloc[np.zeros(ends[-1], int)].reset_index(drop=True)
        for (name, values), end in zip(trials.items(), ends, strict=True):
            cells = frame[name].to_numpy(object, copy=True)
            cells[end - len(values) : end] = np.fromiter(values, object)
            frame[name] = as_cells(cells, frame[name].dtype)
        outputs = self._run(frame)
        return None if outputs is None else dict(zip(trials, np.split(outputs, ends[:-1]), strict=True))

    def _run(self, frame: "DataFrame") -> Floats | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return _as_numbers(self.function(frame))
        except _REFUSALS:
            return None


def _as_numbers(output: Any) -> Floats:
    """An encoder may pass texts on to an estimator that takes them. Equal ones get equal numbers."""
    import pandas as pd

    try:
        return np.atleast_2d(dense(output).astype(np.float64).T).T
    except (TypeError, ValueError):
        columns = [cells for _, cells in pd.DataFrame(output).infer_objects().items()]
        numbers = [
            one if pd.api.types.is_numeric_dtype(one) else pd.Series(one.factorize()[0]) for one in columns
        ]
        return np.stack([one.to_numpy(np.float64, na_value=np.nan) for one in numbers], 1)


def _same(first: Floats, second: Floats) -> Any:
    return np.isclose(first, second, rtol=1e-9, atol=0, equal_nan=True)


def codes(probe: Probe, names: Sequence[Hashable]) -> set[Hashable]:
    """The columns among `names` whose numbers or dates the encoder looks up, and does not compute with.

    A lookup refuses the values between its codes, or has an output that stands out at a code alone.
    """
    rulers = {name: ruler_for(probe.train[name]) for name in names}
    known = {name: np.unique(rulers[name].numbers(probe.train[name].dropna())) for name in names}
    # Codes are whole, or repeat.
    known = {
        name: values
        for name, values in known.items()
        if 1 < len(values) <= min(MOST_CATEGORIES, len(probe.train) - bool((values % 1 != 0).any()))
    }

    def outputs(trials: Mapping[Hashable, Floats]) -> dict[Hashable, Floats | None]:
        return probe.outputs({name: rulers[name].cells(one).tolist() for name, one in trials.items()})

    strangers = outputs({name: _between(values) for name, values in known.items()})
    found = {name for name, output in strangers.items() if output is None}
    near = {name: _around(values, _NEAR * np.diff(values).min()) for name, values in known.items()}
    # An encoder may round its codes first. A date's weekday stands out from the next day's, and is no code.
    apart = {
        name: _around(values[1:-1], 1)
        for name, values in known.items()
        if type(rulers[name]) is Ruler and len(values) > 2 and (values % 1 == 0).all()
    }
    for trials in (near, apart):
        tried = outputs({name: values for name, values in trials.items() if name not in found})
        found |= {name for name, output in tried.items() if output is not None and _stand_out(output[1:])}
    return found


def _between(values: Floats) -> Floats:
    """Numbers that are none of `values`, and are whole if those are."""
    middles = (values[1:] + values[:-1]) / 2
    if (values % 1 == 0).all():
        middles = np.setdiff1d(middles.round(), values)
    return middles[:_TRIED_VALUES] if len(middles) else values[-1:] + 1


def _around(values: Floats, step: float) -> Floats:
    some = values[np.unique(np.linspace(0, len(values) - 1, _TRIED_VALUES).round().astype(int))]
    return np.concatenate([some - step, some, some + step])


def _stand_out(outputs: Floats) -> bool:
    """One sentinel among ordinary numbers stands out too, so half of the values must."""
    below, at, above = np.split(outputs, 3)
    return bool((_same(below, above) & ~_same(at, above)).any(1).mean() >= 0.5)


def tree_codes(probe: Probe, names: Sequence[Hashable], splits: Splits) -> set[Hashable]:
    """The columns among `names` that reach the trees as categories."""
    trials = {
        name: probe.train[name].dropna().unique()[:_TRIED_VALUES] for name in names if splits.categories
    }
    tried = {
        name: one[:, splits.categories] for name, one in probe.outputs(trials).items() if one is not None
    }
    return {name for name, one in tried.items() if not _same(one, one[:1]).all()}


def with_splits(probe: Probe, columns: Sequence[Column], splits: Splits) -> list[Column]:
    """Numbers that reach the trees in their own order get a landmark between every two splits."""
    numbers = {one.name: one for one in columns if isinstance(one, Number) and splits.thresholds is not None}
    tried = probe.outputs(
        {name: one.ruler.cells(np.array(one.landmarks)).tolist() for name, one in numbers.items()}
    )

    def marked(column: Number, features: Floats) -> Number:
        values, cuts = np.array(column.landmarks), [np.array(column.landmarks)[[0, -1]]]
        for feature in np.flatnonzero(~_same(features, features[:1]).all(0)).tolist():
            curve, order = features[:, feature], np.argsort(features[:, feature])
            if not ((np.diff(curve) > 0).all() or (np.diff(curve) < 0).all()):
                return column
            cuts.append(
                np.interp((splits.thresholds or {}).get(feature, np.empty(0)), curve[order], values[order])
            )
        ends = np.unique(np.concatenate(cuts))
        marks = np.concatenate([ends[[0, -1]], (ends[1:] + ends[:-1]) / 2])
        return replace(column, landmarks=np.unique(marks.round() if column.whole else marks).tolist())

    found = {name: marked(numbers[name], one[1:]) for name, one in tried.items() if one is not None}
    return [found.get(one.name, one) for one in columns]


def unread(probe: Probe, names: Sequence[Hashable]) -> list[Hashable]:
    """The columns among `names` whose values make no difference, such as an identifier that is dropped."""
    tried = probe.outputs({name: probe.train[name].unique()[:MOST_CATEGORIES] for name in names})
    return [name for name, output in tried.items() if output is not None and _same(output, output[:1]).all()]


def with_unusual_values(probe: Probe, columns: Sequence[Column]) -> list[Column]:
    """The columns, open to missing cells and to unseen categories wherever the function takes those."""
    plain = [one for one in columns if one.name in probe.train.columns]
    complete = [one for one in plain if not one.may_be_missing]
    missing: set[Hashable] = set()
    # An encoder mostly takes a missing cell in all columns of one kind, or in none.
    for kind in (Number, Category):
        missing |= _taken(probe, {one.name: [np.nan] for one in complete if isinstance(one, kind)})
    unseen = _taken(probe, {one.name: _strangers(one) for one in plain if isinstance(one, Category)})
    return [_opened(one, one.name in missing, one.name in unseen) for one in columns]


def _taken(probe: Probe, trials: Mapping[Hashable, Sequence[Any]]) -> set[Hashable]:
    """The columns whose values all give one finite output, in a dtype that spoils no other row."""
    tried = probe.outputs({name: values for name, values in trials.items() if values})
    finite = {name: one for name, one in tried.items() if one is not None and np.isfinite(one).all()}
    alike = {name for name, one in finite.items() if _same(one[1], one[-1]).all()}
    own = probe.own
    spoilt = {name for name in alike if own is None or not np.allclose(finite[name][:1], own, 1e-5, 1e-6)}
    if spoilt and len(trials) > 1:
        return {name for name in alike if _taken(probe, {name: trials[name]})}
    return alike - spoilt


def _opened(column: Column, to_missing: bool, to_unseen: bool) -> Column:
    column = replace(column, may_be_missing=column.may_be_missing or to_missing)
    if isinstance(column, Number):
        return column
    more = [np.nan] * to_missing + _strangers(column)[:1] * to_unseen
    return replace(column, values=(*column.values, *more), takes_unseen=to_unseen)


def _strangers(column: Category) -> list[Any]:
    """Two unseen values. One stands for all if the two are treated alike."""
    choices = column.values[: column.choices]
    for kinds, extra in (((str,), "?"), ((int, float), 1)):
        if choices and all(type(one) in kinds for one in choices):
            return [max(choices) + extra, max(choices) + 2 * extra]
    return []
