"""Finds how a model must be called: its dtype, device and batch sizes, and how its scores become logits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastrob.model.model import Model, is_out_of_memory
from fastrob.model.outputs import SQUASHES, Squash, Trace, ending_of, outputs_of, scores_of

# What torch raises for a wrong dtype, device or shape. A failed guard of an exported program asserts.
MISFITS = (RuntimeError, ValueError, IndexError, AssertionError, MemoryError)


class MisfitError(ValueError, RuntimeError):
    """The model raised a RuntimeError on the inputs themselves."""


class _FirstPass(TorchFunctionMode):
    """Notes how the model ends, and stops a layer in train mode before it changes its statistics."""

    def __init__(self, modules: list[nn.Module]) -> None:
        scripts = [one for one in modules if isinstance(one, torch.jit.ScriptModule)]
        self.trace = Trace(hidden=bool(scripts))
        # TorchScript's calls pass unseen, but its graph lists them.
        for script in scripts[:1]:
            for node in script.inlined_graph.nodes() if hasattr(script, "forward") else ():
                self.trace.note(node.kind().removeprefix("aten::"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An exported model calls operators, with names like softmax.int and _softmax.default.
        name = getattr(func, "__name__", "").split(".")[0].lstrip("_")
        if name in SQUASHES and args:
            self.trace.last = Squash(name, func, args[0].shape[1:])
        self.trace.note(name)
        if func is nn.functional.batch_norm and kwargs["training"] and args[1] is not None:
            raise TypeError(
                "the model runs a BatchNorm in train mode that fastrob cannot reach; call its eval()"
            )
        return func(*args, **kwargs)


def fitted(
    model: Model, modules: list[nn.Module], weights: list[Tensor], pair: Tensor, source: Tensor
) -> Model:
    """The first variant of `model` that runs on two rows."""
    errors: list[Exception] = []
    for trial in _variants(model, modules, weights):
        call, rows = (
            partial(trial.call, pair[: trial.chunk], source[: trial.chunk]),
            max(trial.chunk, trial.least_rows),
        )
        try:
            with _FirstPass(modules) as seen:
                output = call()
        except MISFITS as error:
            if is_out_of_memory(error) and rows == 1:
                raise
            errors.append(error)
            continue
        outputs = outputs_of(output, rows)
        head = model.ending.head.as_declared(modules, outputs[0].numel())
        scores = outputs if head.separate else scores_of(outputs, rows)
        ending = ending_of(call, scores, seen.trace, head)
        return replace(trial, ending=ending, rounding=max(map(rounding_of, (scores.dtype, trial.dtype))))
    if type(errors[0]) is not RuntimeError:
        raise errors[0]
    raise MisfitError(
        f"the model fails on a batch of inputs of shape {model.input_shape} and dtype {model.dtype}: "
        f"{errors[0]}\n"
        "x needs a first axis for the batch, and the model must take any batch size. Tensors that go with "
        "each input belong in fastrob.Batch(x, args=...)"
    ) from errors[0]


def _variants(model: Model, modules: list[nn.Module], weights: list[Tensor]) -> Iterator[Model]:
    """`model` holds x's own dtype and device. The weights' device comes first, but their dtype second."""
    dtypes = dict.fromkeys([model.dtype, *([one.dtype for one in weights] or [torch.float32])])
    devices = dict.fromkeys([*(one.device for one in weights[:1]), model.device])
    for (least, most), device, dtype in product(_batch_sizes(modules), devices, dtypes):
        sizes = {"least_rows": least, "most_rows": most, "chunk": min(model.chunk, most or model.chunk)}
        # Arguments go where x goes, unless the model wants them where they are, like a sequence's lengths.
        for arguments in dict.fromkeys([model.arguments.moved(model.device, device), model.arguments]):
            yield replace(model, dtype=dtype, device=device, arguments=arguments, **sizes)  # type: ignore[arg-type]


def _batch_sizes(modules: list[nn.Module]) -> Iterator[tuple[int, int | None]]:
    """The least and most rows of a pass: the size fixed by an export, else any number, else one."""
    for graph in (one.graph for one in modules if isinstance(one, torch.fx.GraphModule)):
        example = next((node.meta.get("val") for node in graph.find_nodes(op="placeholder")), None)
        if isinstance(example, Tensor) and example.ndim and isinstance(example.shape[0], int):
            yield example.shape[0], example.shape[0]
    yield 1, None
    yield 1, 1


def rounding_of(dtype: torch.dtype) -> float:
    """Machine epsilon. Integers have none, and 8-bit floats only store weights."""
    return torch.finfo(dtype).eps if dtype.is_floating_point and dtype.itemsize > 1 else 0.0
