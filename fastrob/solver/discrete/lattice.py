"""Valid rows as one number per column, and the best flipping row found for each job.

A categorical column holds its category's place. Columns are coarse (categories, and integers with few steps),
which are searched value by value, or fine, which move along a slope or a ladder of steps.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrob.model.classifier import Variable
from fastrob.model.space import rows_of
from fastrob.solver.discrete.memory import Memory, hashes
from fastrob.solver.problem import Problem
from fastrob.solver.verification import CLEAR_SHARE

BLOCK_ELEMENTS = 2**22
# Of two rows that cost the same, the one with fewer and smaller changes wins.
_TIE_BREAK = 1e-9
# Stands in for an infinite bound, in units of scale.
_FAR = 1e6
_FEW_LANDMARKS, _MOST_LANDMARKS = 16, 1024


class Lattice:
    """The layout of C columns, and the M moves that set one coarse column."""

    def __init__(self, columns: Sequence[Variable], device: torch.device) -> None:
        def tensor(values: Sequence[float], dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        widths = tensor([column.width for column in columns])
        self.first = widths.cumsum(0) - widths
        self.column_of = torch.repeat_interleave(widths)
        self.categorical = tensor([one.categorical for one in columns], torch.bool)
        self.whole = tensor([one.whole for one in columns], torch.bool)
        self.coarse = tensor([one.moves is not None for one in columns], torch.bool)
        self.unit = tensor([one.unit for one in columns], torch.float64)
        self.place = torch.arange(len(self.column_of), device=device) - self.first[self.column_of]
        self.is_flag = (self.place > 0) & ~self.categorical[self.column_of]
        moves = [(at, value) for at, column in enumerate(columns) for value in column.moves or ()]
        self.move_column, self.move_value = tensor(moves).view(-1, 2).T  # type: ignore[arg-type]
        self.every = torch.arange(len(columns), device=device)
        self.fine = self.every[~self.coarse]
        self.choices = tensor([len(one.moves or ()) for one in columns])
        self.blind = any(one.blind for one in columns)
        landmarks = _thinned([one.landmarks if one.moves is None else () for one in columns])
        self.landmark_column = torch.repeat_interleave(tensor([len(one) for one in landmarks]))
        self.landmark_value = tensor([value for one in landmarks for value in one], torch.float64)

    def values(self, points: Tensor) -> Tensor:
        """(k, n) to (k, C). A category that is split between elements goes to the largest."""
        ids, size = self.column_of.expand_as(points), (len(points), len(self.first))
        top = points.new_full(size, -math.inf).scatter_reduce_(1, ids, points, "amax")
        places = self.place.to(points).where(points == top[:, self.column_of], 0)
        return (
            points.new_zeros(size)
            .scatter_reduce_(1, ids, places, "amax")
            .where(self.categorical, points[:, self.first])
        )

    def steps(self, values: Tensor, origin: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """Each column's part in the norm."""
        moved = (values - origin).abs()
        return moved.sign().where(self.categorical[columns], moved) / self.unit[columns]

    def linear(self, slope: Tensor, values: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """Each column's term in `slope @ point`, for slope (..., n) and values (..., columns)."""
        categorical = self.categorical[columns]
        return slope.gather(-1, self.first[columns] + values.where(categorical, 0).long()) * values.where(
            ~categorical, 1
        )


class Moves(NamedTuple):
    """m moves, each of which gives one column of one row a new value."""

    at: Tensor  # the row
    column: Tensor
    value: Tensor

    def picked(self, places: Tensor) -> "Moves":
        return Moves(self.at[places], self.column[places], self.value[places])

    def applied(self, rows: Tensor) -> Tensor:
        return rows[self.at].scatter_(1, self.column[:, None], self.value[:, None])


class Incumbents:
    """J jobs. In the methods, `jobs` (k,) says which of them each of the rows `values` (k, C) is for."""

    def __init__(self, problem: Problem, lattice: Lattice, source: Tensor, masks: Tensor) -> None:
        space = problem.space
        self.problem, self.lattice, self.source = problem, lattice, source
        self._x = space.x[source].double()
        self.origin = lattice.values(self._x)
        free = masks & space.counted[source]
        reach = _FAR * lattice.unit
        lower, upper = (
            rows_of(side, source)[:, lattice.first].double() for side in (space.lower, space.upper)
        )
        lower = lower.maximum((self.origin - reach).floor()).where(~lattice.categorical, 0)
        last = (lattice.choices - 1).maximum(self.origin)
        upper = upper.minimum((self.origin + reach).ceil()).where(~lattice.categorical, last)
        self.lower, self.upper = lower.where(free, self.origin), upper.where(free, self.origin)
        self.free = self.lower < self.upper
        self.best, self.rival = self.origin.clone(), torch.zeros_like(source)
        self.least = torch.full_like(self.origin[:, 0], math.inf)
        self.gradients = torch.zeros_like(source)

    def afresh(self, jobs: Tensor) -> Self:
        """These jobs, which may repeat, with nothing found."""
        other = copy.copy(self)
        vars(other).update({name: one[jobs] for name, one in vars(self).items() if isinstance(one, Tensor)})
        other.best, other.least = other.origin.clone(), torch.full_like(other.least, math.inf)
        return other

    def once(self, jobs: Tensor, search: Callable[[], None]) -> None:
        """Runs a `search` of these jobs, unless the journal has what it found."""
        fields = self.best, self.rival, self.least, self.gradients

        def found() -> list[Tensor]:
            search()
            return [field[jobs] for field in fields]

        for field, values in zip(fields, self.problem.journal.once(found), strict=True):
            field[jobs] = values

    def points(self, jobs: Tensor, values: Tensor) -> Tensor:
        lattice = self.lattice
        elements = lattice.first + values.where(lattice.categorical, 0).long()
        points = (self._x[jobs] * lattice.is_flag).scatter_(
            1, elements, values.where(~lattice.categorical, 1)
        )
        return points.to(self.problem.space.x.dtype)

    def price(self, jobs: Tensor, values: Tensor) -> Tensor:
        """(k,) the norm of the change, with ties broken."""
        steps = self.lattice.steps(values, self.origin[jobs])
        price: Tensor = torch.linalg.vector_norm(steps, self.problem.norm, dim=1) + _TIE_BREAK * steps.sum(1)
        return price

    def stretched(self, jobs: Tensor, rows: Tensor, stretch: Tensor | float, lift: Tensor | float) -> Tensor:
        """Valid rows with the fine changes times `stretch`. Integers round away from x if `lift` nears 1."""
        origin = self.origin[jobs]
        size = (rows - origin).abs() * stretch
        size = (size + lift).floor().where(self.lattice.whole, size)
        moved = (origin + (rows - origin).sign() * size).clamp(self.lower[jobs], self.upper[jobs])
        return rows.where(self.lattice.coarse, moved)

    def logits(self, jobs: Tensor, values: Tensor) -> Tensor:
        if not self.lattice.blind:
            return self._computed(jobs, values)
        keys = self._key(jobs) + hashes(values, self.lattice.every).sum(1)
        return self._remembered(keys, jobs, values.__getitem__)

    def decisive(self, jobs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A margin that is negative after a clear flip, and its rival."""
        source = self.source[jobs]
        margin, rival = self.problem.goal.decisive(logits, source)
        return (margin + CLEAR_SHARE * self.problem.clearance[source]).double().nan_to_num(math.inf), rival

    def needs(self, jobs: Tensor, rival: Tensor, logits: Tensor) -> Tensor:
        """How far the margin against `rival` (k,) must fall; or the largest, where every one must."""
        problem, source = self.problem, self.source[jobs]
        margins = problem.goal.margins(logits, source)
        margin = margins.amax(1) if problem.goal.needs_all else margins.gather(1, rival[:, None])[:, 0]
        return (margin + problem.clearance[source]).double().nan_to_num(math.inf, math.inf)

    def flips(self, jobs: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each row flips, and its rival."""
        margin, rival = self.decisive(jobs, self.logits(jobs, values))
        return margin < 0, rival

    def logits_after(self, jobs: Tensor, rows: Tensor, moves: Moves) -> Tensor:
        """(m, classes) for `moves` from `rows` (k, C)."""
        at, column, value = moves
        own = hashes(rows, self.lattice.every)
        keys = (self._key(jobs)[:, None] + own.sum(1, keepdim=True) - own)[at, column] + hashes(value, column)
        return self._remembered(keys, jobs[at], lambda some: moves.picked(some).applied(rows))

    def try_moves(self, jobs: Tensor, rows: Tensor, moves: Moves) -> tuple[Tensor, Tensor]:
        """Offers the rows after `moves`, and returns their logits and prices."""
        at, column, value = moves
        owners, own = jobs[at], self.lattice.steps(rows, self.origin[jobs])
        logits = self.logits_after(jobs, rows, moves)
        steps = self.lattice.steps(value, self.origin[owners, column], column)
        price = _replaced(own, self.problem.norm, at, own[at, column], steps)
        flipped = price.where(self.decisive(owners, logits)[0] < 0, math.inf)
        cheapest = least_by(owners, flipped, len(self.least))
        cheapest = cheapest[cheapest >= 0]
        self.offer(owners[cheapest], moves.picked(cheapest).applied(rows))
        return logits, price

    def offer(self, jobs: Tensor, values: Tensor) -> Tensor:
        """Keeps each job's cheapest valid row that flips. Returns the jobs that gained."""
        price = self.price(jobs, values)
        cheaper = (price < self.least[jobs]).nonzero()[:, 0]
        if len(cheaper) == 0:
            return cheaper
        flipped, rival = self.flips(jobs[cheaper], values[cheaper])
        winner = least_by(jobs[cheaper], price[cheaper].where(flipped, math.inf), len(self.least))
        gained = (winner >= 0).nonzero()[:, 0]
        rows = cheaper[winner[gained]]
        self.least[gained], self.best[gained], self.rival[gained] = (
            price[rows],
            values[rows],
            rival[winner[gained]],
        )
        return gained

    def linearise(self, jobs: Tensor, values: Tensor, rival: Tensor) -> tuple[Tensor, Tensor]:
        """How far the margin against `rival` (k,) must still fall, and its gradient (k, n).

        Where every margin must fall, the rival is whichever has furthest to go.
        """
        problem, goal, source = self.problem, self.problem.goal, self.source[jobs]
        points = self.points(jobs, values)
        if goal.needs_all and goal.margin_count > 2:
            rival = goal.decisive(problem.logits(points, source), source)[1]
        weights = goal.logit_weights(one_hot(rival, goal.margin_count).to(points), source)
        logits, slope = problem.gradient(points, source, weights)
        self.gradients.index_add_(0, jobs, torch.ones_like(jobs))
        return self.needs(jobs, rival, logits), slope.double().nan_to_num(0, 0, 0)

    def _computed(self, jobs: Tensor, values: Tensor) -> Tensor:
        return self.problem.logits(self.points(jobs, values), self.source[jobs])

    def _key(self, jobs: Tensor) -> Tensor:
        """The input's part in the key of a row."""
        return hashes(self.source[jobs].double(), -torch.ones_like(jobs))

    def _remembered(self, keys: Tensor, jobs: Tensor, rows: Callable[[Tensor], Tensor]) -> Tensor:
        def compute(places: Tensor) -> Tensor:
            parts = places.split(max(1, BLOCK_ELEMENTS // len(self.lattice.place)))
            return torch.cat([self._computed(jobs[some], rows(some)) for some in parts])

        if Memory not in self.problem.memory:
            self.problem.memory[Memory] = Memory(self.problem.clean)
        memory: Memory = self.problem.memory[Memory]
        return memory.logits(keys, compute)


def _thinned(landmarks: Sequence[Sequence[float]]) -> list[Sequence[float]]:
    """An equal share of the most for each column that has any, but always a few."""
    share = max(_FEW_LANDMARKS, _MOST_LANDMARKS // max(1, sum(map(bool, landmarks))))
    return [one[:: math.ceil(len(one) / share) or 1] for one in landmarks]


def least_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """(count,) the place of each group's first least value, or -1 if it has no finite one."""
    least = values.new_full((count,), torch.finfo(values.dtype).max).scatter_reduce_(
        0, groups, values, "amin"
    )
    places = (values == least[groups]).nonzero()[:, 0]
    return groups.new_full((count,), -1).scatter_reduce_(
        0, groups[places], places, "amin", include_self=False
    )


def _replaced(steps: Tensor, norm: float, at: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """The price of the rows `at` of `steps` (k, C), with the step `new` in place of one that is `old`."""
    if norm == math.inf:
        first, second = torch.nn.functional.pad(steps, (0, 1)).topk(2).values[at].unbind(-1)
        size = new.maximum(first.where(old < first, second))
    else:
        size = ((steps**norm).sum(1)[at] - old**norm).clamp(min=0).add(new**norm) ** (1 / norm)
    return size + _TIE_BREAK * (steps.sum(1)[at] - old + new)
