"""One solve prices every feature at once.

At a boundary point with margin gradient g and multiplier lam, the envelope theorem gives what freeing
element i is worth. In L2 it lowers epsilon^2 / 2 by the most of lam |g_i| d - d^2 / 2 over moves d in bounds.
"""

import math

import torch
from torch import Tensor

from fastrob.model.space import rows_of
from fastrob.solver.policy import Policy
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Attacks, Jobs, Starts
from fastrob.solver.search import search_incumbents

# Elements this near their bound count as held by it, and say nothing about the multiplier.
_HELD = 0.98
# In L1 an unused element is worth nothing yet; this share of its likely move ranks the next in line.
_NEXT_IN_LINE = 0.1


def priced(problem: Problem, jobs: Jobs, starts: Starts, policy: Policy) -> Attacks:
    space = problem.space
    delta, prices = (space.x.new_empty(len(jobs), width) for width in (space.x.shape[1], space.features))
    epsilon, rival = space.x.new_empty(len(jobs)), torch.empty_like(jobs.source)
    for found in search_incumbents(problem, jobs, starts, policy):
        ids, source = found.ids, jobs.source[found.ids]
        # What noise has left on an element with no gradient is worth nothing.
        worth = space.pool(_worth(problem, source, found.delta * (found.slope != 0), found.slope), source)
        total = (worth * jobs.masks(ids)).sum(1, keepdim=True)
        prices[ids] = worth / total.where(total > 0, 1)
        delta[ids], epsilon[ids], rival[ids] = found.delta, found.estimate, found.rival
    return Attacks(delta, prices, epsilon, rival)


def _worth(problem: Problem, source: Tensor, delta: Tensor, slope: Tensor) -> Tensor:
    """(k, n) what each element is worth to the attack, up to a factor per row."""
    space, x = problem.space, problem.space.x[source]
    room = torch.where(slope > 0, x - rows_of(space.lower, source), rows_of(space.upper, source) - x)
    room, size = room.div_(space.scale).clamp_(min=0), delta.abs()
    tiny = torch.finfo(x.dtype).tiny
    steepness = slope.abs()
    steepness /= steepness.amax(1, keepdim=True).clamp(min=tiny)
    if problem.norm == math.inf:
        return steepness * room.minimum(size.amax(1, keepdim=True))

    # Elements that move freely have size = lam * steepness, and the others at most that.
    moves_freely = (size > 0) & (size < _HELD * room)
    free = steepness * moves_freely
    fitted = (free * size).sum(1, keepdim=True) / free.square().sum(1, keepdim=True).clamp(min=tiny)
    multiplier = fitted.maximum(size.amax(1, keepdim=True))
    # A move has averaged many gradients, over the kinks and tied classes at the optimum, so it tells best.
    pull = size.where(moves_freely, size.maximum(multiplier * steepness))
    move = pull.minimum(room.maximum(size))
    if problem.norm == 1:
        return steepness * (size + _NEXT_IN_LINE * move)
    return move * (pull - move / 2)
