"""Backward elimination, which is how Greedy-AS ranks for necessity.

The first features matter most, but none flips alone, so they cannot be priced from an empty set. The greedy
choice is made from the other end instead.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastrob.explainers.attacks import Attacker, evenly, picked
from fastrob.explainers.fewest import FewestFeatures
from fastrob.explainers.found import Found, in_order
from fastrob.model.space import rows_of
from fastrob.solver import Attacks, Problem
from fastrob.solver.policy import SCOUT_STEPS

# Gradients for each solve on fewer features. Tied classes, and above all large images, converge more slowly.
_STEPS, _TIED_STEPS, _LARGE_IMAGE_STEPS = 6, 10, 24
# Attacks are narrowed from the largest share of the features to the smallest, by this factor at a time.
_WIDEST, _NARROWEST, _FACTOR = 0.45, 0.05, 0.85
_SCOUT_SHARE, _SCOUT_REACH = 0.25, 4.0
# Beyond these numbers, more attacks find nothing new.
_MOST_SCOUTS, _MOST_NARROWED = 72, 40
# Where a narrowed attack no longer flips, it is charged this many times the widest epsilon.
_FAILURE = 10
# The fewest features that flip are sought only if that takes at most this share of the budget.
_MOST_FOR_FEWEST = 0.3
# Features flip easily if they need no more than this share of the norm that their bounds allow.
_EASY = 0.35
# The shares of the fewest features are raised together, until the least is this many times any other.
_LEAD = 1.1


@dataclass(frozen=True)
class Schedule:
    """How a budget of gradients is spent on each input."""

    scouts: int  # attacks that are sought on all features
    narrowed: int  # the cheapest of them, which go on
    sizes: list[int]  # the features that are left after each round
    steps: int  # for each attack and round
    for_fewest: int  # gradients kept for seeking the fewest features that flip; 0 if they are not sought

    @property
    def cost(self) -> int:
        return self.scouts * SCOUT_STEPS + self.narrowed * self.steps * len(self.sizes) + self.for_fewest


def backward_elimination(attacker: Attacker, schedule: Schedule) -> Found:
    """Each feature's share of epsilon, in the order in which the best attack gave them up.

    Attacks start with every feature free. In each round they drop those they price lowest, and solve again.
    Unless the very top of that order flips easily, a few features that flip unforeseen go ahead of it.
    """
    attacks = _scouted(attacker, schedule)
    failure = _FAILURE * attacks.epsilon[:, :1].nan_to_num(posinf=1)
    free, curve = attacker.problem.space.counted[attacker.owners, None].expand_as(attacks.prices), []
    last_price, rounds_survived = torch.zeros_like(attacks.prices), torch.zeros_like(attacks.prices)
    moves = attacks.delta
    for size in schedule.sizes:
        dearest = attacks.prices.where(free, -1).topk(size, sorted=False).indices
        free = torch.zeros_like(free).scatter_(2, dearest, True)
        attacks = attacker.attack(
            free, attacks.rival, attacks.delta, steps=schedule.steps, settle=True, salt=size
        )
        last_price, rounds_survived = attacks.prices.where(free, last_price), rounds_survived + free
        moves = attacks.delta.where(attacks.delta != 0, moves)
        curve.append(attacks.epsilon.minimum(failure))

    sizes = schedule.sizes[1:] or schedule.sizes
    widths = -torch.tensor([sizes[0], *sizes, 0]).diff().to(failure)
    area = torch.stack(curve[-len(sizes) :], 2) @ (widths[:-1] + widths[1:])
    best = torch.arange(len(area), device=area.device), area.argmin(1)
    scores = in_order(last_price[best], 2 * rounds_survived[best].double() + last_price[best])
    if schedule.for_fewest:
        rows = _resisting(attacker, picked(attacks, best[1][:, None]), scores, schedule.steps)
        if len(rows):
            return _led_by_fewest(attacker, rows, scores, moves[best])
    return Found(scores, moves[best])


def _resisting(attacker: Attacker, attack: Attacks, scores: Tensor, steps: int) -> Tensor:
    """The inputs that one cell's worth of their top features does not flip easily."""
    problem, space, owners = attacker.problem, attacker.problem.space, attacker.owners
    count = math.ceil(space.features / FewestFeatures(problem, owners).cells)
    top = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)
    needed = attacker.attack(top[:, None], attack.rival, attack.delta, steps=steps, settle=True).epsilon[:, 0]
    x, lower, upper = (rows_of(one, owners) for one in (space.x, space.lower, space.upper))
    farthest = upper.where(upper - x > x - lower, lower).where(space.elements(top, owners), x)
    return (needed > _EASY * space.distance(farthest, owners, problem.norm)).nonzero()[:, 0]


def _led_by_fewest(attacker: Attacker, rows: Tensor, scores: Tensor, other_moves: Tensor) -> Found:
    """With the fewest features that flip each of the inputs `rows` at the front."""
    space, owners = attacker.problem.space, attacker.owners
    flips = space.x[owners].index_copy_(0, rows, FewestFeatures(attacker.problem, owners[rows]).unforeseen())
    first, moves = space.changed(flips, owners), (flips - space.x[owners]) / space.scale
    needed = (_LEAD * scores.where(~first, 0).amax(1, keepdim=True)).clamp(min=torch.finfo(scores.dtype).eps)
    lift = (needed - scores.where(first, math.inf).amin(1, keepdim=True)).clamp(min=0)
    return Found(normalize(scores + lift * first, 1), moves.where(moves != 0, other_moves))


def schedule_for(problem: Problem, features: int, budget: int, rounds: int | None = None) -> Schedule:
    steps = _LARGE_IMAGE_STEPS if problem.large_image else _TIED_STEPS if problem.goal.needs_all else _STEPS
    fewest = FewestFeatures(problem, problem.space.everyone)
    for_fewest = fewest.cost + steps
    for_fewest *= fewest.most_cells > 0 and for_fewest <= _MOST_FOR_FEWEST * budget
    scouts = min(max(1, int(_SCOUT_SHARE * (budget - for_fewest) / SCOUT_STEPS)), _MOST_SCOUTS)
    spare = budget - for_fewest - scouts * SCOUT_STEPS
    steps = min(steps, spare // 4)
    rounds = min(rounds or math.ceil(math.log(_NARROWEST / _WIDEST, _FACTOR)), spare // steps - 2)
    shares = [1, *(_WIDEST * (_NARROWEST / _WIDEST) ** (done / rounds) for done in range(rounds + 1))]
    sizes = sorted({max(1, round(features * share)) for share in shares}, reverse=True)
    narrowed = min(spare // (steps * len(sizes)), scouts, _MOST_NARROWED)
    return Schedule(scouts, narrowed, sizes, steps, for_fewest)


def _scouted(attacker: Attacker, schedule: Schedule) -> Attacks:
    """The cheapest attacks on all features: from x against each rival, and then from noise."""
    free, rivals = attacker.problem.space.counted[attacker.owners], attacker.rivals[:, : schedule.scouts]
    found = attacker.attack(free[:, None], rivals, reach=_SCOUT_REACH)
    if len(turns := torch.arange(schedule.scouts - rivals.shape[1], device=rivals.device)):
        # The cheaper a rival has proved, the more of the noisy starts it gets.
        order = found.epsilon.argsort(dim=1, stable=True)
        rivals = rivals.gather(1, order[:, (evenly(turns) ** 2 * rivals.shape[1]).long()])
        spread = attacker.spread_of(picked(found, order[:, :1]).delta[:, 0], free) * (
            0.2 + 1.6 * evenly(turns, 0.414)
        )
        noisy = attacker.attack(free[:, None], rivals, spread=spread, reach=_SCOUT_REACH)
        found = found.map(lambda *parts: torch.cat(parts, 1), noisy)
    return picked(found, found.epsilon.argsort(dim=1, stable=True)[:, : schedule.narrowed])
