"""The solvers that callers choose between."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from fastrob.checks import whole_number
from fastrob.solver.policy import Descent, Policy, search_policy
from fastrob.solver.problem import Problem

MOST_EFFORT = 1000


@dataclass(frozen=True)
class Search:
    """The default solver: descends from x, restarts against other rivals, and refines the best.

    Args:
        effort: trades time for tightness. A row takes about 60 gradients times this, and a photo 85.
    """

    effort: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.effort, Real) and 0 < self.effort <= MOST_EFFORT):
            raise ValueError(f"effort must be above 0 and at most {MOST_EFFORT}, not {self.effort}")

    def policy(self, problem: Problem) -> Policy:
        return search_policy(problem, self.effort)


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

    def policy(self, problem: Problem) -> Policy:
        if problem.norm != 2:
            raise ValueError(
                f"BisectionPGD is defined for norm=2 alone; use the default solver for norm={problem.norm:g}"
            )
        trial = Descent(self.steps, self.step_length, self.step_length)
        return replace(search_policy(problem, 1), first=trial, radius=self.radius, tolerance=self.tolerance)


SolverSettings = Search | BisectionPGD


def checked_solver(solver: Any) -> SolverSettings | None:
    if not isinstance(solver, SolverSettings | None):
        raise TypeError(f"solver must be fastrob.Search(...) or fastrob.BisectionPGD(...), not {solver!r}")
    return solver
