"""The check that wrapping a model has not changed its function."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import as_tensor
from fastrob.model import Batch, Classifier
from fastrob.model.batch import Arguments
from fastrob.model.calling import rounding_of
from fastrob.model.flags import eagerly, exact_cuda
from fastrob.model.modules import borrowed, weights_of
from fastrob.model.outputs import outputs_of

# Outputs count as equal within this share of the largest, or in half precision within this many roundings.
_SHARE, _ROUNDINGS = 1e-3, 8
# A score this far below zero rules a class out, and says nothing of the size of the others.
_RULED_OUT = -1e4


def check_fidelity(classifier: Classifier, batch: Batch, own: Callable[[], Any], mend: str) -> None:
    """Raises unless the classifier's model gives on `batch` what the caller's own model gives.

    Args:
        batch: a few inputs, as `classifier.encode` returns them. Its x is passed as it is.
        own: runs the caller's model behind the caller's own preprocessing on the same inputs, in eval mode
            and without autograd. It returns a model's output or an array, with a row for each input.
        mend: the end of the error, which says what is likely wrong and what to do.
    """
    x, weights = as_tensor("x", batch.x), weights_of(classifier.network)
    args, kwargs = Arguments.of_batch(batch).of(torch.arange(len(x)))
    on_gpu = x.is_cuda or any(one.is_cuda for one in weights)
    with borrowed(classifier.model), eagerly(), exact_cuda() if on_gpu else nullcontext():
        wanted = _flat(own(), len(x))
        found = _flat(classifier.model(x.clone(), *args, **kwargs), len(x))
        rounding = max(rounding_of(one.dtype) for one in (wanted, found, *weights))
        # A random model differs from itself too. The probe refuses it, and names the cause.
        if _agree(found, wanted, rounding) or not _agree(_flat(own(), len(x)), wanted, rounding):
            return
    if found.shape == wanted.shape:
        gap = float((found.double() - wanted.double()).nan_to_num(0).abs().max())
        seen = f"outputs of size {_size(wanted):.3g} differ by {gap:.3g}"
    else:
        seen = f"it has {found.shape[1]} outputs, not {wanted.shape[1]}"
    raise ValueError(f"wrapped by fastrob, the model would not give its own outputs: {seen}. {mend}")


def _flat(output: Any, rows: int) -> Tensor:
    if hasattr(output, "__array__") and not isinstance(output, Tensor):
        output = as_tensor("the model's output", output)
        output = output if output.is_floating_point() else output.double()
    return outputs_of(output, rows).reshape(rows, -1).to("cpu", copy=True)


def _size(outputs: Tensor) -> float:
    ordinary = outputs.isfinite() & ((outputs > _RULED_OUT) | (outputs >= outputs.amax(1, keepdim=True)))
    return float(outputs.where(ordinary, 0).abs().max())


def _agree(found: Tensor, wanted: Tensor, rounding: float) -> bool:
    share = max(_SHARE, _ROUNDINGS * rounding)
    return found.shape == wanted.shape and found.double().allclose(
        wanted.double(), rtol=share, atol=share * _size(wanted), equal_nan=True
    )
