"""Sets of features to hold fixed, sized by attacks alone. Each is the first so many of its input's order."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrob.proofs.lower import starts_at
from fastrob.solver import Jobs, Problem, Search, Status, solver_for

# In a set of up to this many features, each is tried for whether the others can do without it.
_MOST_TRIMMED = 16
# Sizes are chosen where an attack failed, which favours its misses. So an unproved set meets a harder one.
_FINAL_EFFORT = 4
_FIRST_EFFORT = 0.25


class Sets:
    """For B inputs. Every attack starts from the last flip that was found for its input."""

    def __init__(self, problem: Problem, radius: float, places: Tensor) -> None:
        """`places` (B, F) count from 0, with the features that cannot change last."""
        self._problem, self._radius, self._places = problem, radius, places.clone()
        self._solver = cache(lambda effort: solver_for(problem, Search(effort), graded=False))
        self._sizes = torch.zeros_like(problem.space.everyone)
        self._flips = torch.zeros_like(problem.space.x)  # moves, in units of scale

    @property
    def held(self) -> Tensor:
        """(B, F)"""
        return (self._places < self._sizes[:, None]) & self._problem.space.counted

    def free(self, row: int) -> Tensor:
        """(F,)"""
        return (self._places[row] >= self._sizes[row]) & self._problem.space.counted[row]

    def propose(self) -> None:
        """A weak attack finds too few flips, and so a size that a stronger one need only add to."""
        space = self._problem.space
        self.grow(space.everyone, space.features, _FIRST_EFFORT)
        self.grow(space.everyone)
        self._trim(space.everyone)

    def grow(self, rows: Tensor, stride: int = 1, effort: float = 1) -> None:
        """Gives each the least size, from its present one, at which no flip is found.

        Sizes are tried at doubling strides until one holds, and are then bisected.
        """
        too_few, enough = self._sizes[rows] - 1, self._problem.space.counted[rows].sum(1)
        while len(some := (enough - too_few > 1).nonzero()[:, 0]):
            sizes = (too_few + stride).minimum((too_few + enough) // 2)[some]
            flipped = self._flipped(rows[some], sizes, effort)
            too_few[some[flipped]], enough[some[~flipped]] = sizes[flipped], sizes[~flipped]
            stride *= 2
        self._sizes[rows] = enough

    def refute(self, row: int, move: Tensor) -> None:
        """Takes a flip (n,) that got past the set. The order missed it, so what it needs most comes next."""
        problem, space, goal = self._problem, self._problem.space, self._problem.goal
        source, change = space.everyone[row : row + 1], move[None] * space.scale
        blend = one_hot(starts_at(problem, move[None], source).rival.clamp(min=0), goal.margin_count)
        weights = goal.logit_weights(blend.to(move.dtype), source)
        _, slope = problem.gradient(space.x[source] + change, source, weights)
        needs = space.pool(-slope * change, source)[0].relu()

        order, size = self._places[row].argsort(), int(self._sizes[row])
        order[size:] = order[size:][needs[order[size:]].argsort(descending=True, stable=True)]
        self._places[row], self._flips[row], self._sizes[row] = order.argsort(), move, size + 1

    def _trim(self, rows: Tensor) -> None:
        """Frees one feature after another from each small set, while no flip is found."""
        while len(rows := rows[(self._sizes[rows] > 1) & (self._sizes[rows] <= _MOST_TRIMMED)]):
            places = torch.arange(_MOST_TRIMMED, device=rows.device)
            owner, place = (places < self._sizes[rows, None]).nonzero().T
            source = rows[owner]
            free = (self._places[source] >= self._sizes[source, None]) | (
                self._places[source] == place[:, None]
            )
            epsilon = self._flips.new_zeros(len(rows), _MOST_TRIMMED)
            epsilon[owner, place] = self._attack(source, free, 1)[0]
            farthest, place = epsilon.max(1)
            spare = self._is_safe(farthest)
            rows = rows[spare]
            self._sizes[rows] -= 1
            for row, freed in zip(rows.tolist(), place[spare].tolist(), strict=True):
                self._swap(row, freed, int(self._sizes[row]))

    def harden(self, rows: Tensor) -> None:
        """Grows each set until a hard search, begun afresh, finds no flip either."""
        while len(rows := rows[self._sizes[rows] < self._problem.space.counted[rows].sum(1)]):
            self._flips[rows] = 0
            rows = rows[self._flipped(rows, self._sizes[rows], _FINAL_EFFORT)]
            self._sizes[rows] += 1
            self.grow(rows)

    def _flipped(self, rows: Tensor, sizes: Tensor, effort: float) -> Tensor:
        epsilon, moves = self._attack(rows, self._places[rows] >= sizes[:, None], effort)
        flipped = ~self._is_safe(epsilon)
        self._flips[rows[flipped]] = moves[flipped]
        return flipped

    def _is_safe(self, epsilon: Tensor) -> Tensor:
        return (epsilon > self._radius) | epsilon.isinf()

    def _attack(self, source: Tensor, free: Tensor, effort: float) -> tuple[Tensor, Tensor]:
        """(k,) epsilon, which is 0 where the model was too unsteady to tell, and (k, n) the moves."""
        problem, space = self._problem, self._problem.space
        starts = starts_at(problem, self._flips[source], source)
        epsilon, moves = space.x.new_zeros(len(source)), torch.zeros_like(space.x[source])
        for solved in self._solver(effort).solve(Jobs(source, free.__getitem__), starts):
            unsteady = (solved.status == Status.UNVERIFIED) | (solved.status == Status.NONFINITE)
            epsilon[solved.ids] = solved.epsilon.where(~unsteady, 0)
            moves[solved.ids] = (solved.witness - space.x[source[solved.ids]]) / space.scale
        return epsilon, moves

    def _swap(self, row: int, one: int, other: int) -> None:
        places = self._places[row]
        self._places[row] = places.where(places != one, other).where(places != other, one)
