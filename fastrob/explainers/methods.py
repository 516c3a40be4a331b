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
    smooth: bool = False  # whether its maps of images are smooth or coarse
    by_captum: bool = False


_MASKING = ("samples", "reference", "window")
METHODS = {
    "greedy-as": Method(
        "Greedy-AS",
        greedy.greedy_as,
        ("estimator", "budget", "rounds", "subsets", "solver", "background"),
        True,
    ),
    "greedy": Method("Greedy", greedy.greedy, ("rounds", "solver"), True),
    "banzhaf": Method("One-step Banzhaf", greedy.banzhaf, ("subsets", "solver"), True),
    "grad": Method("Grad", baselines.grad, ("pool",)),
    "ig": Method("IG", baselines.ig, ("samples", "reference", "pool")),
    "eg": Method("EG", baselines.eg, ("samples", "background", "pool")),
    "shap": Method("SHAP", baselines.shap, ("samples", "reference")),
    "loo": Method("LOO", baselines.loo, ("samples", "reference")),
    "bbmp": Method("BBMP", baselines.bbmp, ("samples", "reference"), smooth=True),
    "cfx": Method("CFX", baselines.cfx, ("solver",)),
    "anchor": Method("Anchor", baselines.anchor, ("samples", "reference", "background")),
    "gradcam": Method("Grad-CAM", baselines.gradcam, ("layer",), smooth=True, by_captum=True),
    "smoothgrad": Method("SmoothGrad", baselines.smoothgrad, ("samples", "pool")),
    "occlusion": Method("Occlusion", baselines.occlusion, _MASKING, smooth=True, by_captum=True),
    "rise": Method("RISE", baselines.rise, _MASKING, smooth=True),
    "lime": Method("LIME", baselines.lime, _MASKING, smooth=True),
    "random": Method("Random", baselines.random, contrastive=False),
}
