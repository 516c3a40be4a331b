"""The sentences that have been tried in place of one text, and their margins."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched, islice
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fastrob.checks import InputError
from fastrob.model import Batch
from fastrob.model.space import rows_of
from fastrob.solver.journal import State
from fastrob.solver.problem import Problem
from fastrob.solver.verification import CLEAR_SHARE

Switch = tuple[int, int]  # a word's place in the text, and the number of its replacement
Edit = tuple[Switch, ...]  # in the order of the places
Places = frozenset[int]

# Each word is tried in several sentences, so the work grows with the square of their number.
MOST_WORDS = 2000
# A text and its embeddings must give the same logits, within this many clearances and this share.
_SAME_CLEARANCES, _SAME_SHARE = 8, 1e-2
_RIVALS, _STRONG_RIVALS = 3, 2
_KEPT_SUGGESTIONS = 64
# Every other suggestion is among this many of the commonest words. A gradient underrates "not" and "never".
_FUNCTION_WORDS = 300
# Answers are remembered for this many inputs, the latest.
REMEMBERED_INPUTS = 1024


class Draft(Protocol):
    """One text whose words can be replaced."""

    @property
    def vectors(self) -> Tensor:
        """(V, width) the embedding of each replacement, commonest first."""

    def written(self, edit: Edit) -> Hashable:
        """The text with these switches."""

    def point(self, edit: Edit) -> Tensor:
        """(tokens, width) x, with its replacement's embedding at every piece of a switched word."""


@runtime_checkable
class Rewriter(Protocol):
    """A classifier whose inputs change by whole words."""

    def drafts(self, batch: Batch) -> Callable[[int], Draft]:
        """From an input's row to its draft."""

    def run(self, texts: Sequence[Any]) -> Tensor:
        """The scores of the caller's own tokenizer and model."""


def places_of(edit: Edit) -> Places:
    return frozenset(place for place, _ in edit)


def switched(edit: Edit, place: int, word: int) -> Edit:
    return tuple(sorted({**dict(edit), place: word}.items()))


def without(edit: Edit, *places: int) -> Edit:
    return tuple(switch for switch in edit if switch[0] not in places)


def remembered[T](kept: dict[int, T], row: int, make: Callable[[], T]) -> T:
    """What is kept for an input, made on first use. The one unused for longest makes room."""
    kept[row] = kept.pop(row) if row in kept else make()
    if len(kept) > REMEMBERED_INPUTS:
        del kept[next(iter(kept))]
    return kept[row]


@dataclass
class _Answers:
    """The model's answers for one input. They only save passes, so no search depends on an earlier one."""

    margins: dict[Edit, float] = field(default_factory=dict)
    suggestions: dict[Edit, tuple[Tensor, Tensor]] = field(default_factory=dict)
    strong: dict[tuple[Edit, ...], list[int]] = field(default_factory=dict)

    def snapshot(self) -> State:
        """The margins, which take most of the passes."""
        switches = torch.tensor([switch for edit in self.margins for switch in edit], dtype=torch.int32)
        lengths = torch.tensor([len(edit) for edit in self.margins], dtype=torch.int32)
        return switches, lengths, torch.tensor(list(self.margins.values()), dtype=torch.float64)

    def restore(self, state: State) -> None:
        switches = map(tuple, state[0].tolist())
        edits = (tuple(islice(switches, length)) for length in state[1].tolist())
        self.margins |= zip(edits, state[2].tolist(), strict=True)


class Sentences:
    """Asks the model about edits of one input. A margin is below zero where the flip is safe from noise."""

    def __init__(self, problem: Problem, row: int) -> None:
        self._problem, self._source = problem, problem.space.everyone[row : row + 1]
        assert isinstance(problem.classifier, Rewriter)
        self._run = problem.classifier.run
        if Draft not in problem.memory:
            problem.memory[Draft] = problem.classifier.drafts(problem.batch)
        self.draft: Draft = problem.memory[Draft](int(problem.batch_rows[row]))
        self._known = remembered(problem.memory.setdefault(Sentences, {}), row, _Answers)
        self.clearance = float(problem.clearance[row])
        self.gradients = 0
        if not self._known.margins:
            self._check_text(row)
            if stored := problem.journal.cache(f"sentences {row}", self._known.snapshot):
                self._known.restore(stored)
            # The text itself never counts as flipped, however near a tie it is.
            self._known.margins[()] = max(self.margins([()])[()], CLEAR_SHARE * self.clearance)

    def margins(self, edits: Iterable[Edit]) -> dict[Edit, float]:
        """inf where the model's output is not finite."""
        wanted, known = dict.fromkeys(edits), self._known.margins
        new = [edit for edit in wanted if edit not in known]
        for some in batched(new, self._problem.model.chunk):
            margins = self._problem.goal.decisive(self._logits(some), self._source.expand(len(some)))[0]
            margins = margins.double() + CLEAR_SHARE * self.clearance
            known.update(zip(some, margins.nan_to_num(math.inf, math.inf).tolist(), strict=True))
            self._problem.journal.save_if_due()
        return {edit: known[edit] for edit in wanted}

    def suggestions(self, edit: Edit, place: int, count: int) -> list[tuple[float, int]]:
        """The replacements at `place` that the gradient at `edit` favours, and the margins it expects."""
        if self._problem.model.no_gradient is not None:
            return []
        if edit not in self._known.suggestions:
            self._known.suggestions[edit] = self._linearised(edit)
        margins, words = self._known.suggestions[edit]
        return list(zip(margins[place, :count].tolist(), words[place, :count].tolist(), strict=True))

    def strong_words(self, edits: tuple[Edit, ...]) -> list[int]:
        """The replacements that the gradients at `edits` favour on the whole, in any place.

        Where a model is sure of a text, the gradient at that text alone says little of other words.
        """
        if self._problem.model.no_gradient is not None:
            return []
        if edits not in self._known.strong:
            rivals = self._nearest(self._problem.clean[self._source])[1][:_STRONG_RIVALS]
            slopes = [self._slope(self.point(edit), rivals) for edit in edits]
            slopes = [normalize(one.flatten(1)).view_as(one) for one in slopes]
            change = torch.stack(slopes).sum((0, 2)) @ self.draft.vectors.to(slopes[0]).T  # (rivals, V)
            best = change.topk(min(_KEPT_SUGGESTIONS, change.shape[1]), largest=False).indices
            self._known.strong[edits] = list(dict.fromkeys(best.T.flatten().tolist()))
        return self._known.strong[edits]

    def _linearised(self, edit: Edit) -> tuple[Tensor, Tensor]:
        """(words, k) the lowest margins that a linear model expects in each place, and their replacements."""
        problem, point = self._problem, self.point(edit)
        logits = problem.logits(point.view(1, -1), self._source) if edit else problem.clean[self._source]
        margins, rivals = self._nearest(logits)
        slope = self._slope(point, rivals)
        word_of = problem.space.feature_ids(int(self._source))[:, 0]
        pieces = one_hot(word_of, problem.space.features).T.to(point)  # The pieces of a word move together.
        expected = (pieces @ slope) @ self.draft.vectors.to(point).T  # (rivals, words, V)
        expected += margins[:, None, None] - pieces @ (slope * point).sum(2, keepdim=True)
        expected = expected.amax(0) if problem.goal.needs_all else expected.amin(0)
        common = expected[:, :_FUNCTION_WORDS]
        count = min(_KEPT_SUGGESTIONS // 2, common.shape[1])
        words = torch.stack(
            [one.topk(count, largest=False).indices for one in (expected, common)], 2
        ).flatten(1)
        return expected.gather(1, words).cpu(), words.cpu()

    def _nearest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The few margins that come nearest to deciding, and their rivals."""
        goal = self._problem.goal
        margins = goal.margins(logits, self._source)[0]
        count = min(_RIVALS, max(1, int(margins.isfinite().sum())))
        nearest = margins.topk(count, largest=goal.needs_all)
        return nearest.values, nearest.indices

    def _slope(self, point: Tensor, rivals: Tensor) -> Tensor:
        """(rivals, tokens, width) the gradients of their margins, and 0 at special tokens."""
        problem, source = self._problem, self._source.expand(len(rivals))
        weights = problem.goal.logit_weights(one_hot(rivals, problem.goal.margin_count).to(point), source)
        slope = problem.gradient(point.view(1, -1).expand(len(rivals), -1), source, weights)[1]
        self.gradients += len(rivals)
        return (slope.nan_to_num(0, 0, 0) * rows_of(problem.space.movable, source)).view(-1, *point.shape)

    def point(self, edit: Edit) -> Tensor:
        return self.draft.point(edit).to(self._problem.space.x)

    def _logits(self, edits: Sequence[Edit]) -> Tensor:
        problem, model = self._problem, self._problem.model

        def one_pass(numbers: Tensor, rows: Tensor) -> tuple[Tensor]:
            texts = [self.draft.written(edits[number]) for number in numbers.tolist()]
            texts += texts[-1:] * (model.least_rows - len(texts))
            return (
                model.ending.logits(lambda: self._run(texts), len(texts), rows).to(problem.clean, copy=True),
            )

        rows = problem.batch_rows[self._source].expand(len(edits))
        return model.in_chunks(one_pass, torch.arange(len(edits)), rows)[0]

    def _check_text(self, row: int) -> None:
        if (words := int(self._problem.space.counted[row].sum())) > MOST_WORDS:
            raise InputError(
                row,
                f"has {words:,} words, and replacing them is limited to {MOST_WORDS:,}; "
                "split it, or give text_classifier perturb='embeddings'",
            )
        clean = self._problem.clean[self._source]
        allowed = _SAME_CLEARANCES * self.clearance + _SAME_SHARE * clean.nan_to_num(0, 0, 0).abs().max()
        if ((self._logits([()]) - clean).abs() > allowed).any():
            raise InputError(
                row,
                "has embeddings that are not those of its text, so its words cannot be replaced; "
                "pass the text itself, or give text_classifier perturb='embeddings'",
            )
