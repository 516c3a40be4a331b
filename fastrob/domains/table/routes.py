"""The ways from a point to the model's outputs: through a copy of the encoder, or through real DataFrames."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastrob.checks import InputError, generator
from fastrob.domains.table.columns import Number
from fastrob.domains.table.differences import blind_columns, element_slices
from fastrob.domains.table.encoding import EncoderCopy, NoCopyError, run_encoder
from fastrob.domains.table.estimators import Quantities
from fastrob.domains.table.rulers import Floats, Ruler
from fastrob.domains.table.table import Table
from fastrob.model.classifier import Preprocessed
from fastrob.model.modules import weights_of

if TYPE_CHECKING:
    from pandas import DataFrame

# Rows that go through pandas share a cost of some milliseconds a pass.
_PASS_ELEMENTS, _MOST_ROWS = 2**22, 2**15
# What stands for a row may miss it by this share of an output's spread.
_TOLERANCE = 1e-3
_SAMPLED_GRADIENTS = 256
_NO_SUM = "its encoding is not a sum of one term per column, as that of the training rows is"
_OTHER_DTYPES = (
    "it has other outputs once it is written in the dtypes of train; give x and train the same dtypes, and a "
    "model whose outputs for a row depend on that row alone"
)


class Route(ABC):
    """`model` is a function of points, and `network` is the caller's part of it."""

    model: Callable[[Tensor], Any]
    encoder: Any = None

    def __init__(self, network: Any, table: Table) -> None:
        self.network, self.table = network, table

    @property
    def rows_per_pass(self) -> int | None:
        return max(1, min(_MOST_ROWS, _PASS_ELEMENTS // sum(one.width for one in self.table.columns)))

    def blind(self, sample: Tensor) -> list[bool]:
        """For each column, whether autograd misses its effect."""
        return [True] * len(self.table.columns)

    def place(self, weight: Tensor) -> None:  # noqa: B027
        """Follows the network to where this weight of it is."""

    @abstractmethod
    def original(self, frame: "DataFrame") -> Any:
        """The outputs for real rows, by nothing but the caller's own code."""

    @abstractmethod
    def check(self, frame: "DataFrame", points: Tensor) -> None:
        """Raises unless `model` treats the points as `original` treats their rows."""

    def _frame(self, points: Tensor) -> "DataFrame":
        return self.table.taken(self.table.frame(points.detach().cpu().double().numpy()))


class EstimatorRoute(Route):
    def __init__(self, scores: Quantities, table: Table, sample: "DataFrame") -> None:
        super().__init__(scores.estimator, table)
        self._scores, self.model = scores, self._outputs
        # Training rows are seldom near the boundary, where `predict` may overrule the scores. Mixed ones are.
        mixed, random = torch.from_numpy(table.points(sample)), generator(0)
        for elements in element_slices(table.columns):
            mixed[:, elements] = mixed[torch.randperm(len(mixed), generator=random), elements]
        scores.confirmed(self._frame(mixed))

    def original(self, frame: "DataFrame") -> Tensor:
        return torch.tensor(self._scores.confirmed(self.table.taken(frame)))

    def check(self, frame: "DataFrame", points: Tensor) -> None:
        real = self.original(frame).numpy()
        spread = np.nan_to_num(real, posinf=0, neginf=0).std(0)
        _need_alike(self._scores(self._frame(points)), real, spread, _OTHER_DTYPES)

    def _outputs(self, points: Tensor) -> Tensor:
        return torch.tensor(self._scores(self._frame(points)), device=points.device)


class EncoderRoute(Route):
    """A network behind the real encoder."""

    def __init__(self, network: Any, encoder: Any, table: Table, sample: "DataFrame") -> None:
        super().__init__(network, table)
        self.encoder, self.model = encoder, self._outputs
        self._spread = np.nan_to_num(self.encoded(sample)).std(0)
        self.place(next(iter(weights_of(network)), torch.empty(0)))

    def encoded(self, frame: "DataFrame") -> Floats:
        return run_encoder(self.encoder, self.table.taken(frame))

    @property
    def rows_per_pass(self) -> int | None:
        return min(super().rows_per_pass or 1, _MOST_ROWS // 8)  # A network's activations need room too.

    def place(self, weight: Tensor) -> None:
        self._like = weight.new_empty(0)

    def original(self, frame: "DataFrame") -> Any:
        return self.network(torch.tensor(self.encoded(frame)).to(self._like))

    def check(self, frame: "DataFrame", points: Tensor) -> None:
        _need_alike(self.encoded(self._frame(points)), self.encoded(frame), self._spread, _OTHER_DTYPES)

    def _outputs(self, points: Tensor) -> Any:
        return self.original(self._frame(points))


class CopyRoute(EncoderRoute):
    """A network behind a differentiable copy of the encoder, which is also many times faster."""

    rows_per_pass = None

    def __init__(
        self, network: Any, encoder: Any, table: Table, train: "DataFrame", sample: "DataFrame"
    ) -> None:
        def encode(cells: "DataFrame") -> Floats:
            return run_encoder(encoder, table.taken(table.dummies.expand(cells, table.template)))

        self._copy = EncoderCopy(encode, table.columns, table.dummies.collapse(train))
        super().__init__(network, encoder, table, sample)
        self.model = Preprocessed(self._copy, network)

    def blind(self, sample: Tensor) -> list[bool]:
        return blind_columns(self.model, self.table.columns, sample[:_SAMPLED_GRADIENTS])

    def place(self, weight: Tensor) -> None:
        super().place(weight)
        self._copy.to(weight.device).output_dtype = weight.dtype

    def check(self, frame: "DataFrame", points: Tensor) -> None:
        _need_alike(self._copy.exactly(points).cpu().numpy(), self.encoded(frame), self._spread, _NO_SUM)


def network_route(network: Any, encoder: Any, table: Table, train: "DataFrame", sample: "DataFrame") -> Route:
    """Through a copy if the encoder is a sum of one smooth term per column. Times seldom are."""
    if all(type(one.ruler) is Ruler for one in table.columns if isinstance(one, Number)):
        points = torch.from_numpy(table.points(sample))
        with suppress(NoCopyError, InputError):
            copied = CopyRoute(network, encoder, table, train, sample)
            copied.check(sample, points)
            return copied
    return EncoderRoute(network, encoder, table, sample)


def _need_alike(found: Floats, real: Floats, spread: Any, why: str) -> None:
    alike = np.abs(found - real) <= _TOLERANCE * spread + 1e-5 * (1e-3 + np.abs(real))
    if (wrong := ~(alike | (found == real) | (np.isnan(found) & np.isnan(real))).all(1)).any():
        raise InputError(int(wrong.argmax()), f"cannot be searched: {why}")
