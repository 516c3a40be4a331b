"""Explains bundled digits with Greedy-AS and two baselines, judges the three, and draws the result."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from PIL import Image

from fastrob.criteria import HIGHER_IS_BETTER, ROBUSTNESS_CRITERIA, Curve, evaluate_together
from fastrob.demo import assets
from fastrob.explainers import METHODS, Explanation, explain
from fastrob.model import Classifier

_METHODS = ("greedy-as", "grad", "random")
_SHOWN_DIGITS, _MAP_INCHES = 6, (1.9, 2.95)
# Marks the pictures as the demo's own, which it may replace.
_SIGNATURE = {"Software": "fastrob demo"}


def run(
    out: Path, digits: int, device: torch.device, say: Callable[[str], object] = print
) -> dict[str, list[Curve]]:
    """Returns, for each criterion, the curves of Greedy-AS, Grad and Random."""
    began = time.perf_counter()
    x, _ = assets.digits(digits)
    maps_file, curves_file = _free_path(out / "maps.png"), _free_path(out / "curves.png")
    out.mkdir(parents=True, exist_ok=True)
    classifier = Classifier(assets.network().to(device), bounds=(0, 1))

    say(f"Explaining {digits} MNIST digits that the network was not trained on.")
    baselines = [explain(classifier, x, method) for method in _METHODS[1:]]
    greedy, curves = {}, {}
    for criterion in ROBUSTNESS_CRITERIA:
        say(f"  {criterion}: running Greedy-AS, then judging all three rankings")
        greedy[criterion] = explain(classifier, x, "greedy-as", criterion=criterion)
        curves[criterion] = evaluate_together(classifier, x, [greedy[criterion], *baselines], criterion)

    say(f"\n{_table(curves)}\n")
    _maps([*greedy.values(), baselines[0]]).savefig(maps_file, dpi=110, metadata=_SIGNATURE)
    _curves(curves).savefig(curves_file, dpi=110, metadata=_SIGNATURE)
    say(f"Wrote {maps_file} and {curves_file} in {time.perf_counter() - began:.0f} s.")
    return curves


def _free_path(path: Path) -> Path:
    if path.exists():
        try:
            with Image.open(path) as picture:
                ours = _SIGNATURE.items() <= picture.info.items()
        except OSError:
            ours = False
        if not ours:
            raise FileExistsError(f"{path} exists and is not from an earlier demo; choose another --out")
    return path


def _table(curves: dict[str, list[Curve]]) -> str:
    def line(title: str, cells: Iterable[str]) -> str:
        return (f"{title:<20}" + "".join(f"{cell:<24}" for cell in cells)).rstrip()

    def cell(curve: Curve) -> str:
        capped = f"  ({curve.capped_share:.0%} capped)" if curve.capped.any() else ""
        return f"{curve.auc.mean():5.1f}{capped}"

    directions = [f"({'higher' if HIGHER_IS_BETTER[name] else 'lower'} is better)" for name in curves]
    ratios = [f"{ours.auc.mean() / grad.auc.mean():5.2f}" for ours, grad, _ in curves.values()]
    rows = zip(_METHODS, *curves.values(), strict=True)
    return "\n".join(
        [
            line("Mean AUC", curves),
            line("", directions),
            *(line(METHODS[name].title, map(cell, both)) for name, *both in rows),
            line("Greedy-AS / Grad", ratios),
            "",
            "Necessity is the smallest change to the top pixels that flips the prediction.",
            "Sufficiency is the smallest change that flips it while they are held fixed.",
            "Where no flip is found the point is capped: it counts as the largest possible change.",
        ]
    )


def _maps(explanations: list[Explanation]) -> Figure:
    columns = min(len(explanations[0].label), _SHOWN_DIGITS)
    figure = Figure(
        figsize=(_MAP_INCHES[0] * columns, _MAP_INCHES[1] * len(explanations)), layout="constrained"
    )
    for line, explanation in zip(
        figure.subplots(len(explanations), columns, squeeze=False), explanations, strict=True
    ):
        for row, axes in enumerate(line):
            explanation.draw(axes, row)
    return figure


def _curves(curves: dict[str, list[Curve]]) -> Figure:
    figure = Figure(figsize=(9.5, 3.8), layout="constrained")
    for axes, three in zip(figure.subplots(1, len(curves)), curves.values(), strict=True):
        for name, curve in zip(_METHODS, three, strict=True):
            curve.plot(axes, f"{METHODS[name].title} (AUC {curve.auc.mean():.1f})")
        # A few failures, counted at the cap, would flatten the rest on a linear axis.
        means = torch.stack([curve.values.mean(0) for curve in three])
        axes.set(yscale="log", ylim=(0.75 * float(means.min()), 1.5 * float(means.max())))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("The smallest change that flips the prediction: mean, with two standard errors")
    return figure
