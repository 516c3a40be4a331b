"""A row of a table, as bars for its relevant columns."""

from html import escape
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastrob.model import Batch
from fastrob.model.drawing import MARK, Painter

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS, _LABEL_CHARACTERS = 10, 38


class TablePainter(Painter):
    inches = (4.0, 2.2)

    def draw(
        self, classifier: Any, axes: "Axes", batch: Batch, row: int, relevance: Tensor, features: Tensor
    ) -> None:
        cells = _top_cells(classifier, batch, row, relevance)[:_MOST_BARS]
        labels = [
            text if len(text) <= _LABEL_CHARACTERS else text[: _LABEL_CHARACTERS - 1] + "…"
            for text, _ in cells
        ]
        axes.barh(range(len(cells)), [value for _, value in cells], color=MARK, alpha=0.3)
        for place, label in enumerate(labels):
            axes.text(0.015, place, label, va="center", size=9, parse_math=False, clip_on=True)
        axes.set(xticks=[], xlim=(0, 1), ylim=(max(len(cells), 5) - 0.5, -0.5))
        axes.set_yticks(range(len(cells)), [str(place + 1) for place in range(len(cells))])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)

    def html(self, classifier: Any, batch: Batch, row: int, relevance: Tensor) -> str:
        return "; ".join(escape(text) for text, _ in _top_cells(classifier, batch, row, relevance))


def _top_cells(classifier: Any, batch: Batch, row: int, relevance: Tensor) -> list[tuple[str, float]]:
    cells = zip(
        batch.feature_names[row],
        classifier.shown(batch, batch.x[[row]], torch.tensor([row]))[0],
        relevance.tolist(),
        strict=True,
    )
    return sorted(
        ((f"{name} = {cell}", value) for name, cell, value in cells if value > 0), key=lambda cell: -cell[1]
    )
