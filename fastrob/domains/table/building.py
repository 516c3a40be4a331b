"""From a model and its training rows to a `TabularClassifier`."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrob.domains.table import probing
from fastrob.domains.table.classifier import TabularClassifier, checked_frame, need_columns
from fastrob.domains.table.columns import Column, category_column, number_column, positive
from fastrob.domains.table.dummies import read_dummies
from fastrob.domains.table.estimators import is_estimator, scores_for
from fastrob.domains.table.pipelines import Splits, Steps, branches, columns_read, first_steps, splits_of
from fastrob.domains.table.probing import Probe
from fastrob.domains.table.routes import EstimatorRoute, network_route
from fastrob.domains.table.rulers import time_kind
from fastrob.domains.table.table import Table

if TYPE_CHECKING:
    from pandas import DataFrame

_KEPT_ROWS = 1024
_MOST_ENCODERS = 8


def tabular_classifier(
    model: Any,
    train: "DataFrame",
    encoder: Any = None,
    *,
    one_hot: Any = None,
    categorical: Collection[Hashable] = (),
    integer: Collection[Hashable] | None = None,
    frozen: Collection[Hashable] = (),
    bounds: Mapping[Hashable, tuple[Any, Any]] | None = None,
    scale: Mapping[Hashable, Any] | None = None,
    switch_cost: float | Mapping[Hashable, float] = 1.0,
    threshold: Any = None,
    tolerance: Any = None,
    multi_label: bool | None = None,
    class_names: Sequence[str] | None = None,
) -> TabularClassifier:
    """A classifier of DataFrame rows. A feature is an original column, and every witness is a valid row.

    Args:
        model: a fitted scikit-learn estimator or Pipeline, or any with that interface; or a torch module or
            function that takes the encoded rows as a float tensor.
        train: the training rows before encoding, which give each column its categories, range and spread.
        encoder: a fitted scikit-learn transformer, or a function from a DataFrame to an array. Without one,
            the model takes the columns of `train` as they are.
        one_hot: groups of 0/1 columns in `train`: their prefixes, or a dict from a name to its columns. By
            default, those named as by `pandas.get_dummies`.
        categorical: columns of numbers that are codes for categories, if no encoder shows it.
        integer: the columns of whole numbers; by default those whose training values all are.
        frozen: columns that never change.
        bounds: `(lower, upper)` by column, in place of its training range; None keeps that side.
        scale: by column, the change that costs 1, in place of its training standard deviation.
        switch_cost: what a change of category costs, for all columns or by column.
        threshold, tolerance, multi_label, class_names: as for `Classifier`. On an estimator that classifies,
            the first two are about `predict_proba`, and the last two are read from it.
    """
    predicts = is_estimator(model)
    if not (predicts or callable(model)):
        raise TypeError(
            f"model must be a fitted estimator, or a torch module or function, not {type(model).__name__}"
        )
    arrays, train = isinstance(train, np.ndarray), checked_frame("train", train, predicts)
    train = _read(model if predicts and encoder is None else encoder, train)
    sample = train.sample(min(len(train), _KEPT_ROWS), random_state=0)
    head = {"threshold": threshold, "tolerance": tolerance, "multi_label": multi_label}
    first = first_steps(model if predicts else None, encoder, train, arrays)
    scores = scores_for(model, first, sample, head) if predicts else None

    encoders = _encoders(branches(model, first) if predicts else [(first, None)], train)
    features = train.drop(columns=_identifiers(list(encoders), train))
    coded = _codes(encoders, _ordered(features))
    dummies = read_dummies(features.drop(columns=list(coded)), one_hot)
    original = dummies.collapse(features)
    coded |= {*dummies.groups, *_named("categorical", categorical, original.columns)}
    if scores is None and encoder is None:
        _need_numbers(features)
    numbers = [name for name in _ordered(original) if name not in coded]
    columns = _columns(original, numbers, integer, dict(bounds or {}), dict(scale or {}), switch_cost)
    if scores is not None or encoder is not None:
        columns = probing.with_unusual_values(Probe(scores or first, train), columns)
    if len(encoders) == 1:
        ((probe, splits),) = encoders.items()
        columns = probing.with_splits(probe, columns, splits)

    table = Table(columns, dummies, features.iloc[:0].copy(), dict(bounds or {}), train.iloc[:1].copy())
    frozen = _named("frozen", frozen, [*original.columns, *train.columns.difference(features.columns)])
    if scores is None:
        route = network_route(model, encoder, table, train, sample)
        return TabularClassifier(table, route, sample, frozen, class_names=class_names, **head)
    head["multi_label"] = multi_label or scores.multi_label
    names = scores.class_names if class_names is None else class_names
    return TabularClassifier(
        table, EstimatorRoute(scores, table, sample), sample, frozen, class_names=names, **head
    )


def _read(first_step: Any, train: "DataFrame") -> "DataFrame":
    if len(train) < 2:
        raise ValueError(
            f"train has {len(train)} rows; give the training rows, which set each column's range and spread"
        )
    read = columns_read(first_step, train)
    need_columns("train", train, read)
    return train[read]


def _encoders(found: Iterable[tuple[Steps, Any]], train: "DataFrame") -> dict[Probe, Splits]:
    """The first few ways in which the rows are encoded, each with the splits of any trees behind it."""
    behind: dict[tuple[int, ...], tuple[Steps, list[Any]]] = {}
    for before, estimator in found:
        behind.setdefault(tuple(map(id, before.steps)), (before, []))[1].append(estimator)
    probes = {Probe(before, train): each for before, each in list(behind.values())[:_MOST_ENCODERS]}
    return {probe: splits_of(each) for probe, each in probes.items() if probe.own is not None}


def _codes(encoders: Mapping[Probe, Splits], names: Sequence[Hashable]) -> set[Hashable]:
    coded: set[Hashable] = set()
    for probe, splits in encoders.items():
        coded |= probing.codes(probe, names) | probing.tree_codes(probe, names, splits)
    return coded


def _ordered(frame: "DataFrame") -> list[Hashable]:
    """The columns of numbers or times."""
    from pandas import CategoricalDtype
    from pandas.api.types import infer_dtype, is_bool_dtype, is_numeric_dtype

    return [
        name
        for name, cells in frame.items()
        if not (is_bool_dtype(cells) or isinstance(cells.dtype, CategoricalDtype))
        and (is_numeric_dtype(cells) or time_kind(cells) or infer_dtype(cells) == "decimal")
    ]


def _identifiers(probes: Sequence[Probe], train: "DataFrame") -> list[Hashable]:
    """Texts that differ in most rows, and that every encoder ignores."""
    texts = train.drop(columns=_ordered(train))
    varied = [name for name, cells in texts.items() if cells.nunique() > len(cells) / 2]
    for probe in probes:
        varied = probing.unread(probe, varied)
    return varied if probes else []


def _need_numbers(train: "DataFrame") -> None:
    from pandas.api.types import infer_dtype

    kinds = ("integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty")
    if words := [name for name, cells in train.items() if infer_dtype(cells.dropna().tolist()) not in kinds]:
        raise ValueError(f"columns {words} are not numbers, so the model cannot take them; give the encoder")


def _columns(
    train: "DataFrame",
    numbers: Sequence[Hashable],
    integer: Any,
    bounds: Mapping[Hashable, Any],
    scale: Mapping[Hashable, Any],
    switch_cost: Any,
) -> list[Column]:
    others = [name for name in train.columns if name not in numbers]
    costs = switch_cost if isinstance(switch_cost, Mapping) else dict.fromkeys(others, switch_cost)
    for name, given in (("bounds", bounds), ("scale", scale)):
        _named(name, given, numbers, "numeric ")
    _named("switch_cost", costs, others, "categorical ")
    whole = None if integer is None else _named("integer", integer, numbers, "numeric ")
    return [
        number_column(
            cells, None if whole is None else name in whole, bounds.get(name, (None, None)), scale.get(name)
        )
        if name in numbers
        else category_column(cells, positive("switch_cost", costs.get(name, 1.0)))
        for name, cells in train.items()
    ]


def _named(name: str, given: Any, among: Collection[Hashable], kind: str = "") -> list[Hashable]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [one for one in names if one not in among]:
        raise ValueError(f"{name} names {unknown}, but the {kind}columns are {list(among)!r:.600}")
    return names
