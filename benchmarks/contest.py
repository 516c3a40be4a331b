"""What the benchmarks of images and text share: size options, judging, and the record of the run."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import fastrob as fr
from benchmarks import record, verdict


def parser(
    description: str | None, data: str, count: int, methods: Mapping[str, Any]
) -> argparse.ArgumentParser:
    made = record.parser(description)
    made.add_argument("data", type=Path, help=data)
    made.add_argument("--count", type=int, default=count, help="inputs to explain")
    made.add_argument(
        "--methods", nargs="*", choices=methods, default=list(methods), help="baselines besides Grad"
    )
    made.add_argument("--budget", type=int, help="gradients per input for each Greedy-AS ranking")
    made.add_argument("--points", type=int, default=9, help="grid points from 5 to 45 %% of the features")
    made.add_argument("--effort", type=float, help="of the judging solver; by default that of evaluate")
    made.add_argument("--samples", type=float, default=1.0, help="scales the baselines' numbers of samples")
    made.add_argument("--device", default="cpu")
    return made


def entries(
    args: argparse.Namespace, methods: Mapping[str, Mapping[str, Any]], coarse: fr.Classifier | None = None
) -> dict[str, verdict.Entry]:
    chosen: dict[str, dict[str, Any]] = {"grad": {}} | {name: dict(methods[name]) for name in args.methods}
    for options in chosen.values():
        if "samples" in options:
            options["samples"] = max(1, round(args.samples * options["samples"]))
    budget = {"budget": args.budget} if args.budget else {}
    return verdict.baselines(chosen, coarse=coarse) | verdict.greedy_as(both=False, **budget)


def judged(
    args: argparse.Namespace, run: verdict.Run, rows: Mapping[str, verdict.Entry], paper: str | None
) -> str:
    """The tables, as Markdown."""
    settings: dict[str, Any] = {"fractions": np.linspace(0.05, 0.45, args.points).tolist()}
    if args.effort:
        settings["solver"] = fr.Search(args.effort)
    return verdict.tables(run.judge(rows, **settings), paper)


def provenance(args: argparse.Namespace, placeholder: str) -> str:
    return record.provenance(getattr(args, "device", "cpu"), {args.data: placeholder})


def words_figure(explanations: Mapping[str, fr.Explanation]) -> Figure:
    """For each text, a line per method with its top five words highlighted."""
    first = next(iter(explanations.values()))
    texts, methods = len(first.label), len(explanations)
    figure = Figure(figsize=(7.4, texts * (0.4 + 0.95 * methods)), layout="constrained")
    for row, part in enumerate(np.atleast_1d(figure.subfigures(texts, 1))):
        part.suptitle(first.title(row), x=0.01, ha="left", weight="bold", size=10)
        for (label, axes), (title, found) in zip(
            part.subplots(methods, 2, width_ratios=(1, 6), squeeze=False), explanations.items(), strict=True
        ):
            found.draw(axes, row, 0)
            axes.set_title("")
            label.annotate(
                title, (0.1, 1), (0, -12.4), "axes fraction", "offset points", size=9, in_layout=False
            )
            label.set_axis_off()
    return figure
