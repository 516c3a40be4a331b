"""Necessity and sufficiency: epsilon along rankings, searched hard enough not to flatter any of them.

docs/solver.md says why witnesses walk along the masks, and why fresh searches follow a curve's hardness.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrob.criteria.cells import Cells
from fastrob.criteria.nearest import SALT, nearest_flips
from fastrob.progress import progress
from fastrob.solver import Problem, Search, SolverSettings, solver_for
from fastrob.solver.robustness import MOST_WITNESS_BYTES

# Witnesses are held for one block of inputs at a time.
_BLOCK_ELEMENTS = 2**25
# Fresh searches come in two waves. The first takes every third mask, and the second goes by its results.
_WAVES, _FIRST_WAVE_STRIDE = 2, 3
# A cell's effort is this multiple of this power of its curve's hardness, within these limits.
_EFFORT, _POWER, _LEAST_EFFORT, _MOST_EFFORT = 0.07, 5.5, 1 / 3, 12
# A witness is handed on once it has gained this share, and an easy curve is searched on while it gains that.
_NEWS, _WORTHWHILE = 0.005, 0.02
# A fresh search that ends within this share of a walked witness has found the same optimum.
_SAME = 0.01
# In each wave, the widest mask that has not flipped gets this many searches side by side.
_RETRIES = 3
# Among this few features, a mask with one more is a new problem, and every cell is searched afresh.
_FEW_FEATURES = 100
# Keeps the restarts of each wave and grid point apart from the others.
_SALT_STEP = 343


def epsilons(
    problem: Problem,
    ranks: Tensor,
    counts: Tensor,
    criterion: str,
    solver: SolverSettings,
    *,
    keep: bool,
    apart: bool,
) -> tuple[Tensor, Tensor, Iterable[Tensor | None]]:
    """For M rankings (M, B, F) and counts (B, G): epsilon (M, B, G), which is inf on failure, gradients
    (M, B), and with `keep` the witnesses (M, B, G, *input shape)."""
    space, methods, (inputs, points) = problem.space, len(ranks), counts.shape
    epsilon, gradients = space.x.new_empty(methods, inputs, points), counts.new_empty(methods, inputs)
    if keep and methods * points * space.x.nbytes > MOST_WITNESS_BYTES:
        raise ValueError(
            f"the witnesses would take more than the limit of {MOST_WITNESS_BYTES // 2**30} GiB; "
            "judge fewer inputs at a time"
        )
    kept = epsilon.new_empty(*epsilon.shape, *space.input_shape, dtype=space.dtype) if keep else None
    size = max(1, _BLOCK_ELEMENTS // (methods * points * problem.space.x.shape[1]))
    with progress(methods * inputs, criterion, "curve") as advance:
        nearest, shared = nearest_flips(problem, solver) if isinstance(solver, Search) else (None, 0)
        for owners in problem.space.everyone.split(size)[:inputs]:
            cells = Cells(problem, owners, ranks[:, owners], counts[owners], criterion == "necessity")
            if nearest is not None:
                cells.know(nearest)
                few = problem.space.counted[owners].sum(1).repeat(methods) <= _FEW_FEATURES
                _Walk(problem, cells, solver).search(few, advance)
            else:
                each = cells.grid[cells.distinct]
                cells.improve(
                    solver_for(problem, solver), each, torch.ones_like(each), torch.zeros_like(each)
                )
                advance(len(cells.grid))
            (epsilon[:, owners], best), gradients[:, owners] = cells.least(apart), cells.gradients()
            if kept is not None:
                kept[:, owners] = cells.witness[best].unflatten(-1, space.input_shape).to(kept)
    return epsilon, gradients + shared // methods, [None] * methods if kept is None else kept


class _Walk:
    def __init__(self, problem: Problem, cells: Cells, settings: SolverSettings) -> None:
        self._cells, self._solver, self._norm = cells, solver_for(problem, settings), problem.norm
        self._place = cells.distinct.cumsum(1) - 1
        each, neighbours = cells.grid[cells.distinct], self._place[cells.distinct][1:] > 0
        narrower, wider = each[:-1][neighbours], each[1:][neighbours]
        self._givers, self._takers = torch.cat([narrower, wider]), torch.cat([wider, narrower])

    def search(self, few: Tensor, advance: Callable[[float], object]) -> None:
        cells, gaining, in_doubt = self._cells, torch.ones_like(few), torch.ones_like(few)
        widest = cells.grid[cells.distinct & (self._place == self._place[:, -1:])]
        self._walk(self._take(widest, cells.unmasked, retry=False), retry=False)
        for wave in range(_WAVES):
            advance(len(cells.grid) / (_WAVES + 1))
            effort = self._efforts(wave, few, gaining, in_doubt)
            asked, turn = effort > 0, wave + _WAVES * torch.arange(_RETRIES, device=few.device)
            salt = SALT + _SALT_STEP * (1 + turn + _WAVES * _RETRIES * self._place[..., None])
            ratio = cells.improve(
                self._solver, cells.grid[..., None].expand_as(asked)[asked], effort[asked], salt[asked]
            )
            self._walk(ratio < 1 - _NEWS, retry=True)
            gaining = (ratio[cells.grid] < 1 - _WORTHWHILE).any(1)
            in_doubt = (asked.any(2) & ~((ratio[cells.grid] - 1).abs() < _SAME)).any(1)
        advance(len(cells.grid) / (_WAVES + 1))

    def _efforts(self, wave: int, few: Tensor, gaining: Tensor, in_doubt: Tensor) -> Tensor:
        """(curves, G, retries) in whole searches, so that the cells of an easy curve share one between them.

        They get it only while the curve is `gaining` from such searches. Hardness counts only while a curve
        is `in_doubt`: until fresh searches have all ended where the walk did.
        """
        cells, epsilon = self._cells, self._cells.epsilon[self._cells.grid]
        # A random mask has a hardness of about 1. A cell that has not flipped counts as the hardest that has.
        hardness = epsilon * cells.share ** (1 - 1 / self._norm) / cells.epsilon[cells.unmasked, None]
        hardest = hardness.nan_to_num(0, 0).amax(1, keepdim=True).clamp(min=1)
        hardness = hardness.where(hardness.isfinite(), hardest).mean(1, keepdim=True)
        least = (_LEAST_EFFORT * gaining).maximum(few)[:, None]
        each = (_EFFORT * hardness**_POWER * in_doubt[:, None]).clamp(max=_MOST_EFFORT).maximum(least)
        in_wave = cells.distinct & ((self._place % _FIRST_WAVE_STRIDE == 0) == (wave == 0))
        owed = (each * in_wave).cumsum(1)
        # The first wave rounds up, since the narrowest mask is the least like no mask at all.
        paid = (owed + (0.99 if wave == 0 else 0.3)).floor()
        effort, failed = paid.diff(dim=1, prepend=0 * paid[:, :1]), epsilon.isinf() & cells.distinct
        widest_failed = failed & (failed.cumsum(1) == failed.sum(1, keepdim=True))
        # A search with no flip goes on for twice its effort.
        effort = effort.minimum((each / 2).ceil()).where(failed, effort)
        retried = (each / 2).clamp(min=1)[..., None].expand(*effort.shape, _RETRIES)
        return retried.where(widest_failed[..., None], pad(effort[..., None], (0, _RETRIES - 1)))

    def _walk(self, news: Tensor, *, retry: bool) -> None:
        """Hands each new witness to the neighbours that it did not come from, for as long as they gain."""
        came_from = torch.full_like(news, -1, dtype=torch.int64)
        while (onward := news[self._givers] & (self._takers != came_from[self._givers])).any():
            givers, takers = self._givers[onward], self._takers[onward]
            news = self._take(takers, givers, retry=retry)
            came_from = torch.full_like(came_from, -1).scatter_reduce_(0, takers, givers, "amax")

    def _take(self, takers: Tensor, givers: Tensor, *, retry: bool) -> Tensor:
        """One descent from each giver's witness. With `retry`, a cell with no flip goes on searching."""
        effort = (self._cells.epsilon[takers].isinf() & retry).long()
        salt = torch.full_like(takers, SALT)
        return self._cells.improve(self._solver, takers, effort, salt, givers) < 1 - _NEWS
