"""Strength shows a score's size, and hue its sign, or else which way the feature must move."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from fastrob.pictures.panel import Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Colour = tuple[float, float, float]

# Both pairs stay apart in the common kinds of colour blindness.
_FOR, _AGAINST = (0.86, 0.1, 0.11), (0.1, 0.38, 0.85)
_RISE, _FALL = (0.95, 0.5, 0.0), (0.48, 0.2, 0.75)


@dataclass(frozen=True)
class Scale:
    """From values to colours, linearly up to the `largest` magnitude."""

    largest: float
    meaning: str | None
    hues: tuple[Colour, Colour] = (_AGAINST, _FOR)  # below and above zero
    ends: tuple[str, str] | None = None  # what the two hues mean, if both are used

    @classmethod
    def by_sign(cls, values: Tensor, meaning: str | None) -> Self:
        return cls(float(values.abs().max()), meaning, ends=("against", "for") if values.min() < 0 else None)

    @classmethod
    def by_direction(cls, values: Tensor, meaning: str | None, ends: tuple[str, str]) -> Self:
        return cls(float(values.abs().max()), meaning, (_FALL, _RISE), ends)

    def rgba(self, values: Tensor) -> Tensor:
        """(..., 4) with no colour at all for 0."""
        strength = values.abs() / (self.largest or 1)
        return torch.cat([torch.tensor(self.hues)[(values > 0).long()], strength[..., None].float()], -1)

    def draw(self, axes: "Axes", bounds: tuple[float, float, float, float]) -> None:
        """The legend, at `bounds` in the units of the axes."""
        if self.meaning is None:
            return
        legend = axes.inset_axes(bounds)
        if not self.largest:
            legend.text(0.5, 0, "every feature scores 0", ha="center", va="top", size=8)
            legend.set_axis_off()
            return
        low, figure = -1 if self.ends else 0, f"{self.largest:.2g}"
        ramp = self.rgba(self.largest * torch.linspace(low, 1, 101))[None].numpy()
        legend.imshow(ramp, aspect="auto", extent=(low, 1, 0, 1))
        labels = (
            [f"{figure}\n{self.ends[0]}", "0", f"{figure}\n{self.ends[1]}"] if self.ends else ["0", figure]
        )
        legend.set_xticks(range(low, 2), labels, size=7)
        legend.set_yticks([])
        legend.tick_params(length=2, pad=1)
        legend.set_xlabel(self.meaning, size=7, labelpad=1)


def coloured(
    panel: Panel, scores: Tensor, moves: Tensor | None, ends: tuple[str, str]
) -> tuple[Tensor, Scale]:
    """Values to draw, and their scale. Scores with no sign of their own take that of their `moves`."""
    if moves is None or panel.signed:
        return scores, Scale.by_sign(scores, panel.meaning)
    return scores.where(moves >= 0, -scores), Scale.by_direction(scores, panel.meaning, ends)
