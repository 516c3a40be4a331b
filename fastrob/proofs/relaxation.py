"""Linear bound propagation: the range of every ReLU's input over a region, and bounds on what follows.

Bounds go backwards as in CROWN (Zhang et al., 2018). Each is a value of the Lagrangian dual, which is a lower
bound for any multipliers at all, so no choice of slopes or branches can make one unsound.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from fastrob.proofs.network import DenseLayer, Layer
from fastrob.proofs.region import Region

# Numbers that a forward pass may hold for the slopes of all neurons. Beyond it, it carries only intervals.
_MOST_SLOPES = 2**25
# A backward pass costs a row for each side of each neuron, so in a large network only narrow layers get one.
_MOST_REFINED = 512
_PASS_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class Lines:
    """How N rows relax H ReLUs. Each field is (N or 1, H)."""

    low: Tensor  # the range of each ReLU's input
    high: Tensor
    above: Tensor  # the slope of the chord over the ReLU
    below: Tensor  # the slope of a line under it
    push: Tensor  # the multiplier that keeps its input on one side of zero

    @classmethod
    def over(cls, low: Tensor, high: Tensor) -> "Lines":
        chord = high.relu() / (high.relu() - low.clamp(max=0)).clamp(min=torch.finfo(low.dtype).tiny)
        return cls(low, high, chord, chord.round(), torch.zeros_like(low))

    @cached_property
    def gap(self) -> Tensor:
        """The chord's height at zero, which is 0 for a ReLU that is always on or always off."""
        return -self.above * self.low.clamp(max=0)


@dataclass(frozen=True, eq=False)
class Bound:
    value: Tensor  # (N,)
    allowance: Tensor  # (N,) what was taken off it for rounding
    move: Tensor  # (N, k) where the relaxed network is lowest
    costs: Tensor  # (N, H) the bound's coefficient on each ReLU's output
    slopes: Tensor  # (N, H) of the line that stood for each ReLU


class Relaxation:
    """A network over one region. The neurons of all layers lie along one axis, with the outputs last."""

    def __init__(self, layers: Sequence[Layer], region: Region, deadline: float, quick: bool = False) -> None:
        """With `quick`, large layers get plain intervals. Past the deadline, TimeoutError is raised."""
        self.layers, self.region, self.deadline = layers, region, deadline
        self.spans = [slice(*ends) for ends in pairwise(accumulate(map(len, layers), initial=0))]
        self.relus = self.spans[-1].start
        self.rows = max(1, _PASS_ELEMENTS // (self.spans[-1].stop + len(region.low)))  # that fill a pass
        self.bias = torch.cat([layer.bias for layer in layers])
        self.low, self.high, self.error = (torch.zeros_like(self.bias) for _ in range(3))
        self._find_ranges(quick)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError

    def lines_below(self, depth: int) -> Lines:
        relus = self.spans[depth].start
        return Lines.over(self.low[None, :relus], self.high[None, :relus])

    def bound(self, weights: Tensor, lines: Lines, depth: int = -1) -> Bound:
        """Lower bounds on sums of the neurons of layer `depth`, with `weights` (N, m)."""
        self._check_time()
        depth %= len(self.layers)
        relus, neurons = self.spans[depth].start, self.spans[depth].stop
        multipliers = torch.cat([weights.new_zeros(len(weights), relus), weights], 1)
        costs, slopes = weights.new_zeros(2, len(weights), relus)
        on_move = None
        for number in range(depth, -1, -1):
            layer, span = self.layers[number], self.spans[number]
            if number < depth:
                slopes[:, span] = lines.below[:, span].where(costs[:, span] > 0, lines.above[:, span])
                multipliers[:, span] = torch.addcmul(lines.push[:, span], costs[:, span], slopes[:, span])
            for source, part in zip(layer.sources, layer.backward(multipliers[:, span]), strict=True):
                if source:
                    costs[:, self.spans[source - 1]].add_(part)
                else:
                    on_move = part if on_move is None else on_move + part
        assert on_move is not None
        value, move = self.region.lowest(on_move)
        allowance = multipliers.abs() @ self.error[:neurons]
        value += multipliers @ self.bias[:neurons] - allowance
        value += _least_remainder(costs, multipliers[:, :relus], lines).sum(1)
        return Bound(value, allowance, move, costs, slopes)

    def follow(self, bound: Bound, lines: Lines) -> tuple[Tensor, Tensor]:
        """The ReLUs' inputs (N, H) and the outputs of the relaxed network, at the bound's move."""
        heights = lines.gap * (bound.costs <= 0)
        values, inputs = [bound.move], []
        for layer, span in zip(self.layers, self.spans, strict=True):
            inputs.append(layer.forward(values) + layer.bias)
            if span.stop <= self.relus:
                values.append(torch.addcmul(heights[:, span], bound.slopes[:, span], inputs[-1]))
        return torch.cat(inputs, 1)[:, : self.relus], inputs[-1]

    def _find_ranges(self, quick: bool) -> None:
        """Forwards, a neuron is `centre + move @ slopes`, give or take a spread. So is its plain interval."""
        region, free = self.region, len(self.region.low)
        middles, halves, sizes = [region.middle], [region.half], [region.high.maximum(-region.low)]
        linear = not quick and free * (free + len(self.bias)) <= _MOST_SLOPES
        small = True  # whether every layer so far is
        # Row 0 of each is the centre, and the others are the slopes.
        forms = [torch.eye(free + 1, dtype=self.bias.dtype, device=self.bias.device)[:, 1:]] if linear else []
        spreads = [torch.zeros_like(region.half)]
        for depth, (layer, span) in enumerate(zip(self.layers, self.spans, strict=True)):
            self._check_time()
            error = self.error[span] = layer.error(sizes)
            middle = layer.forward([one[None] for one in middles])[0] + layer.bias
            half = layer.spread(halves) + error
            self.low[span], self.high[span] = middle - half, middle + half
            if linear:
                form, spread = layer.forward(forms), layer.spread(spreads) + error
                form[0] += layer.bias
                self._narrow_by_form(span, form, spread)
            if span.stop > self.relus:
                return
            small &= isinstance(layer, DenseLayer)
            is_exact = linear and layer.sources == [0]
            if not is_exact and (small or (not quick and len(layer) <= _MOST_REFINED)):
                self._narrow_backwards(depth)
            low, high = self.low[span], self.high[span]
            middles.append((high.relu() + low.relu()) / 2)
            halves.append((high.relu() - low.relu()) / 2)
            sizes.append(high.relu())
            if linear:
                lines = Lines.over(low, high)
                forms.append(form.mul_(lines.above))
                form[0] += lines.gap / 2
                spreads.append(spread * lines.above + lines.gap / 2)

    def _narrow_by_form(self, span: slice, form: Tensor, spread: Tensor) -> None:
        neurons = torch.arange(len(spread), device=spread.device)
        for some in neurons.split(max(1, _PASS_ELEMENTS // 8 // len(form))):
            centre, slopes = form[0, some], form[1:].T[some]
            down, up = (self.region.lowest(side)[0] - spread[some] for side in (slopes, -slopes))
            self._narrow(span.start + some, centre + down, centre - up)

    def _narrow_backwards(self, depth: int) -> None:
        span = self.spans[depth]
        in_doubt = ((self.low[span] < 0) & (self.high[span] > 0)).nonzero()[:, 0]
        if not len(in_doubt):
            return
        lines = self.lines_below(depth)
        for some in in_doubt.split(self.rows):
            picks = self.bias.new_zeros(len(some), len(self.layers[depth])).scatter_(1, some[:, None], 1)
            down, up = self.bound(torch.cat([picks, -picks]), lines, depth).value.chunk(2)
            self._narrow(span.start + some, down, -up)

    def _narrow(self, neurons: Tensor, low: Tensor, high: Tensor) -> None:
        """A NaN is kept, and so reaches every bound that it bears on; and no NaN is above zero."""
        self.low[neurons] = self.low[neurons].maximum(low)
        self.high[neurons] = self.high[neurons].minimum(high)


def _least_remainder(costs: Tensor, multipliers: Tensor, lines: Lines) -> Tensor:
    """The minimum of `cost * relu(z) - multiplier * z` over each range. It lies at an end or at the kink."""
    kink = lines.low.relu().minimum(lines.high)
    at_low, at_kink, at_high = (costs * z.relu() - multipliers * z for z in (lines.low, kink, lines.high))
    return at_low.minimum(at_kink).minimum(at_high)
