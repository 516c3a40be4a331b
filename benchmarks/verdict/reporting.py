"""Verdicts as tables with intervals, beside the paper's figures, and as curves."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor

from benchmarks import record
from benchmarks.verdict.entries import CRITERIA
from benchmarks.verdict.judging import Verdict
from fastrob.criteria import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA

Verdicts = Mapping[str, Mapping[str, Verdict]]  # by criterion and title

# Tables 1 and 2 of Hsieh et al. (2021): a line per criterion.
_PAPER_TITLES = ("Grad", "IG", "EG", "SHAP", "LOO", "BBMP", "CFX", "Random", "Greedy-AS")
_PAPER_AUC = {
    "mnist": (
        (88.00, 85.98, 93.24, 75.48, 74.14, 78.58, 69.88, 64.44, 98.01),
        (91.72, 91.97, 91.05, 101.49, 104.38, 176.61, 102.81, 193.75, 82.81),
        (174.18, 177.12, 228.64, 125.93, 121.99, 108.97, 102.05, 51.71, 270.75),
        (153.58, 150.90, 113.21, 213.32, 274.77, 587.08, 137.69, 312.07, 94.24),
    ),
    "imagenet": (
        (27.13, 26.01, 26.88, 18.25, 22.29, 21.56, 27.12, 17.98, 31.62),
        (45.53, 46.28, 48.82, 60.02, 58.46, 158.01, 46.10, 56.11, 43.97),
        (86.16, 109.94, 150.81, 28.06, 63.90, 135.98, 97.33, 31.73, 183.66),
        (276.78, 256.51, 244.88, 143.27, 290.10, 615.13, 281.12, 314.82, 219.52),
    ),
    "yahoo": (
        (1.97, 1.86, 1.96, 1.81, 1.74, None, 1.95, 1.71, 2.13),
        (2.91, 3.14, 2.99, 3.34, 4.04, None, 2.96, 7.64, 2.41),
        (0.06, 0.06, 0.20, 0.07, 0.18, None, 0.05, 0.10, 0.21),
        (2.57, 2.96, 2.07, 2.23, 2.07, None, 2.35, 2.63, 1.56),
    ),
}
PAPER = {
    data: {
        criterion: {title: auc for title, auc in zip(_PAPER_TITLES, line, strict=True) if auc is not None}
        for criterion, line in zip(CRITERIA, lines, strict=True)
    }
    for data, lines in _PAPER_AUC.items()
}

_RESAMPLES = 4000
_LEAST_FOR_INTERVAL = 5  # the bootstrap of fewer inputs gives intervals that are far too narrow
_OURS, _BASE = "Greedy-AS", "Grad"
_COLOURS = {title: f"C{i}" for i, title in enumerate((*_PAPER_TITLES[:-1], "Anchor"))} | {
    _OURS: "black",
    "Greedy": "C1",
    "One-step Banzhaf": "C2",
    "Regression Greedy-AS": "C3",
}


def estimate(values: Tensor, over: Tensor | None = None, decimals: int | None = None) -> str:
    """The mean over inputs, or its ratio to the mean of `over`, with a 95 % paired bootstrap interval."""
    data = [one.double().cpu().numpy() for one in (values, over) if one is not None]

    def statistic(top: Any, bottom: Any = None, axis: int = -1) -> Any:
        return top.mean(axis) / (1 if bottom is None else bottom.mean(axis))

    figures = [statistic(*data)]
    if len(values) >= _LEAST_FOR_INTERVAL:
        settings = {"paired": True, "method": "percentile", "rng": np.random.default_rng(0)}
        figures += stats.bootstrap(data, statistic, n_resamples=_RESAMPLES, **settings).confidence_interval
    decimals = decimals or (_decimals(values) if over is None else 3)
    mean, *ends = (f"{figure:.{decimals}f}" for figure in figures)
    return f"{mean} [{', '.join(ends)}]" if ends else mean


def _decimals(values: Tensor) -> int:
    return 1 if values.abs().max() >= 10 else 3


def direction(criterion: str) -> str:
    return f"{criterion.capitalize()} ({'higher' if HIGHER_IS_BETTER[criterion] else 'lower'} is better)"


def tables(verdicts: Verdicts, paper: str | None = None) -> str:
    """Markdown: per criterion a table, best row first. `paper` is a key of PAPER."""
    return "\n\n".join(
        _table(criterion, rows, PAPER[paper][criterion] if paper else None)
        for criterion, rows in verdicts.items()
    )


def _table(criterion: str, rows: Mapping[str, Verdict], paper: Mapping[str, float] | None) -> str:
    higher, base = HIGHER_IS_BETTER[criterion], rows[_BASE]
    order = sorted(rows, key=lambda title: float(rows[title].auc.mean()), reverse=higher)
    columns: dict[str, Callable[[str], str]] = {"method": str, "AUC": lambda title: estimate(rows[title].auc)}
    # A logit has no natural zero, and a ratio to a mean that may be zero says nothing.
    if criterion in ROBUSTNESS_CRITERIA or base.auc.mean() > 3 * base.auc.std() / len(base.auc) ** 0.5:
        columns["over Grad's"] = lambda title: estimate(rows[title].auc, base.auc)
    else:
        columns["less Grad's"] = lambda title: estimate(
            rows[title].auc - base.auc, decimals=_decimals(base.auc)
        )
    if criterion in ROBUSTNESS_CRITERIA:
        columns["over Grad's, mild cap"] = lambda title: estimate(rows[title].mild_auc, base.mild_auc)
        columns["capped"] = lambda title: f"{100 * rows[title].capped:.1f} %"
    if paper:
        columns["paper: AUC"] = lambda title: f"{paper[title]:.2f}" if title in paper else ""
        columns["paper: over Grad's"] = lambda title: (
            f"{paper[title] / paper[_BASE]:.3f}" if title in paper else ""
        )
    columns["gradients"] = lambda title: f"{rows[title].gradients:,.0f}"

    heading = f"**{direction(criterion)}**"
    if _OURS in rows:
        rival = next(title for title in order if not title.startswith(_OURS))
        first, second = sorted((_OURS, rival), key=order.index)
        gap = (rows[first].auc - rows[second].auc) * (1 if HIGHER_IS_BETTER[criterion] else -1)
        side, size = "ahead of" if first == _OURS else "behind", estimate(gap, decimals=_decimals(base.auc))
        heading += f". {_OURS} is {size} {side} the best other method, {rival}"
    body = record.table(list(columns), ([cell(title) for cell in columns.values()] for title in order))
    return f"{heading}.\n\n{body}"


def colour(title: str) -> str:
    """The same for a method in every figure."""
    return _COLOURS.get(title.partition(",")[0], "C9")


def curves(verdicts: Verdicts) -> Figure:
    """Mean curves, a panel per criterion. A title with a comma is dashed in its method's colour."""
    titles = list(dict.fromkeys(title for rows in verdicts.values() for title in rows))
    lines = (len(verdicts) + 1) // 2
    figure = Figure(figsize=(10.5, 3.6 * lines), layout="constrained")
    handles = {}
    for place, (criterion, rows) in enumerate(verdicts.items(), 1):
        axes = figure.add_subplot(lines, min(2, len(verdicts)), place)
        for title, verdict in rows.items():
            family = title.partition(",")[0]
            variant = [one for one in titles if one.partition(",")[0] == family].index(title)
            (handles[title],) = axes.plot(
                verdict.percents,
                verdict.mild.mean(0),
                color=colour(title),
                linestyle=("-", "--", ":", "-.")[variant % 4],
                linewidth=2.2 if title == _OURS else 1.3,
            )
        axes.set(
            title=direction(criterion),
            xlabel="top features (%)",
            ylabel="epsilon (L2), mild cap" if criterion in ROBUSTNESS_CRITERIA else "logit",
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend([handles[title] for title in titles], titles, loc="outside right center", frameon=False)
    return figure
