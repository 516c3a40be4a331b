"""The sentences that have been tried in place of one text, and their margins."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from fastrob.checks import InputError
from fastrob.model import Batch
from fastrob.solver.problem import Problem

T = TypeVar("T")
Switch = tuple[int, int]  # a word's place in the text, and the number of its replacement
Edit = tuple[Switch, ...]  # in the order of the places
Places = frozenset[int]

# Between what the search demands and what verification does, as a share of the clearance.
_CLEAR = 0.75
# A text and its embeddings must give the same logits, within this many clearances and this share.
_SAME_CLEARANCES, _SAME_SHARE = 8, 1e-2
_RIVALS = 3
_KEPT_SUGGESTIONS = 64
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


def remembered(kept: dict[int, T], row: int, make: Callable[[], T]) -> T:
    """What is kept for an input, made on first use. The one unused for longest makes room."""
    kept[row] = kept.pop(row) if row in kept else make()
    if len(kept) > REMEMBERED_INPUTS:
        del kept[next(iter(kept))]
    return kept[row]


@dataclass
class _Answers:
    """The model's answers for one input. They only save passes, so no search depends on an earlier one."""

    margins: dict[Edit, float] = field(default_factory=dict)
    suggestions: dict[Edit, dict[int, tuple[Tensor, Tensor]]] = field(default_factory=dict)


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

    def margins(self, edits: Iterable[Edit]) -> dict[Edit, float]:
        """inf where the model's output is not finite."""
        wanted, known = dict.fromkeys(edits), self._known.margins
        new = [edit for edit in wanted if edit not in known]
        chunk = self._problem.model.chunk
        for some in (new[start : start + chunk] for start in range(0, len(new), chunk)):
            margins = self._problem.goal.decisive(self._logits(some), self._source.expand(len(some)))[0]
            margins = margins.double() + _CLEAR * self.clearance
            known.update(zip(some, margins.nan_to_num(math.inf, math.inf).tolist(), strict=True))
        return {edit: known[edit] for edit in wanted}

    def suggestions(self, edit: Edit, place: int, count: int) -> list[tuple[float, int]]:
        """The replacements at `place` that the gradient at `edit` favours, and the margins it expects."""
        if self._problem.model.no_gradient is not None:
            return []
        if edit not in self._known.suggestions:
            self._known.suggestions[edit] = self._linearised(edit)
        margins, words = self._known.suggestions[edit][place]
        return list(zip(margins[:count].tolist(), words[:count].tolist(), strict=True))

    def _linearised(self, edit: Edit) -> dict[int, tuple[Tensor, Tensor]]:
        problem, goal, space = self._problem, self._problem.goal, self._problem.space
        point = self.draft.point(edit).to(space.x)
        margins = goal.margins(problem.clean[self._source], self._source)
        if goal.needs_all or edit:
            margins = goal.margins(problem.logits(point.view(1, -1), self._source), self._source)
        nearest = margins[0].topk(min(_RIVALS, int(margins.isfinite().sum())), largest=goal.needs_all)
        if len(nearest.indices) == 0:
            nearest = margins[0].topk(1)
        source = self._source.expand(len(nearest.indices))
        blend = margins.new_zeros(len(source), margins.shape[1]).scatter_(1, nearest.indices[:, None], 1)
        weights = goal.logit_weights(blend, source)
        slope = problem.gradient(point.view(1, -1).expand(len(source), -1), source, weights)[1]
        self.gradients += len(source)

        # (words, tokens): the pieces of a word move together.
        row, shape = int(self._source), point.shape
        word_of = space.feature_ids(row)[:, 0]
        movable = space.elements(space.counted[self._source], self._source).view(shape)[:, 0]
        pieces = ((torch.arange(space.features, device=space.device)[:, None] == word_of) & movable).to(point)
        slope = slope.nan_to_num(0, 0, 0).view(-1, *shape)
        expected = (pieces @ slope) @ self.draft.vectors.to(point).T  # (rivals, words, V)
        expected += nearest.values[:, None, None] - pieces @ (slope * point).sum(2, keepdim=True)
        expected = expected.amax(0) if goal.needs_all else expected.amin(0)
        best = expected.topk(min(_KEPT_SUGGESTIONS, expected.shape[1]), largest=False)
        return dict(enumerate(zip(best.values.cpu(), best.indices.cpu(), strict=True)))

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
        clean = self._problem.clean[self._source]
        allowed = _SAME_CLEARANCES * self.clearance + _SAME_SHARE * clean.nan_to_num(0, 0, 0).abs().max()
        if ((self._logits([()]) - clean).abs() > allowed).any():
            raise InputError(
                row,
                "has embeddings that are not those of its text, so its words cannot be replaced; "
                "pass the text itself, or give text_classifier perturb='embeddings'",
            )
