"""Finds the modules behind a callable, and holds them in eval mode for the length of a call."""

import dis
import gc
import inspect
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# A wrapper holds its network within a few references. Beyond these lies the rest of the program.
_MOST_DEPTH, _MOST_OBJECTS = 8, 2000


def parts_of(model: Any) -> tuple[list[nn.Module], list[Tensor]]:
    """The modules and loose tensors of a module, method, closure, partial or object, nearest first."""
    found, frontier = {id(model): model}, [model]
    for _ in range(_MOST_DEPTH):
        fresh = {id(part): part for one in frontier for part in _referents(one) if id(part) not in found}
        frontier = list(fresh.values())[: _MOST_OBJECTS - len(found)]
        found |= {id(part): part for part in frontier}
    roots = [one for one in found.values() if isinstance(one, nn.Module)]
    modules = {id(module): module for root in roots for module in root.modules()}
    return list(modules.values()), [one for one in found.values() if isinstance(one, Tensor)]


def _referents(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return [one for module in value.modules() for one in vars(module).values() if callable(one)]
    if inspect.isfunction(value):
        names = [one.argval for one in dis.get_instructions(value) if one.opname == "LOAD_GLOBAL"]
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *map(value.__globals__.get, names)]
    if isinstance(value, Tensor | type | ModuleType):
        return []
    return [one for one in gc.get_referents(value)[:_MOST_OBJECTS] if gc.is_tracked(one)]


def weights_of(model: Any, *, loose: bool = True) -> list[Tensor]:
    """Parameters, then buffers, then loose tensors. Offloaded ones say nothing of where the model runs."""
    modules, others = parts_of(model)
    tensors: list[Tensor] = [one for module in modules for one in module.parameters(recurse=False)]
    tensors += [one for module in modules for one in module.buffers(recurse=False)]
    return [one for one in tensors + others * loose if not one.is_meta and one.is_floating_point()]


def is_sharded(model: Any) -> bool:
    """Whether other processes hold some of its weights, as under FSDP or tensor parallelism."""
    return any(
        type(module).__name__ == "FullyShardedDataParallel"
        or any(hasattr(one, "placements") for one in module.parameters(recurse=False))
        for module in parts_of(model)[0]
    )


def unwrapped(module: Any) -> Any:
    """The module inside torch's wrappers for compilation and for several devices."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def set_until(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Sets an attribute until `undo` closes."""
    if (before := getattr(owner, name, value)) != value:
        undo.callback(setattr, owner, name, before)
        setattr(owner, name, value)


@contextmanager
def borrowed(model: Any) -> Iterator[list[nn.Module]]:
    """Runs its body in eval mode, at the model's own precision and with autograd off, whatever was set."""
    modules, _ = parts_of(model)
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            undo.enter_context(torch.autocast(device, enabled=False))
        for module in undo.enter_context(_TURNS.taken(modules)):
            _prepare(undo, module)
        yield modules


def _prepare(undo: ExitStack, module: nn.Module) -> None:
    # Not module.eval(): an override may do more than can be undone, and exported modules refuse it.
    set_until(undo, module, "training", False)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        # Its own forward pass waits for the other ranks, which take another number of passes.
        module.forward = module.module.__call__  # type: ignore[method-assign]
        undo.callback(delattr, module, "forward")
    for name, weight in list(module.named_parameters(recurse=False)):
        if not nn.parameter.is_lazy(weight) and weight.is_inference():
            _stand_in(undo, module, name, nn.Parameter(weight.clone(), requires_grad=False))
        else:
            set_until(undo, weight, "requires_grad", False)
    # A forward pass may count or calibrate in its buffers.
    for name, buffer in list(module.named_buffers(recurse=False)):
        if type(buffer) is Tensor:
            _stand_in(undo, module, name, buffer.clone())


def _stand_in(undo: ExitStack, module: nn.Module, name: str, tensor: Tensor) -> None:
    def restore(original: Tensor) -> None:
        if getattr(module, name) is tensor:  # Otherwise the module has replaced it, as a cache that grows.
            setattr(module, name, original)

    undo.callback(restore, getattr(module, name))
    setattr(module, name, tensor)


def lay_out_filters(undo: ExitStack, modules: list[nn.Module]) -> bool:
    """Gives convolutions channels-last filters until `undo` closes. False if there are none."""
    filters = [
        (module, weight)
        for module in modules
        for name, weight in module.named_parameters(recurse=False)
        if name == "weight" and type(weight) is nn.Parameter and weight.ndim == 4
    ]
    for module, weight in filters:
        _stand_in(undo, module, "weight", nn.Parameter(weight.to(memory_format=torch.channels_last), False))
    return bool(filters)


class _Turns:
    """A module's mode is shared by every thread, so calls that have a module in common take turns."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)  # The threads that held a turn are not in the child.

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._threads: dict[int, int] = {}  # by the id of each module in use

    @contextmanager
    def taken(self, modules: list[nn.Module]) -> Iterator[list[nn.Module]]:
        """Yields those of the modules that this thread did not hold already."""
        changed, threads, me = self._changed, self._threads, threading.get_ident()
        with changed:
            changed.wait_for(lambda: all(threads.get(id(one), me) == me for one in modules))
            fresh = [one for one in modules if id(one) not in threads]
            threads.update(dict.fromkeys(map(id, fresh), me))
        try:
            yield fresh
        finally:
            with changed:
                for one in fresh:
                    del threads[id(one)]
                changed.notify_all()


_TURNS = _Turns()
