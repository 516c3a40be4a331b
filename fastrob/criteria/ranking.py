"""From scores to ranks, and from fractions to counts of features."""

import zlib
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import as_tensor, one_of, refuse_inputs
from fastrob.criteria.maps import is_map, map_scores, over_elements
from fastrob.model import Space

# name: (whether to take magnitudes first, the reduction)
POOLS = {
    "sum": (False, "sum"),
    "mean": (False, "mean"),
    "max": (False, "amax"),
    "abs-sum": (True, "sum"),
    "abs-mean": (True, "mean"),
    "abs-max": (True, "amax"),
}
_WORD, _ODD_MULTIPLIER = 2**32, 0x45D9F3B


def pooled(space: Space, elements: Tensor, pool: str) -> Tensor:
    """Scores of elements (B, n) as scores of features (B, F)."""
    magnitudes, reduction = POOLS[one_of("pool", pool, POOLS)]
    return space.pool(elements.abs() if magnitudes else elements, space.everyone, reduction)


def feature_scores(space: Space, scores: Any, pool: str | None) -> Tensor:
    """Checks the caller's scores, and returns them as (B, F)."""
    values = as_tensor("scores", getattr(scores, "scores", scores))
    if values.is_complex():
        raise TypeError("scores must be real numbers")
    shape = tuple(values.shape)
    features, elements = (len(space), *space.feature_shape), (len(space), *space.input_shape)
    fits = shape == (features if pool is None else elements)
    if not fits and not is_map(space, shape):
        raise ValueError(_wrong_shape(shape, features, elements, pool))
    values = values.cpu().double().to(space.device)
    refuse_inputs(values.isnan(), "has scores that hold NaN")
    if fits:
        return values.flatten(1) if pool is None else pooled(space, values.flatten(1), pool)
    maps = values.reshape(len(space), *shape[-2:])
    return (
        map_scores(space, maps, space.everyone)
        if pool is None
        else pooled(space, over_elements(space, maps), pool)
    )


def _wrong_shape(
    shape: tuple[int, ...], features: tuple[int, ...], elements: tuple[int, ...], pool: str | None
) -> str:
    seen = f"scores have shape {shape}"
    if shape == elements:
        return (
            f"{seen}, one per element, but features are groups of elements. Say how to combine them with "
            f"pool= one of {', '.join(map(repr, POOLS))}, or give shape {features}"
        )
    if shape == features:
        return f"{seen}, already one per feature, so there is nothing for pool={pool!r} to combine"
    wanted = f"{features}" if features == elements else f"{features}, or {elements} with pool"
    if len(shape) == 4 and (shape[0], shape[3], *shape[1:3]) == elements:
        return f"{seen}, with channels last, but must have {wanted}; use scores.permute(0, 3, 1, 2)"
    if shape[:-1] in (features, elements):
        return (
            f"{seen}, with a last axis of {shape[-1]} as if for each class, but must have {wanted}; take "
            "the predicted class's, as scores[range(len(x)), ..., prediction] does"
        )
    maps = ", or be maps (inputs, height, width) in the image's proportions" if len(elements) == 4 else ""
    return f"{seen}, but must have {wanted}{maps}"


def fingerprints(space: Space) -> Tensor:
    """(B,) a hash of each input, which depends neither on the device nor on its place or padding."""
    x, movable = space.x.float().cpu().numpy(), space.movable.expand_as(space.x).cpu().numpy()
    hashes = [zlib.crc32(row[kept].tobytes()) for row, kept in zip(x, movable, strict=True)]
    return torch.tensor(hashes, dtype=torch.int64, device=space.device)


def tie_seeds(space: Space, seed: int) -> Tensor:
    """(B,) one order of ties for all inputs would be a ranking in itself, as good or bad on all of them."""
    return _scrambled(fingerprints(space) + seed % _WORD)


def _scrambled(numbers: Tensor) -> Tensor:
    """A one-to-one hash of 32-bit numbers, in integer steps that every device does alike."""
    for _ in range(3):
        numbers = numbers % _WORD
        numbers = (numbers ^ (numbers >> 16)) * _ODD_MULTIPLIER
    return numbers % _WORD


def ranks_of(scores: Tensor, counted: Tensor, seeds: Tensor) -> Tensor:
    """(B, F) each feature's place, from 0 for the highest score. Features that do not count come last.

    Ties fall in a random order for each of the `tie_seeds` (B,).
    """
    features = scores.shape[1]
    shuffled = _scrambled(seeds[:, None] ^ _scrambled(torch.arange(features, device=seeds.device))).argsort(1)
    order = shuffled.gather(1, scores.gather(1, shuffled).argsort(dim=1, descending=True, stable=True))
    if not counted.all():
        order = order.gather(1, (~counted).gather(1, order).argsort(dim=1, stable=True))
    places = torch.arange(features, device=scores.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places)


def checked_fractions(fractions: Any) -> Tensor:
    grid = as_tensor("fractions", fractions).to("cpu", torch.float64, copy=True)
    if grid.ndim != 1 or len(grid) < 2 or not ((grid.diff() > 0).all() and grid[0] >= 0 and grid[-1] <= 1):
        raise ValueError(f"fractions must be two or more rising numbers from 0 to 1, not {grid.tolist()}")
    return grid


def counts_of(fractions: Tensor, counted: Tensor) -> Tensor:
    """(B, G) the nearest whole number of each input's own features; at least one for any fraction above 0."""
    fractions, features = fractions.to(counted.device), counted.sum(1, keepdim=True)
    return (fractions * features + 0.5 + 1e-9).long().maximum(fractions > 0).minimum(features)
