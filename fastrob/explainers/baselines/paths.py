"""Gradients averaged along paths to the input: Integrated Gradients (Sundararajan et al., 2017) and Expected
Gradients (Erion et al., 2021)."""

from typing import Any

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from fastrob.checks import generator
from fastrob.criteria.ranking import pooled
from fastrob.explainers.baselines.references import (
    background_rows,
    held_draws,
    mean_over,
    own_seed,
    reference_of,
    samples_of,
)
from fastrob.explainers.options import Options
from fastrob.model.space import rows_of
from fastrob.solver import Problem

_MOST_STEPS = 2000  # Finding the nodes takes cubic time.
_PATHS_PER_RANDOM_REFERENCE = 8
_MOST_SAMPLES = 1_000_000


def ig(problem: Problem, options: Options) -> Tensor:
    """By Gauss-Legendre quadrature."""
    steps = samples_of(options, "ig", _MOST_STEPS)
    reference = reference_of(problem, options.reference, _PATHS_PER_RANDOM_REFERENCE)
    nodes, weights = (torch.from_numpy(one).to(problem.space.x) for one in leggauss(steps))

    def term(source: Tensor, sample: Tensor) -> Tensor:
        start, step = reference(source, sample // steps), sample % steps
        return _along(problem, source, start, (1 + nodes[step]) / 2) * (weights[step, None] * steps / 2)

    return pooled(problem.space, mean_over(problem, steps * reference.draws, term), options.pool or "sum")


def eg(problem: Problem, options: Options) -> Tensor:
    """The samples take the references in turn, and points that are spread evenly along the path."""
    samples = samples_of(options, "eg", _MOST_SAMPLES)
    starts = _starts(problem, options.background, samples)
    shares = ((torch.randperm(samples, generator=generator(own_seed(problem))) + 0.5) / samples).to(starts)

    def term(source: Tensor, sample: Tensor) -> Tensor:
        return _along(problem, source, starts[sample % len(starts)], shares[sample])

    return pooled(problem.space, mean_over(problem, samples, term), options.pool or "sum")


def _along(problem: Problem, source: Tensor, start: Tensor, share: Tensor) -> Tensor:
    """(k, n) the path from `start` to x, times the gradient at a `share` (k,) of the way."""
    x = problem.space.x[source]
    start = start.where(rows_of(problem.space.movable, source), x)
    return (x - start) * problem.score_gradient(start.lerp(x, share[:, None]), source)


def _starts(problem: Problem, background: Any, wanted: int) -> Tensor:
    if background is not None:
        return background_rows(problem, background, wanted)
    own = problem.classifier.references(
        problem.batch, held_draws(problem, wanted), generator(own_seed(problem))
    )
    if own is None:
        raise ValueError("'eg' needs background: inputs to draw references from, such as the training data")
    return own.to(problem.space.x).flatten(1)
