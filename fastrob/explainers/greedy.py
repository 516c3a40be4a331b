"""The Greedy family (Hsieh et al., ICLR 2021): add the features that improve epsilon most, round by round."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastrob.criteria.ranking import ranks_of, tie_seeds
from fastrob.explainers.attacks import Attacker
from fastrob.explainers.baselines.references import background_rows
from fastrob.explainers.elimination import backward_elimination, schedule_for
from fastrob.explainers.found import Found, in_order
from fastrob.explainers.options import Options
from fastrob.explainers.pool import AttackPool
from fastrob.explainers.sampled import PairedGains, RegressionGains
from fastrob.explainers.words import greedy_as_on_words
from fastrob.progress import progress
from fastrob.solver import Problem
from fastrob.solver.choice import replaces_words

# From the chosen features (B, F) to what adding each other one would gain (B, F).
Gains = Callable[[Tensor], Tensor]

# The rounds cover the default grid; the features beyond it follow in the order of the last round's gains.
CHOSEN_SHARE = 0.45
LEAST_BUDGET, MOST_BUDGET = 100, 10**6
_BUDGETS = {"necessity": 1000, "sufficiency": 2500, "both": 3000}
# Of each element's values in a background, this share at either end counts as unusual.
_BACKGROUND_INPUTS, _UNUSUAL_SHARE = 256, 0.1
_PAPER_ROUNDS = 9
_PAPER_INCLUSION = 0.2
_PAIRED_SUBSETS = 3
_LEAST_PER_ROUND = 25  # gradients: one scout and two refreshed attacks
# Each input of a block holds some tens of attacks. A block has this many elements, or fills a pass.
_BLOCK_ELEMENTS = 2**16
# However much the chosen features account for, those that still gain divide this much between them.
_LEAST_LEFT, _TINY = 1e-3, 1e-300


def forward_selection(counted: Tensor, gains_of: Gains, rounds: int, seeds: Tensor) -> Tensor:
    """(B, F) each feature's share of the explanation, in the order in which they were chosen.

    A round divides what earlier ones have left by the gains, and those that it chooses keep their part.
    """
    features, shares = counted.sum(1, keepdim=True), torch.zeros_like(counted, dtype=torch.float64)
    chosen, places = torch.zeros_like(counted), torch.zeros_like(counted, dtype=torch.int64)
    with progress(rounds, "explain", "round") as advance:
        for done in range(1, rounds + 1):
            gains, candidates = gains_of(chosen), counted & ~chosen
            places = places.where(chosen, chosen.sum(1, keepdim=True) + ranks_of(gains, candidates, seeds))
            left = (1 - (shares * chosen).sum(1, keepdim=True)).clamp(min=_LEAST_LEFT)
            offered = left * normalize(gains.double().clamp(min=0) * candidates, 1, eps=_TINY)
            # A feature that gained in an earlier round has an effect, even if it has nothing left to add.
            shares = shares.where(chosen, offered.where(offered > 0, shares.clamp(max=_LEAST_LEFT**2)))
            chosen = places < (features * (CHOSEN_SHARE * done / rounds)).round().clamp(min=done)
            advance(1)
    return in_order(shares, -places)


def greedy_as(problem: Problem, options: Options) -> Found:
    """Gains are expected marginal contributions, so features that only matter together are seen."""
    if options.background is not None:
        problem = _within_usual_values(problem, options.background)
    if replaces_words(problem) and options.estimator is None:
        return greedy_as_on_words(problem, options, CHOSEN_SHARE)
    estimator = estimator_for(problem, options)
    for name in ("subsets", "solver") if estimator == "dual" else ("budget",):
        if getattr(options, name) is not None:
            raise ValueError(f"{name} is not an option of estimator={estimator!r}")
    if estimator == "dual":
        return _in_blocks(problem, partial(_by_prices, problem, options))
    paired = partial(PairedGains, subsets=options.subsets or _PAIRED_SUBSETS)
    gains = partial(paired if estimator == "paired" else RegressionGains, inclusion=_PAPER_INCLUSION)
    return _in_blocks(problem, partial(_by_subsets, problem, options, gains))


def greedy(problem: Problem, options: Options) -> Found:
    """Gains are those of adding each feature alone."""
    return _in_blocks(problem, partial(_by_subsets, problem, options, partial(PairedGains, subsets=1)))


def banzhaf(problem: Problem, options: Options) -> Tensor:
    """The weights of one regression, over subsets that hold each feature with probability one half."""
    gains = RegressionGains(problem, options, problem.space.everyone, 0.5)
    return gains(torch.zeros_like(problem.space.counted)).to(problem.space.x.dtype)


def _within_usual_values(problem: Problem, background: Any) -> Problem:
    """An element may move only towards its usual values, so a flip cannot use what real data never does."""
    if problem.classifier.variables is not None or replaces_words(problem):
        raise ValueError(
            "Greedy-AS reads no background for tables and words, which keep to real values as it is"
        )
    space, rows = problem.space, background_rows(problem, background, _BACKGROUND_INPUTS).sort(0).values
    unusual = int(_UNUSUAL_SHARE * len(rows))
    lower, upper = space.x.minimum(rows[unusual]), space.x.maximum(rows[-1 - unusual])
    return replace(
        problem, space=replace(space, lower=lower.maximum(space.lower), upper=upper.minimum(space.upper))
    )


def _by_subsets(
    problem: Problem, options: Options, gains: Callable[..., Gains], owners: Tensor, seeds: Tensor
) -> Found:
    counted = problem.space.counted[owners]
    rounds = _rounds(options.rounds or _PAPER_ROUNDS, int(counted[0].sum()))
    return Found(forward_selection(counted, gains(problem, options, owners), rounds, seeds))


def _by_prices(problem: Problem, options: Options, owners: Tensor, seeds: Tensor) -> Found:
    attacker, counted = Attacker(problem, owners), problem.space.counted[owners]
    features = int(counted[0].sum())
    budget = options.budget or default_budget(features, options.criterion)
    if not LEAST_BUDGET <= budget <= MOST_BUDGET:
        raise ValueError(f"budget must be from {LEAST_BUDGET} to {MOST_BUDGET:,} gradients, not {budget:,}")
    if options.criterion == "necessity":
        return backward_elimination(attacker, schedule_for(problem, features, budget, options.rounds))
    necessity: Tensor | float = 0.0
    if options.criterion == "both":
        schedule = schedule_for(problem, features, budget // 3)
        necessity, budget = backward_elimination(attacker, schedule).scores, budget - schedule.cost
    rounds = _rounds(min(options.rounds or round(1.2 * budget**0.5), budget // _LEAST_PER_ROUND), features)
    sufficiency = AttackPool(attacker, budget // rounds)
    # Both are shares of epsilon, so they add.
    shares = forward_selection(counted, lambda chosen: necessity + sufficiency(chosen), rounds, seeds)
    return Found(shares, sufficiency.moves)


def estimator_for(problem: Problem, options: Options) -> str:
    """Prices come from a relaxation, in which a tenth of a switch of category looks cheap."""
    return options.estimator or ("dual" if problem.classifier.variables is None else "paired")


def default_budget(features: int, criterion: str) -> int:
    """Gradients per input. Few features need few rounds."""
    return min(max(300, 30 * features), _BUDGETS[criterion])


def _rounds(wanted: int, features: int) -> int:
    return max(1, min(wanted, round(CHOSEN_SHARE * features)))


def _in_blocks(problem: Problem, explain: Callable[[Tensor, Tensor], Found]) -> Found:
    """Inputs with equally many features go together, and so take equal rounds."""
    space, counts = problem.space, problem.space.counted.sum(1)
    size = max(math.ceil(problem.model.chunk / 8), _BLOCK_ELEMENTS // space.x.shape[1])
    blocks = [
        owners
        for features in counts[counts > 0].unique().tolist()
        for owners in (counts == features).nonzero()[:, 0].split(size)
    ]
    scores, moves = space.x.new_zeros(space.counted.shape), torch.zeros_like(space.x)
    seeds, has_moves = tie_seeds(space, problem.seed), False
    with progress(len(blocks), "explain", "block", alone=False) as advance:
        for owners in blocks:
            found = explain(owners, seeds[owners])
            scores[owners] = found.scores.to(scores)
            if found.moves is not None:
                moves[owners], has_moves = found.moves, True
            advance(1)
    return Found(scores, moves if has_moves else None)
