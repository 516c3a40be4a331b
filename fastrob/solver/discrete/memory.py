"""The logits of the rows tried so far. The masks of one input meet the same rows again and again."""

from collections.abc import Callable

import torch
from torch import Tensor

_SLOTS_PER_INPUT, _MOST_LOGITS = 2**15, 2**22
_ODD, _OTHER_ODD = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def hashes(values: Tensor, columns: Tensor) -> Tensor:
    """64 bits for each float64 in `values`, which differ by column. A row's key is the sum of its own."""
    mixed = (values + 0.0).view(torch.int64) + (columns + 1) * _ODD
    for odd in (_OTHER_ODD, _ODD):
        mixed = (mixed ^ (mixed >> 31)) * odd
    return mixed ^ (mixed >> 29)


class Memory:
    """For inputs with logits `clean`. A key takes its one slot from any other, since it may forget."""

    def __init__(self, clean: Tensor) -> None:
        slots = max(1, min(_SLOTS_PER_INPUT * len(clean), _MOST_LOGITS // clean.shape[1]))
        self._keys = clean.new_full((slots,), _ODD, dtype=torch.int64)
        self._logits = clean.new_empty(slots, clean.shape[1])

    def logits(self, keys: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """(k, classes) for rows with these `keys` (k,). `compute` gives those of the rows at some places."""
        slots = keys % len(self._keys)
        logits, new = self._logits[slots], (self._keys[slots] != keys).nonzero()[:, 0]
        if len(new) == 0:
            return logits
        distinct, which = keys[new].unique(return_inverse=True)
        firsts = torch.empty_like(distinct).scatter_reduce_(0, which, new, "amin", include_self=False)
        # In the order of asking, since like rows in a run take the same branches of a tree.
        rows = firsts.sort().values
        logits[rows] = compute(rows)
        logits[new] = logits[firsts[which]]
        self._keys[slots[rows]] = keys[rows]
        kept = rows[self._keys[slots[rows]] == keys[rows]]
        self._logits[slots[kept]] = logits[kept]
        return logits
