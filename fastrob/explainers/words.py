"""Greedy-AS for texts whose words are replaced by other words.

The word search tries edits on many subsets of the words, and each round reads its gains from all of them.
"""

import math

import torch

from fastrob.explainers.found import Found, in_order
from fastrob.explainers.options import Options
from fastrob.progress import progress
from fastrob.solver import Problem, Search
from fastrob.solver.discrete.sentences import Places, places_of
from fastrob.solver.discrete.word_search import WordSearch
from fastrob.solver.discrete.word_solver import checked_effort, search_of

_ROUNDS = 12


def greedy_as_on_words(problem: Problem, options: Options, chosen_share: float) -> Found:
    """A word's score is its share of what replacing words takes from the margin."""
    for name in ("budget", "subsets"):
        if getattr(options, name) is not None:
            raise ValueError(f"{name} is not an option for replaced words; give solver=Search(effort)")
    space, effort = problem.space, checked_effort(problem, options.solver or Search())
    gains = torch.zeros(space.counted.shape, dtype=torch.float64)
    priority, moves = torch.zeros_like(gains), torch.zeros_like(space.x)
    with progress(len(space), "explain") as advance:
        for row in space.counted.any(1).nonzero()[:, 0].tolist():
            search = search_of(problem, row)
            words = search.words
            search.search(words, effort)
            chosen = [] if options.criterion == "sufficiency" else _flipping(search, words)
            if options.criterion != "necessity":
                rounds = min(options.rounds or _ROUNDS, math.ceil(chosen_share * len(words)) - len(chosen))
                chosen += _blocking(search, words - set(chosen), rounds, effort)
            gain = {place: search.gain(place) for place in sorted(words)}
            order = chosen + sorted(sorted(words - set(chosen)), key=gain.__getitem__, reverse=True)
            gains[row, order] = gains.new_tensor([gain[place] for place in order])
            priority[row, order] = -torch.arange(len(order)).double()
            if witness := search.best(words):
                moves[row] = search.sentences.point(witness.edit).flatten() - space.x[row]
            advance(1)
    return Found(in_order(gains, priority).to(space.x), moves)


def _flipping(search: WordSearch, free: Places) -> list[int]:
    """For necessity: the words of the cheapest witness."""
    witness = search.best(free)
    return sorted(sorted(places_of(witness.edit)), key=search.gain, reverse=True) if witness else []


def _blocking(search: WordSearch, free: Places, rounds: int, effort: float) -> list[int]:
    """For sufficiency: holds in turn the word of the cheapest witness without which the next is dearest."""
    held: list[int] = []

    def worth(place: int) -> float:
        witness = search.best(free - {place})
        return witness.cost if witness else math.inf

    for _ in range(rounds):
        search.search(free, effort)
        if not (words := _flipping(search, free)):
            break
        held.append(max(words, key=worth))
        free -= {held[-1]}
    return held
