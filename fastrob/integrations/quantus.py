"""The robustness criteria as Quantus metrics, and fastrob's explainers as an `explain_func`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fastrob.checks import as_tensor
from fastrob.criteria import evaluate
from fastrob.explainers import METHODS
from fastrob.extras import require
from fastrob.integrations.targets import UNSET, Inputs, as_classifier, attributions, questions

if not TYPE_CHECKING:
    require("quantus", "quantus")

from quantus import Metric
from quantus.helpers.enums import DataType, EvaluationCategory, ModelType, ScoreDirection

__all__ = ["Necessity", "Sufficiency", "explain_func"]

_SPACE_OPTIONS = ("groups", "scale", "frozen", "threshold", "tolerance", "multi_label")


def _split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that belong to `Classifier`, and the others."""
    space = {name: value for name, value in options.items() if name in _SPACE_OPTIONS}
    return space, {name: value for name, value in options.items() if name not in space}


class _RobustnessMetric(Metric):  # type: ignore[misc]
    criterion: ClassVar[str]
    data_applicability: ClassVar = {DataType.IMAGE, DataType.TIMESERIES, DataType.TABULAR}
    model_applicability: ClassVar = {ModelType.TORCH}
    # Quantus's "robustness" is the stability of an explanation, which these do not measure.
    evaluation_category = EvaluationCategory.FAITHFULNESS

    def __init__(
        self,
        *,
        bounds: tuple[Any, Any] | None,
        abs: bool = False,  # noqa: A002 (Quantus's name)
        return_auc_per_sample: bool = True,
        return_aggregate: bool = False,
        aggregate_func: Callable[..., Any] | None = None,
        disable_warnings: bool = False,
        display_progressbar: bool = False,
        **options: Any,
    ) -> None:
        """Judges attributions by the smallest change to a set of features that flips the prediction.

        Args:
            bounds: `(lower, upper)` of valid inputs, or None if they are unbounded.
            abs: rank the attributions by magnitude.
            return_auc_per_sample: False gives each input's curve in place of the area under it.
            options: keywords of `fastrob.Classifier`, such as `groups` and `threshold`, and keywords of
                `fastrob.evaluate`, such as `norm`, `fractions`, `pool` and `seed`.
        """
        super().__init__(
            abs=abs,
            normalise=False,  # Only the order counts.
            normalise_func=None,
            normalise_func_kwargs=None,
            return_aggregate=return_aggregate,
            aggregate_func=aggregate_func,
            default_plot_func=None,
            disable_warnings=disable_warnings,
            display_progressbar=display_progressbar,
        )
        self.bounds, self.return_auc_per_sample, self.options = bounds, return_auc_per_sample, options

    def __call__(
        self,
        model: Any,
        x_batch: np.ndarray,
        y_batch: np.ndarray,
        a_batch: np.ndarray | None = None,
        s_batch: np.ndarray | None = None,
        channel_first: bool | None = None,
        explain_func: Callable[..., Any] | None = None,
        explain_func_kwargs: dict[str, Any] | None = None,
        model_predict_kwargs: dict[str, Any] | None = None,
        softmax: bool | None = False,
        device: str | None = None,
        batch_size: int = 64,
        **kwargs: Any,
    ) -> Any:
        """One score per input. `softmax` changes nothing, since it moves no decision boundary."""
        if channel_first is False:
            raise ValueError(
                "channel_first must be True for a torch model; give x_batch as the model takes it"
            )
        return super().__call__(
            model=model,
            x_batch=x_batch,
            y_batch=y_batch,
            a_batch=a_batch,
            s_batch=s_batch,
            channel_first=True,  # Left to guess, Quantus would move the axes of some shapes.
            explain_func=explain_func,
            explain_func_kwargs=dict(explain_func_kwargs or {}),  # Quantus writes into it.
            model_predict_kwargs=model_predict_kwargs,
            softmax=softmax,
            device=device,
            batch_size=batch_size,
            **kwargs,
        )

    def evaluate_batch(
        self, model: Any, x_batch: np.ndarray, y_batch: np.ndarray, a_batch: np.ndarray, **kwargs: Any
    ) -> list[Any]:
        space, options = _split(self.options)
        contrast = options.pop("contrast", None)
        if space.get("groups") is not None:
            options.setdefault("pool", "sum")
        classifier = as_classifier(model.get_model(), self.bounds, **space)
        inputs = Inputs(as_tensor("x_batch", x_batch), kwargs=model.model_predict_kwargs)
        # A map without channels goes to every channel, so that all methods are judged on the same features.
        scores = as_tensor("a_batch", np.broadcast_to(a_batch, x_batch.shape))
        results: dict[int, Any] = {}
        for asked in questions(classifier, inputs, y_batch, contrast):
            curve = evaluate(
                asked.classifier,
                asked.batch,
                scores[asked.rows],
                self.criterion,
                contrast=asked.contrast,
                **options,
            )
            values = curve.auc if self.return_auc_per_sample else curve.values
            results.update(zip(asked.rows.tolist(), values.tolist(), strict=True))
        return [results[row] for row in range(len(x_batch))]


class Necessity(_RobustnessMetric):
    """Robustness-S_r of Hsieh et al. (2021): epsilon when only the top features may change."""

    name = "Robustness Necessity"
    criterion = "necessity"
    score_direction = ScoreDirection.LOWER


class Sufficiency(_RobustnessMetric):
    """Robustness-S̄_r of Hsieh et al. (2021): epsilon when the top features are held fixed."""

    name = "Robustness Sufficiency"
    criterion = "sufficiency"
    score_direction = ScoreDirection.HIGHER


def explain_func(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    bounds: tuple[Any, Any] | None = UNSET,
    method: str = "greedy-as",
    explainer: str | None = None,
    contrast: Any = None,
    widen_bounds: bool = False,
    device: Any = None,
    **options: Any,
) -> np.ndarray:
    """Scores in the shape of `inputs`, by one of `fastrob.explain`'s methods.

    Args:
        targets: the explained classes. Where one is not the prediction, features are ranked by how easily
            they make it so.
        method: `quantus.evaluate` sets it to the key in `xai_methods`. Case and punctuation do not matter.
        explainer: the method to use whatever the key is.
        widen_bounds: accept inputs outside the bounds, for metrics that add noise to them.
        device: Quantus passes it; the work runs where the model is.
        options: keywords of `fastrob.Classifier`, such as `groups` and `threshold`, and keywords of
            `fastrob.explain`, such as `criterion` and `seed`.
    """
    space, options = _split(options)
    given = Inputs(as_tensor("inputs", inputs), widen_bounds=widen_bounds)
    classifier = as_classifier(model, bounds, **space)
    return (
        attributions(classifier, given, targets, contrast, _named(explainer or method), options).cpu().numpy()
    )


def _named(label: str) -> str:
    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text.casefold()))

    for name, method in METHODS.items():
        if letters(label) in (letters(name), letters(method.title)):
            return name
    raise ValueError(
        f"unknown method {label!r}; choose from {', '.join(map(repr, METHODS))}. "
        "To keep this key in xai_methods, pass functools.partial(explain_func, explainer='greedy-as')"
    )
