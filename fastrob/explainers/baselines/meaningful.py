"""Meaningful perturbation (Fong and Vedaldi, 2017): a small, smooth mask whose removal loses the class."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastrob.criteria.maps import is_grid
from fastrob.criteria.removal import Reference
from fastrob.explainers.baselines.references import held_draws, own_seed, samples_of
from fastrob.explainers.options import Options
from fastrob.progress import progress
from fastrob.solver import Problem

# The authors' optimiser, and the resolution and exponent that keep their mask of an image smooth.
_RATE = 0.1
_COARSE_SIDE = 28
_VARIATION_POWER = 3
# The penalty's weight at the first and the last step, in units of the class's first gradient, so that it
# suits logits of any size. As it rises, features leave the mask in order of their use.
_PENALTY = (0.03, 3.0)
_SMOOTHNESS = 2.0  # the weight of the mask's variation beside its mean; chosen on the tuning digits
_MOST_STEPS = 100_000


def bbmp(problem: Problem, options: Options) -> Tensor:
    steps = samples_of(options, "bbmp", _MOST_STEPS)
    reference = Reference(problem, options.reference, held_draws(problem, steps), own_seed(problem))
    with progress(len(problem.space) * steps, "explain") as advance:
        blocks = problem.space.everyone.split(problem.model.chunk)
        return torch.cat([_mean_mask(problem, source, reference, steps, advance) for source in blocks])


def _mean_mask(
    problem: Problem, source: Tensor, reference: Reference, steps: int, advance: Callable[[int], object]
) -> Tensor:
    """(k, F) the share of each feature that is removed, averaged over the steps."""
    space, mask = problem.space, _first_mask(problem, len(source))
    x, counted = space.x[source], space.counted[source]
    portions = counted.to(x) / counted.sum(1, keepdim=True).clamp(min=1)
    optimiser, total = torch.optim.Adam([mask], lr=_RATE, fused=True), torch.zeros_like(mask)
    unit = x.new_zeros(len(x))  # the first step has no penalty, and measures this

    def loss(removed: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        shares = _per_feature(problem, mask)
        logits = problem.logits(x.lerp(removed, space.spread(shares, source)), source)
        # -log(1 - p) is the authors' p where that is small, but has a gradient where the model is sure.
        class_loss = functional.softplus(problem.goal.log_odds(logits, source))
        return class_loss + weight * ((shares * portions).sum(1) + _SMOOTHNESS * _variation(mask))

    def slope(step: int, weight: Tensor) -> tuple[Tensor]:
        removed = reference(source, torch.full_like(source, step % reference.draws))
        return problem.model.differentiate(partial(loss, removed, weight), mask, torch.ones_like(weight))[1:]

    for step, weight in enumerate(np.geomspace(*_PENALTY, steps).tolist()):
        (gradient,) = problem.journal.once(partial(slope, step, weight * unit))
        if step == 0:
            unit = gradient.abs().flatten(1).sum(1)
            unit = unit.where(unit > 0, 1)
        mask.grad = (gradient.flatten(1) / unit[:, None]).view_as(mask)
        optimiser.step()
        total += mask.clamp_(0, 1)
        problem.model.gradients += len(source)
        advance(len(source))
    return _per_feature(problem, total / steps)


def _first_mask(problem: Problem, rows: int) -> Tensor:
    """How much is removed: (k, planes, height, width) for the pixels or patches of an image, else (k, F)."""
    space = problem.space
    shape: tuple[int, ...] = (space.features,)
    if is_grid(space):
        height, width = space.feature_shape[-2:]
        shape = (space.features // (height * width), min(height, _COARSE_SIDE), min(width, _COARSE_SIDE))
    # With a tolerance the loss peaks at x, so an empty mask has no gradient.
    return space.x.new_full((rows, *shape), _RATE if problem.goal.two_sided else 0)


def _per_feature(problem: Problem, mask: Tensor) -> Tensor:
    size = problem.space.feature_shape[-2:]
    if mask.ndim == 4 and mask.shape[2:] != size:
        # Bilinear, by products: on a GPU, the gradient of `interpolate` sums in no fixed order.
        down, across = (
            functional.interpolate(
                torch.eye(old, dtype=mask.dtype, device=mask.device)[None], new, mode="linear"
            )[0]
            for old, new in zip(mask.shape[2:], size, strict=True)
        )
        mask = down.T @ mask @ across
    return mask.flatten(1)


def _variation(mask: Tensor) -> Tensor | float:
    """(k,) the mean over the cells of an image's mask, and 0 for any other."""
    steps = (mask.diff(dim=axis).abs().pow(_VARIATION_POWER).sum((1, 2, 3)) for axis in range(2, mask.ndim))
    return sum(steps) / mask.shape[1:].numel()
