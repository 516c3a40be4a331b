"""What counts as a flip. The solvers know a model only by the margins that a goal makes of its logits."""

import difflib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrob.checks import as_tensor
from fastrob.model import Classifier
from fastrob.model.clearance import Watched

# On a linear margin every one of these is tried, for one gradient each.
MOST_RIVALS = 1024
_WATCHED_CLASSES = 4


@dataclass(frozen=True, eq=False)
class Goal(ABC):
    """For B inputs. `source` (k,) says which input each row of `logits` (k, classes) is for.

    The methods that are not abstract take the logits for rival classes.
    """

    label: Tensor  # (B,) the predicted class, or -1 where the logits are not finite
    classes: int
    contrast: Tensor | None = None  # (B,) the class that the prediction is explained against

    needs_all: ClassVar[bool]  # whether a flip takes every margin below zero, or any one of them
    exclusive: ClassVar[bool] = True  # whether the prediction is one class, and so rules out the others
    two_sided: ClassVar[bool] = False  # whether the score peaks at x, so that its gradient there says nothing

    @property
    def margin_count(self) -> int:
        return self.classes

    @abstractmethod
    def margins(self, logits: Tensor, source: Tensor) -> Tensor:
        """(k, margin_count) a margin for each rival: linear in the logits plus a constant, or infinite."""

    @abstractmethod
    def logit_weights(self, blend: Tensor, source: Tensor) -> Tensor:
        """(k, classes) a `blend` of margins that sums to 1, as weights on the logits."""

    @abstractmethod
    def rivals(self, clean: Tensor, sensitivity: Callable[[], Tensor]) -> Tensor:
        """(B, R) the margins worth attacking from logits `clean`, likeliest first; -1 stands for none.

        `sensitivity` measures (B, classes) how readily each logit moves.
        """

    @abstractmethod
    def leads(self, logits: Tensor, source: Tensor) -> Tensor:
        """(k, m) how far the prediction is ahead of each class that it is explained against."""

    def decisive(self, logits: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """(k,) the margin that is negative after a flip, and its rival."""
        margins = self.margins(logits, source)
        return tuple(margins.max(1) if self.needs_all else margins.min(1))  # type: ignore[return-value]

    def reached(self, logits: Tensor, source: Tensor) -> Tensor:
        """(k,) the `adversarial_label` of witnesses with these logits."""
        return logits.argmax(1)

    def unflipped(self, source: Tensor) -> Tensor:
        """(k,) the same where there is no witness."""
        return self.label[source]

    def score(self, logits: Tensor, source: Tensor) -> Tensor:
        """(k,) what the baselines, insertion and deletion follow: the predicted class's logit."""
        return logits.gather(1, self._own(source))[:, 0]

    def score_weights(self, source: Tensor) -> Tensor:
        """(k, classes) the same as weights, for methods that take its gradient near x."""
        return one_hot(self._own(source)[:, 0], self.classes)

    def probability(self, logits: Tensor, source: Tensor) -> Tensor:
        """(k,) the score in probabilities."""
        return self.score(logits.softmax(1), source)

    def log_odds(self, logits: Tensor, source: Tensor) -> Tensor:
        """(k,) of the prediction against the classes that it is explained against."""
        return -(-self.leads(logits, source)).logsumexp(1)

    def watched(self, clean: Tensor, source: Tensor) -> Watched:
        """What the clearance of the inputs `source`, with logits `clean`, is measured on."""
        top, classes = clean.topk(min(_WATCHED_CLASSES, self.classes))

        def margins(logits: Tensor) -> Tensor:
            watched = logits.gather(2, classes.expand(len(logits), -1, -1))
            return watched[..., :1] - watched[..., 1:]

        size = top[:, :2].nan_to_num(0, 0, 0).abs().amax(1)
        return Watched(margins, top[:, 1:].abs(), size, top[:, 0] - top[:, 1])

    def prediction(self, row: int, classifier: Classifier) -> str:
        """What the model says of one input, in full."""
        return classifier.class_name(int(self.label[row]))

    def title(self, row: int, classifier: Classifier) -> str:
        """What is explained of one input, in a few words. A class goes by the first of its synonyms."""
        classes = [int(ids[row]) for ids in (self.label, self.contrast) if ids is not None]
        return ", not ".join(name.split(", ")[0] or name for name in map(classifier.class_name, classes))

    @property
    def met(self) -> Tensor:
        """(B,) where x itself already counts as flipped."""
        return torch.zeros_like(self.label, dtype=torch.bool)

    def of(self, source: Tensor) -> Self:
        per_input: dict[str, Any] = {name: one for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, **{name: one[source] for name, one in per_input.items()})

    def _own(self, source: Tensor) -> Tensor:
        return self.label[source, None].clamp_(min=0)


def _ahead(logits: Tensor, own: Tensor) -> Tensor:
    """How far class `own` (k, 1) is ahead of each class, and infinitely of itself."""
    return (logits.gather(1, own) - logits).scatter(1, own, math.inf)


class Flip(Goal):
    """Any other class must overtake the prediction."""

    needs_all = False

    def margins(self, logits: Tensor, source: Tensor) -> Tensor:
        return _ahead(logits, self._own(source))

    leads = margins

    def logit_weights(self, blend: Tensor, source: Tensor) -> Tensor:
        return (-blend).scatter_(1, self._own(source), 1)

    def rivals(self, clean: Tensor, sensitivity: Callable[[], Tensor]) -> Tensor:
        others = clean.scatter(1, self.label[:, None].clamp(min=0), -math.inf)
        ranked = others.topk(min(MOST_RIVALS, self.classes - 1))
        return ranked.indices.where(ranked.values > -math.inf, -1)


class Contrast(Goal):
    """One given class must overtake all the others."""

    contrast: Tensor
    needs_all = True

    def margins(self, logits: Tensor, source: Tensor) -> Tensor:
        return -_ahead(logits, self.contrast[source, None])

    def leads(self, logits: Tensor, source: Tensor) -> Tensor:
        return self.score(logits, source)[:, None]

    def logit_weights(self, blend: Tensor, source: Tensor) -> Tensor:
        return blend.scatter(1, self.contrast[source, None], -1)

    def rivals(self, clean: Tensor, sensitivity: Callable[[], Tensor]) -> Tensor:
        return self.label[:, None]

    def score(self, logits: Tensor, source: Tensor) -> Tensor:
        return super().score(logits, source) - logits.gather(1, self.contrast[source, None])[:, 0]

    def score_weights(self, source: Tensor) -> Tensor:
        return super().score_weights(source) - one_hot(self.contrast[source], self.classes)

    @property
    def met(self) -> Tensor:
        return self.contrast == self.label


def contrast_classes(contrast: Any, clean: Tensor, classifier: Classifier) -> Tensor:
    """(B,) for inputs with logits `clean`, from a class or one per input, by number or name."""
    if isinstance(contrast, str):
        contrast = _class_named(contrast, classifier)
    elif isinstance(contrast, list | tuple | np.ndarray) and np.ndim(contrast):
        contrast = [_class_named(one, classifier) if isinstance(one, str) else one for one in contrast]
    return checked_classes("contrast", contrast, len(clean), range(clean.shape[1])).to(clean.device)


def checked_classes(name: str, value: Any, inputs: int, allowed: range) -> Tensor:
    """(inputs,) from one class number for all, or one for each."""
    classes = as_tensor(name, value)
    if classes.numel() and (classes.is_floating_point() or classes.dtype == torch.bool):
        raise TypeError(f"{name} must be a class number, or a list or tensor of them, not {classes.dtype}")
    if classes.shape not in ((), (1,), (inputs,)):
        raise ValueError(
            f"{name} must be one class or one for each of {inputs} inputs, not {tuple(classes.shape)}"
        )
    classes = classes.long().expand(inputs)
    if (wrong := (classes < allowed.start) | (classes >= allowed.stop)).any():
        raise ValueError(
            f"{name} {int(classes[wrong][0])} is out of range: the classes are 0 to {allowed[-1]}"
        )
    return classes


def _class_named(name: str, classifier: Classifier) -> int:
    """A class's whole name, or in any letter case that or one of its comma-separated synonyms."""
    names = classifier.class_names
    if names is None:
        raise ValueError(
            f"contrast is the name {name!r}, but the classifier has no class_names; give a number"
        )
    synonyms = [{part.strip().casefold() for part in [one, *one.split(",")]} for one in names]
    found = [i for i, one in enumerate(names) if one == name] or [
        i for i, parts in enumerate(synonyms) if name.strip().casefold() in parts
    ]
    if len(found) > 1:
        raise ValueError(f"contrast {name!r} names the classes {found}; give the number")
    if not found:
        near = names if len(names) <= 10 else difflib.get_close_matches(name, set().union(*synonyms), 5, 0.4)
        raise ValueError(
            f"contrast {name!r} is not a class; try {', '.join(map(repr, near)) or 'its number'}"
        )
    return found[0]
