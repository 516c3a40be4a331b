"""Baselines that need no reference: the gradient, SmoothGrad, the nearest counterfactual, and chance."""

import math
import warnings
import zlib

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.criteria.ranking import pooled
from fastrob.explainers.baselines.references import mean_over, own_seed, samples_of
from fastrob.explainers.found import Found
from fastrob.explainers.options import Options
from fastrob.model.space import rows_of
from fastrob.progress import progress
from fastrob.solver import Jobs, Problem, Search, solver_for

# There is one search per input, so it can afford to be thorough.
_THOROUGH = Search(effort=3)
# SmoothGrad's authors (Smilkov et al., 2017) advise noise of 10 to 20 % of the range.
_MOST_COPIES, _NOISE = 100_000, 0.15


def score_gradient(problem: Problem, points: Tensor, source: Tensor) -> Tensor:
    """(k, n) the gradient of the class's logit, less the contrast class's if there is one."""
    return problem.gradient(points, source, problem.goal.score_weights(source).to(points))[1]


def linear_score(problem: Problem, logits: Tensor, source: Tensor) -> Tensor:
    """(k,) what that is the gradient of."""
    weights = problem.goal.score_weights(source).to(logits)
    return (weights * logits.where(weights != 0, 0)).sum(1)


def grad(problem: Problem, options: Options) -> Tensor:
    """The size of the gradient, per unit of scale."""
    space = problem.space
    gradient = score_gradient(problem, space.x, problem.space.everyone)
    return pooled(space, gradient * space.scale, options.pool or "abs-sum")


def smoothgrad(problem: Problem, options: Options) -> Tensor:
    """The mean size of the gradient at noisy copies. Captum's would draw from torch's global generator."""
    space, samples = problem.space, samples_of(options, "smoothgrad", _MOST_COPIES)
    lowest = space.x.where(space.movable, math.inf).amin(1, keepdim=True)
    highest = space.x.where(space.movable, -math.inf).amax(1, keepdim=True)

    def size(source: Tensor, sample: Tensor) -> Tensor:
        width = rows_of(space.upper, source) - rows_of(space.lower, source)
        width = width.where(width.isfinite(), (highest - lowest)[source])
        spread = (_NOISE * width).where(rows_of(space.movable, source), 0)
        seeds = (own_seed(problem) * _MOST_COPIES + one for one in sample.tolist())
        noise = torch.stack([torch.randn(space.x.shape[1], generator=generator(seed)) for seed in seeds])
        return score_gradient(problem, space.x[source] + spread * noise.to(space.x), source).abs()

    return pooled(space, mean_over(problem, samples, size) * space.scale, options.pool or "sum")


def cfx(problem: Problem, options: Options) -> Found:
    """The norm of each feature's change in the nearest counterfactual."""
    space, everyone, norm = problem.space, problem.space.everyone, problem.norm
    change = torch.zeros_like(space.x)
    jobs = Jobs(everyone, lambda ids: space.counted[ids])
    with progress(len(space), "explain") as advance:
        for solved in solver_for(problem, options.solver or _THOROUGH).solve(jobs):
            change[solved.ids] = (solved.witness - space.x[solved.ids]) / space.scale
            advance(len(solved.ids))
    if unflipped := (space.counted.any(1) & ~change.any(1)).nonzero()[:, 0].tolist():
        warnings.warn(
            f"'cfx' found no counterfactual for {len(unflipped)} of {len(space)} inputs, first for input "
            f"{unflipped[0]}; all their features score 0",
            stacklevel=3,
        )
    if norm == math.inf:
        return Found(space.pool(change.abs(), everyone, "amax"), change)
    return Found(space.pool(change.abs() ** norm, everyone) ** (1 / norm), change)


def random(problem: Problem, options: Options) -> Tensor:
    """Each input seeds its own scores, so they do not depend on its place in a batch."""
    space = problem.space
    x, counted = space.x.cpu(), space.counted.cpu()
    scores = x.new_zeros(counted.shape)
    for row, movable in enumerate(space.movable.cpu().expand_as(x)):
        seed = zlib.crc32(x[row, movable].numpy().tobytes()) + problem.seed
        scores[row, counted[row]] = torch.rand(
            int(counted[row].sum()), generator=generator(seed), dtype=x.dtype
        )
    return scores.to(space.device)
