"""Tells whether two comparisons are the same one.

What is exact on any hardware is compared by digest. What a model or a caller's function computes differs in
its last digits between machines, so it is compared by a sketch: a few random projections, with a tolerance.
"""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrob.checks import as_tensor, generator
from fastrob.model.space import rows_of
from fastrob.solver import Problem

_PROJECTIONS = 4
# The model is sketched at the inputs, and at these shares of the way to random points within bounds.
_SKETCH_STEPS = (0.0, 0.02, 0.1, 0.3, 0.6, 1.0)
# Outputs count as equal within this many times the margin that a witness must clear, or this share of them.
_CLEARANCES = 8
_LEAST_NOISE = 1e-9
_LISTED_VALUES = 32


def described(value: Any) -> Any:
    """A value as JSON that is equal whenever the values are: readable if it is small, else with a digest."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): described(one) for key, one in sorted(value.items(), key=lambda kv: str(kv[0]))}
    if isinstance(value, list | tuple | range):
        items = [described(one) for one in value]
        return items if len(items) <= _LISTED_VALUES else f"{len(items)} values, {digest(items)}"
    if is_dataclass(value) and not isinstance(value, type):
        parts = ", ".join(f"{one.name}={described(getattr(value, one.name))}" for one in fields(value))
        return f"{type(value).__name__}({parts})"
    if isinstance(value, os.PathLike) and Path(value).is_file():
        return f"file, {_hash(Path(value).read_bytes())}"
    if hasattr(value, "to_csv"):
        return f"table, {digest(value.to_csv(index=False))}"
    if isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
        return _described_array(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _described_array(value: Any) -> Any:
    if not isinstance(value, Tensor) and np.asarray(value).dtype.kind not in "biufc":
        return described(np.asarray(value).tolist())
    tensor = as_tensor("value", value).cpu()
    if tensor.ndim == 0:
        return described(tensor.item())
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1)
    kind = str(tensor.dtype).removeprefix("torch.")
    return f"{kind} {tuple(tensor.shape)}, {_hash(flat.view(torch.uint8).numpy())}"


def digest(*values: Any) -> str:
    return _hash(
        json.dumps(
            [
                [described(one) for one in value] if isinstance(value, list) else described(value)
                for value in values
            ]
        ).encode()
    )


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def model_sketch(problem: Problem) -> dict[str, Any]:
    space = problem.space
    source = space.everyone.repeat(len(_SKETCH_STEPS))
    x, reach = space.x[source], float(space.x.abs().max()) or 1.0
    lower, upper = rows_of(space.lower, source), rows_of(space.upper, source)
    lower, upper = lower.where(lower.isfinite(), x - reach), upper.where(upper.isfinite(), x + reach)
    far = lower.lerp(upper, torch.rand(x.shape, generator=generator(0), dtype=torch.float32).to(x))
    steps = x.new_tensor(_SKETCH_STEPS).repeat_interleave(len(space))[:, None]
    points = x.lerp(far, steps).where(rows_of(space.movable, source), x)
    return sketch(problem.logits(points, source), noise_share(problem))


def noise_share(problem: Problem) -> float:
    """How far this model's outputs may differ between machines, as a share of their size."""
    size = problem.clean.nan_to_num(0, 0, 0).abs().amax(1)
    return max(_LEAST_NOISE, _CLEARANCES * float(problem.clearance.max() / size.max().clamp(min=1e-30)))


def sketch(rows: Tensor, share: float) -> dict[str, Any]:
    """Of rows (k, n), each of whose values is sure to within `share` of the largest."""
    rows = rows.cpu().double().nan_to_num(0, 0, 0)
    directions = np.random.RandomState(0).standard_normal((rows.shape[1], _PROJECTIONS))  # A frozen stream.
    projected = rows.numpy() @ directions / math.sqrt(rows.shape[1])
    return {"values": projected.ravel().tolist(), "tolerance": share * float(rows.abs().max())}


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """How one manifest differs from another, as phrases that follow "was made with"."""
    found = []
    if stored["versions"]["fastrob"] != wanted["versions"]["fastrob"]:
        found.append(f"fastrob {stored['versions']['fastrob']}, not {wanted['versions']['fastrob']}")
    if changed := _changed(stored["settings"], wanted["settings"]):
        found.append(f"other settings ({changed})")
    same_methods = list(stored["methods"]) == list(wanted["methods"])
    if not same_methods:
        found.append(f"other methods ({', '.join(stored['methods'])}, not {', '.join(wanted['methods'])})")
    if stored["model"]["weights"] != wanted["model"]["weights"]:
        return [*found, "another model (its weights differ)"]
    if stored["data"]["inputs"] != wanted["data"]["inputs"]:
        return [*found, f"other data ({stored['data']['inputs']} inputs, not {wanted['data']['inputs']})"]
    if found:  # The digests and sketches below depend on the settings.
        return found
    if stored["data"] != wanted["data"]:
        return ["other data (the inputs, their order or their encoding differ)"]
    if stored["model"]["features"] != wanted["model"]["features"]:
        return ["another model (its bounds, groups, scale or other settings of the classifier differ)"]
    if not _alike(stored["sketches"]["model"], wanted["sketches"]["model"]):
        return ["another model (its outputs differ)"]
    for label, method in stored["methods"].items():
        if changed := _changed(method, wanted["methods"][label]):
            found.append(f"another method {label!r} ({changed})")
        elif not _alike(*(one["sketches"]["methods"].get(label) for one in (stored, wanted))):
            found.append(
                f"another method {label!r} (its scores differ: it has changed, or has a seed of its own)"
            )
    return found


def _changed(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {stored.get(key)!r}, not {wanted.get(key)!r}"
        for key in {**stored, **wanted}
        if stored.get(key) != wanted.get(key)
    )


def _alike(first: dict[str, Any] | None, second: dict[str, Any] | None) -> bool:
    if first is None or second is None or len(first["values"]) != len(second["values"]):
        return first == second
    tolerance = max(first["tolerance"], second["tolerance"])
    return bool(np.allclose(first["values"], second["values"], rtol=0, atol=tolerance))
