"""A checked batch, flattened: where each element may move, and which feature it belongs to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import InputError, as_flags, as_tensor, refuse_inputs, refuse_oversized
from fastrob.model.batch import Batch
from fastrob.model.classifier import Classifier, checked_bounds, checked_groups

# The solver keeps about thirty arrays the size of one input.
MOST_INPUT_ELEMENTS = 2**28
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Scores hold a place for every id up to the largest, used or not.
_MOST_SPARE_IDS = 100_000
# Bounds worked out in another precision than x may miss it by this many roundings.
_BOUND_ROUNDINGS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Space:
    """B inputs of n elements and F features. Arrays that are the same for all inputs have one row."""

    x: Tensor  # (B, n) in float32 or float64
    dtype: torch.dtype  # of the caller's x
    input_shape: tuple[int, ...]
    feature_shape: tuple[int, ...]
    lower: Tensor  # (1 or B, n)
    upper: Tensor  # (1 or B, n)
    scale: Tensor  # (n,)
    movable: Tensor  # (1 or B, n) not frozen
    groups: Tensor | None  # (1 or B, n) each element's feature; None if every element is one
    counted: Tensor  # (B, F) features with an element that is not frozen

    def __len__(self) -> int:
        return len(self.x)

    @property
    def features(self) -> int:
        return self.counted.shape[1]

    @property
    def device(self) -> torch.device:
        return self.x.device

    @cached_property
    def everyone(self) -> Tensor:
        """(B,) the inputs' numbers."""
        return torch.arange(len(self), device=self.device)

    def around(self, points: Tensor, source: Tensor) -> "Space":
        """The space of the inputs `source`, with `points` in their place."""
        own = {name: getattr(self, name) for name in ("lower", "upper", "movable", "groups")}
        picked = {name: rows_of(array, source) for name, array in own.items() if array is not None}
        return replace(self, x=points, counted=self.counted[source], **picked)  # type: ignore[arg-type]

    def spread(self, values: Tensor, source: Tensor) -> Tensor:
        """Gives each element its feature's value: (k, F) to (k, n). `source` is each row's input."""
        if self.groups is None:
            return values
        ids = rows_of(self.groups, source)
        if values.requires_grad:  # On a GPU, the gradient of gather sums in no fixed order.
            return values[torch.arange(len(values), device=self.device)[:, None], ids]
        return values.gather(1, ids.expand(len(values), -1))

    def elements(self, mask: Tensor, source: Tensor) -> Tensor:
        """The elements that a mask of features lets change: (k, F) to (k, n)."""
        return self.spread(mask, source) & rows_of(self.movable, source)

    def pool(self, values: Tensor, source: Tensor, how: str = "sum") -> Tensor:
        """The "sum", "mean", "amax" or "amin" over each feature's movable elements: (k, n) to (k, F)."""
        movable = rows_of(self.movable, source)
        if self.groups is None:
            return values.where(movable, 0)
        ids = rows_of(self.groups, source).where(movable, self.features).expand(len(values), -1)
        pooled = values.new_zeros(len(values), self.features + 1)
        if how != "sum":
            return pooled.scatter_reduce_(1, ids, values, how, include_self=False)[:, :-1]
        if values.is_cuda:  # scatter_add_ sums in no fixed order there.
            rows = torch.arange(len(values), device=values.device)[:, None]
            return pooled.index_put_((rows, ids), values, accumulate=True)[:, :-1]
        return pooled.scatter_add_(1, ids, values)[:, :-1]

    def changed(self, points: Tensor, source: Tensor) -> Tensor:
        """The features in which each point differs from its input: (k, n) to (k, F)."""
        return self.pool((points != self.x[source]).float(), source, "amax") > 0

    def distance(self, points: Tensor, source: Tensor, norm: float) -> Tensor:
        """The norm of each point's perturbation: (k, n) to (k,)."""
        delta = (points - self.x[source]) / self.scale
        result: Tensor = torch.linalg.vector_norm(delta, norm, dim=1, dtype=torch.float64)
        return result.to(self.x.dtype)

    def feature_ids(self, row: int) -> Tensor:
        """Each element's feature, in the shape of one input."""
        if self.groups is None:
            return torch.arange(self.features, device=self.device).view(self.input_shape)
        return self.groups[row if len(self.groups) > 1 else 0].view(self.input_shape)


def rows_of(array: Tensor, source: Tensor) -> Tensor:
    """`array[source]`, or the array itself if one row stands for all."""
    return array if len(array) == 1 else array[source]


def build_space(classifier: Classifier, batch: Batch, device: torch.device | None, norm: float) -> Space:
    """Checks the inputs against the classifier. `device` is the model's, if known."""
    given = _checked_inputs(batch.x)
    device = device or given.device
    # The kernels run on the CPU for any device but CUDA.
    device = device if device.type == "cuda" else torch.device("cpu")
    shape, n = tuple(given.shape[1:]), math.prod(given.shape[1:])
    state = torch.float64 if given.dtype == torch.float64 else torch.float32
    x = given.reshape(len(given), n).to(device, state, copy=True, memory_format=torch.contiguous_format)

    def flat(name: str, value: Tensor, per_input: bool = False) -> Tensor:
        return flatten_like_input(name, value, shape, len(x) if per_input else 1).to(device)

    own_bounds = batch.bounds is not None
    lower, upper = torch.broadcast_tensors(
        *(
            flat("bounds", side, own_bounds)
            for side in (checked_bounds(batch.bounds) if own_bounds else classifier.bounds)
        )
    )
    lower, upper = _round_inwards(lower, given.dtype, math.inf), _round_inwards(upper, given.dtype, -math.inf)
    lower, upper = lower.to(state), upper.to(state)
    _check_within(x, lower, upper, given.dtype)

    movable = torch.ones(1, n, dtype=torch.bool, device=device)
    if classifier.frozen is not None:
        movable = movable & ~flat("frozen", classifier.frozen)
    if batch.frozen is not None:
        movable = movable & ~flat("frozen", as_flags("frozen", batch.frozen), True)

    groups = None
    if batch.groups is not None:
        groups = flat("groups", checked_groups(batch.groups), True)
    elif classifier.groups is not None:
        groups = flat("groups", classifier.groups)
    counted = _counted(groups, movable)
    if batch.feature_names is not None:
        _check_names(batch.feature_names, counted.expand(len(x), -1))
    return Space(
        x=x,
        dtype=given.dtype,
        input_shape=shape,
        feature_shape=shape if groups is None else classifier.feature_shape(shape, counted.shape[1]),
        lower=lower,
        upper=upper,
        scale=flat("scale", classifier.scale_for(norm))[0].to(state),
        movable=movable,
        groups=groups,
        counted=counted.expand(len(x), -1),
    )


def _checked_inputs(value: Any) -> Tensor:
    x = as_tensor("x", value)
    if x.dtype not in _FLOATS:
        raise TypeError(
            f"x must be floating point, of 16 bits or more, not {x.dtype}; convert it as the model expects, "
            "such as x.float() / 255 for images. For token ids, use fastrob.text_classifier"
        )
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise ValueError(
            f"x must be a batch of inputs, not shape {tuple(x.shape)}; for one input, pass x[None]"
        )
    refuse_oversized("x", x.shape)
    if math.prod(x.shape[1:]) > MOST_INPUT_ELEMENTS:
        raise ValueError(
            f"an input of shape {tuple(x.shape[1:])} is over the limit of {MOST_INPUT_ELEMENTS:,} elements; "
            "crop or downsample it"
        )
    if x.numel() and not all(end.isfinite() for end in x.aminmax()):
        refuse_inputs(~x.isfinite(), "holds NaN or infinity")
    return x


def flatten_like_input(name: str, value: Tensor, shape: tuple[int, ...], inputs: int) -> Tensor:
    """Broadcasts against one input, or with a leading axis against `inputs` of them; returns (1 or B, n)."""
    given = tuple(value.shape)
    if value.ndim == 1 and len(shape) > 1 and 1 < len(value) == shape[-1] and len(value) in shape[:-1]:
        raise ValueError(
            f"{name} of shape {given} is ambiguous: it could run along several axes of an input of shape "
            f"{shape}; give it all {len(shape)} axes"
        )
    rows = inputs if value.ndim == len(shape) + 1 and len(value) != 1 else 1
    try:
        return value.broadcast_to(rows, *shape).reshape(rows, math.prod(shape)).contiguous()
    except RuntimeError as error:
        per_channel = (shape[0],) + (1,) * (len(shape) - 1)
        hint = f"; one value per channel has shape {per_channel}" if given == shape[:1] else ""
        raise ValueError(f"{name} of shape {given} does not fit an input of shape {shape}{hint}") from error


def _round_inwards(bound: Tensor, dtype: torch.dtype, inwards: float) -> Tensor:
    """The nearest value of `dtype` inside the bound, so that rounding a witness cannot take it outside."""
    rounded = bound.to(dtype)
    outside = rounded.double() < bound if inwards > 0 else rounded.double() > bound
    return torch.where(outside, rounded.nextafter(rounded.new_tensor(inwards)), rounded)


def _check_within(x: Tensor, lower: Tensor, upper: Tensor, dtype: torch.dtype) -> None:
    give = _BOUND_ROUNDINGS * torch.finfo(dtype).eps
    outside = (x < lower - give * lower.abs()) | (x > upper + give * upper.abs())
    if outside.any():
        row = int(outside.any(1).nonzero()[0])
        element = int(outside[row].nonzero()[0])
        low, high = (float(side.expand_as(x)[row, element]) for side in (lower, upper))
        raise InputError(
            row,
            f"is out of bounds: it has {float(x[row, element]):.7g} where the bounds are "
            f"[{low:.7g}, {high:.7g}], and x ranges from {float(x.min()):.7g} to {float(x.max()):.7g}. "
            "Give the bounds in the units of x, or put the normalisation inside the model",
        )


def _counted(groups: Tensor | None, movable: Tensor) -> Tensor:
    if groups is None:
        return movable
    features = int(groups.max()) + 1 if groups.numel() else 1
    if features > groups.shape[1] + _MOST_SPARE_IDS:
        raise ValueError(
            f"groups has an id of {features - 1} for inputs of {groups.shape[1]} elements; number the groups "
            "from 0, as groups.unique(return_inverse=True)[1] does"
        )
    ids = groups.where(movable, features)
    return movable.new_zeros(len(ids), features + 1).scatter_(1, ids, True)[:, :-1]


def _check_names(names: Sequence[Sequence[str]], counted: Tensor) -> None:
    if len(names) != len(counted) or any(isinstance(one, str) for one in names):
        raise ValueError(f"feature_names must hold a list of names for each of the {len(counted)} inputs")
    sizes = torch.tensor([len(one) for one in names], device=counted.device)
    unnamed = (counted & (torch.arange(counted.shape[1], device=counted.device) >= sizes[:, None])).nonzero()
    if len(unnamed):
        row, feature = unnamed[0].tolist()
        raise InputError(row, f"has {len(names[row])} feature_names, and none for feature {feature}")
