"""Explains predictions by a named method, or by the caller's own."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from fastrob.checks import one_of, refuse_inputs
from fastrob.explainers.explanation import Explanation
from fastrob.explainers.foreign import Foreign
from fastrob.explainers.found import Found
from fastrob.explainers.methods import METHODS
from fastrob.explainers.options import Options
from fastrob.model import Classifier
from fastrob.solver import Jobs, Problem, SolverSettings, open_problem, solver_for


def explain(
    classifier: Classifier,
    x: Any,
    method: Any = "greedy-as",
    *,
    criterion: str = "necessity",
    norm: float = 2,
    contrast: Any = None,
    estimator: str | None = None,
    budget: int | None = None,
    rounds: int | None = None,
    subsets: int | None = None,
    solver: SolverSettings | None = None,
    samples: int | None = None,
    reference: Any = None,
    background: Any = None,
    pool: str | None = None,
    layer: Any = None,
    window: int | None = None,
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
) -> Explanation:
    """Scores each input's features by their relevance to the model's own prediction.

    An option that the method does not read is refused. By default each suits the number of features.

    Args:
        method: a key of `fastrob.explainers.METHODS`, a Captum object or class, or a function `f(x)`,
            `f(x, target)` or `f(model, x, target)`.
        criterion: what the Greedy family optimises: "necessity", "sufficiency" or "both".
        norm, contrast: as for `robustness`. With a contrast the question is "why this class, and not that?".
        estimator: of each feature's marginal contribution: "dual" (the default), "paired" (the default
            for tables), or the paper's "regression".
        budget: the most gradients per input that the dual estimator may spend.
        rounds: greedy rounds. The dual estimator takes no more than its budget allows.
        subsets: sampled per round by "paired" and "regression".
        solver: what solves each subset for those two, "greedy" and "cfx".
        samples: a baseline's steps or samples per input.
        reference: what stands for "removed" in a baseline, written as for `evaluate`. By default it is the
            classifier's own, or else zero; for "bbmp", as for `evaluate`.
        background: inputs to draw references from, for "eg" and "anchor". With it, "greedy-as" moves each
            element only towards its usual values there.
        pool: how a baseline's scores per element become scores per group, as for `evaluate`.
        layer: for "gradcam", a module of the model or its name. By default it is the last feature map.
        window: for "occlusion", "rise" and "lime" on images, the side of a cell in pixels or patches.
        options: the keywords of a Captum method's `attribute`, or of a function.
    """
    settings = Options(
        criterion,
        estimator,
        budget,
        rounds,
        subsets,
        solver,
        samples,
        reference,
        background,
        pool,
        layer,
        window,
    )
    run: Callable[[Problem], Explanation]
    if isinstance(method, str):
        if options is not None:
            raise ValueError(
                f"options is for Captum methods and functions; give {method!r} its keywords directly"
            )
        check_options(method, settings, contrast)
        run = partial(explained, method=method, options=settings)
    else:
        _refuse_unread("a Captum method or a function", settings, ("pool", "options"))
        run = Foreign.of(method, options or {}, pool).explain
    with open_problem(
        classifier, x, norm=norm, contrast=contrast, seed=seed, chunk_size=chunk_size
    ) as problem:
        return run(problem)


def _refuse_unread(method: str, options: Options, known: tuple[str, ...]) -> None:
    for name, value in vars(options).items():
        if value is not None and name not in ("criterion", *known):
            raise ValueError(f"{method} takes no {name}; its options are {', '.join(known) or 'none'}")


def check_options(method: str, options: Options, contrast: Any) -> None:
    _refuse_unread(repr(method), options, METHODS[one_of("method", method, METHODS)].options)
    if contrast is not None and not METHODS[method].contrastive:
        raise ValueError(f"{method!r} does not look at the classes, so it takes no contrast; leave it out")


def explained(problem: Problem, method: str, options: Options) -> Explanation:
    before = problem.model.gradients
    problem.need_answerable()
    scores, *toward = problem.journal.once(partial(_scores_and_flips, problem, method, options))
    gradients = (problem.model.gradients - before) / max(1, len(problem.space))
    criterion = options.criterion if METHODS[method].optimises else None
    return Explanation.of(problem, scores, method, criterion, gradients, *toward)


def _scores_and_flips(problem: Problem, method: str, options: Options) -> list[Tensor]:
    """Only some methods have flips."""
    chosen, space = METHODS[method], problem.space
    found = chosen.run(problem, options) if space.counted.any() else space.x.new_zeros(space.counted.shape)
    scores, moves = found if isinstance(found, Found) else Found(found)
    scores = scores.where(space.counted, 0)
    refuse_inputs(
        ~scores.isfinite(), f"leads {method!r} to NaN or infinity in the model's output or gradient"
    )
    if chosen.optimises and (moves is None or problem.classifier.variables is not None):
        return [scores, _nearest_flips(problem, scores > 0)]
    return [scores] if moves is None else [scores, space.x + moves * space.scale]


def _nearest_flips(problem: Problem, masks: Tensor) -> Tensor:
    """(B, n) for `masks` (B, F); x itself where none is found."""
    witness = problem.space.x.clone()
    for solved in solver_for(problem).solve(Jobs(problem.space.everyone, masks.__getitem__)):
        witness[solved.ids] = solved.witness
    return witness
