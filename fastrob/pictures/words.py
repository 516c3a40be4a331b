"""A text with its words highlighted, as HTML or on axes."""

import re
import unicodedata
from html import escape
from typing import TYPE_CHECKING

import torch

from fastrob.pictures.colours import Scale
from fastrob.pictures.panel import Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Piece = tuple[str, float]  # some text, and its score

INCHES = (6.0, 1.8)
_CUT = "[truncated]"
_MOST_OPACITY = 0.6  # under which black letters stay legible
_FONT_SIZES = (10, 9, 8, 7)
# A monospace character's width and a line's height, in font sizes.
_ADVANCE, _LEADING = 0.602, 1.55
_MARGINS = (12, 68)  # points of a panel's width and height that its frame, title and legend take


def html(panel: Panel) -> str:
    scale, parts = Scale.by_sign(panel.scores, panel.meaning), []
    for text, score in _pieces(panel):
        red, green, blue, opacity = _colour(scale, score)
        style = (
            f"background:rgb({red:.0%} {green:.0%} {blue:.0%}/{opacity:.2f});color:inherit;border-radius:3px"
        )
        parts.append(
            f'<mark style="{style}" title="{score:.2g}">{escape(text)}</mark>' if score else escape(text)
        )
    hues = "red for, blue against; " * panel.signed
    legend = f"{hues}{panel.meaning} up to {scale.largest:.2g}" if scale.largest else "every word scores 0"
    return "".join(parts) + (f" <small>({escape(legend)})</small>" if panel.meaning else "")


def _pieces(panel: Panel) -> list[Piece]:
    assert panel.text is not None and panel.names is not None
    text, spans, truncated = panel.text.text, panel.text.spans, panel.text.truncated
    pieces, cursor = [], spans[0][0] if truncated else 0
    if text[:cursor].strip():
        pieces.append((f"{_CUT} ", 0.0))
    for place, ((start, end), score) in enumerate(zip(spans, panel.scores.tolist(), strict=False)):
        word = panel.names[place] if end > start else f" [{panel.names[place]}]"
        pieces += [(text[cursor:start], 0.0), (word + panel.becomes(place) if score else word, score)]
        cursor = end
    return [*pieces, (f" {_CUT}" if truncated and text[cursor:].strip() else text[cursor:], 0.0)]


def _colour(scale: Scale, score: float) -> list[float]:
    *hue, strength = scale.rgba(torch.tensor(score)).tolist()
    return [*hue, _MOST_OPACITY * strength]


def _width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(one) in "WF" else not unicodedata.combining(one) for one in text
    )


def _wrapped(pieces: list[Piece], columns: int) -> list[list[tuple[int, str, float]]]:
    """Lines of (column, text, score)."""
    lines: list[list[tuple[int, str, float]]] = [[]]
    column = 0
    for text, value in pieces:
        for part in re.findall(rf"\s+|\S.{{0,{columns - 1}}}" if value else rf"\s+|\S{{1,{columns}}}", text):
            if part.isspace():
                column += column > 0
                continue
            if column and column + _width(part) > columns + (not part[0].isalnum()):
                lines.append([])
                column = 0
            lines[-1].append((column, part, value))
            column += _width(part)
    return lines


def draw(axes: "Axes", panel: Panel) -> None:
    """A text that is too long for the panel shows the lines with its most relevant words."""
    width, height = (72 * side - margin for side, margin in zip(INCHES, _MARGINS, strict=True))
    pieces, scale = _pieces(panel), Scale.by_sign(panel.scores, panel.meaning)
    for size in _FONT_SIZES:
        columns, room = int(width / (_ADVANCE * size)) - 3, max(1, int(height / (_LEADING * size)))
        lines = _wrapped(pieces, columns)
        if len(lines) <= room:
            break
    by_relevance = sorted(
        range(len(lines)), key=lambda line: -max((abs(one[2]) for one in lines[line]), default=0)
    )
    shown = sorted(by_relevance[:room])
    for place, line in enumerate(shown):
        gap_before = [(-1, "…", 0.0)] if line > 0 and line - 1 not in shown else []
        gap_after = [(columns + 1, "…", 0.0)] if line == shown[-1] < len(lines) - 1 else []
        for column, text, value in gap_before + lines[line] + gap_after:
            colour = _colour(scale, value)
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
    scale.draw(axes, (0.35, -0.08, 0.3, 0.06))
