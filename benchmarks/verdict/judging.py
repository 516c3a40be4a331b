"""Explains by each recipe once, and has `compare` judge the rankings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fastrob as fr
from benchmarks.verdict.entries import CRITERIA, Entry, Recipe
from fastrob.criteria import ROBUSTNESS_CRITERIA
from fastrob.explainers import METHODS
from fastrob.study.statistics import other_caps


@dataclass(frozen=True, eq=False)
class Verdict:
    """One ranking under one criterion, over all inputs."""

    percents: Tensor  # (points,)
    values: Tensor  # (inputs, points)
    mild: Tensor  # the same, with a failure counted as the largest norm that a mask of its own size allows
    capped: float  # the share of failures
    gradients: float  # per input, spent on explaining

    @property
    def auc(self) -> Tensor:
        return torch.trapezoid(self.values.double(), self.percents)

    @property
    def mild_auc(self) -> Tensor:
        return torch.trapezoid(self.mild.double(), self.percents)


class Run:
    """One model and its inputs, with one contrast class for each or none."""

    def __init__(self, classifier: fr.Classifier, inputs: Any, contrast: Tensor | None = None) -> None:
        self._classifier, self._inputs, self._contrast = classifier, inputs, contrast
        self._explained: dict[str, tuple[Tensor, float]] = {}

    def scores(self, recipe: Recipe) -> Tensor:
        scores = self._explain(recipe)[0]
        return scores.abs() if recipe.magnitude else scores

    def judge(
        self, entries: Mapping[str, Entry], criteria: Sequence[str] = CRITERIA, **settings: Any
    ) -> dict[str, dict[str, Verdict]]:
        """Verdicts by criterion and title. `settings` go to `compare`."""
        return {
            name: self._judged(
                {title: one[name] for title, one in entries.items() if name in one}, name, settings
            )
            for name in criteria
        }

    def _judged(
        self, recipes: dict[str, Recipe], criterion: str, settings: Mapping[str, Any]
    ) -> dict[str, Verdict]:
        methods = {
            title: "random" if one.method == "random" else self.scores(one) for title, one in recipes.items()
        }
        question = {"criteria": criterion, "contrast": self._contrast, "pool": "mean", "gallery": 0}
        if criterion not in ROBUSTNESS_CRITERIA:
            settings = {name: value for name, value in settings.items() if name != "solver"}
        findings = fr.compare(self._classifier, self._inputs, methods, **question, **settings).findings
        values, capped = findings.results.values[:, 0], findings.results.capped[:, 0]
        mild = other_caps(values, capped, findings.results.point_cap[:, 0])[0]
        return {
            title: Verdict(
                100 * torch.from_numpy(findings.fractions),
                *(torch.from_numpy(curves[:, place]) for curves in (values, mild)),
                float(capped[:, place].mean()),
                self._explain(recipe)[1],
            )
            for place, (title, recipe) in enumerate(recipes.items())
        }

    def _explain(self, recipe: Recipe) -> tuple[Tensor, float]:
        key, classifier = (
            repr((recipe.method, recipe.options, recipe.coarse)),
            recipe.coarse or self._classifier,
        )
        if key not in self._explained and callable(recipe.method):
            self._explained[key] = recipe.method(classifier, self._inputs, self._contrast, **recipe.options)
        elif key not in self._explained:
            contrast = self._contrast if METHODS[recipe.name].contrastive else None
            found = fr.explain(classifier, self._inputs, recipe.name, contrast=contrast, **recipe.options)
            scores, space = found.scores, found.space
            if recipe.coarse:
                scores = space.spread(scores.flatten(1), space.everyone).view(-1, *space.input_shape)
            self._explained[key] = scores.cpu(), found.gradients
        return self._explained[key]
