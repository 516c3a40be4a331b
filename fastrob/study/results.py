"""What a comparison measured, as arrays over its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from fastrob.study.records import Array, Ranking, Record


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """For N inputs, C criteria, M methods and G grid points."""

    position: Array  # (N,) each input's place in the data
    label: Array  # (N,) the predicted class
    values: Array  # (N, C, M, G)
    capped: Array  # (N, C, M, G) True where no flip was found, and `values` holds the cap
    point_cap: Array  # (N, C, G) the largest norm that a mask of that size allows; inf where there is none
    seconds: Array  # (N, C, M) spent on the ranking, as the mean over the input's part
    gradients: Array  # (N, C, M) likewise; NaN where unknown
    judge_gradients: Array  # (N, C, M)
    control: Array  # (N, C, M, G) the values of the method's map of another input; NaN where it has none
    gallery: list[dict[str, Any]]

    @classmethod
    def of_part(cls, manifest: dict[str, Any], rows: range, record: Record) -> Self | None:
        """None unless the record has every method on every criterion."""
        grid = rankings_by_criterion(manifest)
        if not all(record.has(one, criterion) for criterion, line in grid.items() for one in line):
            return None
        ranked = [[record.rankings[one] for one in line] for line in grid.values()]
        judged = [
            [one.judged[criterion] for one in line] for criterion, line in zip(grid, ranked, strict=True)
        ]

        def curves(name: str) -> Array:
            absent = np.full_like(judged[0][0].values, np.nan)
            found = [[absent if (a := getattr(one, name)) is None else a for one in line] for line in judged]
            return np.moveaxis(np.array(found), 2, 0)

        def costs(name: str) -> Array:
            found = np.array([[getattr(one, name) for one in line] for line in ranked], dtype=float)
            return np.tile(found, (len(rows), 1, 1))

        return cls(
            position=np.array(rows),
            label=record.label,
            values=curves("values"),
            capped=curves("capped"),
            point_cap=curves("point_cap")[:, :, 0],
            seconds=costs("seconds"),
            gradients=costs("gradients"),
            judge_gradients=curves("gradients"),
            control=curves("control"),
            gallery=_examples(grid, record),
        )

    @classmethod
    def joined(cls, parts: Sequence["Results"]) -> Self:
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in ARRAYS}
        return cls(**arrays, gallery=[example for part in parts for example in part.gallery])


ARRAYS = [one.name for one in fields(Results) if one.name != "gallery"]


def rankings_by_criterion(manifest: dict[str, Any]) -> dict[str, list[Ranking]]:
    """For each criterion, the ranking of each method that it judges."""
    return {
        criterion: [(label, method["goals"][place]) for label, method in manifest["methods"].items()]
        for place, criterion in enumerate(manifest["settings"]["criteria"])
    }


def _examples(grid: dict[str, list[Ranking]], record: Record) -> list[dict[str, Any]]:
    examples: dict[int, dict[str, Any]] = {}
    for own in map(dict.fromkeys, zip(*grid.values(), strict=True)):
        for label, goal in own:
            for panel in record.rankings[label, goal].panels:
                example = {"input": panel["input"], "title": panel["title"], "panels": []}
                caption = {"method": label, "goal": goal if len(own) > 1 else None}
                examples.setdefault(panel["input"], example)["panels"].append(panel | caption)
    return list(examples.values())
