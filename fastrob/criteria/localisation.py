"""Scores attributions against features that are known to cause the prediction."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastrob.checks import InputError, as_flags, refuse_inputs
from fastrob.criteria.evaluate import Explained, question_of
from fastrob.criteria.ranking import feature_scores, ranks_of, tie_seeds
from fastrob.model import Classifier
from fastrob.solver import Problem, open_problem


@dataclass(frozen=True, eq=False, repr=False)
class Localisation:
    """One value for each input; higher is better.

    Attributes:
        hit: whether the top feature is a cause, as in the pointing game.
        precision: the share of causes among as many top features as there are causes.
        mass: the causes' share of the positive scores.
        chance: what `hit` and `precision` come to for a random ranking, on average.
    """

    hit: Tensor
    precision: Tensor
    mass: Tensor
    chance: Tensor

    def __repr__(self) -> str:
        means = ", ".join(f"{name}={values.double().mean():.3g}" for name, values in vars(self).items())
        return f"Localisation(inputs={len(self.hit)}, {means})"


def localisation(
    classifier: Classifier, x: Any, scores: Any, causes: Any, *, pool: str | None = None, seed: int = 0
) -> Localisation:
    """Says how well each input's scores single out its known causes.

    Args:
        scores, pool: as for `evaluate`.
        causes: True for the features that cause the prediction, in one mask for all inputs or one for each.
            In a mask of elements, any element makes its feature a cause. Where features have names, as
            columns and words do, it may be a list of names for all inputs, or one for each.
    """
    explanations = [scores] if isinstance(scores, Explained) else []
    with open_problem(classifier, x, **question_of(explanations, {"seed": seed})) as problem:
        for explanation in explanations:
            explanation.need_for(problem)
        space = problem.space
        values, truth = feature_scores(space, scores, pool), _masks(problem, causes) & space.counted
    refuse_inputs(~truth.any(1), "has no cause among its features")
    ranks, sizes = ranks_of(values, space.counted, tie_seeds(space, seed)), truth.sum(1)
    positive = values.clamp(0, torch.finfo(torch.float32).max) * space.counted
    return Localisation(
        hit=(truth & (ranks == 0)).any(1),
        precision=(truth & (ranks < sizes[:, None])).sum(1) / sizes,
        mass=(normalize(positive, 1, eps=1e-300) * truth).sum(1).float(),
        chance=sizes / space.counted.sum(1),
    )


def _masks(problem: Problem, causes: Any) -> Tensor:
    """(B, F)"""
    space = problem.space
    if _are_names(causes):
        return _named(problem, [causes] * len(space))
    if isinstance(causes, list | tuple) and any(map(_are_names, causes)):
        return _named(problem, causes)
    flags = as_flags("causes", causes).to(space.device)
    for shape in (space.feature_shape, space.input_shape):
        if flags.shape in (shape, (len(space), *shape)):
            flags = flags.expand(len(space), *shape).flatten(1)
            is_of_features = shape == space.feature_shape
            return flags if is_of_features else space.pool(flags.float(), space.everyone, "amax") > 0
    raise ValueError(
        f"causes has shape {tuple(flags.shape)}; give {space.feature_shape} for one mask, "
        f"or {(len(space), *space.feature_shape)} for one per input"
    )


def _are_names(value: Any) -> bool:
    return (
        isinstance(value, list | tuple | set) and bool(value) and all(isinstance(one, str) for one in value)
    )


def _named(problem: Problem, causes: Collection[Collection[str]]) -> Tensor:
    names, masks = problem.batch.feature_names, torch.zeros(problem.space.counted.shape, dtype=torch.bool)
    if names is None:
        raise ValueError("causes holds names, but these features have none; give a mask")
    if len(causes) != len(names):
        raise ValueError(f"causes has {len(causes)} lists of names for {len(names)} inputs")
    for row, (own, wanted) in enumerate(zip(names, causes, strict=True)):
        if missing := sorted(set(wanted) - set(own)):
            raise InputError(row, f"has no feature named {missing[0]!r}")
        masks[row, : len(own)] = torch.tensor([name in wanted for name in own])
    return masks.to(problem.space.device)
