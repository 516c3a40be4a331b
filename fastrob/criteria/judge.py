"""The settings that all rankings are judged by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import one_of, refuse_inputs, whole_number
from fastrob.criteria.caps import failure_cap, mask_sizes
from fastrob.criteria.curve import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA, Curve, Settings
from fastrob.criteria.epsilons import epsilons
from fastrob.criteria.ranking import checked_fractions, counts_of, ranks_of
from fastrob.criteria.removal import OUTPUTS, Reference, removal_values
from fastrob.solver import Problem, Search, SolverSettings
from fastrob.solver.settings import checked_solver

DEFAULT_FRACTIONS = tuple(percent / 100 for percent in range(5, 50, 5))


@dataclass(frozen=True, eq=False)
class Judge:
    """`evaluate` describes the fields."""

    fractions: Any = DEFAULT_FRACTIONS
    solver: SolverSettings | None = None
    reference: Any = None
    draws: int = 4
    output: str = "logit"

    def __post_init__(self) -> None:
        checked_fractions(self.fractions)
        checked_solver(self.solver)
        whole_number("draws", self.draws, least=1, most=1000)
        one_of("output", self.output, OUTPUTS)

    def curves(self, problem: Problem, scores: Sequence[Tensor], criterion: str) -> list[Curve]:
        """For rankings by `scores`, each (B, F). They share one cap, and witnesses where masks allow."""
        space, grid, contrast = problem.space, checked_fractions(self.fractions), problem.goal.contrast
        problem.need_answerable()
        refuse_inputs(~space.counted.any(1), "is wholly frozen, so it has no features to rank")
        ranks = torch.stack([ranks_of(one, space.counted, problem.seed) for one in scores])
        counts = counts_of(grid, space.counted)
        asked = problem.seed, None, None if contrast is None else tuple(contrast.tolist())
        if one_of("criterion", criterion, HIGHER_IS_BETTER) in ROBUSTNESS_CRITERIA:
            solver = self.solver or Search()
            values, gradients = epsilons(problem, ranks, counts, criterion, solver)
            capped, largest = values.isinf(), mask_sizes(problem, counts, criterion).amax(1)
            cap = failure_cap(problem, space.everyone, largest).maximum(
                values.masked_fill(capped, 0).amax((0, 2))
            )
            values, settings = (
                values.minimum(cap[:, None]),
                Settings(*asked, norm=problem.norm, solver=solver),
            )
        else:
            removed = Reference(problem, self.reference, self.draws, problem.seed)
            values = torch.stack(
                [removal_values(problem, one, counts, criterion, removed, self.output) for one in ranks]
            )
            cap, capped, gradients = (
                None,
                torch.zeros_like(values, dtype=torch.bool),
                counts.new_zeros(values.shape[:2]),
            )
            settings = Settings(*asked, reference=removed.name, draws=removed.draws, output=self.output)
        return [
            Curve(criterion, grid, counts, values[i], capped[i], cap, gradients[i], settings)
            for i in range(len(ranks))
        ]
