"""Which solver a problem needs."""

from fastrob.solver.continuous import ContinuousSolver
from fastrob.solver.discrete.sentences import Rewriter
from fastrob.solver.discrete.solver import DiscreteSolver
from fastrob.solver.discrete.word_solver import WordSolver
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Solver
from fastrob.solver.settings import Search, SolverSettings


def solver_for(problem: Problem, settings: SolverSettings | None = None, *, graded: bool = True) -> Solver:
    """With `graded`, a count of replaced words has its ties broken, so that masks can be compared by it."""
    if replaces_words(problem):
        return WordSolver(problem, settings or Search(), graded)
    kind = ContinuousSolver if problem.classifier.variables is None else DiscreteSolver
    return kind(problem, settings or Search())


def replaces_words(problem: Problem) -> bool:
    return isinstance(problem.classifier, Rewriter)
