"""The search policy: the tables of stages that rows walk through in the kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import numpy.typing as npt

from fastrob.kernels import STAGE, Gate, Start
from fastrob.kernels._native import FIELD
from fastrob.solver.goals import MOST_RIVALS
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Starts

# The gradients that a row of a nonlinear model spends at an effort of 1.
GRADIENTS_PER_EFFORT = 62
# Gradients that find a new attack from x or from noise, and how many rivals such scouts take on in turn.
SCOUT_STEPS, MOST_SCOUTED_RIVALS = 13, 9
# Rivals by their place at x. The likeliest comes back often, since another start may find another optimum.
_RANKS = (1, 2, 0, 3, 4, 5, 6, 7, 8, 0, 1, 2, 9, 10, 11, 3, 4, 0, 12, 13, 14, 15, 1)
_RESTARTS_FOR_ALL = 3
_LONGEST_RACE = 5.5
# An unsolved row races on until it has spent this many times the usual gradients.
_RESCUE_EFFORT = 2.2


@dataclass(frozen=True)
class Stage:
    """One leg of the search; csrc/records.h describes the fields."""

    start: Start
    steps: int
    rate_first: float
    rate_last: float
    momentum: float = 0.0
    gate: Gate = Gate.ALWAYS
    rank: int = -1
    deadline: int = 2**31 - 1
    noise: float = 0.0
    slack: float = 0.0
    patience: float = 3.0
    pressure: float = 0.0


@dataclass(frozen=True)
class Plan:
    stages: Sequence[Stage]
    bisection: bool = False

    @cached_property
    def table(self) -> npt.NDArray[np.void]:
        return np.array(
            [tuple(getattr(stage, name) for name in STAGE.names or ()) for stage in self.stages], STAGE
        )


@dataclass(frozen=True)
class Legs:
    """The kinds of stage for one norm, at an effort of 1. csrc/tuning.h says how they were fitted."""

    race: Stage  # from a start of its own, against one rival
    explore: Stage  # from the best of those, with long steps
    polish: Stage  # from the best again, with steps that die away


LEGS = {
    1.0: Legs(
        Stage(Start.NOISE, 8, 0.54, 0.17, 0.27, noise=3.4, slack=5.0, patience=5.0),
        Stage(Start.LEAD, 8, 0.55, 0.9, 0.17),
        Stage(Start.LEAD, 9, 0.16, 0.03, 0.55, pressure=0.4),
    ),
    2.0: Legs(
        Stage(Start.NOISE, 9, 0.7, 0.4, 0.3, noise=2.2, slack=1.0),
        Stage(Start.LEAD, 11, 0.7, 0.35, 0.3),
        Stage(Start.LEAD, 11, 0.25, 0.04, 0.5, pressure=1.0),
    ),
    math.inf: Legs(
        Stage(Start.NOISE, 10, 0.4, 0.4, 0.17, noise=1.1, slack=1.3, patience=1.5),
        Stage(Start.LEAD, 17, 0.75, 0.14, 0.2),
        Stage(Start.LEAD, 9, 0.12, 0.03, 0.35, pressure=0.9),
    ),
}
# On a large image all starts end about equally far; what counts is the rival, and convergence.
_SCREEN = Stage(Start.ORIGIN, 3, 0.7, 0.6, slack=0.3)
# With too many classes to screen, in L2 one run against the whole field does as well, and also finds rivals
# that start far behind. Single rivals then challenge it, if there are gradients to spare.
_OPEN_RUN = Stage(Start.ORIGIN, 36, 0.8, 0.45, rank=FIELD, pressure=1.0)
_CHALLENGE = replace(_SCREEN, steps=12, rate_first=0.85)
_LARGE_IMAGE_LEGS = {
    1.0: Legs(
        _SCREEN, Stage(Start.LEAD, 22, 0.5, 0.25, 0.25), Stage(Start.LEAD, 20, 0.2, 0.03, 0.3, pressure=0.9)
    ),
    2.0: Legs(
        _SCREEN,
        Stage(Start.LEAD, 24, 0.85, 0.6),
        Stage(Start.LEAD, 24, 0.45, 0.04, pressure=1.0),
    ),
    math.inf: Legs(
        _SCREEN, Stage(Start.LEAD, 22, 0.7, 0.3, 0.2), Stage(Start.LEAD, 20, 0.25, 0.03, 0.35, pressure=0.9)
    ),
}
# Newton steps from the lead to just past the boundary.
_FINISH = Stage(Start.LEAD, 7, 0.02, 0.02, 0.5, Gate.UNBACKED)
# The second rival often wins close to x, so its first start is quiet.
_NOISE_VARIETY = (0.15, 0.8, 1.0, 0.4, 1.25, 0.8, 1.0)


def legs_for(norm: float, large_image: bool) -> Legs:
    return (_LARGE_IMAGE_LEGS if large_image else LEGS)[norm]


@cache
def search_plan(
    effort: float, norm: float, rivals: int, *, warm: bool = False, large_image: bool = False
) -> Plan:
    """Races the rivals while the gradients last, then refines the best. Unsolved rows race on."""
    legs = legs_for(norm, large_image)
    length = effort**0.3 if effort > 1 else effort**0.7
    race, explore, polish = (_stretched(leg, length) for leg in (legs.race, legs.explore, legs.polish))
    if effort > 1 and not large_image:
        # Hard masks block the quick optima, and the others show late: races get longer and more patient.
        longer = min(effort**0.6, _LONGEST_RACE)
        patient = replace(legs.race, slack=race.slack * longer, patience=race.patience * longer)
        race = _stretched(patient, longer)
    if warm:
        return Plan([replace(explore, start=Start.GIVEN), polish, _FINISH])

    open_run = large_image and norm == 2 and rivals == MOST_RIVALS
    if open_run:
        race = _stretched(_CHALLENGE, length)
    spare = round(GRADIENTS_PER_EFFORT * effort) - explore.steps - polish.steps
    deadline = round(spare - race.steps / 2 + 2)
    if open_run:
        challenges = [replace(race, rank=rank, deadline=deadline) for rank in range(rivals)]
        stages = [_stretched(_OPEN_RUN, min(1, length)), *challenges]
        explore = replace(explore, deadline=spare + race.steps)
    elif large_image:
        stages = [replace(race, rank=rank, deadline=max(1, deadline)) for rank in range(rivals)]
    else:
        stages = _races(race, rivals, effort, deadline, first_steps=max(3, round(6 * length)))
    rescues = _rescues(_stretched(LEGS[norm].race, 2 * length), rivals, effort)
    again = [replace(leg, gate=Gate.RESCUED, deadline=Stage.deadline) for leg in (explore, polish)]
    return Plan([*stages, explore, polish, _FINISH, *rescues, *again, _FINISH])


@cache
def contrast_plan(effort: float, norm: float, *, warm: bool = False) -> Plan:
    """Several classes tie at the optimum, and their weights settle only in a long run of shrinking steps."""
    gradients = GRADIENTS_PER_EFFORT * effort
    race = _stretched(LEGS[norm].race, min(effort**0.6, _LONGEST_RACE))
    steps = max(3, round(min(0.65 * gradients, 40 * effort**0.7)))
    settle = Stage(Start.LEAD, steps, 0.45, 0.015 / max(1, effort) ** 0.5, pressure=1.0)
    if warm:
        return Plan([replace(settle, start=Start.GIVEN, steps=max(3, round(0.6 * steps))), _FINISH])
    races = _races(race, 1, effort, round(gradients - steps - race.steps / 2), first_steps=race.steps)
    deadline = round(_RESCUE_EFFORT * gradients)
    rescue = Stage(
        Start.NOISE, 2 * steps, 0.2, 0.005, gate=Gate.UNSOLVED, deadline=deadline, noise=1, pressure=1.0
    )
    return Plan([*races, settle, _FINISH, *[rescue, _FINISH] * len(_RANKS)])


def pricing_plan(problem: Problem, starts: Starts, steps: int, settle: bool, reach: float) -> Plan:
    """One stage for each kind of start. A scout never gives up, and leaves for noise if it is flat at x."""
    scout = replace(LEGS[problem.norm].race, steps=SCOUT_STEPS, slack=0, noise=reach)
    if starts.delta is None and starts.spread is None:
        return Plan([replace(scout, start=Start.ORIGIN), replace(scout, deadline=2, steps=SCOUT_STEPS - 1)])
    explore = legs_for(problem.norm, problem.large_image and settle).explore
    given = replace(
        explore, start=Start.GIVEN, steps=steps, rate_last=explore.rate_first / (3 if settle else 1)
    )
    # With more rivals than can be taken in turn, a scout from noise plays against them all.
    noisy = replace(scout, deadline=1, rank=FIELD if problem.goal.classes - 1 > MOST_SCOUTED_RIVALS else -1)
    return Plan([given] * (starts.delta is not None) + [noisy] * (starts.spread is not None))


def _races(race: Stage, rivals: int, effort: float, deadline: int, first_steps: int) -> list[Stage]:
    stages, tried = [replace(race, start=Start.ORIGIN, rank=0, steps=first_steps)], {0}
    for turn in range(math.ceil(len(_RANKS) * effort)):
        stage = _varied(race, turn, rivals)
        # A margin that stays linear through the first restarts has one optimum for each rival.
        gate = Gate.NONLINEAR if stage.rank in tried and turn >= _RESTARTS_FOR_ALL * effort else Gate.ALWAYS
        stages.append(replace(stage, gate=gate, deadline=deadline))
        tried.add(stage.rank)
    return stages


def _rescues(race: Stage, rivals: int, effort: float) -> list[Stage]:
    """Timid steps stay near their start, where other units are alive than on the way out from x. Bold starts
    reach ever further, since an unbounded input may give no hint of the model's units."""
    race = replace(race, gate=Gate.UNSOLVED, deadline=round(_RESCUE_EFFORT * GRADIENTS_PER_EFFORT * effort))
    timid = replace(race, rate_first=race.rate_first / 4, rate_last=race.rate_last / 4)
    stages = []
    for turn in range(math.ceil(len(_RANKS) * effort)):
        bold = replace(race, noise=race.noise * 4 ** (turn % len(_RANKS) // 3))
        stages.append(_varied(timid if turn % 3 else bold, turn + 2, rivals))
    return stages


def _varied(race: Stage, turn: int, rivals: int) -> Stage:
    noise = race.noise * _NOISE_VARIETY[turn % len(_NOISE_VARIETY)]
    return replace(race, rank=_RANKS[turn % len(_RANKS)] % rivals, noise=noise)


def _stretched(stage: Stage, length: float) -> Stage:
    return replace(stage, steps=max(3, round(stage.steps * length)))
