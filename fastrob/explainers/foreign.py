"""Runs attribution code that is not fastrob's, on a model that is borrowed."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastrob.checks import as_tensor, one_of
from fastrob.criteria.ranking import POOLS, feature_scores
from fastrob.explainers.explanation import Explanation
from fastrob.explainers.generators import draws_at_random, seeded_globally
from fastrob.explainers.rows import following
from fastrob.explainers.stand_in import (
    StandIn,
    is_captum,
    need_same_model,
    on_model,
    returns_logits_from_x_alone,
)
from fastrob.model.modules import borrowed
from fastrob.solver import Problem
from fastrob.solver.goals import Flip

_SIGNATURES = "f(x), f(x, target) or f(model, x, target)"


@dataclass(frozen=True, eq=False)
class Foreign:
    """A Captum object or class, or a function, with the keywords to call it with."""

    method: Any
    keywords: dict[str, Any]
    pool: str | None

    @classmethod
    def of(cls, method: Any, keywords: Mapping[str, Any], pool: str | None) -> Self:
        if pool is not None:
            one_of("pool", pool, POOLS)
        if isinstance(method, partial) and is_captum(getattr(method.func, "__self__", None)):
            method, keywords = method.func, {**method.keywords, **keywords}
        if is_captum(owner := getattr(method, "__self__", method)):
            return cls(owner, dict(keywords), pool)
        if not callable(method):
            raise TypeError(
                f"method must be a name, a Captum object or a function, not {type(method).__name__}"
            )
        _arity(method, keywords)
        return cls(method, dict(keywords), pool)

    @property
    def per_input(self) -> dict[str, Any]:
        """The keywords that may hold one row per input. Some methods draw baselines from a set instead."""
        drawn = name_of(self._inner).endswith(("GradientShap", "DeepLiftShap"))
        names = ("feature_mask", "reference") if drawn else ("feature_mask", "reference", "baselines")
        return {name: value for name, value in self.keywords.items() if name in names}

    @property
    def sees_contrast(self) -> bool:
        """Whether it is told the contrast, or is given a model whose target has the contrast taken off."""
        return self._takes_contrast or self._takes_model

    def draws_at_random(self, problem: Problem) -> bool:
        return draws_at_random(lambda: self._scores(problem, 1)[0])

    def explain(self, problem: Problem) -> Explanation:
        problem.need_answerable()
        if len(problem.space) == 0:
            nothing = problem.space.x.new_zeros(0, *problem.space.feature_shape)
            return given(problem, nothing, name_of(self.method), None, 0)
        return self.timed(problem, seeded=self.draws_at_random(problem))[0]

    def timed(self, problem: Problem, *, seeded: bool) -> tuple[Explanation, float]:
        """With the seconds that the method itself took. `seeded` is whether it draws at random."""
        space = problem.space
        with seeded_globally(problem.seed) if seeded else nullcontext():
            scores, gradients, seconds = self._scores(problem, len(space))
        # Captum scores elements, even where there are just as many groups in another order.
        one_each = is_captum(self.method) and space.feature_shape == space.input_shape
        pool = self.pool or ("sum" if one_each else None)
        return given(problem, scores, name_of(self.method), pool, gradients), seconds

    @property
    def _inner(self) -> Any:
        """What a NoiseTunnel wraps."""
        return getattr(self.method, "attribution_method", self.method)

    @property
    def _takes_contrast(self) -> bool:
        return "contrast" in inspect.signature(getattr(self._inner, "attribute", self._inner)).parameters

    @property
    def _takes_model(self) -> bool:
        return is_captum(self.method) or _arity(self.method, self.keywords) == 3

    def _scores(self, problem: Problem, count: int) -> tuple[Tensor, float, float]:
        """For the first `count` inputs, with the gradients for each (NaN if unknown) and the seconds."""
        space, model = problem.space, problem.classifier.model
        x = space.x[:count].view(count, *space.input_shape).to(problem.model.device, problem.model.dtype)
        function = getattr(self.method, "forward_func", model) if is_captum(self.method) else model
        scored = not isinstance(problem.goal, Flip) and self._takes_model and not self._takes_contrast
        with ExitStack() as stack:
            if function is not model:
                stack.enter_context(borrowed(function))
                need_same_model(function, x, problem)
            as_it_is = not scored and (function is not model or returns_logits_from_x_alone(problem, x))
            gradients = stack.enter_context(_counting_gradients(model))
            started = time.perf_counter()
            with torch.enable_grad(), problem.model.autograd.context():
                if as_it_is:
                    parts = [self._call(function, x, problem, range(count))]
                else:
                    # What belongs to an input follows it through any repeat only if there is one input.
                    stand_ins = [StandIn(problem, row, function, scored) for row in range(count)]
                    parts = [
                        self._call(one, x, problem, range(row, row + 1)) for row, one in enumerate(stand_ins)
                    ]
                    if scored and is_captum(self.method) and not stand_ins[0].called:
                        raise ValueError(
                            "it does not run the model through its forward_func, so it cannot be asked this "
                            "question; pass a function f(x, target, contrast) that calls it"
                        )
            seconds = time.perf_counter() - started
        return torch.cat(parts), sum(gradients) / count if gradients else math.nan, seconds

    def _call(self, model: Any, x: Tensor, problem: Problem, rows: range) -> Tensor:
        goal, x, keywords = problem.goal, x[rows].clone(), dict(self.keywords)
        for name, value in self.per_input.items():
            keywords[name] = following(name, value, rows, len(problem.space), x.ndim)
        if goal.contrast is not None and self._takes_contrast:
            keywords.setdefault("contrast", goal.contrast[rows].to(x.device))
        target = goal.label[rows].to(x.device)
        if is_captum(self.method):
            scores = on_model(self.method, model).attribute(x.requires_grad_(), target=target, **keywords)
        else:
            arguments = {1: (x,), 2: (x, target), 3: (model, x, target)}[_arity(self.method, keywords)]
            scores = self.method(*arguments, **keywords)
        if isinstance(scores, tuple) and len(scores) == 1:
            (scores,) = scores
        scores = as_tensor("the method's result", getattr(scores, "scores", scores)).cpu()
        if scores.shape[:1] != (len(x),):
            raise ValueError(
                f"it returned shape {tuple(scores.shape)} for {len(x)} inputs; return a row for each"
            )
        return scores


def given(problem: Problem, scores: Tensor, name: str, pool: str | None, gradients: float) -> Explanation:
    """From scores per feature, scores per element with a `pool`, or maps."""
    space = problem.space
    features = feature_scores(space, scores, pool if scores.shape[1:] == space.input_shape else None)
    return Explanation.of(problem, features.where(space.counted, 0), name, None, gradients)


def name_of(method: Any) -> str:
    if isinstance(method, partial):
        return name_of(method.func)
    if is_captum(owner := getattr(method, "__self__", None)):
        return name_of(owner)
    return getattr(method, "__name__", type(method).__name__).strip("<>")


def _arity(function: Callable[..., Any], keywords: Mapping[str, Any]) -> int:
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
