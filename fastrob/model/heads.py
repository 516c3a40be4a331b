"""What a model's outputs stand for: rival classes, separate labels, or quantities."""

import math
import reprlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrob.checks import as_tensor
from fastrob.model.batch import Batch

Level = float | Tensor | None


def checked_head(threshold: Any, tolerance: Any, multi_label: Any) -> tuple[Level, Level, bool | None]:
    """The arguments of a `Classifier`."""
    if multi_label is not None and not isinstance(multi_label, bool | np.bool_):
        raise TypeError(
            f"multi_label must be True or False, not {reprlib.repr(multi_label)}; "
            "to ask about one label, give it to the call as contrast="
        )
    multi_label = None if multi_label is None else bool(multi_label)
    head = Head(_levels("threshold", threshold), _levels("tolerance", tolerance), multi_label)

    def plain(levels: Tensor | None) -> Level:
        return levels if levels is None or levels.ndim else float(levels)

    return plain(head.threshold), plain(head.tolerance), multi_label


@dataclass(frozen=True, eq=False)
class Head:
    """`Classifier` describes the fields. Those of a batch have a first axis of 1 or B inputs."""

    threshold: Tensor | None = None
    tolerance: Tensor | None = None
    multi_label: bool | None = None

    def __post_init__(self) -> None:
        if self.tolerance is not None and (self.threshold is not None or self.multi_label):
            other = "multi_label" if self.multi_label else "threshold"
            raise ValueError(f"tolerance and {other} each say what a flip is; give one of them")
        if self.tolerance is not None and not (self.tolerance.float() > 0).all():
            raise ValueError("tolerance must be positive everywhere; math.inf leaves an output out")
        if self.threshold is not None and not self.threshold.isfinite().all():
            raise ValueError("threshold must be a finite number, but holds NaN or infinity")
        if self.multi_label and self.threshold is not None and not self.has_probabilities:
            raise ValueError(
                "with multi_label, threshold is a probability between 0 and 1, also if the model returns "
                "logits; the default of 0.5 is a logit of 0"
            )

    @classmethod
    def of(cls, classifier: Any, batch: Batch, device: torch.device) -> "Head":
        def levels(name: str) -> Tensor | None:
            if (own := _levels(name, getattr(batch, name))) is None:
                shared = _levels(name, getattr(classifier, name))
                return None if shared is None else shared[None].to(device)
            if own.ndim and len(own) != len(batch):
                raise ValueError(
                    f"a Batch's {name} has {len(own)} entries for {len(batch)} inputs; give one per input, "
                    "or give the classifier what holds for all"
                )
            return torch.atleast_1d(own).to(device)

        return cls(levels("threshold"), levels("tolerance"), classifier.multi_label)

    def as_declared(self, modules: list[nn.Module], outputs: int) -> "Head":
        """What the caller has left open, from the outermost Hugging Face config that has a `problem_type`."""
        kinds = (getattr(getattr(one, "config", None), "problem_type", None) for one in modules)
        declared = next(filter(None, kinds), None)
        # One output has no rival, also where a wrapper has picked it from several.
        if outputs == 1 or self.tolerance is not None or self.multi_label is not None:
            return self
        if declared == "regression":
            raise ValueError(
                "the model's config says that it is a regression, so its outputs are not rival classes; "
                "give a tolerance, the change in an output that counts as a flip"
            )
        return replace(self, multi_label=True) if declared == "multi_label_classification" else self

    @property
    def unstated(self) -> bool:
        """Whether the caller has said nothing of the outputs."""
        return self.threshold is None and self.tolerance is None and self.multi_label is None

    @property
    def separate(self) -> bool:
        """Whether each output counts on its own, where classes are rivals."""
        return self.tolerance is not None or bool(self.multi_label)

    @property
    def has_probabilities(self) -> bool:
        return self.threshold is not None and bool(((self.threshold > 0) & (self.threshold < 1)).all())


def _levels(name: str, value: Any) -> Tensor | None:
    if value is None:
        return None
    try:
        levels = as_tensor(name, value)
    except TypeError as error:
        raise ValueError(f"{name} must be a finite number or an array, not {reprlib.repr(value)}") from error
    if levels.dtype == torch.bool or levels.is_complex():
        raise TypeError(f"{name} must be real numbers, not {levels.dtype}")
    return levels.to("cpu", torch.float64, copy=True)


def each_output(name: str, levels: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(1 or B, outputs) from levels (1 or B, ...), whose rows broadcast against one output of this shape."""
    given, outputs = tuple(levels.shape[1:]), math.prod(shape)
    if math.prod(given) == 1 or given == (outputs,):
        return levels.reshape(len(levels), -1).expand(-1, outputs)
    padded = (1,) * (len(shape) - len(given)) + given
    if len(padded) != len(shape) or any(
        size not in (1, own) for size, own in zip(padded, shape, strict=True)
    ):
        raise ValueError(
            f"{name} of shape {given} does not fit one input's output, of shape {shape}; "
            f"values that differ by input belong in fastrob.Batch(x, {name}=...)"
        )
    return levels.reshape(-1, *padded).expand(-1, *shape).flatten(1)
