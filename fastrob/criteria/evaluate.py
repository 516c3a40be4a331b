"""Judges feature attributions by a criterion."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from fastrob.checks import one_of
from fastrob.criteria.curve import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA, Curve
from fastrob.criteria.judge import DEFAULT_FRACTIONS, Judge
from fastrob.criteria.ranking import feature_scores
from fastrob.model import Classifier
from fastrob.solver import Problem, SolverSettings, open_problem
from fastrob.solver.problem import checked_norm

_FOR_ROBUSTNESS, _FOR_REMOVAL = ("norm", "solver", "witnesses"), ("reference", "draws", "output")


@runtime_checkable
class Explained(Protocol):
    """Scores that know what they were made for, as an `Explanation` does."""

    @property
    def contrast(self) -> Tensor | None: ...

    @property
    def norm(self) -> float: ...

    def need_for(self, problem: Problem) -> None: ...


def evaluate(
    classifier: Classifier,
    x: Any,
    scores: Any,
    criterion: str | None = None,
    *,
    fractions: Any = DEFAULT_FRACTIONS,
    pool: str | None = None,
    norm: float | None = None,
    contrast: Any = None,
    solver: SolverSettings | None = None,
    witnesses: bool = False,
    reference: Any = None,
    draws: int | None = None,
    output: str | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
) -> Curve:
    """Judges a ranking of each input's features. Scores are ranked as given: higher is more relevant.

    An `Explanation` must be of these inputs, and brings its own criterion, norm and contrast as defaults.
    An argument that the criterion does not read is refused.

    Args:
        scores: an `Explanation`, or a tensor or array with one score per feature of each input.
        criterion: "necessity" (epsilon of the top features; lower is better), which is the default,
            "sufficiency" (epsilon of the others; higher), "insertion" (the class's score with only the top
            features kept; higher) or "deletion" (with them removed; lower).
        fractions: the grid, as shares of each input's features.
        pool: how scores per element become scores per group: "sum", "mean" or "max", or the same with
            "abs-" in front.
        norm, contrast, solver: as for `robustness`. Its effort multiplies the judge's own for each mask.
            For insertion and deletion, the contrast class's score is subtracted.
        witnesses: keeps the witness of every point of the curve.
        reference: for insertion and deletion: "uniform", "lower", "upper", "zero", a number or a tensor.
            By default it is uniform noise for bounded inputs, and zero for others.
        draws: how many times a random reference is drawn; 4 by default.
        output: "logit", the default, or "probability", for insertion and deletion.
    """
    if criterion is None:
        criterion = "sufficiency" if getattr(scores, "criterion", None) == "sufficiency" else "necessity"
    question = {"norm": norm, "contrast": contrast, "seed": seed, "chunk_size": chunk_size}
    judge = {
        "fractions": fractions,
        "solver": solver,
        "reference": reference,
        "draws": draws,
        "output": output,
    }
    return evaluate_together(
        classifier, x, [scores], criterion, pools=[pool], witnesses=witnesses or None, **question, **judge
    )[0]


def evaluate_together(
    classifier: Classifier,
    x: Any,
    scores: Sequence[Any],
    criterion: str,
    *,
    pools: Sequence[str | None] | None = None,
    **keywords: Any,
) -> list[Curve]:
    """`evaluate` for several rankings, which share witnesses where their masks allow."""
    given = {name: value for name, value in keywords.items() if value is not None}
    checked_norm(given.get("norm", 2))
    is_robustness = one_of("criterion", criterion, HIGHER_IS_BETTER) in ROBUSTNESS_CRITERIA
    for name in given.keys() & (_FOR_REMOVAL if is_robustness else _FOR_ROBUSTNESS):
        readers = "insertion and deletion" if is_robustness else "necessity and sufficiency"
        raise ValueError(f"{name} is for {readers}, and {criterion} does not read it; leave it out")
    witnesses = given.pop("witnesses", False)
    judge = Judge(**{name: given.pop(name) for name in vars(Judge()).keys() & given})
    explanations, pools = [one for one in scores if isinstance(one, Explained)], pools or [None] * len(scores)
    with open_problem(classifier, x, **question_of(explanations, given)) as problem:
        for explanation in explanations:
            explanation.need_for(problem)
        features = [feature_scores(problem.space, *pair) for pair in zip(scores, pools, strict=True)]
        curves = zip(judge.curves(problem, features, criterion, witnesses=witnesses), pools, strict=True)
        return [replace(curve, settings=replace(curve.settings, pool=pool)) for curve, pool in curves]


def question_of(explanations: Sequence[Explained], given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `open_problem`: the caller's, or else those that the explanations were made with."""
    norms = {one.norm for one in explanations} - {2}
    if len(norms) > 1 and "norm" not in given:
        raise ValueError(f"the explanations were made for the norms {sorted(norms)}; say which with norm=")
    contrast = next((one.contrast for one in explanations if one.contrast is not None), None)
    return {"norm": min(norms, default=2), "contrast": contrast} | given
