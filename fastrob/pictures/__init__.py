"""Pictures of one input's scores. Matplotlib is loaded only when one is drawn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastrob.pictures import bars, heatmap, series, words
from fastrob.pictures.panel import Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Panel", "Style", "style_of"]


@dataclass(frozen=True)
class Style:
    draw: Callable[["Axes", Panel], None]
    inches: tuple[float, float]  # with the title and the legend
    html: Callable[[Panel], str] | None = None  # escaped, for data that reads better so than as a picture


def style_of(panel: Panel) -> Style:
    if panel.text is not None:
        return Style(words.draw, words.INCHES, words.html)
    if panel.names is None and series.fits(panel.x.shape):
        return Style(series.draw, (6.0, 2.4))
    if panel.values is None and heatmap.fits(panel.x.shape):
        return Style(heatmap.draw, (2.6, 3.65))
    return Style(bars.draw, (4.0, 2.8), None if panel.values is None else bars.html)
