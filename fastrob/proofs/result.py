"""The result of `sufficient_set`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastrob.explainers import Explanation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NORM_NAMES = {1: "L1", 2: "L2", math.inf: "L∞"}


@dataclass(frozen=True, eq=False, repr=False)
class SufficientSet:
    """For each input, features that keep its prediction whatever the others do within the radius.

    Attributes:
        proved: (inputs,) whether that is proved. Otherwise no attack has found a flip.
        reasons: for each input, why there is no proof, or None.
        explanation: the sets as scores of True and False, for `evaluate` and for pictures.
    """

    proved: Tensor
    reasons: list[str | None]
    radius: float
    explanation: Explanation

    @property
    def mask(self) -> Tensor:
        """(inputs, *feature shape) True where a feature is held fixed. `robustness` takes `~mask`."""
        return self.explanation.scores

    @property
    def size(self) -> Tensor:
        """(inputs,)"""
        return self.mask.flatten(1).sum(1)

    @property
    def label(self) -> Tensor:
        """(inputs,) the prediction that is kept."""
        return self.explanation.label

    @property
    def norm(self) -> float:
        return self.explanation.norm

    def features(self) -> list[list[Any]]:
        """For each input, the features that are held: their names if any, else their flat indices."""
        held = [row.nonzero()[:, 0].tolist() for row in self.mask.flatten(1).cpu()]
        names = self.explanation.batch.feature_names
        return [[names[row][i] for i in ids] for row, ids in enumerate(held)] if names else held

    @property
    def inches(self) -> tuple[float, float]:
        """The width and height that `draw` needs."""
        return self.explanation.inches

    def draw(self, axes: "Axes", row: int) -> None:
        """Draws one input with its set marked."""
        self.explanation.draw(axes, row)
        self._entitle(axes, row)

    def plot(self, rows: Sequence[int] | None = None) -> "Figure":
        """Draws the inputs in `rows`, by default the first eight."""
        figure = self.explanation.plot(rows)
        for axes, row in zip(figure.axes, range(len(self.proved)) if rows is None else rows, strict=False):
            self._entitle(axes, row)
        return figure

    def _entitle(self, axes: "Axes", row: int) -> None:
        size, state = int(self.size[row]), "proved" if self.proved[row] else "not proved"
        within = f"{_NORM_NAMES[self.norm]} radius {self.radius:g}"
        title = f"{size:,} held, {within}, {state}\npredicted: {self.explanation.title(row)}"
        axes.set_title(title, fontsize=9, parse_math=False)

    def __repr__(self) -> str:
        figures = (
            f"mean_size={self.size.float().mean():.4g}, proved={int(self.proved.sum())}/{len(self.proved)}"
        )
        return f"SufficientSet(radius={self.radius:g}, norm={self.norm:g}, {figures})"
