"""Tensors as affine functions of the input and of the outputs of earlier ReLUs. All numbers are float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A sum or product rounds once, and a Python number in it has been rounded to the tensor's type.
_ARITHMETIC_ROUNDINGS = 2


class UnsupportedError(ValueError):
    """Nothing can be proved about this classifier. The message says why."""


@dataclass(frozen=True, eq=False, repr=False)
class Affine:
    """`run(*parts, *weights)` is linear in the parts, and its coefficients have only the weights' signs.

    So the same run on absolute values bounds every term of the sum, and with them the rounding error.
    """

    offset: Tensor  # the value where every source is zero
    size: Tensor  # the offset, worked out on absolute values
    roundings: int = 0  # at least as many as any term goes through, in whatever order a kernel sums
    run: Callable[..., Tensor] | None = None  # None for a constant or a source
    parts: tuple["Affine", ...] = ()
    weights: tuple[Tensor, ...] = ()

    @property
    def shape(self) -> torch.Size:
        return self.offset.shape

    def lifted(self, value: Any) -> "Affine":
        """`value` as it is, or as a constant on this device."""
        if isinstance(value, Affine):
            return value
        offset = self.weight(value)
        return Affine(offset, offset.abs())

    def weight(self, value: Any) -> Tensor:
        """A copy of a number or tensor that must not depend on the input."""
        if isinstance(value, Affine):
            raise UnsupportedError("multiplies values that both depend on the input")
        return torch.as_tensor(value, dtype=torch.float64).detach().to(self.offset.device, copy=True)

    def through(self, run: Callable[..., Tensor], *weights: Any, roundings: int = 0) -> "Affine":
        return combined(run, [self], [self.weight(one) for one in weights], roundings)

    def __add__(self, other: Any) -> "Affine":
        return combined(torch.add, [self, self.lifted(other)], [], _ARITHMETIC_ROUNDINGS)

    def __mul__(self, factor: Any) -> "Affine":
        return self.through(torch.mul, factor, roundings=_ARITHMETIC_ROUNDINGS)

    def __neg__(self) -> "Affine":
        return self.through(torch.mul, -1.0)

    def __sub__(self, other: Any) -> "Affine":
        return self + -self.lifted(other)

    def relu(self) -> "Source":
        zeros = torch.zeros_like(self.offset)
        return Source(zeros, zeros, before=self)

    def maximum(self, other: Any) -> "Affine":
        return (self - other).relu() + other

    def minimum(self, other: Any) -> "Affine":
        return -(-self).maximum(-self.lifted(other))

    def linear_part(self, known: dict["Affine", Tensor], absolute: bool = False) -> Tensor:
        """The value without its offset. `known` holds that of each source, and gains those on the way."""
        if self not in known:
            parts = [part.linear_part(known, absolute) for part in self.parts]
            weights = [one.abs() if absolute else one for one in self.weights]
            known[self] = self.run(*parts, *weights) if self.run else torch.zeros_like(self.offset)
        return known[self]

    def ancestry(self) -> list["Affine"]:
        """Itself and all that it is made from, back to the sources."""
        found, seen = [self], {self}
        for one in found:
            found += [part for part in dict.fromkeys(one.parts) if part not in seen]
            seen.update(one.parts)
        return found


@dataclass(frozen=True, eq=False, repr=False)
class Source(Affine):
    before: Affine | None = None  # what it is the ReLU of; None for the move of the input


def combined(
    run: Callable[..., Tensor], parts: Sequence[Affine], weights: Sequence[Tensor] = (), roundings: int = 0
) -> Affine:
    offset = run(*(part.offset for part in parts), *weights)
    if offset.dtype != torch.float64:
        raise UnsupportedError("is given a dtype of its own")
    size = run(*(part.size for part in parts), *(one.abs() for one in weights))
    roundings += max(part.roundings for part in parts)
    return Affine(offset, size, roundings, run, tuple(parts), tuple(weights))
