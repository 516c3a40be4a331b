"""A run's results with their statistics, which every table, figure and sentence of the report reads."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastrob.criteria import HIGHER_IS_BETTER
from fastrob.study.controls import Control, controls_of
from fastrob.study.records import Array
from fastrob.study.results import Results
from fastrob.study.statistics import Standing, areas, fewest_inputs, standing_of


@dataclass(frozen=True, eq=False, repr=False)
class Findings:
    manifest: dict[str, Any]
    results: Results

    @property
    def methods(self) -> list[str]:
        return list(self.manifest["methods"])

    @property
    def criteria(self) -> list[str]:
        return list(self.manifest["settings"]["criteria"])

    @property
    def inputs(self) -> int:
        return len(self.results.position)

    @property
    def fractions(self) -> Array:
        return np.array(self.manifest["settings"]["fractions"])

    @cached_property
    def standings(self) -> dict[str, Standing]:
        return {
            criterion: standing_of(self.results, index, self.fractions, HIGHER_IS_BETTER[criterion])
            for index, criterion in enumerate(self.criteria)
        }

    @cached_property
    def controls(self) -> dict[str, dict[int, Control]]:
        """By criterion and method."""
        control = areas(self.results.control, self.fractions)
        return {
            criterion: controls_of(standing.auc, control[:, index], HIGHER_IS_BETTER[criterion])
            for index, (criterion, standing) in enumerate(self.standings.items())
        }

    @property
    def inputs_needed(self) -> int:
        """With fewer, no test can tell two of the methods apart."""
        return fewest_inputs(math.comb(len(self.methods), 2))

    @property
    def random(self) -> int:
        methods = self.manifest["methods"].values()
        return [(one["kind"], one["name"]) for one in methods].index(("built-in", "random"))


def direction(criterion: str) -> str:
    return "higher is better" if HIGHER_IS_BETTER[criterion] else "lower is better"
