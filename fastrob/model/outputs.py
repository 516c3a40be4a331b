"""From whatever a model returns to logits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

SQUASHES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "log_softmax": lambda logits: logits.log_softmax(1),
    "sigmoid": torch.sigmoid,
}


def scores_of(output: Any, rows: int) -> Tensor:
    """The class scores (rows, outputs) inside a model's output."""
    if isinstance(output, Mapping):
        if "logits" not in output:
            raise TypeError(f"the model returned a dict with keys {list(output)}, and none is 'logits'")
        output = output["logits"]
    elif not isinstance(output, Tensor) and hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, tuple | list):
        if len(output) != 1:
            raise TypeError(
                f"the model returned a {type(output).__name__} of {len(output)} values, so which one holds "
                "the class scores is ambiguous; wrap it, as in lambda x: model(x)[0]"
            )
        output = output[0]
    if not isinstance(output, Tensor) or not output.is_floating_point():
        seen = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(
            f"the model returned {seen}, which has no gradient; return a float tensor of class scores"
        )
    shape = tuple(output.shape)
    if len(shape) == 2 and shape[0] == rows:
        return output
    # A model may end in `squeeze()`, or leave axes of length 1.
    if (rows > 1 and shape[:1] != (rows,)) or sum(size > 1 for size in shape[rows > 1 :]) > 1:
        raise ValueError(
            f"the model returned shape {shape} for {rows} inputs; it must return (inputs, classes). "
            "Tensors that go with each input belong in fastrob.Batch(x, args=...)"
        )
    return output.reshape(rows, -1)


class Squash(TorchFunctionMode):
    """A softmax or sigmoid that a model calls on rows of this shape. Within it, the model skips that."""

    def __init__(self, name: str, function: Any, shape: torch.Size) -> None:
        self.name, self._function, self._shape = name, function, shape

    def closes(self, call: Callable[[], Any], scores: Tensor) -> bool:
        """Whether a `call` that returned `scores` only rearranges the result of this squash."""
        if scores.shape[1] == 1 and self.name != "sigmoid":
            return False
        with _Noting(self.name, self._function, self._shape) as noted:
            logits = scores_of(call(), len(scores)).to(scores.dtype)
        limits, skipped = torch.finfo(scores.dtype), torch.cat(noted.inputs).to(logits)
        again = SQUASHES[self.name](logits).isclose(scores, max(1e-4, 8 * limits.eps), limits.tiny)
        return bool(((again & torch.isin(logits, skipped)) | scores.isnan()).all())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == self._function and args[0].shape[1:] == self._shape:
            return args[0]
        return func(*args, **(kwargs or {}))


class _Noting(Squash):
    inputs: tuple[Tensor, ...] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == self._function:
            self.inputs += (args[0].flatten().clone(),)
        return super().__torch_function__(func, types, args, kwargs)


@dataclass(frozen=True)
class Ending:
    """How one model's scores become logits."""

    threshold: float | None = None
    skipped: Squash | None = None  # a closing one, which saturates and so would hide the way to the boundary
    probabilities: bool = False  # with no such ending to skip, as in an ensemble's mean
    resolution: float = 0.0  # a smaller gap between logits can round to a tie in the scores

    def logits(self, call: Callable[[], Any], rows: int) -> Tensor:
        if self.skipped is None:
            scores = scores_of(call(), rows)
        else:
            with self.skipped:
                scores = scores_of(call(), rows)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if self.probabilities:
            scores = _log(scores) - (0 if self.threshold is None else _log(1 - scores))
        if self.threshold is None:
            return scores
        squashed = self.probabilities or self.skipped is not None
        return _two_classes(
            scores, math.log(self.threshold / (1 - self.threshold)) if squashed else self.threshold
        )

    def as_returned(self) -> "Ending":
        """Reads the scores that the model really returns, which decide whether a witness holds."""
        return Ending(self.threshold)

    @property
    def may_saturate(self) -> bool:
        """Whether rounding in the scores can tie two classes, or make a logit infinite."""
        sigmoids = self.skipped is not None and self.skipped.name == "sigmoid" and self.threshold is None
        return self.probabilities or sigmoids

    def saturated(self, scores: Tensor) -> Tensor:
        """(k,) where it has, for the scores as they were returned."""
        nearest = (scores * (1 - scores))[:, 0] if scores.shape[1] == 1 else scores.topk(2).values[:, 1]
        return (nearest == 0) | (nearest == 1)


def ending_of(
    call: Callable[[], Any], scores: Tensor, last: Squash | None, threshold: float | None, hidden: bool
) -> Ending:
    """For a `call` that returned `scores`, and called `last`. With `hidden`, it may call one unseen."""
    outputs, rounding = scores.shape[1], torch.finfo(scores.dtype).eps
    if outputs == 0:
        raise ValueError("the model returned no class scores")
    if outputs == 1 and threshold is None:
        raise ValueError(
            "the model has one output, so Classifier needs a threshold: 0 for a logit, 0.5 for a probability"
        )
    if outputs > 1 and threshold is not None:
        raise ValueError(f"threshold is for a model with one output, but this one has {outputs} outputs")

    is_probability = threshold is not None and 0 < threshold < 1
    squashed = Ending(
        threshold, resolution=rounding * (4 + math.log(outputs)) / (1 - is_probability * (threshold or 0))
    )
    if last is not None and last.closes(call, scores):
        if threshold is not None and not is_probability:
            raise ValueError(
                f"the model ends in a {last.name}, which never crosses threshold={threshold:g}; "
                "give a probability between 0 and 1, such as 0.5"
            )
        return replace(squashed, skipped=last)
    finite, seen = scores[scores.isfinite().all(1)].float(), hidden or last is not None
    if len(finite) == 0 or finite.min() < 0:
        return Ending(threshold)
    if threshold is None:  # Logits of 1 and 0 are no saturated softmax.
        sums_to_one = bool((finite.sum(1) - 1).abs().max() <= max(1e-4, 2 * rounding))
        likely = sums_to_one and (seen or bool(finite.topk(2).values.all()))
    else:
        likely = is_probability and seen and bool(finite.max() <= 1)
    return replace(squashed, probabilities=True) if likely else Ending(threshold)


def _log(probabilities: Tensor) -> Tensor:
    """The second term keeps the order of the classes even if these are no probabilities after all."""
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log() + probabilities.clamp(max=0)


def _two_classes(output: Tensor, level: float) -> Tensor:
    above = (output - level) / 2
    return torch.cat([-above, above], 1) + level
