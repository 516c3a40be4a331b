"""Necessity and sufficiency: epsilon along rankings, searched hard enough not to flatter any of them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastrob.progress import progress
from fastrob.solver import Jobs, Problem, Search, SolverSettings, Starts, solver_for

# Witnesses are held for one block of inputs at a time.
_BLOCK_ELEMENTS = 2**25
# A witness spreads one grid point a sweep; later sweeps start only from those that gained this share.
_SWEEPS = 4
_WORTH_SPREADING = 0.005
# Keeps the judge's noisy starts apart from an explainer's.
_SALT = 2**20


def epsilons(
    problem: Problem, ranks: Tensor, counts: Tensor, criterion: str, solver: SolverSettings
) -> tuple[Tensor, Tensor]:
    """For M rankings (M, B, F) and counts (B, G): epsilon (M, B, G), inf on failure, and gradients (M, B)."""
    methods, (inputs, points) = len(ranks), counts.shape
    epsilon = problem.space.x.new_empty(methods, inputs, points)
    gradients = counts.new_empty(methods, inputs)
    size = max(1, _BLOCK_ELEMENTS // (methods * points * problem.space.x.shape[1]))
    with progress(epsilon.numel(), criterion) as advance:
        for owners in problem.space.everyone.split(size)[:inputs]:
            block = _Block(problem, owners, ranks[:, owners], counts[owners], criterion == "necessity")
            block.search(solver, advance)
            epsilon[:, owners] = block.shared().view(methods, len(owners), points)
            gradients[:, owners] = block.gradients.view(methods, len(owners), points).sum(2)
    return epsilon, gradients


class _Block:
    """A cell is one ranking of one input at one grid point; cells are numbered in that order."""

    def __init__(
        self, problem: Problem, owners: Tensor, ranks: Tensor, counts: Tensor, frees_top: bool
    ) -> None:
        self._problem, self._ranks, self._counts, self._frees_top = problem, ranks, counts, frees_top
        self._points = counts.shape[1]
        cells = torch.arange(len(ranks) * counts.numel(), device=counts.device)
        self._curve, self._point = cells // self._points, cells % self._points
        self._local = self._curve % len(owners)
        self._source, self._count = owners[self._local], counts[self._local, self._point]
        # Short inputs repeat a count along the grid; `shared` hands the answer on.
        self._cells = cells[(self._point == 0) | (self._count != self._count.roll(1))]
        self._witness = problem.space.x[self._source]
        self._epsilon = self._witness.new_full((len(cells),), math.inf)
        self._rival = torch.full_like(cells, -1)
        self.gradients = torch.zeros_like(cells)

    def search(self, solver: SolverSettings, advance: Callable[[int], object]) -> None:
        cells = self._cells
        advance(len(self._epsilon) - len(cells))
        news = self._solve(cells, None, solver, advance)
        if not isinstance(solver, Search):
            return
        neighbours = self._curve[cells[:-1]] == self._curve[cells[1:]]
        before, after = cells[:-1][neighbours], cells[1:][neighbours]
        givers, takers = torch.cat([before, after]), torch.cat([after, before])
        for _ in range(min(_SWEEPS, math.ceil(solver.effort))):
            asked = news[givers]
            news = self._solve(takers[asked], givers[asked], solver, lambda count: None)

    def _solve(
        self, cells: Tensor, givers: Tensor | None, solver: SolverSettings, advance: Callable[[int], object]
    ) -> Tensor:
        """Solves cells, afresh or from the givers' witnesses. Returns a flag for each cell that gained."""
        ranks, before = self._ranks.flatten(0, 1), self._epsilon.clone()

        def masks(ids: Tensor) -> Tensor:
            return (ranks[self._curve[cells[ids]]] < self._count[cells[ids], None]) == self._frees_top

        jobs, space = Jobs(self._source[cells], masks, _SALT + self._point[cells]), self._problem.space
        if givers is None:
            answers = solver_for(self._problem, solver).solve(jobs)
        else:
            # Starts are read as jobs load, so they come from a copy that this sweep's answers cannot reach.
            delta = (self._witness - space.x[self._source]) / space.scale
            starts = Starts(self._rival[givers], lambda ids: delta[givers[ids]])
            answers = solver_for(self._problem, solver).refine(jobs, starts)
        for solved in answers:
            done = cells[solved.ids]
            self.gradients.index_add_(0, done, solved.gradients)
            self._epsilon.scatter_reduce_(0, done, solved.epsilon, "amin")
            # A cell can finish twice in one batch; of equally good answers the last is kept, whole.
            best = (solved.epsilon == self._epsilon[done]).nonzero()[:, 0]
            winner = torch.full_like(self._rival, -1).scatter_reduce_(0, done[best], best, "amax")
            rows = winner[winner >= 0]
            self._witness[done[rows]], self._rival[done[rows]] = solved.witness[rows], solved.rival[rows]
            advance(len(done))
        return self._epsilon < before * (1 - _WORTH_SPREADING)

    def shared(self) -> Tensor:
        """Each cell's least epsilon over the witnesses that its mask allows, from any ranking."""
        space = self._problem.space
        methods, inputs, features = self._ranks.shape
        moved = space.pool((self._witness != space.x[self._source]).float(), self._source, "amax") > 0
        moved = moved.view(methods, inputs, self._points, features)
        epsilon, counts = self._epsilon.view(methods, inputs, self._points, 1), self._counts[:, None]
        least = []
        for ranks in self._ranks.int()[:, :, None]:
            if self._frees_top:
                allowed = ranks.where(moved, -1).amax(3, keepdim=True) < counts
            else:
                allowed = ranks.where(moved, features).amin(3, keepdim=True) >= counts
            least.append(epsilon.where(allowed, math.inf).amin((0, 2)))
        return torch.stack(least)
