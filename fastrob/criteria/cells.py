"""The best witness so far for every ranking, input and grid point of a block."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fastrob.criteria.nearest import Nearest
from fastrob.solver import Jobs, Problem, Solved, Solver, Starts
from fastrob.solver.stretching import stretch

# Keeps the cosine of a perturbation in tiny units from being damped.
_TINY = 1e-30


class Cells:
    """A cell is one ranking of one input at one grid point. The last cells are the inputs with no mask.

    Attributes:
        grid: (curves, G) the cells of each ranking and input, from the narrowest mask to the widest.
        distinct: (curves, G) False where a short input repeats the mask before.
        place: (curves, G) among the distinct masks.
        features: (curves, 1) that are ranked.
        share: (curves, G) of the features that are free.
        unmasked: (curves,) the cell of each curve's input with no mask.
    """

    def __init__(
        self, problem: Problem, owners: Tensor, ranks: Tensor, counts: Tensor, frees_top: bool
    ) -> None:
        self._problem, self._ranks, self._counts, self._frees_top = problem, ranks, counts, frees_top
        (methods, inputs, features), points = ranks.shape, counts.shape[1]
        cells, local = (
            torch.arange(size, device=counts.device) for size in (methods * counts.numel(), inputs)
        )
        self._curve = torch.cat([cells // points, local])
        self._count = torch.cat(
            [counts.flatten().repeat(methods), torch.full_like(local, features * frees_top)]
        )
        self._source = owners[self._curve % inputs]
        self.witness = problem.space.x[self._source]
        self._rival, self._gradients = torch.full_like(self._curve, -1), torch.zeros_like(self._curve)
        self.epsilon = self.witness.new_full(self._curve.shape, math.inf)

        self.grid = cells.view(-1, points) if frees_top else cells.view(-1, points).flip(1)
        self.unmasked, count = len(cells) + local.repeat(methods), self._count[self.grid]
        self.distinct = count.diff(dim=1, prepend=count[:, :1] - 1) != 0
        self.place = self.distinct.cumsum(1) - 1
        self.features = problem.space.counted[owners].sum(1, keepdim=True).repeat(methods, 1)
        self.share = count / self.features if frees_top else 1 - count / self.features

    def know(self, nearest: Nearest) -> None:
        """Fills the cells with no mask."""
        cells, owners = self.unmasked, self._source[self.unmasked]
        self.epsilon[cells], self.witness[cells] = nearest.epsilon[owners], nearest.witness[owners]
        self._rival[cells] = nearest.rival[owners]

    def improve(
        self, solver: Solver, cells: Tensor, effort: Tensor, salt: Tensor, givers: Tensor | None = None
    ) -> Tensor:
        """Solves `cells`, from the witnesses of `givers` or afresh.

        Returns each cell's least epsilon of this call over its least before, or NaN if it has neither.
        """
        jobs = Jobs(self._source[cells], lambda ids: self._masks(cells[ids]), salt, effort)
        starts = None if givers is None else Starts(self._rival[givers], self._delta(givers).__getitem__)
        return self._keep(cells, solver.solve(jobs, starts))

    def search_each(self, solver: Solver) -> None:
        """Gives every mask one plain search."""
        each = self.grid[self.distinct]
        self.improve(solver, each, torch.ones_like(each), torch.zeros_like(each))

    def stretch(self, cells: Tensor, givers: Tensor) -> None:
        """Solves those `cells` whose optimum is plainly that of their wider `givers`, stretched."""
        solved = stretch(self._problem, self._source[cells], self._delta(givers), self._masks(cells))
        self._keep(cells, [solved])

    def _keep(self, cells: Tensor, answers: Iterable[Solved]) -> Tensor:
        before, found = self.epsilon, torch.full_like(self.epsilon, math.inf)
        for solved in answers:
            done = cells[solved.ids]
            self._gradients.index_add_(0, done, solved.gradients)
            self.epsilon = before.minimum(found.scatter_reduce_(0, done, solved.epsilon, "amin"))
            # A cell can finish twice in one batch; of equally good answers the last is kept, whole.
            best = (solved.epsilon == self.epsilon[done]).nonzero()[:, 0]
            winner = torch.full_like(self._rival, -1).scatter_reduce_(0, done[best], best, "amax")
            rows = winner[winner >= 0]
            self.witness[done[rows]], self._rival[done[rows]] = solved.witness[rows], solved.rival[rows]
        return found / before

    def likeness(self) -> Tensor:
        """(curves, G) the cosine of each mask's witness with what it allows of the unmasked one."""
        unmasked, cosines = self._delta(self.unmasked), []
        for each in self.grid.T:
            allowed = self._problem.space.elements(self._masks(each), self._source[each])
            cosines.append(cosine_similarity(self._delta(each), unmasked * allowed, eps=_TINY))
        return torch.stack(cosines, 1)

    def _masks(self, cells: Tensor) -> Tensor:
        return (self._ranks.flatten(0, 1)[self._curve[cells]] < self._count[cells, None]) == self._frees_top

    def _delta(self, cells: Tensor) -> Tensor:
        space = self._problem.space
        return (self.witness[cells] - space.x[self._source[cells]]) / space.scale

    def gradients(self) -> Tensor:
        """(M, B)"""
        return self._gradients[self.grid].sum(1).view(self._ranks.shape[:2])

    def least(self, apart: bool) -> tuple[Tensor, Tensor]:
        """(M, B, G) each cell's least epsilon over the witnesses that its mask allows, and the cell that has
        that witness. They are those of all rankings, or if judged `apart` of its own."""
        space, (methods, inputs, features) = self._problem.space, self._ranks.shape
        source, witness, epsilon = (one[:-inputs] for one in (self._source, self.witness, self.epsilon))
        moved = space.changed(witness, source)
        moved, epsilon = moved.view(methods, inputs, -1, features), epsilon.view(methods, inputs, -1, 1)
        least = []
        givers = torch.eye(methods, dtype=torch.bool, device=moved.device) | (not apart)
        for ranks, gives in zip(self._ranks.int()[:, :, None], givers[..., None, None, None], strict=True):
            if self._frees_top:
                allowed = ranks.where(moved, -1).amax(3, keepdim=True) < self._counts[:, None]
            else:
                allowed = ranks.where(moved, features).amin(3, keepdim=True) >= self._counts[:, None]
            least.append(epsilon.where(allowed & gives, math.inf).transpose(0, 1).flatten(1, 2))
        values, places = torch.stack(least).min(2)
        own = torch.arange(values.numel(), device=values.device).view_as(values)
        found = own.transpose(0, 1).flatten(1).expand(methods, -1, -1).gather(2, places)
        return values, found.where(values.isfinite(), own)
