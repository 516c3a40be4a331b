"""The attribution methods that the Greedy family is compared with."""

from fastrob.explainers.baselines.anchors import anchor
from fastrob.explainers.baselines.coalitions import loo, shap
from fastrob.explainers.baselines.gradcam import gradcam
from fastrob.explainers.baselines.masking import lime, occlusion, rise
from fastrob.explainers.baselines.meaningful import bbmp
from fastrob.explainers.baselines.paths import eg, ig
from fastrob.explainers.baselines.simple import cfx, grad, random, smoothgrad

__all__ = [
    "anchor",
    "bbmp",
    "cfx",
    "eg",
    "grad",
    "gradcam",
    "ig",
    "lime",
    "loo",
    "occlusion",
    "random",
    "rise",
    "shap",
    "smoothgrad",
]
