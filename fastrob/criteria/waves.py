"""How much fresh searching each mask of a curve gets after the walk. docs/solver.md gives the reasons."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrob.criteria.cells import Cells
from fastrob.solver import Problem

# The first wave takes every third mask, and the second goes by its results.
WAVES, _FIRST_WAVE_STRIDE = 2, 3
# In each wave, the widest mask that has not flipped gets searches side by side. More room hides more flips,
# so their number grows from the first of these to the second as the free share nears a half.
_FEWEST_RETRIES, RETRIES = 3, 6
# A mask's effort is this multiple of this power of its curve's hardness, within these limits.
_EFFORT, _POWER, _LEAST_EFFORT, _MOST_EFFORT = 0.07, 5.5, 1 / 3, 12
# On a photo, a walk has stayed in its basin above the first of these cosines, and left it below the second.
_STAYED, _LEFT = 0.9, 0.75
# The narrowest mask of a photo gets the square of its drift, which counts up to this.
_FARTHEST_DRIFT = 2
# A share of a search is rounded up to a whole one from this much, in each wave.
_ROUNDED_UP = (0.01, 0.7)
# An easy curve is searched on while it gains this share.
_WORTHWHILE = 0.02
# A fresh search that ends within this share of a walked witness has found the same optimum.
_SAME = 0.01
# Among this few features, a mask with one more is a new problem, and every one is searched afresh.
_FEW_FEATURES = 100


class Waves:
    """For `cells` that have been walked."""

    def __init__(self, problem: Problem, cells: Cells) -> None:
        self._cells, self._norm = cells, problem.norm
        self._drift = (_STAYED - cells.likeness()) / (_STAYED - _LEFT) if problem.large_image else None
        self._gaining = self._in_doubt = torch.ones_like(cells.distinct[:, :1])

    def learn(self, searched: Tensor, ratio: Tensor) -> None:
        """From each fresh epsilon over the walk's, (curves, G)."""
        self._gaining = (ratio < 1 - _WORTHWHILE).any(1, keepdim=True)
        self._in_doubt = (searched & ~((ratio - 1).abs() < _SAME)).any(1, keepdim=True)

    def efforts(self, wave: int) -> Tensor:
        """(curves, G, retries) in whole searches, so that the masks of an easy curve share one."""
        cells, each = self._cells, self._each()
        in_wave = cells.distinct & ((cells.place % _FIRST_WAVE_STRIDE == 0) == (wave == 0))
        paid = ((each * in_wave).cumsum(1) + 1 - _ROUNDED_UP[wave]).floor()
        effort = paid.diff(dim=1, prepend=0 * paid[:, :1])
        if wave == 0:
            effort[:, 0].clamp_(min=self._narrowest())
        failed = cells.epsilon[cells.grid].isinf() & cells.distinct
        widest_failed = failed & (failed.cumsum(1) == failed.sum(1, keepdim=True))
        # A search with no flip goes on for twice its effort.
        effort = effort.minimum((each / 2).ceil()).where(failed, effort)
        retries = (2 * RETRIES * cells.share[..., None]).clamp(min=_FEWEST_RETRIES)
        retried = (each / 2).clamp(min=1)[..., None] * (torch.arange(RETRIES, device=each.device) < retries)
        return retried.where(widest_failed[..., None], pad(effort[..., None], (0, RETRIES - 1)))

    def _narrowest(self) -> Tensor | float:
        """That mask is the least like no mask at all, and what it finds serves the whole curve."""
        if self._drift is None:
            return _LEAST_EFFORT
        return self._drift[:, 0].clamp(0, _FARTHEST_DRIFT).square().floor().clamp(min=_LEAST_EFFORT)

    def _each(self) -> Tensor:
        """(curves, 1 or G) the effort that each mask is due."""
        cells = self._cells
        # A random mask has a hardness of about 1. One that has not flipped counts as the hardest that has.
        hardness = cells.epsilon[cells.grid] * cells.share ** (1 - 1 / self._norm)
        hardness = hardness / cells.epsilon[cells.unmasked, None]
        hardest = hardness.nan_to_num(0, 0).amax(1, keepdim=True).clamp(min=1)
        hardness = hardness.where(hardness.isfinite(), hardest).mean(1, keepdim=True)
        due = (_EFFORT * hardness**_POWER * self._in_doubt).clamp(_LEAST_EFFORT * self._gaining)
        if self._drift is not None:
            due = due.clamp(max=1) * self._drift.clamp(0, 1)
        return due.clamp(max=_MOST_EFFORT).maximum(cells.features <= _FEW_FEATURES)
