"""Writes real words into a text, and reads them back from its embeddings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastrob.checks import InputError
from fastrob.domains.text.readers import Reader
from fastrob.domains.text.words import Reading, Text, kind_of, parts_of, script_of
from fastrob.solver.discrete.sentences import Edit

# Of each script. Tokenizers number their words from the commonest on, and the rare ones are mostly names.
_COMMONEST = 10_000
MOST_REPLACEMENTS = 100_000

Gaps = list[list[str]]  # for each text of a pair, what stands before, between and after its words


class Lexicon:
    """The words that may replace others: the caller's, or the vocabulary's in the script of each text."""

    def __init__(self, reader: Reader, replacements: Collection[str] | None) -> None:
        self._reader = reader
        self._by_script: dict[str, list[str]] = defaultdict(list)
        self._ids: dict[str, Tensor] = {}
        self.given = None if replacements is None else _checked(replacements, reader)
        if self.given:
            self._by_script[""] = self.given
            return
        for word in reader.words():
            if (
                len(words := self._by_script[script_of(word[0]) if word[0].isalpha() else "LATIN"])
                < _COMMONEST
            ):
                words.append(word)
        if not self._by_script:
            raise ValueError(
                "the vocabulary has no whole words to replace others with; "
                "give replacements=, a list of words, or perturb='embeddings'"
            )

    def script_for(self, reading: Reading) -> str:
        used = Counter(script_of(word[0]) for word in reading.words)
        return max(self._by_script, key=lambda script: (used[script], len(self._by_script[script])))

    def words(self, script: str) -> list[str]:
        return self._by_script[script]

    def vectors(self, script: str, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """(V, width). A word of several pieces gets a weighted mean of them, which tells anagrams apart."""
        if script not in self._ids:
            rows = [torch.tensor(self._reader.pieces(word)) for word in self.words(script)]
            self._ids[script] = pad_sequence(rows, True, -1)
        ids = self._ids[script]
        weights = (ids >= 0) / torch.arange(1, ids.shape[1] + 1)
        weights /= weights.sum(1, keepdim=True)
        columns = [embed(column[:, None].clamp(min=0))[:, 0] for column in ids.T]
        vectors = columns[0] * weights[:, :1].to(columns[0])
        for column, weight in zip(columns[1:], weights.T[1:], strict=True):
            vectors += column * weight[:, None].to(column)
        return vectors


def _checked(replacements: Collection[str], reader: Reader) -> list[str]:
    if isinstance(replacements, str) or not isinstance(replacements, Collection):
        raise TypeError(f"replacements must be a list of words, not {type(replacements).__name__}")
    if not 0 < len(replacements) <= MOST_REPLACEMENTS:
        raise ValueError(
            f"replacements must have 1 to {MOST_REPLACEMENTS:,} words, not {len(replacements):,}"
        )
    for word in replacements:
        if not (isinstance(word, str) and len(word.split()) == 1 and reader.pieces(word)):
            raise ValueError(f"replacements must be single words that the tokenizer reads, not {word!r:.60}")
    # A set has another order in each process.
    ordered = sorted(replacements) if isinstance(replacements, set | frozenset) else replacements
    return list(dict.fromkeys(word.strip() for word in ordered))


class Draft:
    """One text of a batch, with `x` (tokens, width), and the `words` that may be written into it."""

    def __init__(
        self,
        reader: Reader,
        reading: Reading,
        row: int,
        x: Tensor,
        words: list[str],
        vectors: Callable[[], Tensor],
    ) -> None:
        self._reader, self._reading, self._row, self._x = reader, reading, row, x
        self._words, self._vectors = words, vectors
        self._tokens: list[list[int]] = [[] for _ in reading.words]
        for token, place in enumerate(reading.word_of):
            if place >= 0:
                self._tokens[place].append(token)

    @property
    def vectors(self) -> Tensor:
        return self._vectors()

    def point(self, edit: Edit) -> Tensor:
        point = self._x.clone()
        for place, word in edit:
            point[self._tokens[place]] = self.vectors[word].to(point)
        return point

    def edit_at(self, point: Tensor) -> Edit:
        """Each word whose embeddings have changed becomes the replacement nearest to them."""
        point = point.view(self._x.shape)
        moved = (point != self._x.to(point)).any(1).tolist()
        places = [place for place, tokens in enumerate(self._tokens) if any(moved[one] for one in tokens)]
        if not places:
            return ()
        firsts = point[[self._tokens[place][0] for place in places]].float()
        exact = "donot_use_mm_for_euclid_dist"
        nearest = torch.cdist(firsts, self.vectors.to(firsts), compute_mode=exact).argmin(1)
        return tuple(zip(places, nearest.tolist(), strict=True))

    def words(self, edit: Edit) -> list[str]:
        new = dict(edit)
        return [self._words[new[at]] if at in new else old for at, old in enumerate(self._reading.words)]

    def changes(self, edit: Edit) -> list[str]:
        return [f"{self._reading.words[place]} → {self._words[word]}" for place, word in edit]

    def written(self, edit: Edit) -> Text:
        return self._set(self._gaps, edit)

    def _set(self, gaps: Gaps, edit: Edit) -> Text:
        words, changed, place, parts = self.words(edit), dict(edit), 0, []
        for first, *others in gaps:
            text, after_change = first, False
            for gap in others:
                # A word that takes the place of a comma must not run into its neighbours.
                if (after_change or place in changed) and _would_join(text, words[place]):
                    text += " "
                text, after_change = text + words[place] + gap, place in changed
                place += 1
            parts.append(text)
        return parts[0] if len(parts) == 1 else (parts[0], parts[1])

    @cached_property
    def _gaps(self) -> Gaps:
        """The first layout that the tokenizer reads as it did the text, and in which each word has a place.

        They are: a truncated text without what was cut off, the text as typed, and its words alone.
        """
        reading, typed = self._reading, _typed_gaps(self._reading)
        layouts = [[["", *gaps[1:-1], ""] for gaps in typed]] if reading.truncated else []
        layouts += [typed, [["", *" " * (len(gaps) - 2), ""][: len(gaps)] for gaps in typed]]
        for gaps in layouts:
            if self._reader.tokens(self._set(gaps, ()))[0] == reading.inputs and not _splits_words(gaps):
                return gaps
        raise InputError(
            self._row,
            "has tokens that are neither in the text as typed, nor read alike when written out, so its words "
            "cannot be replaced; give text_classifier perturb='embeddings'",
        )


def _typed_gaps(reading: Reading) -> Gaps:
    gaps, starts = [], (0, reading.second or 0)
    for start, part in zip(starts, parts_of(reading.given), strict=False):
        end = start + len(part)
        inner = [edge for span in reading.spans if start <= span[0] <= end for edge in span]
        edges = [start, *inner, end]
        gaps.append([reading.text[left:right] for left, right in zip(edges[::2], edges[1::2], strict=True)])
    return gaps


def _splits_words(gaps: Sequence[Sequence[str]]) -> bool:
    """Whether a word's ending would be left behind, as when the tokens are stems."""
    return any(gap and kind_of(gap[0]) == "w" for part in gaps for gap in part[1:])


def _would_join(text: str, word: str) -> bool:
    return bool(text) and kind_of(text[-1]) in "wdm" and kind_of(word[0]) in "wd"
