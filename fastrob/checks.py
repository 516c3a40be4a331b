"""Checks of arguments that several public calls take."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# 64 GiB in float32.
MOST_ELEMENTS = 2**34


class InputError(ValueError):
    """A fault in one input. A caller that has cut the data into parts corrects `row`, and gives a `name`."""

    def __init__(self, row: int, fault: str, name: str = "") -> None:
        super().__init__(row, fault)
        self.row, self.fault, self.name = row, fault, name

    def __str__(self) -> str:
        return f"input {self.row} {f'({self.name}) ' if self.name else ''}{self.fault}"


class InputTypeError(InputError, TypeError):
    pass


def refuse_inputs(faulty: Tensor, fault: str) -> None:
    """Raises for the first input that has a flag in `faulty` (B, ...)."""
    if faulty.any():
        raise InputError(int(faulty.nonzero()[0, 0]), fault)


def as_tensor(name: str, value: Any) -> Tensor:
    """A tensor outside any autograd graph. Python numbers keep their precision."""
    if isinstance(value, list | tuple) and value and all(isinstance(one, Tensor) for one in value):
        if len({one.shape for one in value}) > 1:
            raise ValueError(f"{name} is a list of tensors of different shapes; give them one shape")
        value = torch.stack(list(value))
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_meta or value.is_quantized:
            raise TypeError(
                f"{name} must be a dense tensor of plain numbers, not a sparse, nested, meta or quantized one"
            )
        return value.detach()
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array with missing values; fill them first")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _not_numbers(name, value) from error
    refuse_oversized(name, array.shape)
    # Torch has few operations for unsigned types wider than a byte.
    dtype = np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype.newbyteorder("=")
    try:
        return torch.from_numpy(array.astype(dtype, order="C"))
    except TypeError as error:
        raise _not_numbers(name, value) from error


def _not_numbers(name: str, value: Any) -> TypeError:
    return TypeError(f"{name} must be a tensor or an array of numbers, not {type(value).__name__}")


def refuse_oversized(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(
            f"{name} of shape {tuple(shape)} is over the limit of {MOST_ELEMENTS:,} elements; pass parts"
        )


def as_flags(name: str, value: Any) -> Tensor:
    flags = as_tensor(name, value)
    if flags.dtype == torch.bool:
        return flags
    refuse_oversized(name, flags.shape)
    if not ((flags == 0) | (flags == 1)).all():
        raise ValueError(
            f"{name} must hold only True and False (or 0 and 1), but has other values; "
            f"threshold a soft {name} first"
        )
    return flags.bool()


def whole_number(name: str, value: Any, *, least: int, most: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} is limited to {most:,}, not {number:,}")
    return number


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")
    return value


def generator(seed: int) -> torch.Generator:
    """Random numbers are drawn on the CPU, so that a seed means the same on every device."""
    return torch.Generator().manual_seed(whole_number("seed", seed, least=0) % 2**63)
