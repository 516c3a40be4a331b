"""Branch and bound: proves that a network's margins stay above zero throughout a region."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fastrob.proofs.branches import Ascent
from fastrob.proofs.leaves import obstacle
from fastrob.proofs.network import Layer, outputs_at
from fastrob.proofs.region import Region
from fastrob.proofs.relaxation import Relaxation

# Branches in a pass. Below the least, a pass costs no less, so they are split several times at once.
_LEAST_BRANCHES, _MOST_BRANCHES = 32, 256
# A proof is given up if it seems to need more splits in a row than this, or this many numbers in memory.
_MOST_DEPTH, _MOST_WAITING = 64, 2**25
# A ReLU that accounts for less than this share of what a bound lacks is not worth a split.
_LEAST_SHARE = 1e-3
# Rounds of gradient steps that a branch gets with nothing left to split, before it is settled on its own.
_MOST_RETRIES = 2
# Where every margin must fall, the highest begins with this lead in the logits of the blend.
_FIRST_LEAD = 3.0


@dataclass(frozen=True, eq=False)
class Verdict:
    proved: bool
    move: Tensor | None = None  # where the margin is too low for a proof; None if the search gave up
    margin: float = math.inf  # there


def prove(layers: Sequence[Layer], region: Region, needs_all: bool, deadline: float, quick: bool) -> Verdict:
    """That every output stays above zero, or with `needs_all` that one of them always does.

    A `quick` attempt takes one backward pass for each output, and does not branch.
    """
    try:
        relaxation = Relaxation(layers, region, deadline, quick)
        return (_bound_once if quick else _branch_and_bound)(relaxation, needs_all)
    except TimeoutError:
        return Verdict(False)


def _bound_once(relaxation: Relaxation, needs_all: bool) -> Verdict:
    blends, lines = _open_blends(relaxation.low[relaxation.relus :], needs_all), relaxation.lines_below(-1)
    parts = blends.flip(0).softmax(1).split(relaxation.rows)[: len(blends)]
    return Verdict(all((relaxation.bound(weights, lines).value > 0).all() for weights in parts))


def _branch_and_bound(relaxation: Relaxation, needs_all: bool) -> Verdict:
    def lowest_of(moves: Tensor) -> Verdict:
        outputs = outputs_at(relaxation.layers, moves)
        margin, row = (outputs.amax(1) if needs_all else outputs.amin(1)).min(0)
        return Verdict(False, moves[row], float(margin))

    blends = _open_blends(relaxation.low[relaxation.relus :], needs_all)
    if not len(blends):
        return Verdict(True)
    ascent, rows = Ascent(relaxation, blends), min(_MOST_BRANCHES, relaxation.rows)
    waiting = ascent.roots
    while len(waiting):
        (branches, bound, losses), waiting = ascent(waiting[-rows:]), waiting[:-rows]
        # The worst go last, and so are taken up first: if there is a flip, it is likeliest there.
        order = bound.value.argsort(descending=True)
        if not len(left := order[~(bound.value[order] > 0)]):
            continue
        branches, losses, lacking = branches[left], losses[left], -bound.value[left]
        if (failed := lowest_of(bound.move[left])).margin <= bound.allowance[left].min():
            return failed
        if _out_of_reach(lacking, losses) or waiting.sides.numel() > _MOST_WAITING:
            return Verdict(False)

        stalled = branches.retries >= _MOST_RETRIES
        for row in reversed(stalled.nonzero()[:, 0].tolist()):
            leaf = branches[row : row + 1]
            if (move := obstacle(relaxation, ascent.lines(leaf), leaf.blend[0].isfinite())) is not None:
                return lowest_of(move[None])
        losses = losses.where(losses > _LEAST_SHARE * lacking[:, None], 0)
        waiting += branches[~stalled].split(losses[~stalled], min(rows, _LEAST_BRANCHES) - len(waiting))
    return Verdict(True)


def _open_blends(low: Tensor, needs_all: bool) -> Tensor:
    """(N, R) logits of the weights on the margins, for each sum of them that `low` (R,) leaves to prove."""
    if needs_all:
        return (_FIRST_LEAD * (low == low.max()).to(low))[None][: int(not (low > 0).any())]
    rivals = low.argsort(descending=True)
    rivals = rivals[~(low[rivals] > 0)]
    return low.new_full((len(rivals), len(low)), -math.inf).scatter_(1, rivals[:, None], 0)


def _out_of_reach(lacking: Tensor, losses: Tensor) -> bool:
    largest = losses.topk(min(_MOST_DEPTH, losses.shape[1])).values
    too_deep = (losses.count_nonzero(1) > _MOST_DEPTH) & (largest.sum(1) < lacking)
    return bool((too_deep | ~lacking.isfinite()).any())
