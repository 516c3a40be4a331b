"""The network, digits, methods and output that the experiments share."""

import argparse
import textwrap
from collections.abc import Mapping
from dataclasses import replace

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import fastrob as fr
from benchmarks import record, verdict, zoo
from fastrob.criteria.ranking import ranks_of

PIXELS = 28 * 28
BLACK = 0.1  # a pixel below this counts as black
_COLOURS = torch.tensor([[0.95, 0.15, 0.1], [0.1, 0.6, 1.0]])  # a marked pixel that is inked, or black


def parser(description: str | None, digits: int) -> argparse.ArgumentParser:
    made = record.parser(description)
    made.add_argument("--digits", type=int, default=digits, help="how many (default: %(default)s)")
    made.add_argument("--budget", type=int, help="Greedy-AS's gradients per digit (default: its own)")
    return made


class Experiment:
    """The network, the digits and the methods of one experiment."""

    def __init__(self, arguments: argparse.Namespace, split: str = "report") -> None:
        self._publish = arguments.publish
        self.classifier = fr.Classifier(zoo.network("cnn", split), bounds=(0, 1))
        self.x = zoo.digits(split, arguments.digits)[0]
        self.label = self.classifier.model(self.x).argmax(1)
        self.run = verdict.Run(self.classifier, self.x)
        self.greedy_options = {"budget": arguments.budget} if arguments.budget else {}

        eg = {"background": zoo.digits("train", 4000)[0], "samples": 1000}
        plain: Mapping[str, dict] = {
            name: {} for name in ("grad", "ig", "shap", "loo", "bbmp", "cfx", "random")
        }
        self.baselines = verdict.baselines({**plain, "eg": eg})
        samples = {"ig": 25, "shap": 8, "loo": 4}
        self.noise_baselines = verdict.baselines(
            {name: {"reference": "uniform", "samples": count} for name, count in samples.items()},
            suffix=", noise",
        )
        self.greedy_as = verdict.optimised("greedy-as", **self.greedy_options)
        self.greedy_rankings = {f"Greedy-AS, {name}": self.greedy_as[name] for name in verdict.CRITERIA[:2]}

    def variant(
        self, classifier: fr.Classifier | None = None, x: Tensor | None = None, contrast: Tensor | None = None
    ) -> verdict.Run:
        return verdict.Run(classifier or self.classifier, self.x if x is None else x, contrast)

    def signed(self, *titles: str) -> dict[str, verdict.Recipe]:
        """Baselines with their scores as `explain` returns them."""
        return {title: (self.baselines | self.noise_baselines)[title]["deletion"] for title in titles}

    def ranks(self, recipe: verdict.Recipe, run: verdict.Run | None = None) -> Tensor:
        """(digits, pixels) each pixel's place from 0, with ties at random."""
        scores = (run or self.run).scores(recipe).flatten(1)
        return ranks_of(scores, torch.ones_like(scores, dtype=torch.bool), torch.arange(len(scores)))

    def report(self, block: str, markdown: str, figure: Figure | None = None) -> None:
        parts = [markdown, f"{len(self.x)} digits; {record.provenance()}"]
        if figure is not None:
            record.save(figure, f"mnist-{block}.png", self._publish)
            parts.insert(0, f"![{figure.get_label()}](mnist-{block}.png)")
        record.report(f"mnist-{block}", "\n\n".join(parts), self._publish)


def tenths(values: Tensor) -> str:
    return verdict.estimate(values, decimals=1)


def seeded(recipe: verdict.Recipe, seed: int) -> verdict.Recipe:
    return replace(recipe, options={**recipe.options, "seed": seed}) if seed else recipe


def top(ranks: Tensor, percent: int) -> Tensor:
    return ranks < round(PIXELS * percent / 100)


def overlap(ranks: Tensor, others: Tensor, percent: int) -> Tensor:
    """(digits,) the percentage of one ranking's top pixels that are also the other's."""
    return 100 * (top(ranks, percent) & top(others, percent)).sum(-1) / top(ranks, percent).sum(-1)


def map_grid(label: str, x: Tensor, rows: Mapping[str, Tensor | None], percent: int) -> Figure:
    """A column per digit and a row per ranking, with the top pixels in red if inked and in blue if black."""
    figure = Figure(figsize=(1.6 + 0.85 * len(x), 0.85 * len(rows) + 0.1), layout="constrained")
    figure.set_label(label)
    grid = figure.subplots(len(rows), len(x), squeeze=False)
    for line, (title, ranks) in zip(grid, rows.items(), strict=True):
        for column, axes in enumerate(line):
            _draw_map(axes, x[column, 0], None if ranks is None else top(ranks[column], percent))
        line[0].set_ylabel(textwrap.fill(title, 16), rotation=0, ha="right", va="center")
    return figure


def _draw_map(axes: Axes, digit: Tensor, marked: Tensor | None) -> None:
    picture = digit[..., None].expand(-1, -1, 3)
    if marked is not None:
        picture = _COLOURS[(digit < BLACK).long()].where(marked.view(28, 28, 1), picture)
    axes.imshow(picture.numpy(), interpolation="nearest")
    axes.set(xticks=[], yticks=[])
