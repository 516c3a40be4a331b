"""What each supported torch call means, in terms of affine maps and ReLUs.

A rule takes the call, and then the call's own arguments with an `Affine` for each that depends on the input.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastrob.proofs.affine import Affine, UnsupportedError, combined

# A square root, a division and a few products and sums, in whichever order a kernel takes them.
_NORMALISATION_ROUNDINGS = 8


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    name: str
    shape: torch.Size  # of the result, or of the first of several

    @property
    def axes(self) -> int:
        """The spatial axes of a pooling, whose name ends in 1d, 2d or 3d."""
        return int(self.name[-2])


Rule = Callable[..., Affine | list[Affine]]
RULES: dict[str, Rule] = {}


def _rule[R: Rule](names: str) -> Callable[[R], R]:
    """A star in a name stands for 1d, 2d and 3d."""

    def register(rule: R) -> R:
        RULES.update({name.replace("*", f"{axes}d"): rule for name in names.split() for axes in (1, 2, 3)})
        return rule

    return register


@_rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze contiguous clone detach data")
@_rule("to type type_as float double cpu cuda")
def _reshape(call: Call, x: Affine, *args: Any, **kwargs: Any) -> Affine:
    return x if x.shape == call.shape else x.through(lambda one: one.reshape(call.shape))


@_rule("permute transpose t T mT movedim swapaxes flip roll getitem select narrow slice index_select")
@_rule("expand repeat tile pixel_shuffle pixel_unshuffle channel_shuffle")
def _rearrange(call: Call, x: Affine, *args: Any, **kwargs: Any) -> Affine:
    return x.through(lambda one: call.function(one, *args, **kwargs))


@_rule("chunk split split_with_sizes unbind")
def _split(call: Call, x: Affine, *args: Any, **kwargs: Any) -> list[Affine]:
    def piece(index: int) -> Affine:
        return x.through(lambda one: call.function(one, *args, **kwargs)[index])

    return [piece(index) for index in range(len(call.function(x.offset, *args, **kwargs)))]


@_rule("cat concat concatenate stack")
def _join(call: Call, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Affine:
    parts = _lifted(*tensors)
    return combined(lambda *each: call.function(each, *args, **kwargs), parts)


@_rule("pad")
def _pad(call: Call, x: Affine, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Affine:
    padded = x.through(lambda one: functional.pad(one, pad, mode))
    return padded + functional.pad(torch.zeros_like(x.offset), pad, value=value) if value else padded


@_rule("dropout dropout* alpha_dropout feature_alpha_dropout")
def _dropout(call: Call, x: Affine, p: float, training: bool, inplace: bool = False) -> Affine:
    if training and p:
        raise UnsupportedError("is random")
    return x


@_rule("add")
def _add(call: Call, x: Any, other: Any, *, alpha: float = 1) -> Affine:
    x, other = _lifted(x, other)
    return x + (other if alpha == 1 else other * alpha)


@_rule("sub subtract")
def _subtract(call: Call, x: Any, other: Any, *, alpha: float = 1) -> Affine:
    return _add(call, x, other, alpha=-alpha)


@_rule("rsub")
def _subtract_from(call: Call, x: Any, other: Any) -> Affine:
    return _add(call, other, x, alpha=-1)


@_rule("neg negative")
def _negate(call: Call, x: Affine) -> Affine:
    return -x


@_rule("mul multiply")
def _multiply(call: Call, x: Any, other: Any) -> Affine:
    return x * other if isinstance(x, Affine) else other * x


@_rule("div divide true_divide truediv")
def _divide(call: Call, x: Any, other: Any) -> Affine:
    if isinstance(other, Affine):
        raise UnsupportedError("divides by a value that depends on the input")
    return x.through(torch.div, other, roundings=3)


@_rule("addcmul")
def _add_product(call: Call, start: Any, x: Any, other: Any) -> Affine:
    return _add(call, start, _multiply(call, x, other))


@_rule("matmul mm")
def _matrix_product(call: Call, x: Any, other: Any) -> Affine:
    terms = x.shape[-1] + 1
    if isinstance(x, Affine):
        return x.through(torch.matmul, other, roundings=terms)
    return other.through(lambda one, weight: weight @ one, x, roundings=terms)


@_rule("addmm")
def _add_matrix_product(call: Call, start: Any, x: Any, other: Any) -> Affine:
    return _biased(_matrix_product(call, x, other), start)


@_rule("linear")
def _linear(call: Call, x: Affine, weight: Tensor, bias: Any = None) -> Affine:
    return _biased(x.through(functional.linear, weight, roundings=x.shape[-1] + 1), bias)


@_rule("conv* conv_transpose*")
def _convolve(call: Call, x: Affine, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Affine:
    def run(one: Tensor, filters: Tensor) -> Tensor:
        return call.function(one, filters, None, *args, **kwargs)

    terms = weight.shape["transpose" not in call.name] * math.prod(weight.shape[2:])
    per_channel = None if bias is None else x.weight(bias).view(-1, *[1] * call.axes)
    return _biased(x.through(run, weight, roundings=terms + 1), per_channel)


@_rule("batch_norm")
def _batch_norm(call: Call, x: Affine, *args: Any, **kwargs: Any) -> Affine:
    if call.function is functional.batch_norm:
        return _normalised(x, *args, **kwargs)
    weight, bias, mean, variance, training, momentum, eps, _ = args  # as the operator orders them
    return _normalised(x, mean, variance, weight, bias, training, momentum, eps)


def _normalised(
    x: Affine,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Affine:
    def per_channel(values: Tensor | None, default: float = 0) -> Tensor:
        return x.weight(default if values is None else values).view(-1, *[1] * (len(x.shape) - 2))

    if training:
        raise UnsupportedError("takes its statistics from the input")
    gain = per_channel(weight, 1) / (per_channel(running_var) + eps).sqrt()
    centred = x - per_channel(running_mean)
    return _biased(centred.through(torch.mul, gain, roundings=_NORMALISATION_ROUNDINGS), per_channel(bias))


@_rule("sum mean adaptive_avg_pool*")
def _sum(call: Call, x: Affine, *args: Any, **kwargs: Any) -> Affine:
    terms = math.ceil(x.shape.numel() / call.shape.numel())
    # Along each axis, an adaptive window may reach into both of its neighbours.
    terms *= 3**call.axes if "pool" in call.name else 1
    return x.through(lambda one: call.function(one, *args, **kwargs), roundings=terms + 2)


@_rule("avg_pool*")
def _average_pool(call: Call, x: Affine, kernel_size: Any, *args: Any, **kwargs: Any) -> Affine:
    terms = math.prod(_along(kernel_size, axis) for axis in range(call.axes))
    return x.through(lambda one: call.function(one, kernel_size, *args, **kwargs), roundings=terms + 2)


@_rule("relu")
def _relu(call: Call, x: Affine, inplace: bool = False) -> Affine:
    return x.relu()


@_rule("leaky_relu")
def _leaky_relu(call: Call, x: Affine, negative_slope: Any = 0.01, inplace: bool = False) -> Affine:
    return x * negative_slope + x.relu() * (1 - x.weight(negative_slope))


@_rule("prelu")
def _parametric_relu(call: Call, x: Affine, weight: Tensor) -> Affine:
    return _leaky_relu(call, x, x.weight(weight).view(-1, *[1] * (len(x.shape) - 2)))


@_rule("abs")
def _absolute(call: Call, x: Affine) -> Affine:
    return _leaky_relu(call, x, -1)


@_rule("clamp clip clamp_min")
def _clamp(call: Call, x: Affine, min: Any = None, max: Any = None) -> Affine:  # noqa: A002
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@_rule("hardtanh relu6")
def _saturate(call: Call, x: Affine, min_val: float = 0, max_val: float = 6, inplace: bool = False) -> Affine:
    return x.maximum(min_val).minimum(max_val)


@_rule("maximum minimum")
def _extreme(call: Call, x: Any, other: Any) -> Affine:
    x, other = _lifted(x, other)
    return x.maximum(other) if call.name == "maximum" else x.minimum(other)


@_rule("amax max")
def _largest(call: Call, x: Affine, dim: Any, keepdim: bool = False) -> Affine:
    if isinstance(dim, Affine | Tensor):
        return x.maximum(dim)
    for axis in [dim] if isinstance(dim, int) else dim:
        x = _pooled(x, axis, torch.amax)
    return _reshape(call, x)


@_rule("max_pool*")
def _max_pool(
    call: Call,
    x: Affine,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Affine:
    stride = stride or kernel_size
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    for axis in range(-call.axes, 0):
        along = {name: _along(value, axis) for name, value in window.items()}
        x = _pooled(x, axis, partial(functional.max_pool1d, ceil_mode=ceil_mode, **along), along["dilation"])
    return x


@_rule("adaptive_max_pool*")
def _adaptive_max_pool(call: Call, x: Affine, output_size: Any, return_indices: bool = False) -> Affine:
    for axis in range(-call.axes, 0):
        x = _pooled(x, axis, partial(functional.adaptive_max_pool1d, output_size=call.shape[axis]))
    return x


def _pooled(x: Affine, axis: int, pool: Callable[[Tensor], Tensor], dilation: int = 1) -> Affine:
    """The maxima along one axis, by rounds of pairs. `pool` takes the same maxima of a row (1, length)."""
    axis %= len(x.shape)
    row = torch.arange(x.shape[axis], dtype=torch.float64, device=x.offset.device)[None]
    first, last = -pool(-row).long().view(-1, 1), pool(row).long().view(-1, 1)
    steps = torch.arange(0, int((last - first).max()) + 1, dilation, device=row.device)
    places = (first + steps).minimum(last)  # A short window repeats its last element.
    x = x.through(lambda one: one.index_select(axis, places.flatten()).unflatten(axis, places.shape))
    while x.shape[axis + 1] > 1:
        x = _half(x, axis + 1, first=True).maximum(_half(x, axis + 1, first=False))
    return x.through(lambda one: one.squeeze(axis + 1))


def _half(x: Affine, axis: int, first: bool) -> Affine:
    """Of an odd number, both halves hold the middle."""
    length = x.shape[axis]
    return x.through(lambda one: one.narrow(axis, 0 if first else length // 2, (length + 1) // 2))


def _along(value: Any, axis: int) -> Any:
    return value if isinstance(value, int) else value[axis % len(value)]


def _biased(product: Affine, bias: Any) -> Affine:
    return product if bias is None else product + bias


def _lifted(*values: Any) -> list[Affine]:
    traced = next(one for one in values if isinstance(one, Affine))
    return [traced.lifted(one) for one in values]
