"""Settles a branch with nothing left to split, on which gradient steps are too slow, by cutting planes."""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor

from fastrob.proofs.relaxation import Lines, Relaxation

_MOST_CUTS = 100


def obstacle(relaxation: Relaxation, lines: Lines, counted: Tensor) -> Tensor | None:
    """None if the branch is proved, and otherwise (k,) the move in it that is nearest to a flip.

    `lines` has one row, with a unit of push on each ReLU that is held, and `counted` (R,) are the margins
    that may be summed. The bound is concave in their weights, so Kelley's method finds its maximum. HiGHS
    only proposes weights: the bound is worked out anew, and so owes nothing to the solver's tolerances.
    """
    allowed = torch.cat([counted, lines.push[0] != 0]).nonzero()[:, 0]
    weights, cuts, moves = np.full(len(allowed), 1 / len(allowed)), [], []
    for _ in range(_MOST_CUTS):
        spread = lines.push.new_zeros(1, len(counted) + relaxation.relus)
        spread[0, allowed] = spread.new_tensor(weights)
        blend, pushes = spread.split([len(counted), relaxation.relus], 1)
        bound = relaxation.bound(blend, replace(lines, push=pushes * lines.push))
        if bound.value > 0:
            return None
        inputs, margins = relaxation.follow(bound, lines)
        slopes = torch.cat([margins, inputs * lines.push], 1)[0, allowed].cpu().numpy()
        # The weights sum to 1, so a plane through the bound needs no constant.
        cuts.append(slopes + (float(bound.value) - slopes @ weights))
        moves.append(bound.move[0])
        if not np.isfinite(cuts[-1]).all() or (game := _solved_game(np.array(cuts))) is None:
            return moves[-1]
        value, weights, shares = game
        if value <= 0:
            break
    return moves[0].new_tensor(shares) @ torch.stack(moves)


def _solved_game(payoffs: np.ndarray) -> tuple[float, np.ndarray, np.ndarray] | None:
    """The most that the least of `payoffs @ weights` can be, those weights, and the rows' best reply."""
    rows, columns = payoffs.shape
    last = np.eye(columns + 1)[-1]
    below_each = np.hstack([-payoffs / (np.abs(payoffs).max() or 1), np.ones((rows, 1))])
    bounds = [(0, None)] * columns + [(None, None)]
    found = linprog(-last, below_each, np.zeros(rows), 1 - last[None], [1], bounds)
    if not found.success or found.x is None:
        return None
    return found.x[-1], found.x[:-1].clip(min=0), -found.ineqlin.marginals
