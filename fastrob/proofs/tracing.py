"""Follows one forward pass of the caller's model, and writes it down as affine maps and ReLUs."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastrob.model.flags import eagerly
from fastrob.proofs.affine import Affine, UnsupportedError
from fastrob.proofs.rules import RULES, Call

# These read a tensor's shape, type or place, and none of its values.
_DESCRIBING = re.compile(
    "shape|size|sym_size|dim|ndim|ndimension|numel|nelement|len|stride|dtype|device|layout|requires_grad"
    "|is_(contiguous|cuda|cpu|meta|nested|sparse|floating_point|complex)|assert_tensor_metadata"
    "|(zeros|ones|full)_like|new_(zeros|ones|full)"
)
# And these, of every argument but their first.
_IMITATING = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_UNSEEN = (
    "a value that fastrob could not follow, such as one from TorchScript or an extension, or a view of a "
    "tensor that was then changed in place"
)


def traced(function: Callable[[Tensor], Tensor], at: Tensor, meaning: Affine) -> tuple[Affine, float]:
    """What `function` makes of `at`, which stands for `meaning`; and the epsilon of its coarsest type."""
    # Through autograd, whatever an unseen operation makes of the input is told from a constant.
    with eagerly(), torch.enable_grad():
        tracer = _Tracer(leaf := at.detach().requires_grad_())
        at = leaf.clone()
        tracer.note(at, meaning)
        with tracer:
            result = function(at)
    if not isinstance(output := tracer.meaning(result), Affine):
        raise UnsupportedError("the model's output does not come from its input through torch calls")
    return output, tracer.rounding


class _Tracer(TorchFunctionMode):
    def __init__(self, leaf: Tensor) -> None:
        self._leaf, self.rounding = leaf, 0.0
        # By the address of their memory, and then by id. They are kept alive, so that neither is reused.
        self._meanings: dict[int, dict[int, Affine]] = {}
        self._kept: list[Tensor] = []

    def note(self, tensor: Tensor, meaning: Affine | None) -> None:
        """Without a meaning, any use of the tensor is refused."""
        self._kept.append(tensor)
        aliases = self._meanings.setdefault(_address(tensor), {})
        if meaning is not None:
            if tensor.dtype not in (torch.float32, torch.float64):
                raise UnsupportedError(f"works in {tensor.dtype}, and proofs take float32 or float64")
            aliases[id(tensor)] = meaning
            self.rounding = max(self.rounding, torch.finfo(tensor.dtype).eps)

    def meaning(self, value: Any) -> Any:
        """`value`, with an `Affine` for each tensor in it that depends on the input."""
        if type(value) in (list, tuple):
            return type(value)(map(self.meaning, value))
        if not isinstance(value, Tensor):
            return value
        aliases = self._meanings.get(_address(value))
        if aliases is None and not _descends(value, self._leaf):
            return value
        if aliases is None or id(value) not in aliases:
            raise UnsupportedError(f"the model uses {_UNSEEN}")
        return aliases[id(value)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if _DESCRIBING.fullmatch(name):
            return func(*args, **kwargs)
        meant, meant_by_name = self.meaning(args), {key: self.meaning(one) for key, one in kwargs.items()}
        read = meant[:1] if name in _IMITATING else (meant, list(meant_by_name.values()))
        if not any(_within(read, Affine)):
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        try:
            self._apply(func, name, result, args, meant, meant_by_name)
        except UnsupportedError as error:
            raise UnsupportedError(f"the model's {_layer_name(name)} {error}") from None
        return result

    def _apply(self, func: Any, name: str, result: Any, args: Any, meant: Any, by_name: Any) -> None:
        outputs = list(_within(result, Tensor))
        if not outputs:
            raise UnsupportedError("takes the input's values out of torch, or branches on them")
        if name not in RULES:
            raise UnsupportedError("is neither affine nor made of ReLUs, as far as fastrob knows")
        call, rule = Call(func, name, outputs[0].shape), RULES[name]
        if by_name.pop("out", None) is not None:
            raise UnsupportedError("writes into a given tensor")
        try:
            with torch.no_grad():
                meanings = list(_within(rule(call, *meant, **by_name), Affine))
        except (TypeError, AttributeError, RuntimeError) as error:
            raise UnsupportedError(f"is called in a way that proofs do not cover ({error})") from error
        if args[0] is result and meanings[0] is not meant[0]:  # In place: its views no longer hold.
            self._meanings[_address(result)] = {}
        for place, output in enumerate(outputs):
            self.note(output, meanings[place] if place < len(meanings) else None)


def _address(tensor: Tensor) -> int:
    """0 stands for no tensor that is followed, since none of those is empty or sparse."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _descends(tensor: Tensor, leaf: Tensor) -> bool:
    nodes = [] if tensor.grad_fn is None else [tensor.grad_fn]
    for node in nodes:
        nodes += {one for one, _ in node.next_functions if one is not None}.difference(nodes)
    return any(getattr(node, "variable", None) is leaf for node in nodes)


def _within(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for one in value:
            yield from _within(one, kind)


def _name_of(func: Any) -> str:
    """The same for a function, a method, its in-place form, and an exported operator such as relu.default."""
    named = func.__self__ if func.__name__ == "__get__" else func
    return getattr(named, "__name__", "attribute").split(".")[0].strip("_")


def _layer_name(call: str) -> str:
    """The call, and the innermost module that is running it."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), nn.Module):
        frame = frame.f_back
    return call if frame is None else f"{call} (in {type(frame.f_locals['self']).__name__})"
