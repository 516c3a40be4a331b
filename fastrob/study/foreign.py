"""Runs attribution code that is not fastrob's, on a model that is borrowed."""

import copy
import inspect
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrob.checks import as_tensor
from fastrob.model import Shared
from fastrob.model.modules import borrowed
from fastrob.solver import Problem
from fastrob.study.inputs import following

# Two functions whose class probabilities differ by more than this are not one model at two precisions.
_SAME_PROBABILITY = 0.02
_SIGNATURES = "f(x), f(x, target) or f(model, x, target)"


def is_captum(method: Any) -> bool:
    """An attribution object, or its class."""
    return callable(getattr(method, "attribute", None))


def per_input_keywords(method: Any) -> tuple[str, ...]:
    """The options that may hold one row per input. Some methods draw their baselines from a set instead."""
    inner = getattr(method, "attribution_method", method)
    name = inner.__name__ if isinstance(inner, type) else type(inner).__name__
    drawn = name.endswith(("GradientShap", "DeepLiftShap"))
    return ("feature_mask", "reference") if drawn else ("feature_mask", "reference", "baselines")


def run_foreign(method: Any, options: dict[str, Any], problem: Problem, seeded: bool) -> tuple[Tensor, float]:
    """The method's scores, and the gradients it took per input, or NaN if they cannot be counted."""
    space, model, parts = problem.space, problem.classifier.model, []
    x = space.x.view(len(space), *space.input_shape).to(problem.model.device, problem.model.dtype, copy=True)
    own_function = is_captum(method) and getattr(method, "forward_func", model) is not model
    with ExitStack() as stack:
        if own_function:
            stack.enter_context(borrowed(method.forward_func))
            _check_same_model(method.forward_func, x, problem)
        direct = own_function or _returns_scores_from_x_alone(problem, x)
        if seeded:
            stack.callback(_seed_globally(problem.seed))
        gradients = stack.enter_context(_counting_gradients(model))
        with torch.enable_grad(), problem.model.autograd.context():
            # Extra arguments follow their row through any repeat only if there is one row.
            for rows in [range(len(x))] if direct else [range(row, row + 1) for row in range(len(x))]:
                per_input = options.keys() & per_input_keywords(method)
                keywords = options | {
                    key: following(key, options[key], rows, len(x), x.ndim) for key in per_input
                }
                function = model if direct else _OneInput(problem, rows[0])
                parts.append(_call(method, function, x[rows].clone(), problem, rows, keywords))
    return torch.cat(parts), sum(gradients) / len(x) if gradients else math.nan


def _call(
    method: Any, model: Any, x: Tensor, problem: Problem, rows: range, keywords: dict[str, Any]
) -> Tensor:
    target = problem.goal.label[rows].to(x.device)
    function = _on_model(method, model).attribute if is_captum(method) else method
    if problem.goal.contrast is not None and "contrast" in inspect.signature(function).parameters:
        keywords = {"contrast": problem.goal.contrast[rows].to(x.device)} | keywords
    if is_captum(method):
        scores = function(x.requires_grad_(), target=target, **keywords)
    else:
        arguments = {1: (x,), 2: (x, target), 3: (model, x, target)}[arity(method, keywords)]
        scores = function(*arguments, **keywords)
    if isinstance(scores, tuple) and len(scores) == 1:
        (scores,) = scores
    scores = as_tensor("the method's result", getattr(scores, "scores", scores)).cpu()
    if scores.shape[:1] != (len(x),):
        raise ValueError(
            f"it returned shape {tuple(scores.shape)} for {len(x)} inputs; return a row for each"
        )
    return scores


def arity(function: Callable[..., Any], keywords: dict[str, Any]) -> int:
    """How many of (model, x, target) a caller's function takes."""
    needed = [
        name
        for name, one in inspect.signature(function).parameters.items()
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        and name not in (*keywords, "contrast")
        and (one.default is one.empty or name in ("target", "targets"))
    ]
    if len(needed) not in (1, 2, 3) or (
        len(needed) < 3 and needed[0] in ("model", "net", "clf", "classifier")
    ):
        raise TypeError(f"a function must be {_SIGNATURES}, but this one takes ({', '.join(needed)})")
    return len(needed)


class _OneInput(nn.Module):
    """The classifier's logits for variations of one input, with that input's extra arguments filled in."""

    def __init__(self, problem: Problem, row: int) -> None:
        super().__init__()
        self.model = problem.classifier.model  # A submodule, so that methods which hook layers find them.
        self._problem, self._row = problem, row
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        source = self._problem.space.everyone[self._row].expand(len(x))
        return self._problem.logits(x.flatten(1), source)


def _on_model(method: Any, model: Any) -> Any:
    """A Captum class built on `model`, or a copy of an object that calls it in place of the bare model."""
    if isinstance(method, type):
        return method(model)
    if not isinstance(model, _OneInput):
        return method
    method = copy.copy(method)
    for name in ("forward_func", "model"):
        if getattr(method, name, None) is model.model:
            setattr(method, name, model)
    if hasattr(method, "attribution_method"):
        method.attribution_method = _on_model(method.attribution_method, model)
    return method


def _returns_scores_from_x_alone(problem: Problem, x: Tensor) -> bool:
    if problem.batch.args or problem.batch.kwargs or problem.classifier.threshold is not None:
        return False
    scores = problem.classifier.model(x[:1].clone())
    return isinstance(scores, Tensor) and scores.shape == (1, problem.goal.classes)


def _check_same_model(function: Callable[..., Any], x: Tensor, problem: Problem) -> None:
    mend = "Build it on classifier.model, or pass its class, as in captum.attr.Saliency"
    extras = [*problem.batch.args, *problem.batch.kwargs.values()]
    if not all(isinstance(extra, Shared) for extra in extras):
        raise ValueError(
            f"it wraps a function of its own, which cannot get each input's extra arguments. {mend}"
        )
    scores, wanted = (
        function(x[: problem.model.chunk].clone()),
        problem.clean[: problem.model.chunk].softmax(1),
    )
    if isinstance(scores, Tensor) and scores.shape == wanted.shape:
        scores = scores.to(wanted)
        if any((one - wanted).abs().max() <= _SAME_PROBABILITY for one in (scores, scores.softmax(1))):
            return
    raise ValueError(
        "it wraps a function whose outputs are not the classifier's, such as the network without its "
        f"normalisation. {mend}"
    )


def draws_at_random(scores: Callable[[], Tensor]) -> bool:
    """The global generators belong to every thread, so they are touched only for a method that needs them."""
    restore = _saved_generators()
    if differ := not scores().equal(scores()):
        restore()
    return differ


def _seed_globally(seed: int) -> Callable[[], object]:
    """Returns what undoes it."""
    restore = _saved_generators()
    torch.default_generator.manual_seed(seed % 2**63)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed % 2**63)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    return restore


def _saved_generators() -> Callable[[], object]:
    undo = ExitStack()
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(random.setstate, random.getstate())
    if (
        torch.cuda.is_initialized()
    ):  # Reading a GPU's state would start CUDA in a program that has not used it.
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    return undo.close


@contextmanager
def _counting_gradients(model: Any) -> Iterator[list[int]]:
    """Yields a list that gets a 0 for each pass of the model, and the rows of each backward pass."""
    rows: list[int] = []

    def watch(module: nn.Module, args: Any, output: Any) -> None:
        rows.append(0)
        scores = getattr(output, "logits", output)
        scores = scores.get("logits") if isinstance(scores, dict) else scores
        if isinstance(scores, Tensor) and scores.requires_grad and scores.ndim:
            scores.register_hook(lambda gradient: rows.append(len(gradient)))

    if isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        with model.register_forward_hook(watch):
            yield rows
    else:
        yield rows
