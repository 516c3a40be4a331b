"""Which solver a problem needs."""

from fastrob.solver.continuous import ContinuousSolver
from fastrob.solver.discrete.solver import DiscreteSolver
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Solver
from fastrob.solver.settings import Search, SolverSettings


def solver_for(problem: Problem, settings: SolverSettings | None = None) -> Solver:
    kind = ContinuousSolver if problem.classifier.variables is None else DiscreteSolver
    return kind(problem, settings or Search())
