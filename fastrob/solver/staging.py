"""Keeps what a step reads at fixed addresses, so that the graphs of one problem can serve the next."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.model import Model, Shared
from fastrob.model.batch import Arguments
from fastrob.solver.goals import Goal

if TYPE_CHECKING:
    from fastrob.solver.problem import Problem

# Noisy starts read one table of noise at an offset, of which there are a quarter of this many.
_NOISE_SPARE = 2**14


@dataclass(frozen=True, eq=False)
class Stage:
    """All that a step reads of a problem."""

    arrays: dict[str, Tensor]  # for the kernel, by the names that `Workspace` gives them
    model: Model
    goal: Goal
    batch_rows: Tensor

    @classmethod
    def of(cls, problem: "Problem") -> Self:
        space = problem.space
        noise = torch.randn(space.x.shape[1] + _NOISE_SPARE, generator=generator(problem.seed)).to(space.x)
        arrays = {name: getattr(space, name) for name in ("x", "lower", "upper", "scale")}
        arrays |= {"noise": noise, "rivals": problem.rivals.int()}
        return cls(arrays, problem.model, problem.goal, problem.batch_rows)

    def copied(self) -> "Stage":
        """In memory of its own, which `take` may overwrite."""
        return self._mapped(lambda one: one.clone(memory_format=torch.contiguous_format))

    def take(self, other: "Stage") -> bool:
        """Overwrites its first rows with the values of `other`, if a step on those does the same work."""
        mine, theirs = self._tensors(), other._tensors()
        if self._form() != other._form() or not all(map(_has_room, mine, theirs)):
            return False
        for held, new in zip(mine, theirs, strict=True):
            (held[: len(new)] if new.ndim else held).copy_(new)
        return True

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Stage":
        def each(value: Any) -> Any:
            if isinstance(value, Shared):
                return Shared(each(value.value))
            return change(value) if isinstance(value, Tensor) else value

        def of(values: dict[Any, Any]) -> dict[Any, Any]:
            return {name: each(value) for name, value in values.items()}

        ending = replace(self.model.ending, level=each(self.model.ending.level))
        model = replace(self.model, arguments=Arguments(of(self.model.arguments.values)), ending=ending)
        return Stage(
            of(self.arrays), model, replace(self.goal, **of(vars(self.goal))), change(self.batch_rows)
        )

    def _tensors(self) -> list[Tensor]:
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self._mapped(note)
        return found

    def _form(self) -> list[Any]:
        """What a graph has built in, besides the shapes of the tensors."""
        model, ending = self.model, self.model.ending

        def fixed(value: Any) -> Any:
            if isinstance(value, Shared):
                return value.value.shape if isinstance(value.value, Tensor) else fixed(value.value)
            if isinstance(value, Tensor):
                return Tensor
            # The stage keeps such an object alive, so no other can have its id.
            return (type(value), value) if isinstance(value, int | float | str | None) else id(value)

        # One row stands for all inputs in these.
        shared = [None if one is None else len(one) == 1 for one in (self.arrays["lower"], ending.level)]
        return [
            (id(model.forward), model.input_shape, model.witness_dtype, model.dtype, model.device),
            (model.least_rows, model.channels_last, model.autograd),
            (ending.skipped and ending.skipped.name, ending.probabilities, ending.head.separate, shared),
            {name: fixed(value) for name, value in model.arguments.values.items()},
            (type(self.goal), {name: fixed(value) for name, value in vars(self.goal).items()}),
        ]


def _has_room(held: Tensor, new: Tensor) -> bool:
    if (held.dtype, held.device, held.ndim, held.shape[1:]) != (
        new.dtype,
        new.device,
        new.ndim,
        new.shape[1:],
    ):
        return False
    # A graph reads a tensor on the host only as it is captured.
    return held.numel() >= new.numel() if held.is_cuda else held.equal(new)
