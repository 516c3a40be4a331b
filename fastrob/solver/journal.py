"""Lets long work go on from where it was stopped.

The work is deterministic, so it is run again from the start, and each costly piece of it takes up the state
that it had reached. Pieces are known by their order within a chapter.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fastrob.model import Model

State = tuple[Tensor, ...]
# It is read only if the journal is saved, so until the piece's next note nothing may change its tensors.
Snapshot = Callable[[], Iterable[Tensor]]
# By chapter, the state of each piece. It is empty for one that has noted nothing yet.
Chapters = Mapping[str, list[State]]

SECONDS_BETWEEN_SAVES = 20.0


@dataclass(frozen=True, eq=False)
class Piece:
    stored: State = ()  # what it had last noted when the work was stopped, if anything
    # For new progress only: it replaces that state, and forgets every piece that began after this one.
    note: Callable[[Snapshot], None] = lambda snapshot: None
    is_kept: bool = False


class Journal:
    """It keeps nothing outside `kept`."""

    def __init__(self, model: Model) -> None:
        self._model, self._saved_at, self._credit = model, 0.0, 0.0
        self._save: Callable[[Chapters], None] | None = None
        self._chapters: dict[str, list[Snapshot]] = {}
        self._open: list[Snapshot] | None = None
        self._next = 0

    @contextmanager
    def kept(self, stored: Chapters, save: Callable[[Chapters], None]) -> Iterator[None]:
        self._chapters = {name: [partial(tuple, one) for one in states] for name, states in stored.items()}
        self._save = save
        self.postpone()
        try:
            yield
        finally:
            self._chapters, self._save = {}, None

    @contextmanager
    def chapter(self, name: str, *, lasting: bool = False) -> Iterator[None]:
        """The name must cover all that the work depends on. Unless `lasting`, it is forgotten at its end."""
        self._open, self._next = None if self._save is None else self._chapters.setdefault(name, []), 0
        try:
            yield
        finally:
            self._open = None
            if not lasting:
                self._chapters.pop(name, None)

    def piece(self) -> Piece:
        """The next one. What its stored state has cost is added to the model's gradients and to `clock`."""
        if (pieces := self._open) is None:
            return Piece()
        place, gradients, seconds = self._next, self._model.gradients, self.clock()
        self._next += 1
        if place == len(pieces):
            pieces.append(tuple)
        if stored := tuple(pieces[place]()):
            self._model.gradients += int(stored[0][0])
            self._credit += float(stored[0][1])

        def note(snapshot: Snapshot) -> None:
            cost = self._model.gradients - gradients, self.clock() - seconds
            pieces[place:] = [lambda: (torch.tensor(cost, dtype=torch.float64), *snapshot())]
            self._next = place + 1
            self.save_if_due()

        return Piece(stored[1:], note, is_kept=True)

    def once(self, work: Callable[[], Iterable[Tensor]]) -> State:
        """A piece whose state is its result."""
        piece = self.piece()
        if not (result := piece.stored):
            result = tuple(work())
            piece.note(lambda: result)
        return result

    def cache(self, name: str, snapshot: Snapshot) -> State:
        """For answers that hold in every chapter and at any time. Returns those that were stored."""
        if self._save is None:
            return ()
        stored, self._chapters[name] = tuple(self._chapters.get(name, [tuple])[0]()), [snapshot]
        return stored

    def clock(self) -> float:
        """Seconds, as if the work had never been saved or stopped."""
        return time.perf_counter() + self._credit

    def postpone(self) -> None:
        self._saved_at = time.perf_counter()

    def save_if_due(self) -> None:
        if self._save is not None and (now := time.perf_counter()) >= self._saved_at + SECONDS_BETWEEN_SAVES:
            self._save({name: [tuple(one()) for one in pieces] for name, pieces in self._chapters.items()})
            self.postpone()
            self._credit -= self._saved_at - now
