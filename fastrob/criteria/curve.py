"""The result of judging a ranking."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastrob.solver import SolverSettings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

HIGHER_IS_BETTER = {"necessity": False, "sufficiency": True, "insertion": True, "deletion": False}
ROBUSTNESS_CRITERIA = ("necessity", "sufficiency")


@dataclass(frozen=True)
class Settings:
    """How a curve was made. A field that the criterion does not use is None."""

    seed: int
    pool: str | None
    contrast: tuple[int, ...] | None
    norm: float | None = None
    solver: SolverSettings | None = None
    reference: str | None = None
    draws: int | None = None
    output: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Curve:
    """One curve per input, over the share of its features taken from the top of the ranking.

    Attributes:
        fractions: (points,) the grid.
        counts: (inputs, points) the number of features that each fraction means for each input.
        values: (inputs, points) epsilon, or for insertion and deletion the class's score.
        capped: (inputs, points) True where no flip was found, and `values` holds the cap.
        cap: (inputs,) what a failure counts as; None for insertion and deletion.
        gradients: (inputs,) model gradients spent.
        witnesses: (inputs, points, *input shape) if they were asked for; x itself where `capped`.
    """

    criterion: str
    fractions: Tensor
    counts: Tensor
    values: Tensor
    capped: Tensor
    cap: Tensor | None
    gradients: Tensor
    settings: Settings
    witnesses: Tensor | None = None

    @property
    def higher_is_better(self) -> bool:
        return HIGHER_IS_BETTER[self.criterion]

    @property
    def _direction(self) -> str:
        return "higher is better" if self.higher_is_better else "lower is better"

    @property
    def auc(self) -> Tensor:
        """(inputs,) the area under each curve, by trapezoids over percentage points."""
        return torch.trapezoid(self.values, 100 * self.fractions.to(self.values))

    @property
    def capped_share(self) -> float:
        return float(self.capped.float().mean())

    def plot(self, axes: "Axes | None" = None, label: str | None = None) -> "Figure":
        """Draws the mean curve with a band of two standard errors. Pass `axes` to overlay several."""
        from matplotlib import pyplot

        if axes is None:
            axes = pyplot.subplots(figsize=(4.5, 3.4), layout="constrained")[1]
        values, percent = self.values.double().cpu(), 100 * self.fractions.cpu()
        mean = values.mean(0)
        (line,) = axes.plot(percent, mean, marker="o", markersize=3, label=label)
        if len(values) > 1:
            error = 2 * values.std(0) / len(values) ** 0.5
            axes.fill_between(
                percent, mean - error, mean + error, color=line.get_color(), alpha=0.15, linewidth=0
            )
        axes.set(
            title=f"{self.criterion.capitalize()} ({self._direction})",
            xlabel="top features (%)",
            ylabel=self.settings.output or f"epsilon (L{self.settings.norm:g})".replace("inf", "∞"),
        )
        if label is not None:
            for text in axes.legend(frameon=False).get_texts():
                text.set_parse_math(False)
        figure = axes.get_figure(root=True)
        assert figure is not None
        return figure

    def __repr__(self) -> str:
        capped = "" if self.cap is None else f", capped={self.capped_share:.0%}"
        figures = f"inputs={len(self.values)}, mean_auc={self.auc.mean():.4g}{capped}"
        return f"Curve({self.criterion}, {self._direction}, {figures})"
