"""A text with its relevant words highlighted, as HTML or on axes."""

import re
import unicodedata
from html import escape
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastrob.domains.text.words import Reading
from fastrob.model import Batch
from fastrob.model.drawing import Painter

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Piece = tuple[str, float]  # some text, and its relevance

_CUT = "[truncated]"
_HIGHLIGHT = (255, 140, 0)
_FONT_SIZES = (10, 9, 8, 7)
# A monospace character's width and a line's height, in font sizes.
_ADVANCE, _LEADING = 0.602, 1.55
_MARGINS = (12, 28)  # points of a panel's width and height that its frame and title take


class TextPainter(Painter):
    inches = (6.0, 1.25)

    def draw(
        self, classifier: Any, axes: "Axes", batch: Batch, row: int, relevance: Tensor, features: Tensor
    ) -> None:
        draw_text(axes, batch.raw[row], relevance, self.inches)

    def html(self, classifier: Any, batch: Batch, row: int, relevance: Tensor) -> str:
        return as_html(batch.raw[row], relevance)


def _pieces(reading: Reading, relevance: Tensor) -> list[Piece]:
    text, spans = reading.text, reading.spans
    pieces, cursor = [], spans[0][0] if reading.truncated else 0
    if text[:cursor].strip():
        pieces.append((f"{_CUT} ", 0.0))
    for word, (start, end), value in zip(reading.words, spans, relevance.nan_to_num().tolist(), strict=False):
        pieces += [(text[cursor:start], 0.0), (word if end > start else f" [{word}]", value)]
        cursor = end
    return [*pieces, (f" {_CUT}" if reading.truncated and text[cursor:].strip() else text[cursor:], 0.0)]


def _opacity(relevance: float) -> float:
    return max(0.15, 1.4 * relevance - 0.5)


def as_html(reading: Reading, relevance: Tensor) -> str:
    style = "background:rgba({},{},{},{:.2f});color:inherit;border-radius:3px"
    return "".join(
        f'<mark style="{style.format(*_HIGHLIGHT, _opacity(value))}">{escape(text)}</mark>'
        if value
        else escape(text)
        for text, value in _pieces(reading, relevance)
    )


def _width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(one) in "WF" else not unicodedata.combining(one) for one in text
    )


def _wrapped(pieces: list[Piece], columns: int) -> list[list[tuple[int, str, float]]]:
    """Lines of (column, text, relevance)."""
    lines: list[list[tuple[int, str, float]]] = [[]]
    column = 0
    for text, value in pieces:
        for part in re.findall(rf"\s+|\S{{1,{columns}}}", text):
            if part.isspace():
                column += column > 0
                continue
            if column and column + _width(part) > columns + (not part[0].isalnum()):
                lines.append([])
                column = 0
            lines[-1].append((column, part, value))
            column += _width(part)
    return lines


def draw_text(axes: "Axes", reading: Reading, relevance: Tensor, inches: tuple[float, float]) -> None:
    """A text that is too long for the panel shows the lines with its most relevant words."""
    width, height = (72 * side - margin for side, margin in zip(inches, _MARGINS, strict=True))
    pieces = _pieces(reading, relevance)
    for size in _FONT_SIZES:
        columns, room = int(width / (_ADVANCE * size)) - 3, max(1, int(height / (_LEADING * size)))
        lines = _wrapped(pieces, columns)
        if len(lines) <= room:
            break
    by_relevance = sorted(
        range(len(lines)), key=lambda line: -max((one[2] for one in lines[line]), default=0)
    )
    shown = sorted(by_relevance[:room])
    for place, line in enumerate(shown):
        gap_before = [(-1, "…", 0.0)] if line > 0 and line - 1 not in shown else []
        gap_after = [(columns + 1, "…", 0.0)] if line == shown[-1] < len(lines) - 1 else []
        for column, text, value in gap_before + lines[line] + gap_after:
            colour = (*(part / 255 for part in _HIGHLIGHT), _opacity(value))
            axes.annotate(
                text,
                (0, 1),
                ((column + 1) * _ADVANCE * size, -(place + 0.8) * _LEADING * size),
                xycoords="axes fraction",
                textcoords="offset points",
                family="monospace",
                size=size,
                parse_math=False,
                usetex=False,
                in_layout=False,
                bbox={"boxstyle": "round,pad=0.12", "facecolor": colour, "linewidth": 0} if value else None,
            )
    axes.set_axis_off()
