"""The settings that all rankings are judged by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import one_of, refuse_inputs, whole_number
from fastrob.criteria.caps import Caps, mask_sizes
from fastrob.criteria.curve import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA, Curve, Settings
from fastrob.criteria.epsilons import epsilons
from fastrob.criteria.ranking import checked_fractions, counts_of, ranks_of, tie_seeds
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

    def curves(
        self,
        problem: Problem,
        scores: Sequence[Tensor],
        criterion: str,
        *,
        witnesses: bool = False,
        apart: bool = False,
    ) -> list[Curve]:
        """For rankings by `scores`, each (B, F). They share witnesses where masks allow, unless they are
        judged `apart`: no curve then depends on its company."""
        space, grid, contrast = problem.space, checked_fractions(self.fractions), problem.goal.contrast
        problem.need_answerable()
        refuse_inputs(~space.counted.any(1), "is wholly frozen, so it has no features to rank")
        seeds, counts = tie_seeds(space, problem.seed), counts_of(grid, space.counted)
        ranks = torch.stack([ranks_of(one, space.counted, seeds) for one in scores])
        settings = Settings(problem.seed, None, None if contrast is None else tuple(contrast.tolist()))
        curve = partial(Curve, criterion, grid, counts)
        if one_of("criterion", criterion, HIGHER_IS_BETTER) in ROBUSTNESS_CRITERIA:
            solver = self.solver or Search()
            found = epsilons(problem, ranks, counts, criterion, solver, keep=witnesses, apart=apart)
            caps = Caps.of(problem, space.everyone, mask_sizes(problem, counts, criterion).amax(1))
            settings = replace(settings, norm=problem.norm, solver=solver)
            return [
                curve(caps.applied(epsilon), epsilon.isinf(), caps.failure, spent, settings, points)
                for epsilon, spent, points in zip(*found, strict=True)
            ]
        removed = Reference(problem, self.reference, self.draws, problem.seed)
        settings = replace(settings, reference=removed.name, draws=removed.draws, output=self.output)
        uncapped = torch.zeros_like(counts, dtype=torch.bool), None, torch.zeros_like(space.everyone)
        return [
            curve(removal_values(problem, one, counts, criterion, removed, self.output), *uncapped, settings)
            for one in ranks
        ]
