"""The result of explaining predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from fastrob.checks import refuse_inputs, whole_number
from fastrob.criteria.ranking import fingerprints, ranks_of, tie_seeds
from fastrob.explainers.methods import METHODS
from fastrob.explainers.summary import summary_of, summary_panel
from fastrob.model import Batch, Classifier, Space
from fastrob.pictures import Panel, style_of
from fastrob.solver import Problem
from fastrob.solver.goals import Goal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

_SHOWN_INPUTS, _LEAST_SHOWN_FEATURES, _PAGE_INCHES = 8, 5, 12


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Scores for each input's features; higher is more relevant.

    Attributes:
        scores: (inputs, *feature shape). A feature with no effect scores 0, as do frozen ones and padding.
        criterion: what the method optimised, or None.
        gradients: model gradients spent per input, on average.
        toward: (inputs, elements) a point on the way to a flip, from the methods that search for one.
    """

    scores: Tensor
    method: str
    criterion: str | None
    gradients: float
    toward: Tensor | None
    norm: float
    seed: int
    goal: Goal
    classifier: Classifier
    batch: Batch
    space: Space

    @classmethod
    def of(
        cls,
        problem: Problem,
        scores: Tensor,
        method: str,
        criterion: str | None,
        gradients: float,
        toward: Tensor | None = None,
    ) -> Self:
        shaped = scores.reshape(len(problem.space), *problem.space.feature_shape)
        context = problem.norm, problem.seed, problem.goal, problem.classifier, problem.batch, problem.space
        return cls(shaped, method, criterion, gradients, toward, *context)

    @property
    def label(self) -> Tensor:
        """(inputs,) the explained class, which is the model's prediction."""
        return self.goal.label

    @property
    def contrast(self) -> Tensor | None:
        """(inputs,) the class that it is contrasted with."""
        return self.goal.contrast

    def ranks(self) -> Tensor:
        """(inputs, features) each feature's place from 0, as `evaluate` orders them with this seed."""
        return ranks_of(self.scores.flatten(1).double(), self.space.counted, tie_seeds(self.space, self.seed))

    def top(self, k: int = 5) -> list[list[Any]]:
        """For each input, its k most relevant features: their names if any, else their flat indices.

        A feature that scores 0 is never among them, so there may be fewer.
        """
        whole_number("k", k, least=0)
        scored, names = self.scores.flatten(1).ne(0) & self.space.counted, self.batch.feature_names
        order = self.ranks().where(scored, self.space.features).argsort(1)[:, :k].tolist()
        tops = [ids[:size] for ids, size in zip(order, scored.sum(1).tolist(), strict=True)]
        return [[names[row][i] for i in ids] if names else ids for row, ids in enumerate(tops)]

    def summary(self) -> "DataFrame":
        """A row for each feature, by its name if it has one, with the largest share of all scores first."""
        return summary_of(self.scores.flatten(1).double(), self.space.counted, self.batch.feature_names)

    def need_for(self, problem: Problem, rows: Sequence[int] | None = None) -> None:
        """Refuses a problem that is not about this explanation's inputs, or those at `rows` of them."""
        own = list(range(len(self.space)) if rows is None else rows)
        if len(own) != len(problem.space) or max(own, default=-1) >= len(self.space):
            raise ValueError(f"the explanation is of {len(self.space)} inputs, which are not those of x")
        goal, mend = problem.goal, "; to judge its scores all the same, pass explanation.scores"
        other = self._fingerprints[own].to(goal.label) != fingerprints(problem.space)
        refuse_inputs(other, f"is not the input that was explained, or x is in another order{mend}")
        other = self.label[own].to(goal.label) != goal.label
        refuse_inputs(other, f"was explained for another prediction than this model's{mend}")
        if self.contrast is not None:
            asked = torch.full_like(goal.label, -1) if goal.contrast is None else goal.contrast
            refuse_inputs(self.contrast[own].to(asked) != asked, f"was explained with another contrast{mend}")

    @cached_property
    def _fingerprints(self) -> Tensor:
        return fingerprints(self.space)

    def title(self, row: int) -> str:
        """The prediction in short, with its contrast."""
        return self.goal.title(row, self.classifier)

    def prediction(self, row: int) -> str:
        return self.goal.prediction(row, self.classifier)

    @property
    def caption(self) -> str:
        """The method."""
        name = METHODS[self.method].title if self.method in METHODS else self.method
        return f"{name}, {self.criterion}" if self.criterion else name

    def draw(self, axes: "Axes", row: int, fraction: float = 1.0) -> None:
        """Draws one input with a legend. Only the `fraction` of its features that score most is shown."""
        panel = self._panel(row, fraction)
        style_of(panel).draw(axes, panel)
        axes.set_title(f"{self.caption}\npredicted: {self.title(row)}", fontsize=9, parse_math=False)

    @property
    def inches(self) -> tuple[float, float]:
        """The width and height that `draw` needs."""
        return style_of(self._panel(0)).inches

    def html(self, row: int) -> str | None:
        """One input as escaped HTML, for data that reads better so than as a picture."""
        panel = self._panel(row)
        return None if (html := style_of(panel).html) is None else html(panel)

    def plot(self, rows: Sequence[int] | None = None, fraction: float = 1.0) -> "Figure":
        """Draws the inputs in `rows`, by default the first eight."""
        from matplotlib import pyplot

        rows = range(min(len(self.label), _SHOWN_INPUTS)) if rows is None else rows
        width, height = self.inches if len(rows) else (1, 1)
        columns = max(1, min(len(rows), int(_PAGE_INCHES // width)))
        lines = max(1, math.ceil(len(rows) / columns))
        figure = pyplot.figure(figsize=(width * columns, height * lines), layout="constrained")
        for place, row in enumerate(rows):
            self.draw(figure.add_subplot(lines, columns, place + 1), row, fraction)
        return figure

    def plot_summary(self) -> "Figure":
        """Draws each feature's mean share of the scores: by name, or over the mean input."""
        from matplotlib import pyplot

        panel = summary_panel(self.scores.flatten(1), self.space, self.batch.feature_names)
        style = style_of(panel)
        figure, axes = pyplot.subplots(figsize=style.inches, layout="constrained")
        style.draw(axes, panel)
        axes.set_title(f"{self.caption}\nover {len(self.space):,} inputs", fontsize=9, parse_math=False)
        return figure

    def _panel(self, row: int, fraction: float = 1.0) -> Panel:
        space, batch, source = self.space, self.batch, self.space.everyone[[row]]
        scores = self.scores[row].flatten().double().where(space.counted[row], 0).cpu()
        count = max(_LEAST_SHOWN_FEATURES, math.ceil(fraction * int(space.counted[row].sum())))
        least = scores.abs().topk(min(count, len(scores))).values[-1]
        panel = Panel(
            space.x[row].view(space.input_shape).cpu(),
            scores.where(scores.abs() >= least, 0),
            space.feature_ids(row).cpu(),
            self._meaning,
            names=None if batch.feature_names is None else batch.feature_names[row],
            values=self._shown(space.x, source),
            text=batch.raw[row] if isinstance(batch.raw, list) and hasattr(batch.raw[row], "spans") else None,
        )
        if self.toward is None:
            return panel
        moves = self.toward[row].view(space.input_shape).cpu() - panel.x
        return replace(panel, moves=moves, flipped=self._shown(self.toward, source))

    @property
    def _meaning(self) -> str | None:
        if self.scores.dtype == torch.bool:
            return None
        return "share of the explanation" if self.method in ("greedy-as", "greedy") else "score"

    def _shown(self, points: Tensor, source: Tensor) -> list[str] | None:
        shaped = points[source].view(1, *self.space.input_shape).to(self.space.dtype)
        values = self.classifier.shown(self.batch, shaped, source)
        return None if values is None else values[0]

    def _repr_html_(self) -> str | None:
        lines = [f"<div><small>{escape(self.caption)}</small></div>"]
        for row in range(min(len(self.label), _SHOWN_INPUTS)):
            if (html := self.html(row)) is None:
                return None
            lines.append(f"<div><b>{escape(self.title(row))}</b>: {html}</div>")
        return "\n".join(lines)

    def __repr__(self) -> str:
        criterion = f", {self.criterion}" if self.criterion else ""
        figures = f"scores={tuple(self.scores.shape)}, gradients={self.gradients:.0f}"
        return f"Explanation({self.method}{criterion}, {figures})"
