"""Each input's nearest flip with no mask, which is found once and serves every ranking and criterion."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrob.solver import Jobs, Problem, SolverSettings, solver_for

# Finding the right basin is the hard part of a search, and this one is shared.
_EFFORT = 3
# Keeps the judge's restarts apart from an explainer's.
SALT = 2**20


@dataclass(frozen=True, eq=False)
class Nearest:
    epsilon: Tensor  # (B,)
    witness: Tensor  # (B, n)
    rival: Tensor  # (B,)


def nearest_flips(problem: Problem, settings: SolverSettings) -> tuple[Nearest, Tensor]:
    """Also the gradients (B,) that this call spent, which are none if the problem remembers the answer."""
    space, key, gradients = problem.space, (Nearest, settings), torch.zeros_like(problem.space.everyone)
    if key not in problem.memory:
        found = Nearest(space.x.new_empty(len(space)), space.x.clone(), torch.empty_like(gradients))
        salt, effort = (torch.full_like(gradients, value) for value in (SALT, _EFFORT))
        jobs = Jobs(space.everyone, space.counted.__getitem__, salt, effort)
        for solved in solver_for(problem, settings).solve(jobs):
            ids = solved.ids
            found.epsilon[ids], found.witness[ids] = solved.epsilon, solved.witness
            found.rival[ids], gradients[ids] = solved.rival, solved.gradients
        problem.memory[key] = found
    return problem.memory[key], gradients
