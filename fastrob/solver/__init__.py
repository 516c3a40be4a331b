"""The masked minimum-norm solver."""

from fastrob.solver.choice import solver_for
from fastrob.solver.problem import Problem, open_problem
from fastrob.solver.protocol import Attacks, Jobs, Solved, Solver, Starts, Status
from fastrob.solver.robustness import Robustness, robustness
from fastrob.solver.settings import BisectionPGD, Search, SolverSettings

__all__ = [
    "Attacks",
    "BisectionPGD",
    "Jobs",
    "Problem",
    "Robustness",
    "Search",
    "Solved",
    "Solver",
    "SolverSettings",
    "Starts",
    "Status",
    "open_problem",
    "robustness",
    "solver_for",
]
