"""The solver for texts whose words are replaced by other words, at a cost of 1 each."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastrob.solver.discrete.sentences import REMEMBERED_INPUTS, Places, Sentences, remembered
from fastrob.solver.discrete.word_search import Witness, WordSearch
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Attacks, Jobs, Solved, Starts, Status
from fastrob.solver.settings import Search, SolverSettings
from fastrob.solver.verification import Candidates, verified

_BLOCK_ELEMENTS = 2**22
# A job's own effort was set for descents, whose cost it multiplies. Here it widens the search as well.
_MOST_JOB_EFFORT = 2
_SALT_STRIDE = 2**32


class WordSolver:
    """Keeps one search for each input, so a job gains from every other of that input.

    With `graded`, epsilon is the norm of `Witness.cost`, which breaks the ties between whole counts.
    """

    def __init__(self, problem: Problem, settings: SolverSettings, graded: bool) -> None:
        self._problem, self._effort, self._graded = problem, checked_effort(problem, settings), graded
        self._searches: dict[int, WordSearch] = {}

    def solve(self, jobs: Jobs, starts: Starts | None = None) -> Iterator[Solved]:
        space = self._problem.space
        block = min(REMEMBERED_INPUTS, max(1, _BLOCK_ELEMENTS // space.x.shape[1]))
        for ids in jobs.source.argsort(stable=True).split(block)[: len(jobs)]:
            yield self._solved(jobs, ids, starts is not None)

    def prices(
        self, jobs: Jobs, starts: Starts, steps: int, *, settle: bool = False, reach: float = 2
    ) -> Attacks:
        raise ValueError(
            "estimator='dual' needs features that move freely; leave it out, "
            "or give text_classifier perturb='embeddings'"
        )

    def _solved(self, jobs: Jobs, ids: Tensor, started: bool) -> Solved:
        problem, source = self._problem, jobs.source[ids]
        masks = jobs.masks(ids) & problem.space.counted[source]
        status = torch.full_like(ids, Status.NOT_FOUND).masked_fill_(~masks.any(1), Status.EMPTY_MASK)
        status.masked_fill_(problem.goal.label[source] < 0, Status.NONFINITE)
        asked = (status == Status.NOT_FOUND).nonzero()[:, 0].tolist()
        rows, free = source.tolist(), [places_in(mask) for mask in masks.cpu()]
        efforts = [1] * len(ids) if jobs.effort is None else jobs.effort[ids.to(jobs.effort.device)].tolist()
        salts = [0] * len(ids) if jobs.salt is None else jobs.salt[ids.to(jobs.salt.device)].tolist()

        gradients = [0] * len(ids)
        for job in asked:
            search = remembered(self._searches, rows[job], partial(search_of, problem, rows[job], salts[job]))
            before = search.sentences.gradients
            if started:  # Starts stem from a search with no mask, which is remembered with all that it found.
                search.search(search.words, self._effort)
            search.search(free[job], self._effort * min(efforts[job], _MOST_JOB_EFFORT))
            gradients[job] = search.sentences.gradients - before
        found: list[Witness | None] = [None] * len(ids)
        for job in asked:
            found[job] = self._searches[rows[job]].best(free[job])
        solved = self._verified(rows, found, status)
        return replace(solved, ids=ids, gradients=ids.new_tensor(gradients))

    def _verified(self, rows: list[int], found: list[Witness | None], status: Tensor) -> Solved:
        """Many jobs share a witness, which is checked once."""
        problem, space = self._problem, self._problem.space
        answers = [
            (row, one.edit if one else (), Status.UNVERIFIED if one else why)
            for row, one, why in zip(rows, found, status.tolist(), strict=True)
        ]
        number = {answer: at for at, answer in enumerate(dict.fromkeys(answers))}
        sources, edits, reasons = zip(*number, strict=True)

        def points(some: Tensor, share: float) -> Tensor:
            asked = ((self._searches[sources[one]].sentences, edits[one]) for one in some.tolist())
            return torch.stack([sentences.point(edit).flatten() for sentences, edit in asked])

        source = status.new_tensor(sources)
        checked = verified(problem, Candidates(source, source, status.new_tensor(reasons), source, points))
        each = status.new_tensor([number[answer] for answer in answers])
        solved = Solved(**{name: part[each] for name, part in vars(checked).items()})
        costs = [(one.cost if self._graded else len(one.edit)) if one else math.inf for one in found]
        epsilon = space.x.new_tensor(costs) ** (1 / problem.norm)
        return replace(solved, epsilon=epsilon.where(solved.status == Status.SOLVED, math.inf))


def search_of(problem: Problem, row: int, salt: int = 0) -> WordSearch:
    """A new search of one input. Those with different salt draw different ordinary words."""
    words = places_in(problem.space.counted[row])
    return WordSearch(Sentences(problem, row), words, problem.seed + _SALT_STRIDE * salt)


def places_in(mask: Tensor) -> Places:
    return frozenset(mask.nonzero()[:, 0].tolist())


def checked_effort(problem: Problem, settings: SolverSettings) -> float:
    mend = "or give text_classifier perturb='embeddings'"
    if problem.norm == math.inf:
        raise ValueError(f"in norm=inf any number of replaced words costs 1; use norm 1 or 2, {mend}")
    if not isinstance(settings, Search):
        raise ValueError(f"{type(settings).__name__} cannot replace words; use the default solver, {mend}")
    return settings.effort
