"""How far each column on its own lowers the margin of x."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fastrob.solver.discrete.lattice import Incumbents, Lattice, Moves
from fastrob.solver.discrete.moves import single_moves
from fastrob.solver.discrete.scattering import random_rows
from fastrob.solver.problem import Problem

# A column with no effect at x is also tried in this many random rows.
_OTHER_ROWS = 4


@dataclass(frozen=True, eq=False)
class Falls:
    """For B inputs, C columns and m moves from x."""

    matters: Tensor  # (B, C) whether any move was seen to change the logits
    moves: Moves
    cost: Tensor  # (m,)
    share: Tensor  # (m,) of the margin, from 0 to 1. A move that just flips has a half

    @classmethod
    def measured(cls, problem: Problem, owners: Tensor) -> Self:
        lattice = Lattice(problem.classifier.variables or (), problem.space.device)
        known = Incumbents(problem, lattice, owners, problem.space.counted[owners])
        jobs, matters = torch.arange(len(owners), device=owners.device), torch.zeros_like(known.free)

        def tried(rows: Tensor, moves: Moves) -> Tensor:
            logits = known.logits_after(jobs, rows, moves)
            change = (logits - known.logits(jobs, rows)[moves.at]).abs()
            felt = moves.picked((change > problem.clearance[owners[moves.at], None] / 2).any(1))
            matters[felt.at, felt.column] = True
            return logits

        moves, cost = single_moves(known, jobs, known.origin)
        before = problem.goal.margins(problem.clean[owners], owners)[moves.at]
        after = problem.goal.margins(tried(known.origin, moves), owners[moves.at])
        if problem.goal.needs_all:
            before, after = before.amax(1, keepdim=True), after.amax(1, keepdim=True)
        fall = ((before - after) / before).nan_to_num(0).amax(1).clamp(min=0).double()
        for rows in random_rows(known, jobs, _OTHER_ROWS, problem.seed).unbind(1):
            others, _ = single_moves(known, jobs, rows)
            tried(rows, others.picked(~matters[others.at, others.column]))
        return cls(matters, moves, cost, fall / (1 + fall))

    def within(self, radius: Tensor) -> Tensor:
        """(B, C) each column's largest share. A move beyond `radius` (B,) counts in proportion."""
        at, column, _ = self.moves
        shares, largest = (
            self.share * (radius[at] / self.cost).clamp(max=1),
            self.share.new_zeros(self.matters.shape),
        )
        largest.view(-1).scatter_reduce_(0, at * largest.shape[1] + column, shares, "amax")
        return largest
