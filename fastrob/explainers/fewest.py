"""The fewest features that flip a prediction, by a beam search that moves them to their bounds.

A nearest flip spreads over many features. So it can pass over a few that decide the prediction between them,
such as a marker in an image, if those have to move far and have no gradient until they do.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrob.checks import generator
from fastrob.criteria.maps import is_grid
from fastrob.model.space import rows_of
from fastrob.solver import Problem

# Neighbouring features move together, in cells, so that the cost does not grow with the input.
_CELLS_ACROSS = 28
# The most of the cells that a flip may take. It is a third of the default grid's first point.
_MOST_SHARE = 0.016
# In each sweep, every cell is moved in one of the probes. It goes this far to its bound, short of saturating.
_SWEEPS, _PROBES, _PROBE_REACH = 4, 16, 0.7
# The cells that are tried alone, the sets that go on, and the cells that are tried with each of those.
_SINGLES, _BEAM, _BRANCHES = 48, 6, 6
# A flip is no news if the gradient at x foresees this share of the fall in its margin.
_FORESEEN = 0.7


@dataclass(frozen=True, eq=False)
class FewestFeatures:
    """For the inputs `owners` (B,) of a problem. Points have shape (B, count, n)."""

    problem: Problem
    owners: Tensor

    @cached_property
    def _cell_of(self) -> Tensor:
        """(F,) squares of an image, and runs of any other features."""
        space = self.problem.space
        places = torch.arange(space.features, device=space.device)
        if not is_grid(space):
            return places // math.ceil(space.features / _CELLS_ACROSS**2)
        height, width = space.feature_shape[-2:]
        side = math.ceil(math.sqrt(height * width) / _CELLS_ACROSS)
        return places // width % height // side * math.ceil(width / side) + places % width // side

    @cached_property
    def cells(self) -> int:
        return int(self._cell_of.max()) + 1

    @property
    def most_cells(self) -> int:
        """In a flip; 0 if there are too few cells, or some have no bound to move to."""
        space = self.problem.space
        bounded = ((space.upper - space.lower).isfinite() | ~space.movable).all()
        return int(_MOST_SHARE * self.cells) if bounded else 0

    @property
    def cost(self) -> int:
        """The most gradients for each input."""
        return _SWEEPS * _PROBES + _BEAM * (self.most_cells - 1) + 1

    def unforeseen(self) -> Tensor:
        """(B, n) a flip by few cells that the gradient at x underrates, or else x. Prices rank the others."""
        problem, owners, x, flips = self.problem, self.owners, self._box[0][:, 0], self._search()
        after, rival = problem.goal.decisive(problem.logits(flips, owners), owners)
        weights = problem.goal.logit_weights(one_hot(rival, problem.goal.margin_count).to(x), owners)
        logits, slope = problem.gradient(x, owners, weights)
        fall = problem.goal.margins(logits, owners).gather(1, rival[:, None]) - after[:, None]
        return flips.where((slope * (x - flips)).sum(1, keepdim=True) < _FORESEEN * fall, x)

    def _search(self) -> Tensor:
        """(B, n) a flip by few cells, or x where none is found."""
        found = self.problem.space.x[self.owners]
        points, left = found[:, None].clone(), torch.arange(len(found), device=found.device)
        for step in range(self.most_cells):
            rest = replace(self, owners=self.owners[left])
            gains, corners = rest._gains(points) if step else rest._probed()
            points = rest._grown(points, gains, corners, _BRANCHES if step else _SINGLES)
            margin, best = rest._margins(points).topk(_BEAM, largest=False)
            points = points.take_along_dim(best[..., None], 1)
            flipped = margin[:, 0] < -self.problem.clearance[rest.owners]
            found[left[flipped]], points, left = points[flipped, 0], points[~flipped], left[~flipped]
            if len(left) == 0:
                break
        return found

    def _probed(self) -> tuple[Tensor, Tensor]:
        """`_gains` for x, with each cell's taken from the probe that moved it and promised most."""
        shape, draws = self.problem.space.input_shape, generator(self.problem.seed)
        (x, lower, upper), cell = self._box, self._cell_of_element
        channels = shape[0] if len(shape) > 1 else 1
        channel = torch.arange(x.shape[2], device=x.device) // (x.shape[2] // channels)
        gains, corners = x.new_zeros(len(x), 1, self.cells), x
        for _ in range(_SWEEPS // 2):
            coins = (torch.rand(self.cells, channels, generator=draws) < 0.5).to(x.device)[cell, channel]
            for ends in (upper.where(coins, lower), lower.where(coins, upper)):
                probe = (torch.randperm(self.cells, generator=draws) % _PROBES).to(x.device)
                moved = probe[cell] == torch.arange(_PROBES, device=x.device)[:, None]
                gain, corner = self._gains(x.lerp(ends, _PROBE_REACH).where(moved, x))
                gain, corner = gain.gather(1, probe.expand_as(gains)), corner.gather(1, probe[cell])
                gains, corners = gain.maximum(gains), corner.where((gain > gains).gather(2, cell), corners)
        return gains, corners

    def _gains(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """By the gradient at each point: how far the margin falls (B, count, cells) if a cell goes from x to
        the best corner of its bounds, and those corners."""
        source = self.owners.repeat_interleave(points.shape[1])
        slope = self.problem.score_gradient(points.flatten(0, 1), source, self._margin).view_as(points)
        (x, lower, upper), slope = self._box, slope.nan_to_num(0, 0, 0)
        corners = lower.where(slope > 0, upper.where(slope < 0, x))
        return self._by_cell(slope * (x - corners)), corners

    def _grown(self, points: Tensor, gains: Tensor, corners: Tensor, branches: int) -> Tensor:
        """Each point with one more cell at its corner, for each of its best cells."""
        taken = self._by_cell((points - self._box[0]).abs()) > 0
        best = gains.where(~taken, -1).topk(branches).indices
        added = best[..., None] == self._cell_of_element[:, None]
        return corners[:, :, None].where(added, points[:, :, None]).flatten(1, 2)

    def _margins(self, points: Tensor) -> Tensor:
        source = self.owners.repeat_interleave(points.shape[1])
        margins = self._margin(self.problem.logits(points.flatten(0, 1), source), source)
        return margins.nan_to_num(math.inf).view(points.shape[:2])

    def _margin(self, logits: Tensor, source: Tensor) -> Tensor:
        return self.problem.goal.decisive(logits, source)[0]

    @cached_property
    def _box(self) -> tuple[Tensor, Tensor, Tensor]:
        """(B, 1, n) x and its bounds, which for a frozen element are x too."""
        space = self.problem.space
        x, lower, upper, movable = (
            rows_of(one, self.owners)[:, None] for one in (space.x, space.lower, space.upper, space.movable)
        )
        return x, lower.where(movable, x), upper.where(movable, x)

    @cached_property
    def _cell_of_element(self) -> Tensor:
        """(B, 1, n)"""
        return self.problem.space.spread(self._cell_of.expand(len(self.owners), -1), self.owners)[:, None]

    def _by_cell(self, values: Tensor) -> Tensor:
        """(B, count, n) summed to (B, count, cells)."""
        source = self.owners.repeat_interleave(values.shape[1])
        features = self.problem.space.pool(values.flatten(0, 1), source)
        # Unlike index_add_, this sums in a fixed order on a GPU.
        sums = features.new_zeros(self.cells, len(source)).index_put_((self._cell_of,), features.T, True)
        return sums.T.unflatten(0, values.shape[:2])
