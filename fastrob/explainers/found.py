"""What a method that searches for flips hands back."""

from typing import NamedTuple

import torch
from torch import Tensor


class Found(NamedTuple):
    scores: Tensor  # (B, F)
    moves: Tensor | None = None  # (B, n) the change that its attack makes to each element, in units of scale


def in_order(shares: Tensor, priority: Tensor) -> Tensor:
    """The `shares` (B, F) dealt out again, the largest to the highest `priority`, to sum to 1.

    Shares are measured in different rounds, so two near ones can be out of the order of choice. A feature
    with no share gets none.
    """
    order = priority.double().where(shares > 0, -torch.inf).argsort(dim=1, stable=True)
    total = shares.sum(1, keepdim=True)
    return torch.empty_like(shares).scatter_(1, order, shares.sort(1).values) / total.where(total > 0, 1)
