"""The model as other people's attribution code is shown it, so that it answers the problem's question."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastrob.explainers.baselines.simple import linear_score
from fastrob.model import Shared
from fastrob.solver import Problem

# Two functions are one model if their logits agree to this share of their range, or to numeric noise.
_SAME_LOGITS, _CLEARANCES, _ROUNDINGS = 1e-3, 8, 8
_MEND = "Build it on classifier.model, or pass its class, as in captum.attr.Saliency"


def is_captum(method: Any) -> bool:
    """An attribution object, or its class."""
    return callable(getattr(method, "attribute", None))


class StandIn(nn.Module):
    """The logits for variations of one input, with that input's extra arguments filled in.

    With `scored`, every target has the goal's score, such as the prediction's lead over the contrast class.
    """

    def __init__(self, problem: Problem, row: int, model: Any, scored: bool) -> None:
        super().__init__()
        self.model = model  # A submodule, so that methods which hook layers find them.
        self._problem, self._row, self._scored = problem, row, scored
        self.training = self.called = False

    def forward(self, x: Tensor) -> Tensor:
        problem, self.called = self._problem, True
        source = problem.space.everyone[self._row].expand(len(x))
        own = self.model is problem.classifier.model
        logits = problem.logits(x.flatten(1), source) if own else self.model(x)
        if not self._scored:
            return logits
        return linear_score(problem, logits, source)[:, None].expand_as(logits)


def on_model(method: Any, model: Any) -> Any:
    """A Captum class built on `model`, or a copy of an object that calls a stand-in in its model's place."""
    if isinstance(method, type):
        return method(model)
    if not isinstance(model, StandIn):
        return method
    method = copy.copy(method)
    for name, value in list(vars(method).items()):
        if value is model.model:
            setattr(method, name, model)
        elif is_captum(value) and not isinstance(value, type):
            setattr(method, name, on_model(value, model))
    return method


def returns_logits_from_x_alone(problem: Problem, x: Tensor) -> bool:
    if problem.batch.args or problem.batch.kwargs or problem.model.ending.level is not None:
        return False
    scores = problem.classifier.model(x[:1].clone())
    return isinstance(scores, Tensor) and scores.shape == (1, problem.goal.classes)


def need_same_model(function: Callable[..., Any], x: Tensor, problem: Problem) -> None:
    """Compares logits, since any two confident models have nearly the same probabilities."""
    extras = [*problem.batch.args, *problem.batch.kwargs.values()]
    if not all(isinstance(extra, Shared) for extra in extras):
        raise ValueError(
            f"it wraps a function of its own, which cannot get each input's extra arguments. {_MEND}"
        )
    rows = min(len(x), problem.model.chunk)
    scores, logits = function(x[:rows].clone()), problem.clean[:rows]
    if isinstance(scores, Tensor) and scores.is_floating_point() and scores.shape == logits.shape:
        precision, scores = torch.finfo(scores.dtype), scores.to(logits)
        pairs = [(scores, logits)]
        if logits.shape[1] > 1:
            wanted, floor = logits.log_softmax(1), math.log(precision.tiny)
            pairs += [(scores.log_softmax(1), wanted), (scores.log().clamp(floor), wanted.clamp(floor))]
        size = float(logits.nan_to_num(0, 0, 0).abs().max())
        noise = _CLEARANCES * float(problem.clearance[:rows].max())
        tolerance = max(noise, size * max(_SAME_LOGITS, _ROUNDINGS * precision.eps))
        if any(torch.allclose(found, wanted, rtol=0, atol=tolerance) for found, wanted in pairs):
            return
    raise ValueError(
        "it wraps a function whose outputs are not the classifier's, such as another network, or the network "
        f"without its normalisation. {_MEND}"
    )
