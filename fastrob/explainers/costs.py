"""About what each method spends on one input, for saying beforehand how long a comparison will take."""

from dataclasses import astuple, dataclass
from typing import Self

from fastrob.criteria.maps import is_grid
from fastrob.explainers.baselines.references import SAMPLES
from fastrob.explainers.greedy import default_budget, estimator_for
from fastrob.explainers.options import Options
from fastrob.solver import Problem
from fastrob.solver.choice import replaces_words

_GRADIENTS = {"grad": 1, "gradcam": 1, "cfx": 200} | {
    name: SAMPLES[name] for name in ("ig", "smoothgrad", "eg", "bbmp")
}
_PASSES = {"rise": SAMPLES["rise"], "lime": SAMPLES["lime"], "random": 0}
_PASSES_PER_FEATURE = {"loo": 1, "shap": SAMPLES["shap"], "occlusion": 1}
_PASSES_PER_WORD = {"greedy-as": 40, "cfx": 55, "greedy": 80, "banzhaf": 80}  # where words are replaced
_IMAGE_WINDOWS, _ANCHOR_ROUNDS = 169, 5
_ROUNDS, _PAIRED_SUBSETS, _SUBSETS_PER_FEATURE, _MOST_SUBSETS, _GRADIENTS_PER_SOLVE = 9, 3, 16, 5000, 20


@dataclass(frozen=True)
class Cost:
    gradients: float = 0
    passes: float = 0  # forward only
    seconds: float = 0  # of code that can only be timed

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> Self:
        return type(self)(*(times * one for one in astuple(self)))


def cost_of(problem: Problem, method: str, options: Options) -> Cost:
    features = int(problem.space.counted[0].sum())
    if replaces_words(problem) and method in _PASSES_PER_WORD and options.estimator is None:
        halved = method == "greedy-as" and options.criterion == "necessity"
        return Cost(passes=features * _PASSES_PER_WORD[method] / (1 + halved))
    if method in _GRADIENTS:
        return Cost(options.samples or _GRADIENTS[method])
    if method in _PASSES:
        return Cost(passes=options.samples or _PASSES[method])
    if method == "occlusion" and is_grid(problem.space):
        return Cost(passes=_IMAGE_WINDOWS)
    if method in _PASSES_PER_FEATURE:
        return Cost(passes=features * (options.samples or _PASSES_PER_FEATURE[method]))
    if method == "anchor":
        return Cost(passes=_ANCHOR_ROUNDS * (options.samples or SAMPLES["anchor"]))
    estimator = estimator_for(problem, options)
    if method == "greedy-as" and estimator == "dual":
        return Cost(options.budget or default_budget(features, options.criterion))
    if method == "banzhaf" or estimator == "regression":
        solves = options.subsets or min(_SUBSETS_PER_FEATURE * features, _MOST_SUBSETS)
    else:
        solves = features * (1 if method == "greedy" else options.subsets or _PAIRED_SUBSETS)
    rounds = 1 if method == "banzhaf" else min(options.rounds or _ROUNDS, features / 2)
    return Cost(rounds * solves * _GRADIENTS_PER_SOLVE)
