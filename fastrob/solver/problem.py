"""The one prepared problem of a public call: a model, a feature space and a goal."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import InputError, refuse_inputs, whole_number
from fastrob.model import Batch, Classifier, Model, Space
from fastrob.model.clearance import clearance
from fastrob.model.heads import each_output
from fastrob.model.outputs import Ending
from fastrob.model.preparing import prepared
from fastrob.model.sensitivity import sensitivity
from fastrob.solver.goals import Contrast, Flip, Goal, contrast_classes
from fastrob.solver.journal import Journal
from fastrob.solver.limits import Labels, Tolerance
from fastrob.solver.stepping import Stepper

_LARGE_IMAGE_ELEMENTS = 20_000


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """B inputs. Points are flat, (k, n), and `source` (k,) says which input each belongs to."""

    classifier: Classifier
    batch: Batch
    model: Model
    space: Space
    goal: Goal
    norm: float
    seed: int
    clean: Tensor  # (B, classes) the logits of the inputs
    batch_rows: Tensor  # (B,) each input's row of the batch
    batch_clearance: Callable[[], Tensor]  # measured on first use, since many methods need none
    stepper: Stepper  # the memory and the graphs that its searches share
    journal: Journal

    @cached_property
    def clearance(self) -> Tensor:
        """(B,) how far a margin must pass zero to be safe from numeric noise."""
        return self.batch_clearance()[self.batch_rows]

    @cached_property
    def rivals(self) -> Tensor:
        return self.goal.rivals(
            self.clean, partial(sensitivity, self.model, self.space, self.batch_rows, self.clean)
        )

    @cached_property
    def memory(self) -> dict[Any, Any]:
        """What a solver keeps between its searches of this problem, under a key of its own."""
        return {}

    @property
    def large_image(self) -> bool:
        return len(self.space.input_shape) >= 3 and self.space.x.shape[1] > _LARGE_IMAGE_ELEMENTS

    def logits(self, points: Tensor, source: Tensor) -> Tensor:
        """(k, classes). Differentiable where autograd is on."""
        return self.model.logits(points, self.batch_rows[source]) if len(points) else self.clean[:0]

    def scores(self, points: Tensor, source: Tensor) -> Tensor:
        """(k,) the goal's score. The journal keeps it, for methods that take very many."""
        return self.journal.once(lambda: [self.goal.score(self.logits(points, source), source)])[0]

    def gradient(self, points: Tensor, source: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """The logits, and the gradient (k, n) of their sum weighted by `weights` (k, classes)."""
        self.model.gradients += len(points)
        return (
            self.model.gradient(points, self.batch_rows[source], weights)
            if len(points)
            else (weights, points)
        )

    def score_gradient(
        self, points: Tensor, source: Tensor, of: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> Tensor:
        """(k, n) the gradient of the goal's score, or `of` any other function of the logits and sources."""
        if len(points) == 0:
            return points
        self.model.gradients += len(points)

        def one_pass(points: Tensor, source: Tensor) -> tuple[Tensor]:
            def score(leaf: Tensor) -> Tensor:
                return (of or self.goal.score)(self.model.in_one_pass(leaf, self.batch_rows[source]), source)

            return self.model.differentiate(score, points, torch.ones_like(points[:, 0]))[1:]

        return self.model.in_chunks(one_pass, points, source)[0]

    def around(self, points: Tensor, source: Tensor) -> "Problem":
        """The questions of the inputs `source`, asked of `points` in their place."""
        return replace(
            self,
            space=self.space.around(points, source),
            goal=self.goal.of(source),
            clean=self.logits(points, source),
            batch_rows=self.batch_rows[source],
            journal=Journal(self.model),
        )

    def need_answerable(self) -> None:
        """Refuses inputs that have no explanation: `robustness` reports these by status instead."""
        refuse_inputs(self.goal.label < 0, "makes the model return NaN or infinity")
        if self.goal.met.any():
            row = int(self.goal.met.nonzero()[0])
            name = self.classifier.class_name(int(self.goal.label[row]))
            raise InputError(
                row, f"has the contrast {name}, which is the model's prediction; pick another class"
            )


@contextmanager
def open_problem(
    classifier: Classifier,
    inputs: Any,
    *,
    norm: float = 2,
    contrast: Any = None,
    seed: int = 0,
    chunk_size: int | None = None,
    stepper: Stepper | None = None,
) -> Iterator[Problem]:
    """Checks the arguments that every public call shares, and borrows the model until the block ends.

    Problems of one model that are opened in turn with one `stepper` share its graphs.
    """
    norm, seed = checked_norm(norm), whole_number("seed", seed, least=0)
    with prepared(classifier, inputs, norm, chunk_size) as (batch, space, model):
        clean = _clean_logits(model, space, classifier) if len(space) else space.x.new_zeros(0, 2)
        chosen = None if contrast is None else contrast_classes(contrast, clean, classifier)
        goal = _goal(clean, chosen, model.ending)
        measure = cache(partial(clearance, model, space, clean, goal.watched))
        shared = stepper or Stepper(space.device), Journal(model)
        yield Problem(
            classifier, batch, model, space, goal, norm, seed, clean, space.everyone, measure, *shared
        )


def _goal(clean: Tensor, contrast: Tensor | None, ending: Ending) -> Goal:
    head = ending.head
    if len(clean) and head.tolerance is not None:
        return Tolerance.at(clean, each_output("tolerance", head.tolerance, ending.shape), contrast)
    if len(clean) and head.multi_label:
        threshold = clean.new_full((1,), 0.5) if head.threshold is None else head.threshold
        return Labels.at(clean, each_output("threshold", threshold, ending.shape).logit(), contrast)
    label = clean.argmax(1).where(clean.amax(1).isfinite(), -1)
    return Flip(label, clean.shape[1]) if contrast is None else Contrast(label, clean.shape[1], contrast)


def checked_norm(norm: Any) -> float:
    if isinstance(norm, bool | str) or norm not in (1, 2, math.inf):
        raise ValueError(f"unknown norm {norm!r}; choose from 1, 2, math.inf")
    return float(norm)


def _clean_logits(model: Model, space: Space, classifier: Classifier) -> Tensor:
    clean, names = model.logits(space.x, space.everyone), classifier.class_names
    if names is not None and len(names) != clean.shape[1]:
        raise ValueError(f"class_names has {len(names)} names, but the model has {clean.shape[1]} classes")
    if model.ending.may_saturate:
        refuse_inputs(
            model.ending.saturated(replace(model, ending=Ending()).logits(space.x, space.everyone)),
            "has probabilities that round to 0 or 1, which hides the nearest class; return logits instead",
        )
    return clean
