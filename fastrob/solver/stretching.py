"""Solves a narrower mask with no gradient, by stretching what it allows of an optimum in L2.

Such an optimum points along the gradient. So if the mask keeps a share s of its squared norm, the kept part
times 1/s lowers a linear margin just as far, and is the optimum for that mask.
"""

from functools import partial

import torch
from torch import Tensor

from fastrob.solver.continuous import stretched
from fastrob.solver.problem import Problem
from fastrob.solver.protocol import Solved, Status
from fastrob.solver.verification import Candidates, verified

# The boundary must lie between these shares of the expected distance. Where it does not, the margin has
# curved, and a descent gains about as much as the expectation missed by.
_TOO_NEAR, _STRETCHES = -0.004, (0.001, 0.005)


def stretch(problem: Problem, source: Tensor, optimum: Tensor, masks: Tensor) -> Solved:
    """From perturbations (k, n) in units of scale, to `masks` (k, F). It fails where a descent is needed."""
    space, ids = problem.space, torch.arange(len(source), device=source.device)
    kept = optimum * space.elements(masks, source)
    share = kept.square().sum(1, keepdim=True) / optimum.square().sum(1, keepdim=True)
    points = partial(
        stretched, space, space.x[source] + (kept / share).where(kept != 0, 0) * space.scale, source
    )
    too_near = problem.goal.decisive(problem.logits(points(ids, _TOO_NEAR), source), source)[0] < 0
    status = torch.where(too_near, Status.NOT_FOUND, Status.UNVERIFIED)
    return verified(problem, Candidates(ids, source, status, torch.zeros_like(ids), points), _STRETCHES)
