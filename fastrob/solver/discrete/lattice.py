"""Valid rows as one number per column, and the best flipping row found for each job.

A categorical column holds its category's place. Columns are coarse (categories, and integers with few steps),
which are searched value by value, or fine, which the continuous solver moves.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrob.model.classifier import Variable
from fastrob.model.space import rows_of
from fastrob.solver.problem import Problem

# Of two rows that cost the same, the one with fewer and smaller changes wins.
_TIE_BREAK = 1e-9
# Stands in for an infinite bound, in units of scale.
_FAR = 1e6
# Between what the solver demands and what verification does, as a share of the clearance.
_CLEAR = 0.75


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
        upper = upper.minimum((self.origin + reach).ceil()).where(~lattice.categorical, len(lattice.place))
        self.lower, self.upper = lower.where(free, self.origin), upper.where(free, self.origin)
        self.free = self.lower < self.upper
        self.best, self.rival = self.origin.clone(), torch.zeros_like(source)
        self.least = torch.full_like(self.origin[:, 0], math.inf)
        self.gradients = torch.zeros_like(source)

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

    def flips(self, jobs: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each row flips, and its rival."""
        problem, source = self.problem, self.source[jobs]
        margin, rival = problem.goal.decisive(problem.logits(self.points(jobs, values), source), source)
        return margin < -_CLEAR * problem.clearance[source], rival

    def offer(self, jobs: Tensor, values: Tensor) -> Tensor:
        """Keeps each job's cheapest valid row that flips. Returns the jobs that gained."""
        price = self.price(jobs, values)
        cheaper = (price < self.least[jobs]).nonzero()[:, 0]
        if len(cheaper) == 0:
            return cheaper
        flipped, rival = self.flips(jobs[cheaper], values[cheaper])
        rows, rival = cheaper[flipped], rival[flipped]
        self.least.scatter_reduce_(0, jobs[rows], price[rows], "amin")
        best = (price[rows] == self.least[jobs[rows]]).nonzero()[:, 0]
        winner = torch.full_like(self.source, -1).scatter_reduce_(0, jobs[rows[best]], best, "amax")
        gained = (winner >= 0).nonzero()[:, 0]
        self.best[gained], self.rival[gained] = values[rows[winner[gained]]], rival[winner[gained]]
        return gained

    def linearise(self, jobs: Tensor, values: Tensor, rival: Tensor) -> tuple[Tensor, Tensor]:
        """How far the margin against `rival` (k,) must still fall, and its gradient (k, n).

        Where every margin must fall, the rival is whichever has furthest to go.
        """
        problem, goal, source = self.problem, self.problem.goal, self.source[jobs]
        points = self.points(jobs, values)
        if goal.needs_all and goal.classes > 2:
            rival = goal.decisive(problem.logits(points, source), source)[1]
        weights = goal.logit_weights(one_hot(rival, goal.classes).to(points), source)
        logits, slope = problem.gradient(points, source, weights)
        self.gradients.index_add_(0, jobs, torch.ones_like(jobs))
        need = goal.margins(logits, source).gather(1, rival[:, None])[:, 0] + problem.clearance[source]
        return need.double().nan_to_num(math.inf, math.inf), slope.double().nan_to_num(0, 0, 0)
