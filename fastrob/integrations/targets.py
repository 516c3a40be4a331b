"""What Captum and Quantus mean by a target, in fastrob's terms.

They attribute to any class, where fastrob explains the prediction. One rule joins the two: the features that
matter to a target are those that most easily change whether it is predicted. For the predicted class that is
a flip to any other; for another class it is a flip to that class. Where the outputs are not rival classes,
the target is the one that must change.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastrob.checks import as_tensor
from fastrob.explainers import METHODS, explain
from fastrob.model import Batch, Classifier, Shared
from fastrob.model.outputs import scores_of
from fastrob.model.space import flatten_like_input
from fastrob.solver import open_problem
from fastrob.solver.goals import checked_classes

UNSET: Any = object()  # None already means "unbounded".
# Besides the Greedy family, the methods that score a boundary alike from both of its sides.
_UNSIGNED = ("grad", "smoothgrad", "cfx", "random")


def as_classifier(model: Any, bounds: Any, **space: Any) -> Classifier:
    if isinstance(model, Classifier):
        if bounds is not UNSET:
            raise TypeError("bounds were given twice: leave them out, since the Classifier has its own")
        return model
    if bounds is UNSET:
        raise TypeError(
            "bounds are missing: give bounds=(lower, upper) of valid inputs, or None if they are unbounded"
        )
    return Classifier(model, bounds=bounds, **space)


@dataclass(frozen=True, eq=False)
class Inputs:
    """Inputs with Captum's conventions: a tensor argument has a row per input, and any other is shared."""

    x: Tensor
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)  # always shared
    groups: Any = None
    widen_bounds: bool = False  # stretch each input's bounds just enough to hold it

    def batch(self, classifier: Classifier, rows: Tensor | None = None) -> Batch:
        def pick(value: Tensor) -> Tensor:
            return value if rows is None else value[rows.to(value.device)]

        batch = classifier.encode(pick(self.x))
        own = [pick(one) if isinstance(one, Tensor) and one.ndim else Shared(one) for one in self.args]
        shared = {key: Shared(value) for key, value in self.kwargs.items()}
        batch = replace(batch, args=(*batch.args, *own), kwargs={**batch.kwargs, **shared})
        if self.groups is not None:
            groups = as_tensor("feature_mask", self.groups)
            per_input = groups.ndim == self.x.ndim and len(groups) > 1
            batch = replace(batch, groups=pick(groups) if per_input else groups)
        return _widened(classifier, batch) if self.widen_bounds else batch


def _widened(classifier: Classifier, batch: Batch) -> Batch:
    x = as_tensor("x", batch.x)
    lower, upper = (
        flatten_like_input("bounds", as_tensor("bounds", side), x.shape[1:], len(x))
        .to(x.device)
        .view(-1, *x.shape[1:])
        for side in batch.bounds or classifier.bounds
    )
    return replace(batch, bounds=(lower.minimum(x), upper.maximum(x)))


@dataclass(frozen=True, eq=False)
class Question:
    """Some of the inputs, and how to put them to `explain` or `evaluate`."""

    rows: Tensor
    classifier: Classifier
    batch: Batch
    contrast: Tensor | None
    on_target: bool = False  # whether every target here is the prediction


def questions(
    classifier: Classifier, inputs: Inputs, target: Any, contrast: Any = None
) -> Iterator[Question]:
    """Splits the inputs by how the prediction stands to the target. Each input is in one question."""
    whole = inputs.batch(classifier)
    with open_problem(classifier, whole, contrast=contrast) as problem:
        label, classes = problem.goal.label.cpu(), problem.goal.classes
        exclusive = problem.goal.exclusive
        rival = None if problem.goal.contrast is None else problem.goal.contrast.cpu()
    if not exclusive:
        if target is not None and contrast is not None:
            raise ValueError(
                "target and contrast each name the one output that must change; give one of them"
            )
        chosen = rival if target is None else _target_classes(target, len(label), classes)
        yield Question(torch.arange(len(label)), classifier, whole, chosen, on_target=True)
        return
    wanted = label if target is None or len(label) == 0 else _target_classes(target, len(label), classes)
    if rival is not None and (rival == wanted).any():
        row = int((rival == wanted).nonzero()[0])
        raise ValueError(f"contrast {int(rival[row])} is the explained class of input {row}; pick another")

    if (wanted == label).all():
        yield Question(torch.arange(len(label)), classifier, whole, rival, on_target=True)
    elif rival is None:
        for among, goal in ((wanted == label, None), (wanted != label, wanted)):
            if len(rows := among.nonzero()[:, 0]):
                batch = inputs.batch(classifier, rows)
                yield Question(rows, classifier, batch, None if goal is None else goal[rows], goal is None)
    else:
        in_pair = (wanted == label) | (rival == label)
        if len(rows := in_pair.nonzero()[:, 0]):
            other = rival.where(wanted == label, wanted)
            yield Question(rows, classifier, inputs.batch(classifier, rows), other[rows])
        if len(rows := (~in_pair).nonzero()[:, 0]):
            batch, pairs = inputs.batch(classifier, rows), torch.stack([wanted, rival], 1)[rows]
            yield Question(rows, _duel(classifier), replace(batch, args=(pairs, *batch.args)), None)


def _duel(classifier: Classifier) -> Classifier:
    """The choice between two classes per row, for inputs where a third is on top."""

    def model(x: Tensor, pairs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scores = scores_of(classifier.model(x, *args, **kwargs), len(x))
        return scores.gather(1, pairs.to(scores.device))

    duel = copy.copy(classifier)
    duel.model, duel.class_names = model, None
    return duel


def _target_classes(target: Any, inputs: int, classes: int) -> Tensor:
    if isinstance(target, tuple):
        raise TypeError("target must be a class number, or a list or tensor of them, not a tuple")
    return checked_classes("target", target, inputs, range(-classes, classes)).cpu() % classes


def attributions(
    classifier: Classifier,
    inputs: Inputs,
    target: Any,
    contrast: Any,
    method: str,
    options: Mapping[str, Any],
) -> Tensor:
    """Scores in the shape of x: each element has its feature's score, and a frozen one has 0."""
    x = inputs.x
    # Half precision has too few values to keep a ranking of many features.
    result = torch.zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    for asked in questions(classifier, inputs, target, contrast):
        if not (asked.on_target or METHODS[method].optimises or method in _UNSIGNED):
            raise ValueError(
                f"{method!r} explains only the model's prediction, and some targets are other classes; "
                "give the predictions as targets"
            )
        goal = asked.contrast if METHODS[method].contrastive else contrast
        explained = explain(asked.classifier, asked.batch, method, contrast=goal, **options)
        space = explained.space
        spread = space.spread(explained.scores.flatten(1), space.everyone).where(space.movable, 0)
        result[asked.rows] = spread.to(result).view(len(spread), *x.shape[1:])
    return result
