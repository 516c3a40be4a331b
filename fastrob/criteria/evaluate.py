"""Judges feature attributions by a criterion."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastrob.checks import one_of
from fastrob.criteria.curve import HIGHER_IS_BETTER, Curve
from fastrob.criteria.judge import DEFAULT_FRACTIONS, Judge
from fastrob.criteria.ranking import feature_scores
from fastrob.model import Classifier
from fastrob.solver import SolverSettings, open_problem


def evaluate(
    classifier: Classifier,
    x: Any,
    scores: Any,
    criterion: str = "necessity",
    *,
    fractions: Any = DEFAULT_FRACTIONS,
    pool: str | None = None,
    norm: float = 2,
    contrast: Any = None,
    solver: SolverSettings | None = None,
    reference: Any = None,
    draws: int = 4,
    output: str = "logit",
    seed: int = 0,
    chunk_size: int | None = None,
) -> Curve:
    """Judges a ranking of each input's features. Scores are ranked as given: higher is more relevant.

    Args:
        scores: an `Explanation`, or a tensor or array with one score per feature of each input.
        criterion: "necessity" (epsilon of the top features; lower is better), "sufficiency" (epsilon of
            the others; higher), "insertion" (the class's score with only the top features kept; higher) or
            "deletion" (with them removed; lower).
        fractions: the grid, as shares of each input's features.
        pool: how scores per element become scores per group: "sum", "mean" or "max", or the same with
            "abs-" in front.
        norm, contrast, solver: as for `robustness`. Its effort multiplies the judge's own for each mask.
            For insertion and deletion, the contrast class's score is subtracted.
        reference: for insertion and deletion: "uniform", "lower", "upper", "zero", a number or a tensor.
            By default it is uniform noise for bounded inputs, and zero for others.
        draws: how many times a random reference is drawn.
        output: "logit" or "probability", for insertion and deletion.
    """
    question = {"norm": norm, "contrast": contrast, "seed": seed, "chunk_size": chunk_size}
    judge = Judge(fractions, solver, reference, draws, output)
    return evaluate_together(classifier, x, [scores], criterion, pools=[pool], **question, **vars(judge))[0]  # type: ignore[arg-type]


def evaluate_together(
    classifier: Classifier,
    x: Any,
    scores: Sequence[Any],
    criterion: str,
    *,
    pools: Sequence[str | None] | None = None,
    **keywords: Any,
) -> list[Curve]:
    """`evaluate` for several rankings, which share one cap, and witnesses where their masks allow."""
    one_of("criterion", criterion, HIGHER_IS_BETTER)
    judge = Judge(**{name: keywords.pop(name) for name in vars(Judge()).keys() & keywords})
    pools = pools or [None] * len(scores)
    with open_problem(classifier, x, **keywords) as problem:
        features = [feature_scores(problem.space, *given) for given in zip(scores, pools, strict=True)]
        curves = zip(judge.curves(problem, features, criterion), pools, strict=True)
        return [replace(curve, settings=replace(curve.settings, pool=pool)) for curve, pool in curves]
