"""How often each method finds a planted cause, and how well each criterion knows a better ranking."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

import fastrob as fr
from benchmarks.truth.planting import Planted
from fastrob.criteria import DEFAULT_FRACTIONS, HIGHER_IS_BETTER, evaluate_together
from fastrob.explainers import METHODS

OURS, OURS_FOR_SUFFICIENCY = "Greedy-AS", "Greedy-AS, sufficiency"
# The true ranking is corrupted by putting these shares of the features ahead of the cause.
DEPTHS = (0, 0.1, 0.2, 0.3, 0.4, 0.5)
# A method counts as finding the cause if it does so in this share of the inputs.
FINDS = 0.5


@dataclass(frozen=True)
class Scored:
    found: dict[str, fr.Localisation]  # by method
    near: dict[str, Tensor]  # (inputs,) whether the top feature is a cause, or a pixel next to one
    below_random: list[tuple[str, str]]  # methods that find the cause, and a criterion that puts them there
    agreement: dict[str, Tensor]  # by criterion, (inputs,) Kendall's tau with the order of DEPTHS


def scored(planted: Planted) -> Scored:
    given = planted.classifier, planted.x
    made = {
        METHODS[name].title: fr.explain(*given, name, **planted.options.get(name, {}))
        for name in planted.methods
    }
    ours = {OURS: fr.explain(*given), OURS_FOR_SUFFICIENCY: fr.explain(*given, criterion="sufficiency")}
    found = {title: fr.localisation(*given, one, planted.causes) for title, one in (made | ours).items()}
    rim = max_pool2d(planted.causes.float(), 3, 1, 1) if planted.causes.ndim == 3 else planted.causes
    near = {title: fr.localisation(*given, one, rim).hit for title, one in (made | ours).items()}
    finders = {title: one for title, one in made.items() if near[title].float().mean() >= FINDS}
    below = []
    for title, criteria in zip(ours, (("necessity", "deletion"), ("sufficiency", "insertion")), strict=True):
        pairs = fr.compare(*given, finders | {title: ours[title]}, criteria=criteria, gallery=0).pairwise()
        lost = pairs[(pairs["first"] == "random") & pairs["distinct"]]
        below += zip(lost["second"], lost["criterion"], strict=True)
    return Scored(found, near, below, _agreement(planted))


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
