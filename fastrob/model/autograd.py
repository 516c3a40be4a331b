"""The ways to take a model's gradient. The probe keeps the first that works."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrob.model.flags import without_cudnn

Function = Callable[[Tensor], Tensor]


class NoGradientError(ValueError):
    def __init__(self, symptom: str = "its scores do not depend on it in autograd") -> None:
        super().__init__(
            f"the model has no gradient with respect to its input ({symptom}). "
            "Look for no_grad, detach, numpy, rounding or argmax in its forward pass"
        )


@dataclass(frozen=True)
class Autograd:
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    accumulates: bool = False

    def __call__(self, function: Function, at: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The function's result, and the gradient of its weighted sum."""
        leaf, gradient = at.detach().requires_grad_(), None
        with torch.enable_grad(), self.context():
            result = function(leaf)
            if result.requires_grad and self.accumulates:
                result.backward(weights)
                gradient = leaf.grad
            elif result.requires_grad:
                (gradient,) = torch.autograd.grad(result, leaf, weights, allow_unused=True)
        if gradient is None:
            raise NoGradientError
        return result.detach(), gradient


def ways_on(device: torch.device) -> list[Autograd]:
    return [
        Autograd(),
        *[Autograd(without_cudnn)] * (device.type == "cuda"),  # It refuses a recurrent layer in eval mode.
        Autograd(torch.autograd.graph.allow_mutation_on_saved_tensors),  # for activations changed in place
        Autograd(accumulates=True),  # Reentrant checkpoints refuse `autograd.grad`.
    ]
