"""How often each method finds a planted cause, and how well each criterion knows a better ranking."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

import fastrob as fr
from benchmarks.truth.planting import Planted
from fastrob.criteria import DEFAULT_FRACTIONS, HIGHER_IS_BETTER, evaluate_together
from fastrob.explainers import METHODS

# The true ranking is corrupted by putting these shares of the features ahead of the cause.
DEPTHS = (0, 0.1, 0.2, 0.3, 0.4, 0.5)
# A method counts as finding the cause if it does so in this share of the inputs.
FINDS = 0.5


@dataclass(frozen=True)
class Scored:
    # By method: (inputs,) whether the top feature is a cause, or a pixel next to one, and the strict scores.
    near: dict[str, Tensor] = field(default_factory=dict)
    found: dict[str, fr.Localisation] = field(default_factory=dict)
    below_random: set[tuple[str, str]] = field(default_factory=set)  # methods, with the criterion
    agreement: dict[str, Tensor] = field(default_factory=dict)  # by criterion, (inputs,) Kendall's tau

    def __or__(self, other: "Scored") -> "Scored":
        return Scored(*map(or_, vars(self).values(), vars(other).values()))


def scored(planted: Planted) -> Scored:
    given = planted.classifier, planted.x
    made = {
        METHODS[name].title: fr.explain(*given, name, **planted.options.get(name, {}))
        for name in planted.methods
    }
    baselines = _found(planted, made)
    finders = {title: one for title, one in made.items() if baselines.near[title].float().mean() >= FINDS}
    parts = [
        baselines,
        _ours(planted, "Greedy-AS", ("necessity", "deletion"), finders),
        _ours(
            planted, "Greedy-AS, sufficiency", ("sufficiency", "insertion"), finders, criterion="sufficiency"
        ),
    ]
    if "eg" in planted.options:
        parts.append(with_background(planted))
    return reduce(or_, parts, Scored(agreement=_agreement(planted) if planted.judged else {}))


def with_background(planted: Planted) -> Scored:
    """Greedy-AS, given the data that EG is given."""
    return _ours(planted, "Greedy-AS, background", tuple(HIGHER_IS_BETTER), {}, **planted.options["eg"])


def _found(planted: Planted, made: dict[str, fr.Explanation]) -> Scored:
    given, causes = (planted.classifier, planted.x), planted.causes
    rim = max_pool2d(causes.float(), 3, 1, 1) if causes.ndim == 3 else causes
    return Scored(
        found={title: fr.localisation(*given, one, causes) for title, one in made.items()},
        near={title: fr.localisation(*given, one, rim).hit for title, one in made.items()},
    )


def _ours(
    planted: Planted, title: str, criteria: Sequence[str], others: dict[str, fr.Explanation], **options: Any
) -> Scored:
    made = {title: fr.explain(planted.classifier, planted.x, **options)}
    if not planted.judged:
        return _found(planted, made)
    pairs = fr.compare(planted.classifier, planted.x, others | made, criteria=criteria, gallery=0).pairwise()
    lost = pairs[(pairs["first"] == "random") & pairs["distinct"]]
    return replace(
        _found(planted, made), below_random=set(zip(lost["second"], lost["criterion"], strict=True))
    )


def corrupted(causes: Tensor) -> list[Tensor]:
    """Scores for each of DEPTHS. The other features keep one random order."""
    flat = causes.flatten(1)
    others = torch.rand(flat.shape, generator=torch.Generator().manual_seed(0)).where(~flat, 2)
    places, width = others.argsort(1).argsort(1).double(), flat.shape[1]
    ahead = [places.where(~flat, round(depth * width) - 1 + places / width) for depth in DEPTHS]
    return [-one.view(causes.shape) for one in ahead]


def _agreement(planted: Planted) -> dict[str, Tensor]:
    rankings, merits = corrupted(planted.causes), {}
    settings = [(name, name, {}) for name in HIGHER_IS_BETTER]
    if is_image := planted.causes.ndim == 3:
        settings += [(f"{name}, black", name, {"reference": 0}) for name in ("insertion", "deletion")]
    for title, criterion, keywords in settings:
        curves = evaluate_together(planted.classifier, planted.x, rankings, criterion, **keywords)
        merits[title] = torch.stack([one.auc * (1 if one.higher_is_better else -1) for one in curves], 1)
    if is_image:
        road = torch.stack([_road(planted, one) for one in rankings], 2)
        merits["ROAD"], merits["ROAD, logit"] = -road
    better, worse = torch.triu_indices(len(DEPTHS), len(DEPTHS), 1)
    return {title: (one[:, better] - one[:, worse]).sign().mean(1) for title, one in merits.items()}


def _road(planted: Planted, scores: Tensor) -> Tensor:
    """(2, inputs) after Quantus's noisy linear imputation, over the grid: how often the prediction stands,
    which is what its ROAD metric reports, and the class's mean logit."""
    from quantus.functions.perturb_func import noisy_linear_imputation

    np.random.seed(0)
    model, order, results = (
        planted.classifier.model,
        scores.flatten(1).argsort(1, descending=True).numpy(),
        [],
    )
    for x, pixels, label in zip(planted.x.numpy(), order, model(planted.x).argmax(1), strict=True):
        imputed = [
            noisy_linear_imputation(x, pixels[: round(share * len(pixels))]) for share in DEFAULT_FRACTIONS
        ]
        logits = model(torch.tensor(np.stack(imputed)).float())
        results.append([(logits.argmax(1) == label).float().mean(), logits[:, label].mean()])
    return torch.tensor(results).T
