"""Plants causes in models, and reports which methods find them and which criteria know a better ranking."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from benchmarks import record
from benchmarks.truth import images, tables, texts
from benchmarks.truth.scoring import DEPTHS, FINDS, Scored, scored

SETTINGS = {
    "digits, marker": (partial(images.digits, False), images.ARCHITECTURES),
    "digits, missing marker": (partial(images.digits, True), images.ARCHITECTURES),
    "photos, marker": (partial(images.photos, False), images.ARCHITECTURES),
    "photos, missing marker": (partial(images.photos, True), images.ARCHITECTURES),
    "large photos, marker": (partial(images.photos, False), images.PRETRAINED),
    "large photos, missing marker": (partial(images.photos, True), images.PRETRAINED),
    "text, word": (partial(texts.words, ("zebra",)), texts.ARCHITECTURES),
    "text, word pair": (partial(texts.words, ("zebra", "quartz")), texts.ARCHITECTURES),
    "table, leak": (partial(tables.credit, ("leak",)), tables.ARCHITECTURES),
    "table, interaction": (partial(tables.credit, ("first", "second")), tables.ARCHITECTURES),
}
_PAGE = """**How often the top feature is a planted cause, or in an image a pixel next to one.** A model
knows a marker by its contrast with the pixels around it, so these are part of the cause.

{near}

**How often it is a planted feature itself.**

{hits}

**The share of causes among as many top features as there are causes.**

{precision}

**How well each criterion recovers the order of corrupted rankings**, in which
{depths} of the features come ahead of the cause.
The figure is the mean of Kendall's tau for each input, with a tie counted as 0.

{agreement}

**Verdicts below random**, for Greedy-AS and the methods that find the cause in {finds:.0%} of the inputs or
more: {below}.

Each setting has {count} inputs for each of its models:
{models}.
Undoing the cause changes the prediction of
every input. All methods run with their defaults, and gradient methods not on trees. On images, EG and
"Greedy-AS, background" are given 48 training images. The photos are crops of
{small} pixels a side. The large ones have {large}, and a fine-tuned MobileNetV3, whose architecture
was also used in tuning; no criteria are run on them."""


def table(results: dict[str, list[Scored]], values: Callable[[Scored], dict[str, Tensor]], form: str) -> str:
    """A column for each setting. The best in each is bold, and only what ran in all has a mean."""
    columns = []
    for models in results.values():
        each = [values(one) for one in models]
        titles = dict.fromkeys(title for one in each for title in one)
        columns.append(
            {key: float(torch.cat([one[key] for one in each if key in one]).float().mean()) for key in titles}
        )
    rows = []
    for title in dict.fromkeys(title for column in columns for title in column):
        cells = [
            ("**{}**" if column[title] == max(column.values()) else "{}").format(format(column[title], form))
            if title in column
            else ""
            for column in columns
        ]
        is_whole = all(title in column for column in columns)
        rows.append((is_whole, fmean(column[title] for column in columns if title in column), title, cells))
    ranked = [
        [title, *cells, format(mean, form) if is_whole else ""]
        for is_whole, mean, title, cells in sorted(rows, reverse=True)
    ]
    return record.table(["", *results, "mean"], ranked)


def markdown(results: dict[str, list[Scored]], count: int, split: str) -> str:
    below = [
        f"{method} on {criterion} ({setting}, {architecture})"
        for setting, models in results.items()
        for architecture, one in zip(SETTINGS[setting][1][split], models, strict=True)
        for method, criterion in sorted(one.below_random)
    ]
    judged = {setting: models for setting, models in results.items() if models[0].agreement}
    kinds = {"images": images, "text": texts, "tables": tables}
    return _PAGE.format(
        near=table(results, lambda one: one.near, ".0%"),
        hits=table(results, lambda one: {name: found.hit for name, found in one.found.items()}, ".0%"),
        precision=table(
            results, lambda one: {name: found.precision for name, found in one.found.items()}, ".0%"
        ),
        depths=", ".join(f"{depth:.0%}" for depth in DEPTHS),
        agreement=table(judged, lambda one: one.agreement, ".2f"),
        finds=FINDS,
        below="; ".join(below) or "none",
        count=count,
        small=images.SMALL_CROP,
        large=images.LARGE_CROP,
        models="; ".join(
            f"{' and '.join(one.ARCHITECTURES[split])} for {kind}" for kind, one in kinds.items()
        ),
    )


def main() -> None:
    parser = record.parser(__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with photos/, yahoo_answers.csv and german_credit.csv"
    )
    parser.add_argument("--count", type=int, default=16, help="inputs for each model")
    parser.add_argument("--split", choices=("tune", "report"), default="report")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()
    results = {}
    for name in args.settings:
        plant, architectures = SETTINGS[name]
        results[name] = [
            scored(plant(args.data, one, args.split, args.count)) for one in architectures[args.split]
        ]
        print(f"{name}: done", flush=True)
    parts = [markdown(results, args.count, args.split), record.provenance(data={args.data: "DATA"})]
    record.report("truth", "\n\n".join(parts), args.publish)


if __name__ == "__main__":
    main()
