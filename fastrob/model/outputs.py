"""From whatever a model returns to logits."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastrob.model.heads import Head, each_output
from fastrob.model.space import rows_of

SQUASHES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "log_softmax": lambda logits: logits.log_softmax(1),
    "sigmoid": torch.sigmoid,
}
_SIGMOIDS = ("sigmoid", "hardsigmoid", "special_expit")
# The other calls that probabilities are made with. What NumPy does is unseen.
_CURVES = ("softmax", "exp", "tanh", "erf", "numpy", "array")
_LAYERS = ("linear", "addmm", "mm", "matmul", "einsum", "conv1d", "conv2d", "conv3d", "convolution")


def scores_of(output: Any, rows: int) -> Tensor:
    """The class scores (rows, classes) inside a model's output, which may have spare axes of length 1."""
    scores = outputs_of(output, rows)
    if sum(size > 1 for size in scores.shape[1:]) > 1:
        raise ValueError(
            f"the model returned shape {tuple(scores.shape)} for {rows} inputs; class scores have shape "
            "(inputs, classes). For a regression or a forecast, give a tolerance. Tensors that go with each "
            "input belong in fastrob.Batch(x, args=...)"
        )
    return _flat(scores)


def outputs_of(output: Any, rows: int) -> Tensor:
    """The tensor (rows, ...) inside a model's output."""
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
    if shape[:1] == (rows,):
        return output
    if rows > 1:
        raise ValueError(
            f"the model returned shape {shape} for {rows} inputs; it must return (inputs, classes). "
            "Tensors that go with each input belong in fastrob.Batch(x, args=...)"
        )
    return output[None]  # A model may end in `squeeze()`.


def _flat(outputs: Tensor) -> Tensor:
    return outputs if outputs.ndim == 2 else outputs.reshape(len(outputs), -1)


class Squash(TorchFunctionMode):
    """A softmax or sigmoid that a model calls on rows of this shape. Within it, the model skips that."""

    def __init__(self, name: str, function: Any, shape: torch.Size) -> None:
        self.name, self._function, self._shape = name, function, shape

    def closes(self, call: Callable[[], Any], scores: Tensor) -> bool:
        """Whether a `call` that returned `scores` only rearranges the result of this squash."""
        if scores.shape[1] == 1 and self.name != "sigmoid":
            return False
        with _Noting(self.name, self._function, self._shape) as noted:
            logits = _flat(outputs_of(call(), len(scores))).to(scores.dtype)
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


@dataclass
class Trace:
    """What a pass has shown of how the model ends."""

    hidden: bool  # whether it may call a squash unseen
    last: Squash | None = None
    curve: str | None = None  # the last call since the last layer that could have made probabilities

    def note(self, call: str) -> None:
        name = call.strip("_")
        if name in _LAYERS:
            self.curve = None
        elif name in _SIGMOIDS or name in _CURVES:
            self.curve = name


@dataclass(frozen=True, eq=False)
class Ending:
    """How one model's outputs become logits."""

    head: Head = field(default_factory=Head)
    shape: tuple[int, ...] = ()  # of one input's outputs
    skipped: Squash | None = None  # a closing one, which saturates and so would hide the way to the boundary
    probabilities: bool = False  # with no such ending to skip, as in an ensemble's mean
    resolution: Tensor | None = None  # (1 or B,) a smaller margin can round to a tie in the scores
    level: Tensor | None = None  # (1 or B, 1) where one output is cut into two classes

    def logits(self, call: Callable[[], Any], rows: int, source: Tensor) -> Tensor:
        """For a call on `rows`, of which those past `source` are padding."""
        with self.skipped or nullcontext():
            scores = _flat(outputs_of(call(), rows))
        scores = scores if rows == len(source) else scores[: len(source)]
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if self.probabilities:
            scores = _log(scores) - (0 if self._rivals else _log(1 - scores))
        if self.level is None:
            return scores
        level = rows_of(self.level, source).to(scores)
        above = (scores - level) / 2
        return torch.cat([-above, above], 1) + level

    def as_returned(self) -> "Ending | None":
        """Reads the scores that the model really returns, which decide whether a witness holds. None if this
        ending does."""
        if self.head.multi_label:
            return None if self.skipped is None else replace(self, skipped=None, probabilities=True)
        if self.skipped is None and not self.probabilities:
            return None
        return _plain(self.head, self.shape)

    @property
    def may_saturate(self) -> bool:
        """Whether rounding in the scores can tie two classes, or make a logit infinite."""
        sigmoids = self.skipped is not None and self.skipped.name == "sigmoid" and self._rivals
        return self.probabilities or sigmoids

    def saturated(self, scores: Tensor) -> Tensor:
        """(k,) where it has, for the scores as they were returned."""
        nearest = scores.topk(2).values[:, 1] if self._rivals else (scores * (1 - scores)).amax(1)
        return (nearest == 0) | (nearest == 1)

    @property
    def _rivals(self) -> bool:
        return self.level is None and not self.head.separate


def ending_of(call: Callable[[], Any], outputs: Tensor, trace: Trace, head: Head) -> Ending:
    """For a `call` that returned `outputs`."""
    scores = _flat(outputs)
    _check_count(scores.shape[1], head)
    plain = _plain(head, tuple(outputs.shape[1:]))
    if head.tolerance is not None:
        return plain
    squash = trace.last if trace.last is not None and trace.last.closes(call, scores) else None
    if squash is None and not _are_probabilities(scores, trace, head):
        return plain
    if squash is not None:
        _check_squash(squash.name, head)
    if head.multi_label and squash is not None and squash.name == "softmax":
        squash = None  # Its inputs are not the log-odds of its outputs.

    threshold = scores.new_zeros(1, 1, dtype=torch.float32) if head.threshold is None else head.threshold
    highest = threshold.reshape(len(threshold), -1).amax(1)
    return replace(
        plain,
        skipped=squash,
        probabilities=squash is None,
        resolution=torch.finfo(scores.dtype).eps * (4 + math.log(scores.shape[1])) / (1 - highest),
        level=None if plain.level is None else plain.level.logit(),
    )


def _plain(head: Head, shape: tuple[int, ...]) -> Ending:
    if head.separate or head.threshold is None:
        return Ending(head, shape)
    return Ending(head, shape, level=each_output("threshold", head.threshold, shape))


def _check_count(outputs: int, head: Head) -> None:
    if outputs == 0:
        raise ValueError("the model returned no class scores")
    if outputs == 1 and head.threshold is None and not head.separate:
        raise ValueError(
            "the model has one output, so Classifier needs a threshold: 0 for a logit, 0.5 for a "
            "probability. For a regression, give a tolerance: the change that counts as a flip"
        )
    if outputs > 1 and head.threshold is not None and not head.separate:
        raise ValueError(
            f"threshold is for a model with one output, but this one has {outputs} outputs; "
            "if they are separate labels, give multi_label=True"
        )


def _check_squash(name: str, head: Head) -> None:
    if head.unstated and name == "sigmoid":
        raise _sigmoids()
    if head.multi_label and name == "log_softmax":
        raise ValueError("the model ends in a log_softmax, so its classes are rivals; leave multi_label out")
    if head.threshold is not None and not head.has_probabilities:
        raise ValueError(
            f"the model ends in a {name}, which never crosses a threshold outside 0 to 1; "
            "give a probability, such as 0.5"
        )


def _are_probabilities(scores: Tensor, trace: Trace, head: Head) -> bool:
    finite = scores[scores.isfinite().all(1)].float()
    if len(finite) == 0 or finite.min() < 0:
        return False
    below_one, seen = bool(finite.max() <= 1), trace.hidden or trace.last is not None
    if head.multi_label:
        return below_one and trace.curve is not None
    if head.threshold is not None:
        return below_one and seen and head.has_probabilities
    if (finite.sum(1) - 1).abs().max() <= max(1e-4, 2 * torch.finfo(scores.dtype).eps):
        return seen or bool(finite.topk(2).values.all())  # Logits of 1 and 0 are no saturated softmax.
    if head.unstated and below_one and trace.curve in _SIGMOIDS:
        raise _sigmoids()
    return False


def _sigmoids() -> ValueError:
    return ValueError(
        "the model ends in a sigmoid for each output, so they may be separate labels. Give multi_label=True "
        "if a flip is any of them turning on or off, or multi_label=False if the highest alone counts"
    )


def _log(probabilities: Tensor) -> Tensor:
    """The second term keeps the order of the classes even if these are no probabilities after all."""
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log() + probabilities.clamp(max=0)
