"""Some inputs' share of the values that go with all of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def pick(values: Any, rows: Sequence[int]) -> Any:
    """Some rows of a tensor, an array, a frame or a list. A range is sliced, so a mapped file stays lazy."""
    if isinstance(values, list | tuple):
        return [values[row] for row in rows]
    where = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)
    return getattr(values, "iloc", values)[where]


def following(name: str, value: Any, rows: Sequence[int], count: int, axes: int) -> Any:
    """The rows of a value that has `axes` axes and one row for each of `count` inputs; any other, whole."""
    if not (hasattr(value, "ndim") or isinstance(value, list | tuple)) or np.ndim(value) != axes:
        return value
    if len(value) not in (1, count):
        raise ValueError(
            f"{name} has {len(value)} rows for {count} inputs; give one for all, or one per input"
        )
    return pick(value, rows) if len(value) == count else value
