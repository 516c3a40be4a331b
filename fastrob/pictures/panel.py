"""What a picture shows, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Text(Protocol):
    """A text with the place of each of its words."""

    @property
    def text(self) -> str: ...

    @property
    def spans(self) -> Sequence[tuple[int, int]]: ...

    @property
    def truncated(self) -> bool: ...


@dataclass(frozen=True, eq=False)
class Panel:
    """One input with F features. All tensors are on the CPU."""

    x: Tensor
    scores: Tensor  # (F,) 0 for a feature that is not shown
    features: Tensor  # each element's feature, in the shape of x
    meaning: str | None  # what a score is; None if features are only marked, with a score of 1
    moves: Tensor | None = None  # how each element moves on the way to a flip, in the shape of x
    names: Sequence[str] | None = None  # of the features
    values: Sequence[str] | None = None  # of the features, as a person reads them
    flipped: Sequence[str] | None = None  # the same, after that flip
    text: Text | None = None

    @property
    def signed(self) -> bool:
        return bool((self.scores < 0).any())

    def becomes(self, feature: int) -> str:
        """Which way a feature must move, as words to put after it; nothing if that is not known."""
        if self.values is not None:
            is_changed = self.flipped is not None and self.flipped[feature] != self.values[feature]
            return f" → {self.flipped[feature]}" if self.flipped is not None and is_changed else ""
        if self.moves is None or self.text is not None:
            return ""
        moves = self.moves[self.features == feature]
        rises, falls = bool((moves > 0).any()), bool((moves < 0).any())
        return "" if rises == falls else " ↑" if rises else " ↓"
