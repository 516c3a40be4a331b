"""How far a witness must pass the boundary, so that rounding in another batch or layout cannot take it back.

Each input is measured on its own, so its clearance owes nothing to the other inputs of the call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.model.model import Model
from fastrob.model.space import Space, rows_of


@dataclass(frozen=True)
class _Allowance:
    step: float  # between the points of the ladder, in roundings of each element
    noise: float  # times the largest second difference of a margin along the ladder
    size: float  # roundings of the top two logits
    gap: float  # roundings of the gap between them, which covers larger activations at the witness


# Full precision can afford a wide berth: 256 roundings of the gap cost 0.003 % of epsilon.
_FULL = _Allowance(step=64, noise=6, size=4, gap=256)
_HALF = _Allowance(step=1, noise=1.5, size=1.5, gap=1)
# The witness is rounded to the type of x. This counts the margins' response to one such rounding.
_WITNESS_ROUNDINGS = 0.5
# The search squares gradients, which beyond these sizes of the logits leaves float32's range.
_FLOAT32_SIZES = (1e-22, 1e18)
_RUNGS = 5
_BLOCK_ELEMENTS = 2**22


@dataclass(frozen=True)
class Watched:
    """The w margins of k inputs whose rounding decides a flip, nearest first."""

    margins: Callable[[Tensor], Tensor]  # logits (passes, k, classes) to (passes, k, w), up to a constant
    sizes: Tensor  # (k, w) of the numbers that each is a difference of
    size: Tensor  # (k,) of those numbers at the nearest boundary
    gap: Tensor  # (k,) the least margin at x


def clearance(
    model: Model, space: Space, clean: Tensor, watch: Callable[[Tensor, Tensor], Watched]
) -> Tensor:
    """(B,) for the inputs' logits `clean`. `watch` takes some of those, and their inputs."""
    _check_size(clean)
    signs = torch.randint(2, space.x.shape[1:], generator=generator(0)).to(space.x) * 2 - 1
    rows = max(1, _BLOCK_ELEMENTS // (_RUNGS * max(space.x.shape[1], clean.shape[1])), model.chunk // _RUNGS)
    # The search is no finer than x, but the ladder's steps are finer than a witness's own type could hold.
    rounding = max(model.rounding, torch.finfo(space.x.dtype).eps)
    model = replace(model, witness_dtype=model.dtype, rounding=rounding)
    needed = torch.cat(
        [_measure(model, space, one, watch(clean[one], one), signs) for one in space.everyone.split(rows)]
    )
    if model.ending.resolution is not None:
        needed = needed.maximum(model.ending.resolution.to(needed))
    return needed.clamp(min=torch.finfo(needed.dtype).tiny)


def _check_size(clean: Tensor) -> None:
    """Refuses only if every input is out of range, so that one odd row does not stop the others."""
    sizes = clean.topk(min(2, clean.shape[1])).values.nan_to_num(0, 0, 0).abs().amax(1)
    sizes = sizes[sizes > 0]
    least, most = _FLOAT32_SIZES
    if (
        clean.dtype == torch.float32
        and len(sizes)
        and (sizes.max() < least or clean.amax(1).abs().min() > most)
    ):
        raise ValueError(
            f"the model's top logits are about {float(sizes.median()):.0e}, and a float32 search takes "
            f"{least:.0e} to {most:.0e}; rescale them, or pass x as float64"
        )


def _measure(model: Model, space: Space, source: Tensor, watched: Watched, signs: Tensor) -> Tensor:
    """Along a ladder of evenly spaced points beside x, second differences are rounding noise alone."""
    rounding = model.rounding
    allowance = _FULL if rounding < 1e-6 else _HALF
    size, gap = watched.size.nan_to_num(0, 0, 0), watched.gap.nan_to_num(0, 0, 0)
    # Rounding that is a far lower class's own, as with a mask of -1e4, is gone by the time it could win.
    own = 4 * rounding * (watched.sizes - size[:, None]).clamp(min=0)

    def largest(differences: Tensor) -> Tensor:
        beyond = (differences.abs() - own).nan_to_num(0, 0, 0).clamp(min=0)
        # Lower classes only add samples, and the logs of their probabilities may be coarse from underflow.
        return beyond[..., : 1 if model.ending.probabilities else None].amax((0, 2))

    ladder = _ladder(space, source, allowance.step * rounding * signs)
    along = watched.margins(
        model.logits(ladder.flatten(0, 1), source.repeat(_RUNGS)).unflatten(0, (_RUNGS, -1))
    )
    response = largest(along[-1:] - along[:1]) / ((_RUNGS - 1) * allowance.step * rounding)
    needed = (allowance.noise * largest(along.diff(2, 0))).maximum(
        rounding * (allowance.size * size).maximum(allowance.gap * gap)
    )
    return needed.maximum(_WITNESS_ROUNDINGS * torch.finfo(space.dtype).eps * response)


def _ladder(space: Space, source: Tensor, shares: Tensor) -> Tensor:
    """(rungs, k, n) within bounds. x itself is left out, since it may sit on a step of the model."""
    x, lower, upper = space.x[source], rows_of(space.lower, source), rows_of(space.upper, source)
    size = x.abs().where(x.any(1, keepdim=True), space.scale).minimum(upper - lower)
    step = shares * size * rows_of(space.movable, source)
    end = x + _RUNGS * step
    step = step.where((lower <= end) & (end <= upper), -step)
    rungs = torch.arange(1, _RUNGS + 1, device=x.device)[:, None, None]
    return (x + rungs * step).clamp(lower, upper)
