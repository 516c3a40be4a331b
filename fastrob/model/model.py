"""Forward and backward passes of the caller's model on flat rows, a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastrob.model.autograd import Autograd, Function
from fastrob.model.batch import Arguments
from fastrob.model.outputs import Ending

# Only the CUDA allocator raises torch.OutOfMemoryError. The last is from kernels that index with 32 bits.
_TOO_LARGE = ("out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED", "32BitIndexMath")


@dataclass(eq=False, repr=False)
class Model:
    """Calls `forward` as the probe found that it must be called. `source` is always each row's input."""

    forward: Callable[..., Any]
    arguments: Arguments
    input_shape: tuple[int, ...]
    witness_dtype: torch.dtype
    dtype: torch.dtype
    device: torch.device
    ending: Ending
    chunk: int  # rows in a pass; running out of memory halves it
    least_rows: int = 1  # a smaller pass is padded
    most_rows: int | None = None  # for a model that takes, or has room for, no more
    channels_last: bool = False
    autograd: Autograd = field(default_factory=Autograd)
    no_gradient: Exception | None = None  # what taking one raised
    rounding: float = 0.0  # machine epsilon of the coarsest type on the way through the model
    gradients: int = 0  # spent so far

    def logits(self, points: Tensor, source: Tensor) -> Tensor:
        """(k, n) to (k, classes), differentiable, in the dtype and on the device of `points`."""
        return self.in_chunks(lambda *part: (self.in_one_pass(*part),), points, source)[0]

    def gradient(self, points: Tensor, source: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """The logits, and the gradient (k, n) of their sum weighted by `weights` (k, classes)."""

        def one_pass(points: Tensor, source: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            return self.differentiate(lambda leaf: self.in_one_pass(leaf, source), points, weights)

        return self.in_chunks(one_pass, points, source, weights)

    def differentiate(self, function: Function, at: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The same for any function that runs the model."""
        if self.no_gradient is not None:
            raise self.no_gradient
        return self.autograd(function, at, weights)

    def call(self, points: Tensor, source: Tensor) -> Any:
        """What the model returns for one pass, which is padded to `least_rows`."""
        if len(points) < self.least_rows:
            padded = torch.arange(self.least_rows, device=points.device).clamp(max=len(points) - 1)
            points, source = points[padded], source[padded]
        inputs = points.reshape(len(points), *self.input_shape)
        if self.witness_dtype not in (self.dtype, points.dtype):
            inputs = inputs.to(self.witness_dtype)  # The model must see what the caller will be given.
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # Always a copy, since a model may change its input in place.
        inputs = inputs.to(self.device, self.dtype, copy=True, memory_format=layout)
        args, kwargs = self.arguments.of(source)
        return self.forward(inputs, *args, **kwargs)

    def in_one_pass(self, points: Tensor, source: Tensor) -> Tensor:
        rows = max(len(points), self.least_rows)
        logits = self.ending.logits(lambda: self.call(points, source), rows, source)
        # A copy again: a model that replays a CUDA graph writes every output to the same memory.
        return logits.to(points.device, points.dtype, copy=True)

    def in_chunks(self, run: Callable[..., tuple[Tensor, ...]], *columns: Tensor) -> tuple[Tensor, ...]:
        parts, done, total = [], 0, len(columns[0])
        while done < total:
            rows = min(self.chunk, total - done)
            try:
                if rows == total:
                    return run(*columns)
                parts.append(run(*(column[done : done + rows] for column in columns)))
                done += rows
            except (RuntimeError, MemoryError) as error:
                if rows <= self.least_rows or not is_out_of_memory(error):
                    raise
                self.chunk = self.most_rows = rows // 2
        return tuple(torch.cat(pieces) for pieces in zip(*parts, strict=True))


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(s in message for s in _TOO_LARGE)
