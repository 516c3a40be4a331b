"""The features with the largest scores, as bars."""

from html import escape
from typing import TYPE_CHECKING

from fastrob.pictures.colours import Scale
from fastrob.pictures.panel import Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS, _LEAST_LINES, _LABEL_CHARACTERS = 10, 5, 42


def draw(axes: "Axes", panel: Panel) -> None:
    labels, scores = _largest(panel)
    hues = Scale.by_sign(panel.scores, panel.meaning).hues
    bars = axes.barh(range(len(scores)), scores, color=[hues[score > 0] for score in scores], height=0.7)
    axes.bar_label(bars, [f"{score:.2g}" for score in scores], size=7, padding=2)
    short = [
        text if len(text) <= _LABEL_CHARACTERS else text[: _LABEL_CHARACTERS - 1] + "…" for text in labels
    ]
    axes.set_yticks(range(len(labels)), short, size=8, parse_math=False)
    axes.set_ylim(max(len(labels), _LEAST_LINES) - 0.5, -0.5)
    axes.margins(x=0.2)
    axes.axvline(0, color="black", linewidth=0.6)
    meaning = f"against  ←  {panel.meaning}  →  for" if panel.signed else panel.meaning or "marked"
    axes.set_xlabel(meaning if scores else "every feature scores 0", size=8)
    axes.tick_params(axis="x", labelsize=7)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def html(panel: Panel) -> str:
    cells = (
        f"{escape(label)} <small>({score:.2g})</small>" for label, score in zip(*_largest(panel), strict=True)
    )
    return "; ".join(cells) or "every feature scores 0"


def _largest(panel: Panel) -> tuple[list[str], list[float]]:
    """The labels and scores of those largest in magnitude, from the highest score down."""
    shown = panel.scores.abs().topk(min(_MOST_BARS, int(panel.scores.count_nonzero()))).indices
    shown = shown[panel.scores[shown].argsort(descending=True, stable=True)]
    return [_label(panel, feature) for feature in shown.tolist()], panel.scores[shown].tolist()


def _label(panel: Panel, feature: int) -> str:
    name = f"feature {feature}" if panel.names is None else panel.names[feature]
    return name + ("" if panel.values is None else f" = {panel.values[feature]}") + panel.becomes(feature)
