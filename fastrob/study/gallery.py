"""Examples for the report, drawn while the model is at hand and stored as plain data."""

import base64
import io
import warnings
from collections.abc import Collection
from typing import Any

from fastrob.explainers import Explanation
from fastrob.study.runner import Part

_DOTS_PER_INCH = 110


def panels(part: Part, shown: Collection[int], explanation: Explanation) -> list[dict[str, Any]]:
    """For those of the inputs `shown` that are in this part."""
    return [
        {"input": position, "title": explanation.title(row)} | _panel(explanation, row)
        for row, position in enumerate(part.rows)
        if position in shown
    ]


def _panel(explanation: Explanation, row: int) -> dict[str, Any]:
    from matplotlib.figure import Figure

    if (html := explanation.html(row)) is not None:
        return {"html": html}
    figure, picture = Figure(figsize=explanation.inches, layout="constrained"), io.BytesIO()
    explanation.draw(axes := figure.add_subplot(), row)
    axes.set_title("")  # The page names the input and the method.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(
            picture,
            format="webp",
            dpi=_DOTS_PER_INCH,
            bbox_inches="tight",
            pad_inches=0.02,
            pil_kwargs={"quality": 90},
        )
    return {"webp": base64.b64encode(picture.getvalue()).decode(), "inches": explanation.inches[0]}
