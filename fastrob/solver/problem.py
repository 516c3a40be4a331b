"""The one prepared problem of a public call: a model, a feature space and a goal."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from torch import Tensor

from fastrob.checks import InputError, refuse_inputs, whole_number
from fastrob.model import Batch, Classifier, Model, Space
from fastrob.model.clearance import clearance
from fastrob.model.outputs import Ending
from fastrob.model.preparing import prepared
from fastrob.solver.goals import Goal, goal_for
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

    @cached_property
    def clearance(self) -> Tensor:
        """(B,) how far a margin must pass zero to be safe from numeric noise."""
        return self.batch_clearance()[self.batch_rows]

    @cached_property
    def rivals(self) -> Tensor:
        return self.goal.rivals(self.clean)

    @cached_property
    def stepper(self) -> Stepper:
        """The memory and the graphs that all searches of this problem share."""
        return Stepper(self.space.device)

    @property
    def large_image(self) -> bool:
        return len(self.space.input_shape) >= 3 and self.space.x.shape[1] > _LARGE_IMAGE_ELEMENTS

    def logits(self, points: Tensor, source: Tensor) -> Tensor:
        """(k, classes). Differentiable where autograd is on."""
        return self.model.logits(points, self.batch_rows[source]) if len(points) else self.clean[:0]

    def gradient(self, points: Tensor, source: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """The logits, and the gradient (k, n) of their sum weighted by `weights` (k, classes)."""
        self.model.gradients += len(points)
        return (
            self.model.gradient(points, self.batch_rows[source], weights)
            if len(points)
            else (weights, points)
        )

    def around(self, points: Tensor, source: Tensor) -> "Problem":
        """The questions of the inputs `source`, asked of `points` in their place."""
        return replace(
            self,
            space=self.space.around(points, source),
            goal=self.goal.of(source),
            clean=self.logits(points, source),
            batch_rows=self.batch_rows[source],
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
) -> Iterator[Problem]:
    """Checks the arguments that every public call shares, and borrows the model until the block ends."""
    norm, seed = checked_norm(norm), whole_number("seed", seed, least=0)
    with prepared(classifier, inputs, norm, chunk_size) as (batch, space, model):
        clean = _clean_logits(model, space, classifier) if len(space) else space.x.new_zeros(0, 2)
        goal, measure = goal_for(clean, contrast, classifier), cache(partial(clearance, model, space, clean))
        yield Problem(classifier, batch, model, space, goal, norm, seed, clean, space.everyone, measure)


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
