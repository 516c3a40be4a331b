"""Greedy-AS for texts whose words are replaced by other words.

The word search tries edits of many subsets of the words. Each round reads the gains from those.
"""

import math

import torch

from fastrob.explainers.found import Found, in_order
from fastrob.explainers.options import Options
from fastrob.progress import progress
from fastrob.solver import Problem, Search
from fastrob.solver.discrete.sentences import Places, places_of
from fastrob.solver.discrete.word_search import WordSearch
from fastrob.solver.discrete.word_solver import checked_effort, places_in, search_of


def greedy_as_on_words(problem: Problem, options: Options, chosen_share: float) -> Found:
    """A word's score is its share of what replacing words takes from the margin."""
    for name in ("budget", "subsets"):
        if getattr(options, name) is not None:
            raise ValueError(
                f"{name} is not an option for replaced words; give solver=Search(effort) instead"
            )
    space, effort = problem.space, checked_effort(problem, options.solver or Search())
    gains = torch.zeros(space.counted.shape, dtype=torch.float64)
    priority, moves = torch.zeros_like(gains), torch.zeros_like(space.x)
    with progress(len(space), "explain") as advance:
        for row, counted in enumerate(space.counted.cpu()):
            words, search = places_in(counted), search_of(problem, row)
            search.search(words, effort)
            gain = {place: search.gain(place) for place in words}
            witness = search.best(words)
            chosen = []
            if witness and options.criterion != "sufficiency":
                chosen = sorted(places_of(witness.edit), key=gain.__getitem__, reverse=True)
            if options.criterion != "necessity":
                rounds = options.rounds or _MOST_ROUNDS
                chosen += _blocking(
                    search,
                    words - set(chosen),
                    min(rounds, math.ceil(chosen_share * len(words)) - len(chosen)),
                    effort,
                )
            gain = {place: search.gain(place) for place in words}
            order = chosen + sorted(words - set(chosen), key=gain.__getitem__, reverse=True)
            gains[row, order] = gains.new_tensor([gain[place] for place in order])
            priority[row, order] = -torch.arange(len(order)).double()
            if witness := search.best(words):
                moves[row] = search.sentences.draft.point(witness.edit).flatten().to(moves) - space.x[row]
            advance(1)
    return Found(in_order(gains, priority).to(space.x))


_MOST_ROUNDS = 12


def _blocking(search: WordSearch, free: Places, rounds: int, effort: float) -> list[int]:
    """Holds, round by round, the word of the cheapest witness without which the next is dearest."""
    held: list[int] = []

    def worth(place: int) -> tuple[float, float]:
        witness = search.best(free - {place})
        return witness.cost if witness else math.inf, search.gain(place)

    for _ in range(rounds):
        search.search(free, effort)
        if (witness := search.best(free)) is None:
            break
        held.append(max(sorted(places_of(witness.edit)), key=worth))
        free -= {held[-1]}
    return held
