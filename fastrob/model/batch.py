"""Inputs together with what belongs to each of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrob.checks import as_tensor


@dataclass(frozen=True)
class Shared:
    """Marks an extra model argument that is the same for every row, and is passed whole."""

    value: Any


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Inputs with extra model arguments, or with features of their own. Every call takes one in place of x.

    Args:
        x: the inputs, one per row.
        args, kwargs: the model is called as `model(x, *args, **kwargs)`. A tensor, array or list has one
            entry per input and follows its row. Wrap one in `Shared` to pass it whole, as other values are.
        groups, frozen, bounds: as for `Classifier`, but per input: they broadcast against x. `groups` and
            `bounds` replace the classifier's, and `frozen` adds to it.
        threshold, tolerance: in place of the classifier's, with one entry per input along the first axis.
        feature_names: for each input, the name of each feature.
        raw: what the inputs were made from, such as the texts, for display.
    """

    x: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    groups: Any = None
    frozen: Any = None
    bounds: tuple[Any, Any] | None = None
    feature_names: Sequence[Sequence[str]] | None = None
    raw: Any = None
    threshold: Any = None
    tolerance: Any = None

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"Batch(shape={tuple(np.shape(self.x))})"


@dataclass(frozen=True, eq=False)
class Arguments:
    """The extra arguments of a batch by position or name, ready to follow any choice of its rows."""

    values: dict[int | str, Any]  # each is `Shared`, or has one entry per input

    @classmethod
    def of_batch(cls, batch: Batch) -> "Arguments":
        if not isinstance(batch.args, tuple | list):
            raise TypeError(f"args must be a tuple, not {type(batch.args).__name__}; write args=(value,)")
        if not isinstance(batch.kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not {type(batch.kwargs).__name__}")
        args = {key: _sort(f"args[{key}]", value, len(batch)) for key, value in enumerate(batch.args)}
        kwargs = {key: _sort(f"kwargs[{key!r}]", value, len(batch)) for key, value in batch.kwargs.items()}
        return cls({**args, **kwargs})  # type: ignore[dict-item]

    def moved(self, old: torch.device, new: torch.device) -> "Arguments":
        """With the tensors that lie on one device moved to another."""

        def move(value: Any) -> Any:
            if isinstance(value, Shared):
                return Shared(move(value.value))
            return value.to(new) if isinstance(value, Tensor) and value.device == old else value

        return self if old == new else Arguments({key: move(value) for key, value in self.values.items()})

    def of(self, source: Tensor) -> tuple[list[Any], dict[str, Any]]:
        """`source` is each row's input."""

        def pick(value: Any) -> Any:
            if isinstance(value, Shared):
                return value.value
            if isinstance(value, list):
                return [value[row] for row in source.tolist()]
            return value[source.to(value.device) if isinstance(value, Tensor) else source.tolist()]

        picked = {key: pick(value) for key, value in self.values.items()}
        args = [value for key, value in picked.items() if isinstance(key, int)]
        return args, {key: value for key, value in picked.items() if isinstance(key, str)}


def _sort(name: str, value: Any, count: int) -> Any:
    """Returns a per-row value as it is, and marks any other as shared."""
    shared = isinstance(value, Shared)
    value = value.value if shared else value
    if not shared and hasattr(value, "__array__") and not isinstance(value, Tensor | np.generic):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = as_tensor(name, value)
    if isinstance(value, Tensor):
        value = value.detach()
    if shared or (isinstance(value, Tensor | np.ndarray) and value.ndim == 0):
        return Shared(value.clone() if isinstance(value, Tensor) else value)
    if isinstance(value, Tensor | np.ndarray | list):
        if len(value) != count:
            raise ValueError(
                f"{name} has {len(value)} entries for {count} inputs; give one per input, "
                "or wrap it in fastrob.Shared to pass it whole"
            )
        return value
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    if any(isinstance(part, torch.Tensor | np.ndarray) for part in parts):
        raise TypeError(
            f"{name} is a {type(value).__name__} of tensors, which may or may not be per row; "
            "pass each tensor as its own argument, or wrap it in fastrob.Shared"
        )
    if isinstance(value, tuple | range) and len(value) == count > 1:
        raise TypeError(
            f"{name} is a {type(value).__name__} as long as the batch, so it may or may not be per row; "
            "pass a list for one entry per input, or wrap it in fastrob.Shared"
        )
    return Shared(value)
