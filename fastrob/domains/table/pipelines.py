"""What can be read from a fitted estimator: its columns, its encoders, and its trees' splits."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastrob.domains.table.rulers import Floats

if TYPE_CHECKING:
    from pandas import DataFrame

# Where meta-estimators keep those that they hand their rows to.
_HOLDERS = (
    "best_estimator_",
    "estimators_",
    "calibrated_classifiers_",
    "regressor_",
    "estimator_",
    "estimator",
)


@dataclass(frozen=True)
class Steps:
    """Fitted transformers or functions, applied in turn."""

    steps: Sequence[Callable[[Any], Any] | Any]

    def __call__(self, rows: Any) -> Any:
        for step in self.steps:
            rows = getattr(step, "transform", step)(rows)
        return rows


class Splits(NamedTuple):
    """By the number of the feature, after encoding."""

    thresholds: dict[int, Floats] | None  # None if they cannot be had
    categories: list[int]  # numbers that the trees take as codes


def first_steps(estimator: Any, encoder: Any, train: "DataFrame", arrays: bool) -> Steps:
    """From a DataFrame to what the caller hands the estimator. One that was fitted on an array gets one."""
    if encoder is not None:
        return Steps([encoder])
    unnamed = hasattr(estimator, "n_features_in_") and not hasattr(estimator, "feature_names_in_")
    return Steps([np.asarray] if arrays or (unnamed and isinstance(train.columns[0], str)) else [])


def branches(estimator: Any, before: Steps) -> Iterator[tuple[Steps, Any]]:
    """Each final estimator inside Pipelines and meta-estimators, with the steps that come before it."""
    holder = next((name for name in _HOLDERS if getattr(estimator, name, None) is not None), None)
    if hasattr(estimator, "steps"):
        # A step that is skipped, or that only resamples the training rows, has no transform.
        steps = [step for _, step in estimator.steps[:-1] if hasattr(step, "transform")]
        yield from branches(estimator.steps[-1][1], Steps([*before.steps, *steps]))
    elif holder is None or hasattr(estimator, "estimators_features_"):
        yield before, estimator
    else:
        held = getattr(estimator, holder)
        for one in held.flat if isinstance(held, np.ndarray) else held if isinstance(held, list) else [held]:
            yield from branches(one, before)


def splits_of(estimators: Sequence[Any]) -> Splits:
    """Of final estimators that take the same features."""
    each = [_splits(one) for one in estimators]
    categories = [feature for _, _, own in each for feature in own]
    if any(features is None for features, _, _ in each):
        return Splits(None, categories)
    features, thresholds = (np.concatenate([one[part] for one in each]) for part in (0, 1))
    return Splits({one: np.unique(thresholds[features == one]) for one in np.unique(features)}, categories)


def _splits(estimator: Any) -> tuple[Any, Any, list[int]]:
    """The feature and the threshold of each split by size, and the features that are split by category."""
    if hasattr(estimator, "tree_"):
        return estimator.tree_.feature, estimator.tree_.threshold, []
    if hasattr(estimator, "booster_"):  # LightGBM
        nodes, names = estimator.booster_.trees_to_dataframe(), estimator.booster_.feature_name()
        features, by_size = nodes.split_feature.map(_places(names)), nodes.decision_type == "<="
        codes = features[nodes.decision_type == "=="]
        return (
            features[by_size].to_numpy(int),
            nodes.threshold[by_size].to_numpy(float),
            list(set(codes.astype(int))),
        )
    if (
        hasattr(estimator, "get_booster")
        and estimator.booster != "gblinear"
        and estimator.multi_strategy is None
    ):
        booster = estimator.get_booster()  # XGBoost
        names = booster.feature_names or [f"f{place}" for place in range(booster.num_features())]
        nodes = booster.trees_to_dataframe().dropna(subset="Split")
        codes = [place for place, kind in enumerate(booster.feature_types or ()) if kind == "c"]
        return nodes.Feature.map(_places(names)).to_numpy(int), nodes.Split.to_numpy(float), codes
    codes = getattr(estimator, "is_categorical_", None)
    return None, None, [] if codes is None else np.flatnonzero(codes).tolist()


def _places(names: Sequence[str]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}


def columns_read(step: Any, train: "DataFrame") -> list[Hashable]:
    """The columns that an estimator or encoder was fitted on, less those that it is known to drop."""
    import pandas as pd

    fitted = pd.Index(getattr(step, "feature_names_in_", train.columns))
    # LightGBM rewrites spaces in the names.
    spelt = {str(name).replace(" ", "_"): name for name in train.columns}
    fitted = pd.Index([name if name in train.columns else spelt.get(name, name) for name in fitted])
    while hasattr(step, "steps"):
        step = step.steps[0][1]
    if hasattr(step, "transformers") and not hasattr(step, "transformers_"):
        raise ValueError("the encoder is not fitted; give the one that made the model's training inputs")
    read: set[Hashable] = set()
    for _, inner, key in getattr(step, "transformers_", [("", step, slice(None))]):
        if isinstance(inner, str) and inner == "drop":
            continue
        ends = [key.start or key.stop] if isinstance(key, slice) else key
        key = key if isinstance(key, slice) else list(np.atleast_1d(key))
        by_name = any(isinstance(one, str) for one in np.atleast_1d(ends))
        read |= set(fitted.to_series().loc[key] if by_name else fitted[key])
    return [name for name in fitted if name in read]
