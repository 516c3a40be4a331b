"""Inputs of any kind, read a part at a time and always in one order."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from fastrob.checks import as_tensor
from fastrob.explainers.rows import following, pick
from fastrob.model import Batch

_INPUT_KEYS = ("x", "input", "inputs", "image", "img", "pixel_values", "text", "sentence")
_LABEL_KEYS = ("y", "label", "labels", "target", "targets")


@dataclass(frozen=True)
class Indexed:
    """Inputs that can be read in any order. `take` gives those at some rising positions."""

    length: int
    take: Callable[[Sequence[int]], Any]
    shuffled: bool = False  # whether they came from a loader whose own order is random

    def count(self) -> int:
        return self.length

    def parts(self, parts: Iterable[range]) -> Iterator[Callable[[], Any]]:
        """For each of some ranges that follow each other from 0, what gives its inputs."""
        return (partial(self.take, rows) for rows in parts)


@dataclass(frozen=True)
class Stream:
    """Inputs that can be read only from the start."""

    read: Callable[[], Iterable[Any]]
    collate: Callable[[list[Any]], Any]
    shuffled: bool = False

    def count(self) -> int:
        return sum(1 for _ in self.read())

    def take(self, rows: Sequence[int]) -> Any:
        items = [item for row, item in enumerate(islice(self.read(), rows[-1] + 1)) if row in rows]
        if len(items) < len(rows):
            raise unsteady_data()
        return self.collate(items)

    def parts(self, parts: Iterable[range]) -> Iterator[Callable[[], Any]]:
        items = iter(self.read())
        for rows in parts:
            if len(group := list(islice(items, len(rows)))) < len(rows):
                raise unsteady_data()
            yield partial(self.collate, group)
        if list(islice(items, 1)):
            raise unsteady_data()


Source = Indexed | Stream


def open_inputs(x: Any, *, texts: bool = False) -> Source:
    """Labels that come with the inputs are dropped: the explained class is the model's prediction.

    For a model of `texts`, a tuple of two strings in a list is a pair of texts, as it is for `explain`.
    """
    collate = partial(_collate, texts=texts)
    if _is_one_input(x):
        x = [x]
    if isinstance(x, Batch):
        return Indexed(len(x), partial(batch_rows, x))
    if isinstance(x, data.DataLoader):
        return _open_loader(x, collate)
    if isinstance(x, data.IterableDataset):
        return Stream(x.__iter__, collate)
    if isinstance(x, Iterator):
        raise TypeError(
            f"x is a {type(x).__name__}, which can be read only once, but it is checked before it is used; "
            "pass a list, a Dataset or a DataLoader"
        )
    if isinstance(x, Mapping) or not (hasattr(x, "__len__") and hasattr(x, "__getitem__")):
        raise TypeError(
            "x must be a tensor, an array, a Batch, a list, a DataFrame, a Dataset with a length or a "
            f"DataLoader, not {type(x).__name__}"
        )
    if hasattr(x, "ndim"):
        return Indexed(len(x), partial(pick, x))
    if texts and isinstance(x, list | tuple):
        return Indexed(
            len(x), lambda rows: [x[row] if _is_pair(x[row]) else _without_labels(x[row]) for row in rows]
        )
    return Indexed(len(x), lambda rows: collate([x[row] for row in rows]))


def unsteady_data() -> ValueError:
    return ValueError(
        "x gives other inputs each time it is read. Look for a random transform, or a dataset that shuffles "
        "itself or can be read only once"
    )


def batch_rows(batch: Batch, rows: Sequence[int]) -> Batch:
    """Some inputs of a batch, each with all that belongs to it."""
    count, axes = len(batch), np.ndim(batch.x)

    def argument(value: Any) -> Any:
        if not (isinstance(value, list) or (isinstance(value, Tensor | np.ndarray) and value.ndim)):
            return value
        if len(value) != count:
            raise ValueError(
                f"an extra argument has {len(value)} entries for {count} inputs; give one per input, "
                "or wrap it in fastrob.Shared to pass it whole"
            )
        return pick(value, rows)

    like_x = partial(following, rows=rows, count=count, axes=axes)

    def listed(value: Any) -> Any:
        return pick(value, rows) if hasattr(value, "__len__") and len(value) == count else value

    def limit(name: str) -> Any:
        value = getattr(batch, name)
        if value is not None and np.ndim(value) and len(value) != count:
            raise ValueError(f"{name} has {len(value)} entries for {count} inputs; give one per input")
        return pick(value, rows) if np.ndim(value) else value

    return replace(
        batch,
        threshold=limit("threshold"),
        tolerance=limit("tolerance"),
        x=pick(batch.x, rows),
        args=[argument(value) for value in batch.args]
        if isinstance(batch.args, tuple | list)
        else batch.args,
        kwargs={key: argument(value) for key, value in batch.kwargs.items()},
        groups=like_x("groups", batch.groups),
        frozen=like_x("frozen", batch.frozen),
        bounds=None
        if batch.bounds is None
        else (like_x("bounds", batch.bounds[0]), like_x("bounds", batch.bounds[1])),
        feature_names=listed(batch.feature_names),
        raw=listed(batch.raw),
    )


def _is_one_input(x: Any) -> bool:
    return isinstance(x, str | os.PathLike) or hasattr(x, "getpixel")


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and all(isinstance(one, str) for one in item)


def _open_loader(loader: "data.DataLoader[Any]", own_collate: Callable[[list[Any]], Any]) -> Source:
    """Reads the loader's dataset itself, so that batch size, workers and shuffling change nothing."""
    dataset: Any = loader.dataset
    if loader.batch_sampler is None:
        return Stream(partial(_unbatched, loader), own_collate)

    def collate(items: list[Any]) -> Any:
        if loader.collate_fn is data.default_collate:
            return own_collate(items)
        return _without_labels(loader.collate_fn(items))

    if isinstance(dataset, data.IterableDataset):
        return Stream(dataset.__iter__, collate)
    order, shuffled = _fixed_order(loader.batch_sampler, len(dataset))
    return Indexed(len(order), lambda rows: collate([dataset[order[row]] for row in rows]), shuffled)


def _unbatched(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in map(_without_labels, batches):
        yield from [batch] if _is_one_input(batch) else batch


def _fixed_order(batches: Any, size: int) -> tuple[Sequence[int], bool]:
    """The indices that a batch sampler covers, and whether its own order is random."""
    sampler = batches.sampler if type(batches) is data.BatchSampler else None
    if isinstance(sampler, data.DistributedSampler):
        return range(size), sampler.shuffle
    if isinstance(sampler, data.SubsetRandomSampler):
        return sorted(map(int, sampler.indices)), True
    if isinstance(sampler, data.RandomSampler) and not sampler.replacement and len(sampler) == size:
        return range(size), True
    first, second = (list(sampler or (row for batch in batches for row in batch)) for _ in range(2))
    if first == second:
        return first, False
    if sorted(first) != sorted(second):
        raise ValueError(
            "the DataLoader's sampler draws other inputs on each pass; pick them once, "
            "with torch.utils.data.Subset"
        )
    return sorted(first), True


def _collate(items: list[Any], texts: bool) -> Any:
    if texts and any(map(_is_pair, items)):
        raise TypeError(
            "the data holds two strings at a time, which may be a pair of texts or a text and its label; "
            "yield (input, number), or pass a list of the texts or pairs"
        )
    inputs = [_without_labels(item) for item in items]
    if (
        all(isinstance(one, Tensor | np.ndarray) for one in inputs)
        and len({one.shape for one in inputs}) == 1
    ):
        return torch.stack([as_tensor("x", one) for one in inputs])
    return inputs


def _without_labels(item: Any) -> Any:
    """The input in `(input, label, ...)` or in a dict, for one input or a batch."""
    if isinstance(item, Mapping):
        keys = [key for key in item if key in _INPUT_KEYS] or [key for key in item if key not in _LABEL_KEYS]
        if len(keys) != 1:
            raise TypeError(
                f"the data holds dicts with keys {list(item)}, so which is the input is unclear; yield the "
                "input alone, or give a DataLoader a collate_fn that returns it, or a fastrob.Batch"
            )
        return item[keys[0]]
    if not isinstance(item, tuple | list) or not item:
        return item
    if isinstance(item[0], tuple | list) and isinstance(item, tuple):
        return item[0]
    if _is_one_input(item[0]):
        # A list of texts or pictures is a batch, but a list of one with its label is not.
        return item if isinstance(item, list) and all(map(_is_one_input, item)) else item[0]
    if not getattr(item[0], "ndim", 0):
        return item
    if len(item) > 2 and sum(getattr(extra, "ndim", 0) > 0 for extra in item[1:]) > 1:
        raise TypeError(
            f"the data holds {len(item)} arrays at a time, so which are labels and which are arguments of "
            "the model is unclear; yield (input, label), or give a DataLoader a collate_fn that returns a "
            "fastrob.Batch"
        )
    return item[0]
