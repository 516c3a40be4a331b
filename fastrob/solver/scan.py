"""With one or two free elements, looking along rays finds flips that no gradient points to."""

import math

import torch
from torch import Tensor

from fastrob.model.space import rows_of
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Jobs, Starts

# Rays for one and for two elements.
_RAYS = {1: 2, 2: 16}
# Shares of the reach: over five orders of magnitude, then evenly up to the nearest flip, then near it.
_RADII = (torch.logspace(-5, 0, 64), torch.linspace(0, 1, 33)[1:], torch.linspace(0.96, 1, 12))
# Without bounds, the reach in units of the input's own size.
_UNBOUNDED_REACH = 1000
_BLOCK_ELEMENTS = 2**22


def scanning(problem: Problem, jobs: Jobs, starts: Starts | None) -> Starts:
    """The same starts, except that jobs with few free elements begin at the nearest flip of a scan."""
    space, given = problem.space, None if starts is None else starts.delta

    def delta(ids: Tensor) -> Tensor:
        source = jobs.source[ids]
        free = space.elements(jobs.masks(ids), source)
        found = space.x.new_zeros(free.shape) if given is None else given(ids)
        count = free.sum(1).where((problem.goal.label[source] >= 0) & ~(found * free).any(1), 0)
        for elements, rays in _RAYS.items():
            rows = (count == elements).nonzero()[:, 0]
            size = max(1, _BLOCK_ELEMENTS // (rays * len(_RADII[0]) * (free.shape[1] + problem.goal.classes)))
            for some in rows.split(size)[: len(rows)]:
                found[some] = _scan(problem, source[some], free[some].nonzero()[:, 1].view(-1, elements))
        return found

    return Starts(torch.full_like(jobs.source, -1) if starts is None else starts.rival, delta)


def _scan(problem: Problem, source: Tensor, places: Tensor) -> Tensor:
    """(k, n) the nearest flip seen when the elements `places` (k, 1 or 2) move, or zeros."""
    space, x, rows = problem.space, problem.space.x[source], torch.arange(len(source), device=source.device)
    start, scale = x.gather(1, places)[:, None], space.scale[places][:, None]
    lower, upper = (
        rows_of(one, source).expand_as(x).gather(1, places)[:, None] for one in (space.lower, space.upper)
    )
    angles = torch.arange(_RAYS[places.shape[1]]).to(x) * (2 * math.pi / _RAYS[places.shape[1]])
    rays = torch.stack([angles.cos(), angles.sin()], 1)[:, : places.shape[1]]
    rays /= torch.linalg.vector_norm(rays, problem.norm, 1, keepdim=True)

    own_size = (x / space.scale).abs().mean(1).clamp(min=1)
    room = ((upper - start).maximum(start - lower) / scale).sum((1, 2))
    reach = room.where(room.isfinite(), _UNBOUNDED_REACH * own_size)
    least, nearest = torch.full_like(reach, math.inf), torch.zeros_like(start[:, 0])
    for radii in _RADII:
        moves = (radii.to(x)[:, None, None] * rays).flatten(0, 1) * reach.minimum(least)[:, None, None]
        values = (start + moves * scale).clamp(lower, upper)
        moves = (values - start) / scale
        norms = torch.linalg.vector_norm(moves, problem.norm, 2)
        norm, best = norms.where(_flips(problem, source, places, values), math.inf).min(1)
        nearest, least = moves[rows, best].where((norm < least)[:, None], nearest), norm.minimum(least)
    return torch.zeros_like(x).scatter_(1, places, nearest)


def _flips(problem: Problem, source: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """(k, trials) whether each input flips with `values` (k, trials, 1 or 2) at its `places`."""
    flips, trials = [], values.shape[1]
    for ids in torch.arange(len(source) * trials, device=source.device).split(problem.model.chunk):
        row = ids // trials
        points = problem.space.x[source[row]].scatter_(1, places[row], values[row, ids % trials])
        margin = problem.goal.decisive(problem.logits(points, source[row]), source[row])[0]
        flips.append(margin < -problem.clearance[source[row]])
    return torch.cat(flips).view(-1, trials)
