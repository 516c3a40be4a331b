"""A traced model as layers: each is an affine map of the move and of the ReLUs of earlier layers."""

from collections.abc import Sequence
from functools import cached_property, partial
from graphlib import TopologicalSorter

import torch
from torch import Tensor

from fastrob.proofs.affine import Affine, Source

# A layer up to this size is multiplied out into matrices, which saves replaying its calls.
_MOST_DENSE = 2**21
_PASS_ELEMENTS = 2**20
# Counted beside each rounding of the model's, it covers those of the proof itself, in float64.
_OWN_ROUNDING = 2.0**-32


class Layer:
    """`sources` count from 0 for the move; source j + 1 is the ReLU of layer j. Rows are flat."""

    def __init__(self, value: Affine, numbers: dict[Source, int], rounding: float) -> None:
        ancestry = value.ancestry()
        self._value, self._leaves = value, [one for one in ancestry if isinstance(one, Source)]
        self._rows = max(1, _PASS_ELEMENTS // max(one.shape.numel() for one in ancestry))
        self.sources, self.bias = [numbers[one] for one in self._leaves], value.offset.flatten()
        # Higham, "Accuracy and Stability of Numerical Algorithms", lemma 3.1, with two more for casts.
        share = (value.roundings + 2) * (rounding / 2 + _OWN_ROUNDING)
        self._error_share = share / (1 - share) if share < 1 else torch.inf
        self._limits = torch.finfo(torch.float32 if rounding > _OWN_ROUNDING else torch.float64)

    def __len__(self) -> int:
        return len(self.bias)

    def forward(self, values: Sequence[Tensor]) -> Tensor:
        """(N, m) the linear part, from every source's values (N, n)."""
        return torch.vmap(self._run, chunk_size=self._rows)(*(values[j] for j in self.sources))

    def backward(self, weights: Tensor) -> Sequence[Tensor]:
        """(N, n) for each of `sources`: the transpose of `forward`, applied to `weights` (N, m)."""
        pullback = partial(torch.autograd.grad, *self._graph, retain_graph=True)
        return torch.vmap(pullback, chunk_size=self._rows)(weights)

    def spread(self, spreads: Sequence[Tensor]) -> Tensor:
        """(m,) how far the layer can move, if every source moves by up to its spread (n,)."""
        return self._run(*(spreads[j] for j in self.sources), absolute=True)

    def error(self, sizes: Sequence[Tensor]) -> Tensor:
        """(m,) the most that rounding can add, in any order of summation, at sources this large."""
        terms = Layer.spread(self, sizes) + self._value.size.flatten()
        return (self._error_share * terms + self._limits.tiny).where(terms < self._limits.max, torch.inf)

    def _run(self, *values: Tensor, absolute: bool = False) -> Tensor:
        known: dict[Affine, Tensor] = {
            leaf: value.reshape(leaf.shape) for leaf, value in zip(self._leaves, values, strict=True)
        }
        return self._value.linear_part(known, absolute).flatten()

    @cached_property
    def _graph(self) -> tuple[Tensor, list[Tensor]]:
        """The map is linear, so one graph at zero serves for every backward pass."""
        zeros = [leaf.offset.flatten().clone().requires_grad_() for leaf in self._leaves]
        with torch.enable_grad():
            return self._run(*zeros), zeros


class DenseLayer(Layer):
    @cached_property
    def _matrices(self) -> Sequence[Tensor]:
        return super().backward(torch.eye(len(self), dtype=self.bias.dtype, device=self.bias.device))

    def forward(self, values: Sequence[Tensor]) -> Tensor:
        first, *others = (
            values[j] @ matrix.T for j, matrix in zip(self.sources, self._matrices, strict=True)
        )
        return sum(others, first)

    def backward(self, weights: Tensor) -> Sequence[Tensor]:
        return [weights @ matrix for matrix in self._matrices]

    def spread(self, spreads: Sequence[Tensor]) -> Tensor:
        first, *others = (one.abs() @ spreads[j] for j, one in zip(self.sources, self._matrices, strict=True))
        return sum(others, first)


def layers_of(output: Affine, move: Source, rounding: float) -> list[Layer]:
    """The ReLU layers that `output` depends on, in order, and then `output` itself."""
    last = output.relu()
    needs: dict[Source, list[Source]] = {move: []}
    waiting = [last]
    while waiting:
        if (source := waiting.pop()) not in needs and source.before is not None:
            needs[source] = [one for one in source.before.ancestry() if isinstance(one, Source)]
            waiting += needs[source]
    order = list(TopologicalSorter(needs).static_order())
    numbers = {source: number for number, source in enumerate(order)}

    def layer(source: Source, value: Affine) -> Layer:
        width, inputs = value.shape.numel(), sum(one.shape.numel() for one in needs[source])
        return (DenseLayer if width * (width + inputs) <= _MOST_DENSE else Layer)(value, numbers, rounding)

    return [layer(source, source.before) for source in order if source.before is not None]


def outputs_at(layers: Sequence[Layer], moves: Tensor) -> Tensor:
    """(N, outputs) for `moves` (N, k), without the model's rounding."""
    values = [moves]
    for layer in layers[:-1]:
        values.append((layer.forward(values) + layer.bias).relu_())
    return layers[-1].forward(values) + layers[-1].bias
