"""Anchors (Ribeiro et al., 2018): features that hold the prediction while the others are replaced."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.explainers.baselines.references import (
    background_rows,
    checked_features,
    mixed,
    own_seed,
    reference_of,
    samples_of,
)
from fastrob.explainers.options import Options
from fastrob.progress import progress
from fastrob.solver import Problem

MOST_FEATURES = 256
PRECISION = 0.95
_STANDARD_ERRORS = 1.28  # by which an anchor must clear that precision: 90 % confidence
_MOST_SAMPLES = 100_000
# The weight of the class's probability in a candidate's precision, which orders equally precise ones.
_TIE_WEIGHT = 1e-3

# From each row's input (k,) and a number (k,) for its draw, to replacements (k, n).
Replacements = Callable[[Tensor, Tensor], Tensor]


def anchor(problem: Problem, options: Options) -> Tensor:
    """Grows the anchor by the most precise candidate until fresh samples confirm it.

    Its features score above 1, in the order chosen. Each other feature scores the precision it would bring.
    """
    space = problem.space
    features = checked_features(problem, "anchor", MOST_FEATURES)
    pairs = (samples_of(options, "anchor", _MOST_SAMPLES) + 1) // 2
    replacements = _replacements(problem, options, pairs)
    scores, chosen = space.x.new_zeros(space.counted.shape), torch.zeros_like(space.counted)
    growing = space.counted.any(1).nonzero()[:, 0]
    with progress(len(growing), "explain") as advance:
        for size in range(features):
            # Each sample comes with its complement, so every candidate is kept in exactly half of them.
            coins = torch.rand(space.features, pairs, generator=generator(own_seed(problem) + size)).T < 0.5
            kept = torch.cat([coins, ~coins]).to(space.device)
            holds, probability = _trials(problem, growing, chosen, kept, replacements)
            candidates = holds.lerp(probability, _TIE_WEIGHT) @ kept.to(holds) / pairs
            scores[growing] = scores[growing].where(chosen[growing], candidates)

            precision = holds.mean(1)
            doubt = _STANDARD_ERRORS * (precision * (1 - precision) / len(kept)).sqrt()
            short = (precision - doubt < PRECISION) & candidates.isfinite().all(1)
            unchosen = space.counted[growing] & ~chosen[growing]
            best = candidates.where(unchosen, -1).argmax(1)
            chosen[growing[short], best[short]] = True
            scores[growing[short], best[short]] = 2 - size / MOST_FEATURES

            going_on = short & (unchosen.sum(1) > 1)
            advance(int((~going_on).sum()))
            if len(growing := growing[going_on]) == 0:
                break
    return scores


def _replacements(problem: Problem, options: Options, draws: int) -> Replacements:
    if options.background is None:
        reference = reference_of(problem, options.reference, draws)
        return lambda source, draw: reference(source, draw % reference.draws)
    if options.reference is not None:
        raise ValueError("'anchor' takes reference or background, not both")
    rows = background_rows(problem, options.background, draws)
    return lambda source, draw: rows[draw % len(rows)]


def _trials(
    problem: Problem, inputs: Tensor, chosen: Tensor, kept: Tensor, replacements: Replacements
) -> tuple[Tensor, Tensor]:
    """For inputs (k,) with their `chosen` features and each of `kept` (S, F): whether the prediction holds,
    as 0 or 1, and its probability. Both are (k, S). With a contrast it need only hold against that class."""
    samples = len(kept)

    def tried(rows: Tensor) -> tuple[Tensor, Tensor]:
        source, sample = inputs[rows // samples], rows % samples
        points = mixed(problem, chosen[source] | kept[sample], replacements(source, sample), source)
        logits = problem.logits(points, source)
        holds = problem.goal.leads(logits, source).amin(1) > 0
        return holds.to(logits), problem.goal.log_odds(logits, source).sigmoid()

    holds, probability = problem.space.x.new_empty(2, len(inputs) * samples)
    for rows in torch.arange(len(holds), device=holds.device).split(problem.model.chunk):
        holds[rows], probability[rows] = problem.journal.once(partial(tried, rows))
    return holds.view(-1, samples), probability.view(-1, samples)
