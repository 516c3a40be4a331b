"""Hands witnesses along the nested masks of a curve. docs/solver.md says why fresh searches follow them."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrob.criteria.cells import Cells
from fastrob.criteria.nearest import SALT
from fastrob.criteria.waves import RETRIES, WAVES, Waves
from fastrob.solver import Problem, SolverSettings, solver_for

# A witness is handed on once it has gained this share.
_NEWS = 0.005
# Keeps the restarts of each wave and grid point apart from the others.
_SALT_STEP = 343


class Walk:
    def __init__(self, problem: Problem, cells: Cells, settings: SolverSettings) -> None:
        self._problem, self._cells, self._solver = problem, cells, solver_for(problem, settings)
        each, neighbours = cells.grid[cells.distinct], cells.place[cells.distinct][1:] > 0
        narrower, wider = each[:-1][neighbours], each[1:][neighbours]
        self._givers, self._takers = torch.cat([narrower, wider]), torch.cat([wider, narrower])

    def search(self, advance: Callable[[float], object]) -> None:
        if self._problem.classifier.variables is None:
            self._search_in_waves(advance)
        else:
            self._search_at_once()
            advance(len(self._cells.grid))

    def _search_in_waves(self, advance: Callable[[float], object]) -> None:
        self._walk_inwards()
        cells, waves = self._cells, Waves(self._problem, self._cells)
        for wave in range(WAVES):
            advance(len(cells.grid) / (WAVES + 1))
            effort = waves.efforts(wave)
            asked, turn = effort > 0, wave + WAVES * torch.arange(RETRIES, device=effort.device)
            salt = SALT + _SALT_STEP * (1 + turn + WAVES * RETRIES * cells.place[..., None])
            ratio = cells.improve(
                self._solver, cells.grid[..., None].expand_as(asked)[asked], effort[asked], salt[asked]
            )
            waves.learn(asked.any(2), ratio[cells.grid])
            self._walk(ratio < 1 - _NEWS, retry=True)
        advance(len(cells.grid) / (WAVES + 1))

    def _search_at_once(self) -> None:
        """A table's search is the same each time, and takes little longer for all masks than for one."""
        cells = self._cells
        cells.search_each(self._solver)
        unmasked = cells.unmasked[:, None].expand_as(cells.grid)[cells.distinct]
        self._givers = torch.cat([self._givers, unmasked])
        self._takers = torch.cat([self._takers, cells.grid[cells.distinct]])
        self._walk(cells.epsilon.isfinite(), retry=False)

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
