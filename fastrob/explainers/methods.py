"""The methods that `explain` knows by name."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fastrob.explainers import baselines, greedy
from fastrob.explainers.found import Found
from fastrob.explainers.options import Options
from fastrob.solver import Problem


@dataclass(frozen=True)
class Method:
    title: str
    run: Callable[[Problem, Options], Tensor | Found]  # to scores (B, F)
    options: tuple[str, ...] = ()  # the fields of Options that it reads, besides criterion
    optimises: bool = False  # whether its ranking depends on the criterion
    contrastive: bool = True  # whether it takes a contrast


METHODS = {
    "greedy-as": Method(
        "Greedy-AS", greedy.greedy_as, ("estimator", "budget", "rounds", "subsets", "solver"), True
    ),
    "greedy": Method("Greedy", greedy.greedy, ("rounds", "solver"), True),
    "banzhaf": Method("One-step Banzhaf", greedy.banzhaf, ("subsets", "solver"), True),
    "grad": Method("Grad", baselines.grad, ("pool",)),
    "ig": Method("IG", baselines.ig, ("samples", "reference", "pool")),
    "eg": Method("EG", baselines.eg, ("samples", "background", "pool")),
    "shap": Method("SHAP", baselines.shap, ("samples", "reference")),
    "loo": Method("LOO", baselines.loo, ("samples", "reference")),
    "bbmp": Method("BBMP", baselines.bbmp, ("samples", "reference")),
    "cfx": Method("CFX", baselines.cfx, ("solver",)),
    "anchor": Method("Anchor", baselines.anchor, ("samples", "reference", "background")),
    "gradcam": Method("Grad-CAM", baselines.gradcam, ("layer",)),
    "smoothgrad": Method("SmoothGrad", baselines.smoothgrad, ("samples", "pool")),
    "occlusion": Method("Occlusion", baselines.occlusion, ("samples", "reference", "window")),
    "rise": Method("RISE", baselines.rise, ("samples", "reference", "window")),
    "lime": Method("LIME", baselines.lime, ("samples", "reference", "window")),
    "random": Method("Random", baselines.random, contrastive=False),
}
