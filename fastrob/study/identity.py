"""Tells whether two things are the same, without writing down what they are.

What is exact on any hardware is compared by digest. A model's outputs differ in their last digits between
machines, so they are compared with a tolerance.
"""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrob.checks import as_tensor, generator
from fastrob.model.space import rows_of
from fastrob.solver import Problem

# The model is run at each input, and at these shares of the way to a random point within bounds.
_STEPS = (0.0, 0.1, 0.6)
# Outputs count as equal within this share of their size, and on another machine within so many roundings too.
_SAME_MACHINE, _OTHER_MACHINE, _ROUNDINGS = 1e-5, 1e-4, 4
_DATA_OPTIONS = ("background", "baselines")
_LONGEST_SHAPE = 5


def digest(*values: Any) -> str:
    return _hash(json.dumps(_content(values)).encode())


def _content(value: Any) -> Any:
    """JSON that is equal whenever the values are. An object of no known kind goes by its name."""
    if isinstance(value, os.PathLike) and Path(value).is_file():
        return _hash(Path(value).read_bytes())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return sorted(([str(key), _content(one)] for key, one in value.items()), key=lambda item: item[0])
    if isinstance(value, list | tuple | range):
        return [_content(one) for one in value]
    if is_dataclass(value) and not isinstance(value, type):
        return [type(value).__name__, *(_content(getattr(value, one.name)) for one in fields(value))]
    if hasattr(value, "to_csv"):
        return _hash(value.to_csv(index=False).encode(errors="surrogatepass"))
    if isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
        return _array_content(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _array_content(value: Any) -> Any:
    if not isinstance(value, Tensor) and np.asarray(value).dtype.kind not in "biufc":
        return _content(np.asarray(value).tolist())
    tensor = as_tensor("value", value).cpu()
    if tensor.ndim == 0:
        return tensor.item()
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1)
    return [str(tensor.dtype), list(tensor.shape), _hash(flat.view(torch.uint8).numpy())]


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def shown(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options as JSON for people to read. Whatever might hold inputs is only said to be given."""
    return {name: _shown(value, name in _DATA_OPTIONS) for name, value in sorted(options.items())}


def _shown(value: Any, is_data: bool) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str) and not is_data and value.split() == [value]:
        return value
    if isinstance(value, tuple) and not is_data and len(value) <= _LONGEST_SHAPE:
        return list(value) if all(isinstance(one, int) for one in value) else "given"
    is_settings = is_dataclass(value) and type(value).__module__ == "fastrob.solver.settings"
    return repr(value) if is_settings else "given"


@dataclass(frozen=True, eq=False)
class Outputs:
    """Two numbers for each input: the norm of the logits at and around it, and one projection of them."""

    values: NDArray[np.float64]  # (B, 2)
    machine: str
    rounding: float

    @classmethod
    def of(cls, problem: Problem) -> Self:
        space, model = problem.space, problem.model
        x, reach = space.x, space.x.abs().amax(1, keepdim=True).clamp(min=1e-3)
        lower, upper = rows_of(space.lower, space.everyone), rows_of(space.upper, space.everyone)
        lower, upper = lower.where(lower.isfinite(), x - reach), upper.where(upper.isfinite(), x + reach)
        shares = torch.rand(x.shape[1], generator=generator(0), dtype=torch.float32).to(x)
        far = lower.lerp(upper, shares).where(space.movable, x)
        logits = torch.cat([problem.logits(x.lerp(far, step), space.everyone) for step in _STEPS], 1)
        rows = logits.cpu().double().nan_to_num(0, 0, 0).numpy()
        # NumPy never changes this stream.
        direction = np.random.RandomState(0).standard_normal(int(rows.shape[1]))
        processor = device_name(model.device), torch.backends.cpu.get_cpu_capability()
        machine = digest(processor, str(torch.__version__), torch.get_num_threads(), model.chunk)
        return cls(np.stack([np.linalg.norm(rows, axis=1), rows @ direction], 1), machine, model.rounding)

    def agree(self, other: "Outputs") -> bool:
        elsewhere = max(_OTHER_MACHINE, _ROUNDINGS * self.rounding)
        share = _SAME_MACHINE if self.machine == other.machine else elsewhere
        return bool((np.abs(self.values - other.values) <= share * self.values[:, :1]).all())


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
