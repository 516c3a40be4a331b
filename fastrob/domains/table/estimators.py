"""A fitted estimator with scikit-learn's interface, as a function from DataFrames to scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from fastrob.domains.table.encoding import dense
from fastrob.domains.table.rulers import Floats

if TYPE_CHECKING:
    from pandas import DataFrame

Places = npt.NDArray[np.intp]

# The predicted class leads by at least this, so that a tied vote counts as `predict` counts it.
_LEAD = 1e-9


def is_estimator(model: Any) -> bool:
    return hasattr(model, "predict") and not callable(model)


@dataclass(eq=False)
class Quantities:
    """The outputs of one method of the estimator, as they are."""

    estimator: Any
    inputs: Callable[["DataFrame"], Any]  # to what the estimator takes
    method: str = "predict"

    class_names: list[str] | None = None
    multi_label: bool | None = None

    def __call__(self, frame: "DataFrame") -> Floats:
        outputs = np.asarray(getattr(self.estimator, self.method)(self.inputs(frame)), np.float64)
        return outputs.reshape(len(frame), -1)

    def confirmed(self, frame: "DataFrame") -> Floats:
        """The same, but sure to agree with the estimator's own `predict`."""
        return self(frame)


class Probability(Quantities):
    """That of the second of two classes. One that equals the threshold is not above it."""

    def __call__(self, frame: "DataFrame") -> Floats:
        return super().__call__(frame)[:, 1:] - _LEAD


class Decisions(Quantities):
    """Logits of the classes, or log-odds of separate labels, from the method that agrees best with `predict`.

    A tuned threshold or a vote can overrule those scores. Once that has been seen, `predict` is always asked.
    """

    def __init__(
        self, estimator: Any, inputs: Callable[..., Any], sample: "DataFrame", own_threshold: bool
    ) -> None:
        super().__init__(estimator, inputs)
        rows = inputs(sample)
        predicted = dense(estimator.predict(rows))
        self.multi_label = (predicted.ndim == 2 and predicted.shape[1] > 1) or None
        self._classes = _classes_of(estimator, predicted)
        self.class_names = None if self.multi_label else [str(one) for one in self._classes[0]]
        self._obeys, self._overruled, self._floor = not own_threshold, False, 1.0
        wanted, agreement = self._places(predicted), {}
        for method in ("predict_proba",) if own_threshold else ("decision_function", "predict_proba"):
            if hasattr(estimator, method) and (scores := self._scores(method, rows)) is not None:
                agreement[method] = (scores.argmax(2) == wanted).mean()
        self.method = max(agreement, key=agreement.__getitem__, default="predict")
        scores = self._scores(self.method, rows)
        assert scores is not None
        # Keeps the logarithm of a probability of 0 in line with those of the others.
        self._floor = float(scores[scores > 0].min(initial=1.0)) / 100

    def __call__(self, frame: "DataFrame") -> Floats:
        return self._logits(frame, self._overruled)

    def confirmed(self, frame: "DataFrame") -> Floats:
        return self._logits(frame, self._obeys)

    def _logits(self, frame: "DataFrame", ask: bool) -> Floats:
        inputs = self.inputs(frame)
        scores = self._scores(self.method, inputs)
        assert scores is not None
        winner = scores.argmax(2)
        if ask:
            predicted = self._places(dense(self.estimator.predict(inputs)))
            self._overruled, winner = self._overruled or bool((predicted != winner).any()), predicted
        logits = scores if self.method == "decision_function" else np.log(scores.clip(self._floor))
        won = winner[..., None] == np.arange(logits.shape[2])
        others = np.where(won, -np.inf, logits).max(2, keepdims=True)
        logits = np.where(won, np.maximum(logits, others + _LEAD), logits)
        result: Floats = logits[..., 1] - logits[..., 0] if self.multi_label else logits[:, 0]
        return result

    def _scores(self, method: str, inputs: Any) -> Floats | None:
        """(rows, labels, classes), or None if the method does not score each class."""
        found, (labels, classes) = getattr(self.estimator, method)(inputs), self._classes.shape
        if method == "predict":
            return np.eye(classes)[self._places(dense(found))]
        if isinstance(found, list):
            return np.stack(found, 1, dtype=np.float64)
        scores = dense(found).astype(np.float64)
        scores = scores.reshape(len(scores), labels, -1)
        if scores.shape[2] == 1:
            sides = [1 - scores, scores] if method == "predict_proba" else [-scores / 2, scores / 2]
            scores = np.concatenate(sides, 2)
        return scores if scores.shape[2] == classes else None

    def _places(self, predicted: Any) -> Places:
        """(rows, labels) the place of each predicted class."""
        matches = predicted.reshape(len(predicted), -1, 1) == self._classes
        places: Places = matches.argmax(2)
        return places


def _classes_of(estimator: Any, predicted: Any) -> Any:
    """(labels, classes). An outlier detector has no `classes_`."""
    classes = getattr(estimator, "classes_", [-1, 1])
    if predicted.ndim == 1 or predicted.shape[1] == 1:
        return np.array(classes).reshape(1, -1)
    pairs = classes if np.ndim(classes[0]) else [[0, 1]] * predicted.shape[1]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"the estimator predicts several targets, with {[len(pair) for pair in pairs]} classes; "
            "each must have two, or give the estimator of one target"
        )
    return np.array(pairs)


def scores_for(
    estimator: Any, inputs: Callable[..., Any], sample: "DataFrame", head: dict[str, Any]
) -> Quantities:
    """`head` has the caller's threshold, tolerance and multi_label."""
    from sklearn.base import is_outlier_detector, is_regressor

    name, has_tags = type(estimator).__name__, hasattr(estimator, "__sklearn_tags__")
    threshold, tolerance = head["threshold"] is not None, head["tolerance"] is not None
    estimator.predict(inputs(sample[:2]))  # Its own error says best if it is not fitted.
    if not (hasattr(estimator, "classes_") or (has_tags and is_outlier_detector(estimator))):
        if has_tags and is_regressor(estimator) and not (threshold or tolerance):
            raise ValueError(
                f"the {name} is a regressor, so say what counts as a flip: tolerance=, a change in its "
                "prediction, or threshold=, a level that it crosses"
            )
        return Quantities(estimator, inputs)
    if (threshold or tolerance) and not hasattr(estimator, "predict_proba"):
        raise ValueError(
            f"a classifier's threshold or tolerance is on predict_proba, which this {name} lacks"
        )
    decisions = Decisions(estimator, inputs, sample, threshold)
    if head["multi_label"] not in (None, bool(decisions.multi_label)):
        predicts = "several labels" if decisions.multi_label else "one class"
        raise ValueError(f"the {name} predicts {predicts} for each row; leave multi_label out")
    if decisions.multi_label or not (threshold or tolerance):
        return decisions
    if threshold and not (len(decisions.class_names or ()) == 2 and 0 < np.min(head["threshold"]) < 1):
        raise ValueError(
            "a classifier's threshold is a probability between 0 and 1, of the second of two classes"
        )
    return (Probability if threshold else Quantities)(
        estimator, inputs, "predict_proba", decisions.class_names
    )
