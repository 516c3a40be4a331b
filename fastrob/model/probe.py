"""A few passes of two rows that check a model, and find how to run it, before any long work."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fastrob.checks import generator
from fastrob.model.autograd import NoGradientError, ways_on
from fastrob.model.calling import MISFITS, fitted, rounding_of
from fastrob.model.flags import eagerly
from fastrob.model.model import Model, is_out_of_memory
from fastrob.model.modules import lay_out_filters
from fastrob.model.space import Space, rows_of

# Logits count as equal within these shares of their size: from the very same pass, and from another kernel.
_REPEAT_SHARE = 1e-4
_KERNEL_SHARE = 2e-3
_HALF_ROUNDINGS = 12
_JITTER = 0.05
_FLATNESS_TRIALS = 8
_BISECTIONS = 16


def probe(
    model: Model, space: Space, modules: list[nn.Module], weights: list[Tensor], undo: ExitStack
) -> tuple[Model, int]:
    """The model ready to run until `undo` closes, and the bytes that its backward pass keeps for each row."""
    with eagerly():
        model, pair = _paired(model, space, modules, weights)
        _refuse_randomness(model, pair)
        model = _refusing_mixing(model, pair)
        model, row_bytes = _differentiated(model, pair, space)
        return _in_fastest_layout(model, pair, modules, undo), row_bytes


@dataclass(frozen=True)
class _Pair:
    """An input, and a noisy copy of the last input."""

    points: Tensor
    source: Tensor
    logits: Tensor

    def differs(
        self, model: Model, logits: Tensor, row: slice = slice(None), share: float = _KERNEL_SHARE
    ) -> bool:
        """The noisy row gives the logits a size where those of x cancel to nothing."""
        top = self.logits if model.ending.head.separate else self.logits.topk(2).values
        size = self.logits.nan_to_num(0, 0, 0)[row].abs() + top.nan_to_num(0, 0, 0).abs().max()
        allowed = max(share, _HALF_ROUNDINGS * model.rounding) * size + torch.finfo(size.dtype).tiny
        return bool(((logits - self.logits[row]).abs() > allowed).any())

    def gradient(self, model: Model, points: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of a mixture of the first row's alone."""
        points = self.points if points is None else points
        weights = torch.zeros_like(self.logits[: len(points)])
        weights[0] = torch.linspace(-1, 2, weights.shape[1]) ** 3 + 0.1
        logits, gradient = model.gradient(points, self.source[: len(points)], weights)
        return logits, gradient.nan_to_num(0, 0, 0)


def _paired(
    model: Model, space: Space, modules: list[nn.Module], weights: list[Tensor]
) -> tuple[Model, _Pair]:
    """The pair's input is one whose logits are finite, if there is one."""

    def starting_with(row: int) -> tuple[Model, _Pair]:
        source = space.everyone[[row, -1]]
        points = torch.stack([space.x[row], _jittered(space, source[1:], _JITTER)[0]])
        found = fitted(model, modules, weights, points, source)
        return found, _Pair(points, source, found.logits(points, source))

    found, pair = starting_with(0)
    if pair.logits[0].amax().isfinite():
        return found, pair
    return starting_with(int(found.logits(space.x, space.everyone).amax(1).isfinite().int().argmax()))


def _refuse_randomness(model: Model, pair: _Pair) -> None:
    def random_state() -> Tensor:
        on_gpu = [torch.cuda.get_rng_state(model.device)] if model.device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])

    before, again = random_state(), model.logits(pair.points, pair.source)
    # Without a draw of random numbers, a small difference is a sum taken in no fixed order.
    drew, exact = not before.equal(random_state()), again.nan_to_num().equal(pair.logits.nan_to_num())
    if (drew and not exact) or pair.differs(model, again, share=_REPEAT_SHARE):
        raise ValueError(
            "the model is random: two passes over the same input differ, even in eval mode. Look for "
            "dropout with training=True, sampled noise or state kept between passes, and switch it off"
        )


def _refusing_mixing(model: Model, pair: _Pair) -> Model:
    if model.chunk == 1:
        return model
    twins = model.logits(pair.points[[0, 0]], pair.source[[0, 0]])
    if pair.differs(model, twins[:1], slice(1), _REPEAT_SHARE):
        raise _mixing()
    if pair.differs(model, twins[1:], slice(1)):
        raise ValueError(
            "the model mixes rows: an input's scores depend on its place in the batch. Look for "
            "batch_first=False, or for tensors with one row per input, which belong in "
            "fastrob.Batch(x, args=...)"
        )
    try:
        alone = model.logits(pair.points[1:], pair.source[1:])
    except MISFITS:  # Typically a squeeze() that drops the batch axis.
        return replace(model, least_rows=max(2, model.least_rows))
    if alone.shape != twins[:1].shape or pair.differs(model, alone, slice(1, 2)):
        raise _mixing()
    return model


def _mixing() -> ValueError:
    return ValueError(
        "the model mixes rows: one input's scores depend on the others in its batch. Look for batch "
        "statistics (BatchNorm without running statistics), a softmax over dim 0, or batch_first=False"
    )


def _differentiated(model: Model, pair: _Pair, space: Space) -> tuple[Model, int]:
    """A model with no gradient is still good for the criteria and methods that take none."""
    errors: list[Exception] = []
    for way in ways_on(model.device):
        trial = replace(model, autograd=way)
        try:
            logits, gradient = pair.gradient(trial)
            break
        except MISFITS as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)
    else:
        if not isinstance(errors[0], NoGradientError):
            errors[0].add_note("(raised when fastrob took the model's gradient with respect to its input)")
        return replace(model, no_gradient=errors[0]), 0

    row_bytes, rounding = _activations(trial, pair)
    model = replace(trial, rounding=max(trial.rounding, rounding))
    if pair.differs(model, logits):
        raise ValueError(
            "the model's scores differ with autograd on and off. nn.TransformerEncoder does this when "
            "padded places are pooled: leave them out of the pooling, or pass enable_nested_tensor=False"
        )
    if gradient[1].abs().max() > _REPEAT_SHARE * gradient[0].abs().max():
        raise _mixing()
    if not gradient[0].any() and _is_stepwise(model, pair, space):
        model.no_gradient = NoGradientError(
            "its scores change with it, but their gradient is always 0 or NaN"
        )
    return model, row_bytes


def _activations(model: Model, pair: _Pair) -> tuple[int, float]:
    """The bytes that autograd keeps for a row, and the epsilon of their coarsest type."""
    sizes, roundings = {}, [0.0]

    def note(tensor: Tensor) -> Tensor:
        if tensor.requires_grad and type(tensor) is Tensor and tensor.layout == torch.strided:
            sizes[tensor.data_ptr()] = tensor.nbytes
            roundings.append(rounding_of(tensor.dtype))
        return tensor.detach()

    # torch.func refuses these hooks.
    with (
        suppress(RuntimeError),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(note, Tensor.detach),
    ):
        model.logits(pair.points.detach().requires_grad_(), pair.source)
    return sum(sizes.values()) // max(2, model.least_rows), max(roundings)


def _is_stepwise(model: Model, pair: _Pair, space: Space) -> bool:
    """Whether the logits change with no slope between. A model that is only flat near x has one."""

    def level_at(point: Tensor) -> list[float] | None:
        logits, gradient = pair.gradient(model, point)
        return None if gradient.any() else logits[0].nan_to_num().tolist()

    near, others = pair.points[:1], _jittered(space, pair.source[:1].repeat(_FLATNESS_TRIALS), 0.5).split(1)
    home, levels = level_at(near), [level_at(point) for point in others]
    far = next((point for point, level in zip(others, levels, strict=True) if level != home), None)
    if far is None or None in levels:
        return False
    for _ in range(_BISECTIONS):
        middle = (near + far) / 2
        if (level := level_at(middle)) is None:
            return False
        near, far = (middle, far) if level == home else (near, middle)
    return True


def _in_fastest_layout(model: Model, pair: _Pair, modules: list[nn.Module], undo: ExitStack) -> Model:
    """Convolutions run fastest with their channels last. A `.view()` in the model may refuse that."""
    with ExitStack() as layout, suppress(*MISFITS):
        if model.no_gradient is None and lay_out_filters(layout, modules):
            trial = replace(model, channels_last=len(model.input_shape) == 3)
            if not pair.differs(model, pair.gradient(trial)[0]):
                undo.enter_context(layout.pop_all())
                return trial
    return model


def _jittered(space: Space, source: Tensor, amount: float) -> Tensor:
    x, lower, upper = space.x[source], rows_of(space.lower, source), rows_of(space.upper, source)
    size, room = space.scale * (float((x / space.scale).abs().max()) or 1.0), upper - lower
    # Small noise keeps to the input's own size, since bounds may be far wider than any real input.
    span = room.minimum(size) if amount <= _JITTER else room.where(room.isfinite(), size)
    noise = torch.randn(x.shape, generator=generator(0), dtype=x.dtype).to(x.device)
    return (x + amount * span * noise * rows_of(space.movable, source)).clamp(lower, upper)
