"""Necessity and sufficiency: epsilon along rankings, searched hard enough not to flatter any of them.

docs/solver.md says why witnesses walk along the masks, and why fresh searches follow them.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fastrob.criteria.cells import Cells
from fastrob.criteria.nearest import SALT, nearest_flips
from fastrob.criteria.waves import RETRIES, WAVES, Waves
from fastrob.progress import progress
from fastrob.solver import Problem, Search, SolverSettings, solver_for
from fastrob.solver.robustness import MOST_WITNESS_BYTES

# Witnesses are held for one block of inputs at a time.
_BLOCK_ELEMENTS = 2**25
# A witness is handed on once it has gained this share.
_NEWS = 0.005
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
                _Walk(problem, cells, solver).search(advance)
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
        self._problem, self._cells, self._solver = problem, cells, solver_for(problem, settings)
        each, neighbours = cells.grid[cells.distinct], cells.place[cells.distinct][1:] > 0
        narrower, wider = each[:-1][neighbours], each[1:][neighbours]
        self._givers, self._takers = torch.cat([narrower, wider]), torch.cat([wider, narrower])

    def search(self, advance: Callable[[float], object]) -> None:
        cells, waves = self._cells, Waves(self._problem, self._cells)
        self._walk_inwards()
        for wave in range(WAVES):
            advance(len(cells.grid) / (WAVES + 1))
            effort = waves.efforts(wave)
            asked, turn = effort > 0, wave + WAVES * torch.arange(RETRIES, device=effort.device)
            salt = SALT + _SALT_STEP * (1 + turn + WAVES * RETRIES * cells.place[..., None])
            ratio = cells.improve(
                self._solver, cells.grid[..., None].expand_as(asked)[asked], effort[asked], salt[asked]
            )
            waves.learn(asked.any(2), ratio[cells.grid])
            self._walk(ratio < 1 - _NEWS)
        advance(len(cells.grid) / (WAVES + 1))

    def _walk_inwards(self) -> None:
        """From no mask to the narrowest, or to the first that does not flip."""
        cells, descended = self._cells, self._cells.unmasked.clone()
        going = torch.ones_like(descended, dtype=torch.bool)
        for each, distinct in zip(cells.grid.T.flip(0), cells.distinct.T.flip(0), strict=True):
            asked = going & distinct
            # Only among many elements is the margin linear enough for this to be worth its passes.
            if self._problem.norm == 2 and self._problem.large_image:
                cells.stretch(each[asked], descended[asked])
                asked &= cells.epsilon[each].isinf()
            going[asked] = self._take(each[asked], descended[asked], retry=False)[each[asked]]
            descended = each.where(asked, descended)

    def _walk(self, news: Tensor) -> None:
        """Hands each new witness to the neighbours that it did not come from, for as long as they gain."""
        came_from = torch.full_like(news, -1, dtype=torch.int64)
        while (onward := news[self._givers] & (self._takers != came_from[self._givers])).any():
            givers, takers = self._givers[onward], self._takers[onward]
            news = self._take(takers, givers, retry=True)
            came_from = torch.full_like(came_from, -1).scatter_reduce_(0, takers, givers, "amax")

    def _take(self, takers: Tensor, givers: Tensor, *, retry: bool) -> Tensor:
        """One descent from each giver's witness. With `retry`, a cell with no flip goes on searching."""
        effort = (self._cells.epsilon[takers].isinf() & retry).long()
        salt = torch.full_like(takers, SALT)
        return self._cells.improve(self._solver, takers, effort, salt, givers) < 1 - _NEWS
