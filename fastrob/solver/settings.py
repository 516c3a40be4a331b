"""The solvers that callers choose between."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from fastrob.checks import whole_number
from fastrob.kernels import Start
from fastrob.solver.policy import Plan, Stage, contrast_plan, search_plan
from fastrob.solver.problem import Problem

MOST_EFFORT = 1000


@dataclass(frozen=True)
class Search:
    """The default solver: races the rival classes, polishes the best, and restarts hard rows.

    Args:
        effort: trades time for tightness. A row takes about 60 gradients times this.
    """

    effort: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.effort, Real) and 0 < self.effort <= MOST_EFFORT):
            raise ValueError(f"effort must be above 0 and at most {MOST_EFFORT}, not {self.effort}")

    def plan(self, problem: Problem, *, warm: bool = False) -> Plan:
        """A `warm` plan only refines the jobs' starts."""
        if problem.goal.needs_all:
            return contrast_plan(self.effort, problem.norm, warm=warm)
        return search_plan(
            self.effort, problem.norm, problem.rivals.shape[1], warm=warm, large_image=problem.large_image
        )


@dataclass(frozen=True)
class BisectionPGD:
    """The solver of Hsieh et al. (2021), at their settings: L2 PGD inside a bisection on the radius.

    Args:
        steps: PGD steps at each radius.
        step_length: of each step, in the norm's units.
        radius: the first to try. It moves by factors of 10 until the boundary is bracketed.
        tolerance: the width at which the bracket is closed.
    """

    steps: int = 100
    step_length: float = 1.0
    radius: float = 10.0
    tolerance: float = 1e-3

    def __post_init__(self) -> None:
        whole_number("steps", self.steps, least=2, most=100_000)
        for name in ("step_length", "radius", "tolerance"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {getattr(self, name)}")

    def plan(self, problem: Problem, *, warm: bool = False) -> Plan:
        if problem.norm != 2:
            raise ValueError(
                f"BisectionPGD is defined for norm=2 alone; use the default solver for norm={problem.norm:g}"
            )
        stage = Stage(
            Start.ORIGIN,
            steps=self.steps,
            rate_first=self.step_length,
            rate_last=self.step_length,
            noise=self.radius,
            slack=self.tolerance,
        )
        return Plan([stage], bisection=True)


SolverSettings = Search | BisectionPGD


def checked_solver(solver: Any) -> SolverSettings | None:
    if not isinstance(solver, SolverSettings | None):
        raise TypeError(f"solver must be fastrob.Search(...) or fastrob.BisectionPGD(...), not {solver!r}")
    return solver
