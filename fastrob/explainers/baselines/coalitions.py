"""The class's score as a game between features: leave-one-out, and sampled Shapley values."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.explainers.baselines.references import (
    checked_features,
    mean_over,
    mixed,
    own_seed,
    reference_of,
    samples_of,
)
from fastrob.explainers.options import Options
from fastrob.solver import Problem

MOST_FEATURES = {"loo": 10_000, "shap": 5000}
MOST_PASSES = 2_000_000  # per input


def loo(problem: Problem, options: Options) -> Tensor:
    """How far the score falls when one feature alone takes the reference's value."""
    reference = reference_of(problem, options.reference, _samples(problem, options, "loo"))

    def falls(source: Tensor, draw: Tensor) -> Tensor:
        scores, places, last = _play(
            problem, source, reference(source, draw), problem.space.x.new_zeros(1), torch.ne
        )
        return scores.gather(1, last) - scores.gather(1, places)

    return mean_over(problem, reference.draws, falls)


def shap(problem: Problem, options: Options) -> Tensor:
    """Each order is followed by its reverse, which is exact where features interact only in pairs."""
    samples = _samples(problem, options, "shap")
    pairs = (samples + 1) // 2
    reference = reference_of(problem, options.reference, pairs)
    keys = torch.rand(problem.space.features, pairs, generator=generator(own_seed(problem))).T
    keys = torch.stack([keys, -keys], 1).flatten(0, 1).to(problem.space.x)

    def contributions(source: Tensor, sample: Tensor) -> Tensor:
        removed = reference(source, sample // 2 % reference.draws)
        scores, places, last = _play(problem, source, removed, keys[sample], torch.lt)
        return scores.gather(1, (places + 1).minimum(last)) - scores.gather(1, places)

    return mean_over(problem, samples, contributions)


def _samples(problem: Problem, options: Options, method: str) -> int:
    features = checked_features(problem, method, MOST_FEATURES[method])
    return samples_of(options, method, MOST_PASSES // features)


def _play(
    problem: Problem, source: Tensor, removed: Tensor, keys: Tensor, keeps: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Lines each row's features up by `keys`, and scores each turn's coalition `keeps(places, turn)`.

    Returns the scores (k, F + 1), the features' places (k, F), and the last turn (k, 1), which keeps all.
    A feature that equals its reference costs no pass, and has that turn's place.
    """
    space = problem.space
    plays = space.changed(removed, source)
    last = plays.sum(1, keepdim=True)
    places = keys.where(plays, torch.inf).argsort(dim=1, stable=True).argsort(1).minimum(last)
    scores = removed.new_zeros(len(source), space.features + 1)
    turns = (torch.arange(space.features + 1, device=space.device) <= last).nonzero()
    for row, turn in (some.T for some in turns.split(problem.model.chunk)):
        points = mixed(problem, keeps(places[row], turn[:, None]), removed[row], source[row])
        scores[row, turn] = problem.scores(points, source[row])
    return scores, places, last
