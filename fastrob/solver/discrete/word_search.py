"""The fewest words to replace so that one text flips.

Each word first tries a few replacements alone. If none flips, the best edit grows by one switch at a time.
Every sentence tried counts for each later mask that allows it.
"""

import heapq
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fastrob.solver.discrete.sentences import Edit, Places, Sentences, places_of, switched, without

# At an effort of 1, the replacements of each kind that a word tries alone: ordinary words, those that the
# gradient suggests for its place and for any place, and those that have done most elsewhere in the text.
_ORDINARY, _SUGGESTED, _STRONG, _PROVEN = 3, 2, 2, 4
# The shares of the words that are scrambled where the gradients for strong words are taken.
_SCRAMBLED = (0.4, 0.6, 0.8, 1)
# Ordinary words are drawn from this many of the commonest.
_COMMON = 2000
# In a longer text each word tries fewer, down to one of each kind.
_FULL_WORDS = 32
# Edits of each size that are improved, and how often one may be improved in a row.
_LEADERS, _ROUNDS = 2, 3
_WIDER = 3  # times as many strong and proven words are tried on those
_EXTENSIONS, _SCATTERED = 8, 12
# Larger edits are found by cutting down a scattered one.
_MOST_GROWN = 8
# Larger edits have many neighbours, so they are improved once, and grow only while that promises a flip.
# A mask of few words has few edits, and is searched in full.
_MOST_POLISHED, _FEW_WORDS = 2, 4


@dataclass(frozen=True, order=True)
class Witness:
    """A flipping edit, none of whose switches can be left out.

    `cost` counts the switches, and the last by the share of its effect on the margin that the flip needs.
    So it lies between `len(edit) - 1` and `len(edit)`, and tells equally long edits apart.
    """

    cost: float
    edit: Edit


class WordSearch:
    def __init__(self, sentences: Sentences, words: Places, seed: int) -> None:
        self.sentences, self.words, self._seed = sentences, words, seed
        self._thinning = min(1.0, _FULL_WORDS / len(words))
        common = range(min(_COMMON, len(sentences.draft.vectors)))
        self._ordinary = random.Random(seed).sample(common, len(common))
        self._strong = sentences.strong_words(self._scrambled(words, _SCRAMBLED))
        self._effort = 1.0
        self._tried: dict[Edit, float] = {}
        self._lowest: dict[Places, tuple[float, Edit]] = {}  # the best edit of each set of words
        self._drops: dict[int, float] = {}  # the most that each replacement has lowered a margin by
        self._witnesses: dict[Edit, Witness] = {}
        self._done: dict[tuple[str, object], float] = {}  # the effort at which each step has been taken
        self.clean = self._try([()])[()]

    def search(self, free: Places, effort: float) -> None:
        """Tries edits of the words in `free`. `best` then gives the answer."""
        self._effort = effort
        if not self._is_new("search", free):
            return
        self._try_alone(free)
        before, largest = self.clean, min(len(free), _MOST_GROWN)
        for size in range(1, largest + 1):
            self._improve_leaders(free, size)
            if size == 1 < len(free) and min(map(self._lowest_alone, free)) >= 0:
                self._scatter(free)
                self.best(free)
            edit = self._leaders(free, size)[0]
            margin = self._tried[edit]
            if margin < 0 or (not _is_small(free, size) and margin > (before - margin) * (largest - size)):
                return
            self._extend(edit, free)
            before = margin

    def best(self, free: Places) -> Witness | None:
        """The cheapest known witness that replaces only words in `free`."""
        flipping = [
            (len(places), *found) for places, found in self._lowest.items() if found[0] < 0 and places <= free
        ]
        if not flipping:
            return None
        self._cut_down(min(flipping)[2])
        return min(one for edit, one in self._witnesses.items() if places_of(edit) <= free)

    def _lowest_alone(self, place: int) -> float:
        """The lowest margin that this word has reached alone."""
        return self._lowest.get(frozenset([place]), (math.inf,))[0]

    def gain(self, place: int) -> float:
        """What replacing this word takes from the margin: alone, as the mean of what the best replacement
        and an ordinary one take, or else as part of a witness. It is 0 within numeric noise."""
        alone = self.clean - (self._lowest_alone(place) + min(self.clean, self._typical(place))) / 2
        together = [
            min(self.clean, self._tried[without(edit, place)]) / len(edit)
            for edit in self._witnesses
            if len(edit) > 1 and place in places_of(edit)
        ]
        gain = max([alone, *together])
        return gain if gain > self.sentences.clearance else 0.0

    def _typical(self, place: int) -> float:
        """The mean margin with an ordinary word in this place."""
        edits = [((place, word),) for word in self._ordinary[: self._count(_ORDINARY, self._thinning)]]
        margins = [one for one in self._try(edits).values() if one < math.inf]
        return sum(margins) / len(margins) if margins else self.clean

    def _try_alone(self, free: Places) -> None:
        fresh = [place for place in sorted(free) if self._is_new("alone", place)]
        ordinary, suggested, strong, proven = (
            self._count(base, self._thinning) for base in (_ORDINARY, _SUGGESTED, _STRONG, _PROVEN)
        )
        common = self._ordinary[:ordinary] + self._strong[:strong]
        self._vary((), {place: common + self._suggested((), place, suggested) for place in fresh})
        self._improve_leaders(free, 1)
        self._vary((), dict.fromkeys(sorted(free), self._proven(proven)))

    def _improve_leaders(self, free: Places, size: int) -> None:
        for edit in self._leaders(free, size):
            for _ in range(self._count(_ROUNDS) if _is_small(free, size) else 1):
                if not self._is_new("improve", edit):
                    break
                words = self._strong[: self._count(_WIDER * _STRONG / size)]
                words += self._proven(self._count(_WIDER * _PROVEN / size))
                count = self._count(2 * _SUGGESTED / size)
                self._vary(edit, {place: self._suggested(edit, place, count) + words for place, _ in edit})
                edit = self._lowest[places_of(edit)][1]

    def _extend(self, edit: Edit, free: Places) -> None:
        """Adds the switches that did most alone, and those that the gradient at `edit` suggests."""
        others, count = sorted(free - places_of(edit)), self._count(_EXTENSIONS)
        alone = [self._best_switch(place) for place in sorted(others, key=self._lowest_alone)[:count]]
        suggested = sorted(
            (margin, place, word)
            for place in others
            for margin, word in self.sentences.suggestions(edit, place, 2)
        )
        self._try(switched(edit, *one) for one in alone + [one[1:] for one in suggested[:count]])

    def _scatter(self, free: Places) -> None:
        """Replaces many words at once, which finds those that only matter together."""
        places = sorted(free, key=lambda place: (self._lowest_alone(place), place))
        sizes = range(1, len(places).bit_length() + 1)
        edits = [tuple(sorted(map(self._best_switch, places[: 2**size]))) for size in sizes]
        if min(self._try(edits).values()) < 0:
            return
        count = self._count(_SCATTERED)
        self._try(self._scrambled(free, [(turn + 1) / count for turn in range(count)]))

    def _scrambled(self, free: Places, shares: Sequence[float]) -> tuple[Edit, ...]:
        """For each share, ordinary words in about that share of the places."""
        draw = random.Random(self._seed)
        return tuple(
            tuple((place, draw.choice(self._ordinary)) for place in sorted(free) if draw.random() < share)
            for share in shares
        )

    def _cut_down(self, edit: Edit) -> None:
        """Leaves switches out of a flipping edit while it flips, many at a time where it can."""
        while edit not in self._witnesses:
            margins = self._try(without(edit, place) for place, _ in edit)
            if (before := min(margins.values())) >= 0:
                last = 1 / (1 - self._tried[edit] / before) if before else 0.0
                self._witnesses[edit] = Witness(len(edit) - 1 + last, edit)
                return
            spare = sorted(places_of(edit), key=lambda place: margins[without(edit, place)])
            shorter = self._try(without(edit, *spare[: 2**step]) for step in range(len(edit).bit_length()))
            edit = min((len(one), margin, one) for one, margin in shorter.items() if margin < 0)[2]

    def _leaders(self, free: Places, size: int) -> list[Edit]:
        found = (one for places, one in self._lowest.items() if len(places) == size and places <= free)
        return [edit for _, edit in sorted(found)[: self._count(_LEADERS / size)]]

    def _best_switch(self, place: int) -> tuple[int, int]:
        return self._lowest[frozenset([place])][1][0]

    def _suggested(self, edit: Edit, place: int, count: int) -> list[int]:
        """Without a gradient, more ordinary words stand in, others for each edit and place."""
        words = [word for _, word in self.sentences.suggestions(edit, place, count)]
        draw = random.Random(hash((self._seed, edit, place)))
        return words or [draw.choice(self._ordinary) for _ in range(count)]

    def _proven(self, count: int) -> list[int]:
        return heapq.nlargest(count, self._drops, key=self._drops.__getitem__)

    def _vary(self, edit: Edit, words: dict[int, list[int]]) -> None:
        self._try(switched(edit, place, word) for place, some in words.items() for word in some)

    def _try(self, edits: Iterable[Edit]) -> dict[Edit, float]:
        margins = self.sentences.margins(edits)
        for edit, margin in margins.items():
            self._tried[edit], places = margin, places_of(edit)
            self._lowest[places] = min(self._lowest.get(places, (margin, edit)), (margin, edit))
            if len(edit) == 1:
                word = edit[0][1]
                self._drops[word] = max(self._drops.get(word, 0), self.clean - margin)
        return margins

    def _count(self, base: float, share: float = 1.0) -> int:
        return math.ceil(base * share * self._effort)

    def _is_new(self, step: str, on: object) -> bool:
        """Notes a step, and tells whether it has yet to be taken at this effort."""
        if self._done.get((step, on), 0) >= self._effort:
            return False
        self._done[step, on] = self._effort
        return True


def _is_small(free: Places, size: int) -> bool:
    return size <= _MOST_POLISHED or len(free) <= _FEW_WORDS
