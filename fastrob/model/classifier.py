"""A model, and the space in which its inputs may move."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastrob.checks import as_flags, as_tensor
from fastrob.model.batch import Batch
from fastrob.model.heads import checked_head


@dataclass(frozen=True)
class Variable:
    """A feature that takes only some values: a one-hot category, or a number and any flags after it."""

    width: int  # its elements
    unit: float  # the change that costs 1
    categorical: bool
    whole: bool
    moves: Sequence[int] | None  # every category, or every step, if there are few enough to try each
    blind: bool = False  # whether autograd misses its effect, so that the search must measure it
    landmarks: Sequence[float] = ()  # values of a number that between them reach every step of the model


class Preprocessed(nn.Module):
    """The caller's `network`, behind a layer of fastrob's."""

    def __init__(self, preprocess: nn.Module, network: Any) -> None:
        super().__init__()
        self.preprocess, self.network = preprocess, network

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.network(self.preprocess(x), *args, **kwargs)


class Classifier:
    """A differentiable torch callable from a batch of inputs to class scores, labels or quantities.

    Args:
        model: returns logits, probabilities or log-probabilities, as a tensor or under the name `logits`.
        bounds: `(lower, upper)` of valid inputs, or None if they are unbounded. There is no default, since a
            guessed box gives wrong answers.
        groups: integer ids from 0; elements with one id form one feature. By default each element is one.
        scale: the unit of each element inside the norm, which is that of `delta / scale`.
        frozen: True where an element never changes. A feature that is wholly frozen is never counted.
        threshold: for a model with one output: class 1 is above this value. With `multi_label`: the
            probability above which a label is on, for all labels or for each; by default 0.5.
        tolerance: for a regression with outputs of any shape: a flip is any output moving by more than this.
            It broadcasts against one input's outputs, and `math.inf` leaves an output out.
        multi_label: True if a flip is any label turning on or off, and False if the outputs are rival classes
            whatever they look like. By default a Hugging Face config decides.
        class_names: one name per class, as a list or by class number, for plots and for `contrast`.

    `bounds`, `groups`, `scale` and `frozen` each broadcast against one input; per channel is shape (C, 1, 1).

    A subclass for another kind of data overrides `encode`, and any of the methods below it.
    """

    variables: Sequence[Variable] | None = None  # if not every point within the bounds is a valid input
    rows_per_pass: int | None = None  # for a model whose every call has a large fixed cost

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        bounds: tuple[Any, Any] | None,
        groups: Any = None,
        scale: Any = None,
        frozen: Any = None,
        threshold: Any = None,
        tolerance: Any = None,
        multi_label: bool | None = None,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
    ) -> None:
        if isinstance(model, torch.export.ExportedProgram):
            model = model.module()
        if not callable(model) or isinstance(model, type):
            seen = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
            raise TypeError(f"model must be a callable from inputs to class scores, not {seen}")
        self.model = model
        self.bounds = checked_bounds(bounds)
        self.groups = None if groups is None else checked_groups(groups)
        self.scale = _checked_scale(1.0 if scale is None else scale)
        self.frozen = None if frozen is None else as_flags("frozen", frozen).clone()
        self.threshold, self.tolerance, self.multi_label = checked_head(threshold, tolerance, multi_label)
        self.class_names = None if class_names is None else _checked_names(class_names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self.model, '__name__', type(self.model).__name__)})"

    @property
    def network(self) -> Any:
        """The caller's own model, without what a subclass has put before it."""
        return self.model.network if isinstance(self.model, Preprocessed) else self.model

    def class_name(self, label: int) -> str:
        return self.class_names[label] if self.class_names and label >= 0 else str(label)

    def encode(self, inputs: Any) -> Batch:
        """Turns what the caller gave into the model's inputs. A `Batch` is already that."""
        return inputs if isinstance(inputs, Batch) else Batch(as_tensor("x", inputs))

    def decode(self, batch: Batch, points: Tensor, source: Tensor) -> Any:
        """Points of the model's input space in the caller's terms; `source` is the input each came from."""
        return points

    def place(self, weight: Tensor) -> None:
        """Brings what stands before the network to where this weight of the network is now."""

    def original(self, batch: Batch) -> Callable[[Tensor, Tensor], Any] | None:
        """If `model` has only a copy of the caller's preprocessing: the network behind the real one, as a
        function of points and of the input that each came from. Witnesses are verified on it."""
        return None

    def feature_shape(self, input_shape: tuple[int, ...], features: int) -> tuple[int, ...]:
        """How one input's grouped features are laid out in masks and scores."""
        return (features,)

    def scale_for(self, norm: float) -> Tensor:
        return self.scale

    def references(self, batch: Batch, draws: int, generator: torch.Generator) -> Tensor | None:
        """(draws, *input shape) values that stand for "removed", or None for the default."""
        return None

    def shown(self, batch: Batch, points: Tensor, source: Tensor) -> list[list[str]] | None:
        """Each feature's value at these points as a person reads it, such as a word or a table's cell."""
        return None


def checked_bounds(bounds: Any) -> tuple[Tensor, Tensor]:
    if bounds is None:
        bounds = (None, None)
    try:
        is_pair = len(bounds) == 2 and not isinstance(bounds, str | Mapping | Set)
    except TypeError:
        is_pair = False
    if not is_pair:
        raise TypeError(f"bounds must be a pair (lower, upper) or None, not {reprlib.repr(bounds)}")
    lower, upper = (
        as_tensor("bounds", default if side is None else side).to("cpu", torch.float64, copy=True)
        for side, default in zip(bounds, (-math.inf, math.inf), strict=True)
    )
    if lower.shape == upper.shape == (2,) and not isinstance(bounds, tuple):
        raise ValueError(
            "bounds is a 2 x 2 table, which could be (lower, upper) or one pair for each of two features; "
            "give the tuple (lower, upper)"
        )
    if (lower == math.inf).any() or (upper == -math.inf).any():
        raise ValueError("bounds are reversed: a lower bound is inf, or an upper bound is -inf")
    try:
        ordered = lower <= upper
    except RuntimeError as error:
        raise ValueError(
            f"bounds have shapes {tuple(lower.shape)} and {tuple(upper.shape)}, which differ"
        ) from error
    if not ordered.all():
        cause = "hold NaN" if lower.isnan().any() or upper.isnan().any() else "are reversed"
        raise ValueError(f"bounds {cause}: give (lower, upper) with lower <= upper everywhere")
    return lower, upper


def checked_groups(groups: Any) -> Tensor:
    ids = as_tensor("groups", groups)
    if ids.is_floating_point() or ids.is_complex():
        raise TypeError(f"groups must be integer ids, not {ids.dtype}")
    ids = ids.to(torch.int64, copy=True)
    if (ids < 0).any():
        raise ValueError(
            f"groups must be ids from 0 up, but has {int(ids.min())}; use frozen to leave elements out"
        )
    return ids


def _checked_scale(scale: Any) -> Tensor:
    units = as_tensor("scale", scale).to("cpu", torch.float64, copy=True)
    if not (units.float().isfinite() & (units.float() > 0)).all():
        raise ValueError(
            "scale must be positive and finite everywhere; use frozen for elements that cannot move"
        )
    return units


def _checked_names(names: Any) -> list[str]:
    if isinstance(names, str | Set):
        raise TypeError(
            f"class_names must be a list in the order of the classes, not a {type(names).__name__}"
        )
    if not isinstance(names, Mapping):
        return [str(name) for name in names]
    by_number = {str(key): str(name) for key, name in names.items()}  # JSON turns the numbers into text.
    if by_number.keys() != set(map(str, range(len(names)))):
        raise ValueError(
            f"class_names must map the numbers 0 to {len(names) - 1} to names, but has keys "
            f"{reprlib.repr(list(names))}"
        )
    return [by_number[str(number)] for number in range(len(names))]
