"""The result of explaining predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from fastrob.checks import whole_number
from fastrob.criteria.ranking import ranks_of
from fastrob.model import Batch, Classifier, Space
from fastrob.solver import Problem

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SHOWN_INPUTS = 8
_SHOWN_FRACTION = 0.2


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Scores for each input's features; higher is more relevant.

    Attributes:
        scores: (inputs, *feature shape). Frozen features and padding score 0, and are never ranked.
        label: (inputs,) the explained class, which is the model's prediction.
        contrast: (inputs,) the class it is contrasted with, or None.
        criterion: what the method optimised, or None.
        gradients: model gradients spent per input, on average.
    """

    scores: Tensor
    method: str
    label: Tensor
    contrast: Tensor | None
    criterion: str | None
    gradients: float
    seed: int
    classifier: Classifier
    batch: Batch
    space: Space

    @classmethod
    def of(
        cls, problem: Problem, scores: Tensor, method: str, criterion: str | None, gradients: float
    ) -> Self:
        goal, space = problem.goal, problem.space
        shaped, context = (
            scores.reshape(len(space), *space.feature_shape),
            (problem.classifier, problem.batch, space),
        )
        return cls(shaped, method, goal.label, goal.contrast, criterion, gradients, problem.seed, *context)

    def ranks(self) -> Tensor:
        """(inputs, features) each feature's place from 0, as `evaluate` orders them with this seed."""
        return ranks_of(self.scores.flatten(1), self.space.counted, self.seed)

    def top(self, k: int = 5) -> list[list[Any]]:
        """For each input, its k most relevant features: their names if any, else their flat indices."""
        whole_number("k", k, least=0)
        order, sizes = self.ranks().argsort(1)[:, :k].tolist(), self.space.counted.sum(1).tolist()
        names = self.batch.feature_names
        return [[names[row][i] if names else i for i in ids[: sizes[row]]] for row, ids in enumerate(order)]

    def relevance(self, row: int, fraction: float = _SHOWN_FRACTION) -> Tensor:
        """(features,) for display: from 1 down to a half over the top `fraction` (at least 5), then 0.
        It is NaN for features that do not count."""
        counted = self.space.counted[row]
        ranks = ranks_of(self.scores[row].reshape(1, -1), counted[None], self.seed)[0]
        shown = min(
            max(5, math.ceil(fraction * int(counted.sum()))),
            math.ceil(int(counted.sum()) * max(0.6, fraction)),
        )
        return torch.where(ranks < shown, 1 - 0.5 * ranks / max(1, shown), 0).where(counted, math.nan)

    def title(self, row: int) -> str:
        names = [
            self.classifier.class_name(int(ids[row]))
            for ids in (self.label, self.contrast)
            if ids is not None
        ]
        return ", not ".join(name.split(",")[0] for name in names)

    def draw(self, axes: "Axes", row: int, fraction: float = _SHOWN_FRACTION) -> None:
        """Draws one input with its top `fraction` of features marked."""
        self.classifier.painter.draw(
            self.classifier, axes, self.batch, row, self.relevance(row, fraction), self.space.feature_ids(row)
        )

    def html(self, row: int) -> str | None:
        """One input as escaped HTML, for data that reads better so than as a picture."""
        return self.classifier.painter.html(self.classifier, self.batch, row, self.relevance(row))

    def plot(self, rows: Sequence[int] | None = None, fraction: float = _SHOWN_FRACTION) -> "Figure":
        """Draws the inputs in `rows`, by default the first eight, with their top features marked."""
        from matplotlib import pyplot

        rows = range(min(len(self.label), _SHOWN_INPUTS)) if rows is None else rows
        (width, height), most_columns = (
            self.classifier.painter.inches,
            int(12 // self.classifier.painter.inches[0]),
        )
        columns = max(1, min(len(rows), most_columns))
        lines = max(1, math.ceil(len(rows) / columns))
        figure = pyplot.figure(figsize=(width * columns, height * lines), layout="constrained")
        for place, row in enumerate(rows):
            axes = figure.add_subplot(lines, columns, place + 1)
            self.draw(axes, row, fraction)
            axes.set_title(self.title(row), fontsize=10, parse_math=False)
        return figure

    def _repr_html_(self) -> str | None:
        from html import escape

        lines = []
        for row in range(min(len(self.label), _SHOWN_INPUTS)):
            if (html := self.html(row)) is None:
                return None
            lines.append(f"<div><b>{escape(self.title(row))}</b>: {html}</div>")
        return "\n".join(lines)

    def __repr__(self) -> str:
        criterion = f", {self.criterion}" if self.criterion else ""
        figures = f"scores={tuple(self.scores.shape)}, gradients={self.gradients:.0f}"
        return f"Explanation({self.method}{criterion}, {figures})"
