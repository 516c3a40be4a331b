"""Examples for the report, drawn while the model is at hand and stored as plain data."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrob.explainers import Explanation
from fastrob.study.runner import Part

_DOTS_PER_INCH = 110


def examples(
    part: Part, gallery: int, explanations: Mapping[tuple[str, str | None], Explanation]
) -> list[dict[str, Any]]:
    """Those of the gallery's inputs that are in this part. They are spread evenly, never picked by result."""
    shown = set(np.linspace(0, part.count - 1, min(gallery, part.count)).round().astype(int).tolist())
    rankings = Counter(label for label, _ in explanations)
    titled = next(iter(explanations.values()))
    return [
        {
            "input": position,
            "title": titled.title(row),
            "panels": [
                {"method": label, "goal": goal if rankings[label] > 1 else None} | _panel(explanation, row)
                for (label, goal), explanation in explanations.items()
            ],
        }
        for row, position in enumerate(part.rows)
        if position in shown
    ]


def _panel(explanation: Explanation, row: int) -> dict[str, Any]:
    from matplotlib.figure import Figure

    if (html := explanation.html(row)) is not None:
        return {"html": html}
    figure, picture = Figure(figsize=explanation.inches, layout="constrained"), io.BytesIO()
    explanation.draw(figure.add_subplot(), row)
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
