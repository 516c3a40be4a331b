"""The ImageNet rows of the paper's Tables 1 and 2, and its figure of overlays."""

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

import fastrob as fr
from benchmarks import contest, record, verdict
from benchmarks.train import SEEDS

METHODS = {
    "ig": {"samples": 50},
    "eg": {"samples": 256},
    "shap": {"samples": 8},
    "loo": {},
    "bbmp": {"samples": 300},
    "cfx": {},
    "random": {},
}
_SHOWN_PHOTOS, _SHOWN_SHARE, _BACKGROUND = 4, 0.2, 32


def photos(folder: Path) -> list[Path]:
    """Every second file comes first, since solvers are tuned on the others (see `zoo.photos`)."""
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".png", ".jpg", ".jpeg"))
    return paths[SEEDS["report"] :: 2] + paths[SEEDS["tune"] :: 2]


def credits_of(paths: list[Path]) -> str:
    """From labels.csv, if their folder has one with the columns file, author, source and license."""
    if not (labels := paths[0].with_name("labels.csv")).exists():
        return ""
    rows = pd.read_csv(labels, index_col="file").loc[[path.name for path in paths]].itertuples()
    each = [f"[{row.author}]({row.source}) ([licence]({row.license}))" for row in rows]
    return f"Photos from the top, cropped and marked: {'; '.join(each)}."


def overlays(classifier: fr.Classifier, paths: list[Path], scores: Mapping[str, Tensor]) -> Figure:
    shown = fr.explain(classifier, paths, "random")
    columns = 1 + len(scores)
    figure = Figure(figsize=(1.9 * columns, 2.25 * len(paths)), layout="constrained")
    for row, line in enumerate(figure.subplots(len(paths), columns, squeeze=False)):
        line[0].imshow(shown.batch.x[row].permute(1, 2, 0))
        line[0].set_title(textwrap.shorten(shown.title(row), 24), size=10)
        line[0].set_axis_off()
        for axes, (title, values) in zip(line[1:], scores.items(), strict=True):
            replace(shown, scores=values[: len(paths)].to(shown.scores.device)).draw(axes, row, _SHOWN_SHARE)
            axes.set_title(title, size=10)
    return figure


def main() -> None:
    parser = contest.parser(__doc__, "a folder of photos", 100, METHODS)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--patch", type=int, default=16, help="side of the patches that SHAP and LOO remove")
    args = parser.parse_args()
    everything = photos(args.data)
    paths = everything[: args.count]
    classifier = fr.image_classifier(args.model, device=args.device)
    coarse = fr.image_classifier(args.model, device=args.device, patch=args.patch)
    background = classifier.encode(everything[-_BACKGROUND:]).x
    rows = contest.entries(args, METHODS | {"eg": METHODS["eg"] | {"background": background}}, coarse)
    run = verdict.Run(classifier, paths)
    text = (
        f"{args.model}, {len(paths)} photos, L2, {args.points} grid points. SHAP and LOO remove patches of "
        f"{args.patch} pixels a side, and every ranking is judged on single pixels. "
        f"{contest.provenance(args, 'photos/')}\n\n{contest.judged(args, run, rows, 'imagenet')}"
    )
    recipes = {title: rows[title]["necessity"] for title in ("Grad", "IG", "EG") if title in rows}
    recipes |= {f"Greedy-AS, {name}": rows["Greedy-AS"][name] for name in ("necessity", "sufficiency")}
    scores = {title: run.scores(recipe) for title, recipe in recipes.items()}
    figure = overlays(classifier, paths[:_SHOWN_PHOTOS], scores)
    record.save(figure, "imagenet-overlays.jpg", args.publish)
    picture = "![The top fifth of the pixels by each method](imagenet-overlays.jpg)"
    record.report("imagenet", f"{text}\n\n{picture}\n\n{credits_of(paths[:_SHOWN_PHOTOS])}", args.publish)


if __name__ == "__main__":
    main()
