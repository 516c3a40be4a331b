"""The constants of the search. docs/solver.md derives it, and `python -m benchmarks.fit` fits them."""

import math
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np

from fastrob.kernels import POLICY, Kind
from fastrob.kernels.backends import Records
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Starts

# Gradients that find a new attack from x or from noise.
SCOUT_STEPS = 13


@dataclass(frozen=True)
class Descent:
    """csrc/records.h describes the fields."""

    steps: int
    rate_first: float
    rate_last: float
    momentum: float = 0.0
    window: float = 0.0
    growth: float = 0.0
    density: float = 0.0


@dataclass(frozen=True)
class Policy:
    first: Descent
    restart: Descent
    refine: Descent
    noise: float  # of a restart, in root-mean-square elements of the incumbent
    slack: float  # a restart is given up above (1 + slack / steps taken) times the norm to beat
    patience: float  # or if this many more steps like its last would not beat that
    hopeless: float  # or if its margin is this many times what the box can still supply
    caution: float  # a point that has not flipped is charged this many times its linearised distance
    inertia: float  # the share of a move that is carried into the next, which follows long valleys
    jitter: float  # noise in each move, in root-mean-square elements per squared rate
    trust: float  # the most of the box's remaining fall that one move may take
    floor: float  # the least share of its norm that a move keeps
    ceiling: float  # no move goes beyond this many times the norm to beat
    stride: float = 1.0  # per unit of rate. L1: the soft threshold. L-infinity: the step on the unit cube
    first_stride: float = 1.0  # the stride from x itself, over the usual one

    widest: float = 0.3  # the most that the unit of `noise` can be, in typical rooms within the bounds
    given: Descent = Descent(13, 0.8, 0.08, 0.25, 1.0)
    finish: Descent = Descent(7, 0.02, 0.02, 0.5)
    round: int = 58  # gradients from one refinement to the next
    worthwhile: float = 0.08  # a refinement that gains this share is repeated
    budget: int = 0  # gradients
    radius: float = 0.0  # above 0, the paper's bisection starts here in place of the search
    tolerance: float = 0.0

    @cached_property
    def record(self) -> Records:
        descents = [astuple(getattr(self, kind.name.lower())) for kind in Kind]
        return np.array((descents, *(getattr(self, name) for name in (POLICY.names or ())[1:])), POLICY)


FITTED = {
    1.0: Policy(
        first=Descent(7, 0.6, 0.4, 0.1, window=0.6),
        restart=Descent(24, 0.55, 0.1, 0.45, growth=0.5),
        refine=Descent(14, 0.7, 0.047, 0.45, window=0.8, growth=0.5),
        noise=20, slack=15, patience=2.2, hopeless=1.5, caution=1,
        inertia=0.72, jitter=1.2, trust=0.95, floor=0.2, ceiling=5, stride=2, first_stride=3.2,
    ),
    2.0: Policy(
        first=Descent(7, 0.8, 0.35, 0.2, window=1.5),
        restart=Descent(9, 0.7, 0.3, 0.3, growth=0.75),
        refine=Descent(20, 0.8, 0.035, 0.3, window=1, growth=0.7),
        noise=2.6, slack=1, patience=3, hopeless=3, caution=1.5,
        inertia=0.45, jitter=0.2, trust=0.7, floor=0.5, ceiling=1.3,
    ),
    math.inf: Policy(
        first=Descent(7, 0.4, 0.3, 0.2, window=1),
        restart=Descent(10, 0.4, 0.4, 0.17, growth=0.75),
        refine=Descent(25, 0.75, 0.04, 0.25, window=0.5, growth=0.5),
        noise=1.1, slack=1.3, patience=1.5, hopeless=2.4, caution=1.35,
        inertia=0.15, jitter=4.3, trust=0.45, floor=0.6, ceiling=1.3, stride=3.2, first_stride=3,
    ),
}  # fmt: skip
# Beyond this many elements the first descent grows with this power of their number, on top of the budget.
_SMALL_INPUT, _SIZE_POWER = 1000, 0.3
# Where every margin must fall, several tie at the optimum. Their blend settles only in a long, quiet descent.
_SETTLING = Descent(40, 0.45, 0.015, growth=0.7)
# In L1 a photo has so many pixels to choose among that one slow descent from a dense start beats restarts.
_THINNING = Descent(76, 0.9, 0.05, 0.45, window=1.2, density=0.55)


def search_policy(problem: Problem, effort: float) -> Policy:
    policy = FITTED[problem.norm]
    if problem.goal.needs_all:
        policy = replace(policy, given=replace(_SETTLING, steps=24), refine=_SETTLING)
    elif problem.norm == 1 and problem.large_image:
        length = _THINNING.steps
        return replace(
            policy, first=_THINNING, inertia=0.5, jitter=0, round=length, budget=math.ceil(effort * length)
        )
    slowness = max(1, problem.space.x.shape[1] / _SMALL_INPUT) ** _SIZE_POWER
    # L2 is the quickest to give up a restart, and would do so before a slow one had shown its worth.
    if problem.norm == 2:
        policy = replace(policy, slack=policy.slack * slowness, patience=policy.patience * slowness)
    steps = round(policy.first.steps * slowness)
    length = policy.round + steps - policy.first.steps
    return replace(
        policy, first=replace(policy.first, steps=steps), round=length, budget=math.ceil(effort * length)
    )


def pricing_policy(problem: Problem, starts: Starts, steps: int, settle: bool, reach: float) -> Policy:
    """One descent for each job. A scout that finds x flat goes on from noise."""
    policy = FITTED[problem.norm]
    scout, rate = replace(policy.restart, steps=SCOUT_STEPS, growth=0), min(policy.refine.rate_first, 0.7)
    from_x = starts.delta is None and starts.spread is None
    return replace(
        policy,
        first=scout,
        given=Descent(steps, rate, rate / (3 if settle else 1), policy.refine.momentum),
        restart=replace(scout, steps=SCOUT_STEPS - from_x, window=policy.first.window),
        finish=replace(policy.finish, steps=0),
        noise=reach,
        budget=from_x,
    )
