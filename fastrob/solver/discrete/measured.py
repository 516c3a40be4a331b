"""A beam search without gradients: it measures every move of one column, and tries their best sums."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrob.solver.discrete.lattice import Incumbents, Moves, least_by
from fastrob.solver.discrete.memory import hashes
from fastrob.solver.discrete.moves import combined, single_moves
from fastrob.solver.discrete.retracting import retract

# Each row of the beam weighs cost against margin by the next of these.
_THRIFT = (0.5, 1.0, 0.15, 2.0)
# Every depth costs up to four passes of the model, however few lanes are left.
_QUICK_DEPTH, _MOST_DEPTH = 3, 8
# A depth counts as a gain if it takes this share off the best flip or, while there is none, off x's margin.
_NEWS = 0.03
# x meets every landmark, and a later row one in this many.
_LANDMARK_STRIDE = 8
_GOLDEN = 0.618


@dataclass(frozen=True, eq=False)
class _Tried:
    """Rows that were tried, each as a move from one of `rows`. A combination is a row and an idle move."""

    rows: Tensor
    moves: Moves
    lane: Tensor
    need: Tensor  # how far the margin must still fall, as a share of x's
    price: Tensor
    pattern: (
        Tensor  # a key of the coarse values and the directions of the others, which tells rows of a new kind
    )


class MeasuredBeam:
    """A lane is a job and a rival. Its rows are the most promising of the last depth, and any new best flip.

    Turn 0 is quick, and keeps to values that the jobs of an input share. Others try new ones at every depth.
    """

    def __init__(self, known: Incumbents, jobs: Tensor, rival: Tensor, turn: int) -> None:
        self._known, self._jobs, self._rival, self._turn = known, jobs, rival, turn
        self._first = known.needs(jobs, rival, known.logits(jobs, known.origin[jobs]))
        self._seen = self._patterns(jobs, known.origin[jobs]).sum(1, keepdim=True)

    def search(self, width: int) -> None:
        known, jobs = self._known, self._jobs
        lane, rows, expanded = (
            torch.arange(len(jobs), device=jobs.device),
            known.origin[jobs],
            known.origin[jobs],
        )
        stale, nearest = torch.zeros_like(jobs), torch.ones_like(self._first)
        going, patience = torch.ones_like(jobs, dtype=torch.bool), 2 if self._turn else 1
        for depth in range(_MOST_DEPTH if self._turn else _QUICK_DEPTH):
            before, best = known.least[jobs], known.best[jobs]
            bettered = (going & (best != expanded).any(1)).nonzero()[:, 0]
            lane, rows, expanded = torch.cat([lane, bettered]), torch.cat([rows, best[bettered]]), best
            if len(lane) == 0:
                return
            tried = self._try(lane, rows, depth)
            if self._turn:
                retract(known, jobs[known.least[jobs] < before].unique(), _NEWS, rounds=1)

            least, lowest = known.least[jobs], nearest.scatter_reduce(0, tried.lane, tried.need, "amin")
            gained = torch.where(least.isinf(), lowest < nearest - _NEWS, least < before * (1 - _NEWS))
            stale, nearest = (stale + 1) * ~gained, lowest
            going &= stale < patience
            lane, rows = self._choose(tried, going, width)

    def _try(self, lane: Tensor, rows: Tensor, depth: int) -> _Tried:
        """The moves from `rows` (k, C), and then their combinations. Every flip among them is offered."""
        known, jobs = self._known, self._jobs[lane]
        phase = (self._turn * _MOST_DEPTH + depth) * _GOLDEN % 1
        landmarks = slice(depth % _LANDMARK_STRIDE, None, _LANDMARK_STRIDE if depth else 1)
        moves, cost = single_moves(known, jobs, rows, *((phase, landmarks) if self._turn else ()))
        logits, price = known.try_moves(jobs, rows, moves)
        need, here = self._needs(lane[moves.at], logits), self._needs(lane, known.logits(jobs, rows))
        change = (need - here[moves.at]).nan_to_num(math.inf, math.inf, math.inf)
        sums = combined(known, jobs, rows, here, moves, cost, change)

        summed, sums = lane.repeat_interleave(sums.shape[1]), sums.flatten(0, 1)
        owners, places = self._jobs[summed], torch.arange(len(sums), device=lane.device)
        need = torch.cat([need, self._needs(summed, known.logits(owners, sums))])
        known.offer(owners, sums)

        own, (at, column, value) = self._patterns(jobs, rows), moves
        pattern = (own.sum(1, keepdim=True) - own)[at, column] + self._patterns(jobs[at], value, column)
        idle = Moves(len(rows) + places, torch.zeros_like(places), sums[:, 0])
        return _Tried(
            torch.cat([rows, sums]),
            Moves(*map(torch.cat, zip(moves, idle, strict=True))),
            torch.cat([lane[at], summed]),
            need,
            torch.cat([price, known.price(owners, sums)]),
            torch.cat([pattern, self._patterns(owners, sums).sum(1)]),
        )

    def _choose(self, tried: _Tried, going: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The lanes and rows of the next depth: cheaper than the best flip, and each of a new kind."""
        share = tried.price / self._known.least[self._jobs[tried.lane]]
        open_ = (going[tried.lane] & (share < 1)).nonzero()[:, 0]
        lane, need, pattern = tried.lane[open_], tried.need[open_], tried.pattern[open_]
        spent = share[open_] ** (2 if self._known.problem.norm == 2 else 1)
        need, chosen = need.masked_fill((pattern[:, None] == self._seen[lane]).any(1), math.inf), []
        for place in range(width):
            best = least_by(lane, need + _THRIFT[place % len(_THRIFT)] * spent, len(going))
            best = best[best >= 0]
            seen = torch.zeros_like(self._jobs).index_put_((lane[best],), pattern[best])
            self._seen, need = (
                torch.cat([self._seen, seen[:, None]], 1),
                need.masked_fill(pattern == seen[lane], math.inf),
            )
            chosen.append(open_[best])
        places = torch.cat(chosen)
        return tried.lane[places], tried.moves.picked(places).applied(tried.rows)

    def _needs(self, lane: Tensor, logits: Tensor) -> Tensor:
        return self._known.needs(self._jobs[lane], self._rival[lane], logits) / self._first[lane]

    def _patterns(self, jobs: Tensor, values: Tensor, column: Tensor | None = None) -> Tensor:
        """A hash of each cell of rows `values` (k, C), or of `values` (k,) in these columns."""
        known = self._known
        origin = known.origin[jobs] if column is None else known.origin[jobs, column]
        column = known.lattice.every if column is None else column
        return hashes(values.where(known.lattice.coarse[column], (values - origin).sign()), column)
