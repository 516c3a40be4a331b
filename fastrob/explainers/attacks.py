"""Short solves that price every feature at once, several for each input."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrob.solver import Attacks, Jobs, Problem, Starts, solver_for

# The spread of noise when no attack is known; the solver cuts it down to the box.
_BLIND_SPREAD = 1e30
_MOST_SCOUTED_RIVALS = 9


@dataclass(frozen=True, eq=False)
class Attacker:
    """For the inputs `owners` (B,) of a problem. Attacks have shape (B, count, ...)."""

    problem: Problem
    owners: Tensor

    @property
    def rivals(self) -> Tensor:
        """(B, R) those that are worth taking on in turn."""
        return self.problem.rivals[self.owners, :_MOST_SCOUTED_RIVALS]

    def attack(
        self,
        free: Tensor,
        rival: Tensor,
        delta: Tensor | None = None,
        spread: Tensor | None = None,
        *,
        steps: int = 0,
        salt: int = 0,
        **how: Any,
    ) -> Attacks:
        """One solve for each `rival` (B, count), on the features `free` (B, 1 or count, F). Each begins at
        noise where `spread` (B, count) is above 0, else at `delta` (B, count, n), else at x."""
        inputs, count = rival.shape
        free, salts = free.expand(inputs, count, -1), (salt * count + torch.arange(count)).repeat(inputs)
        jobs = Jobs(self.owners.repeat_interleave(count), lambda ids: free[ids // count, ids % count], salts)
        starts = Starts(
            rival.flatten(),
            None if delta is None else lambda ids: delta[ids // count, ids % count],
            None if spread is None else spread.flatten(),
        )
        found = solver_for(self.problem).prices(jobs, starts, steps, **how)
        return found.map(lambda part: part.unflatten(0, (inputs, count)))

    def spread_of(self, delta: Tensor, free: Tensor) -> Tensor:
        """(B, 1) the root-mean-square of `delta` (B, n) on the features `free` (B, F): the unit of noise."""
        elements = self.problem.space.elements(free, self.owners).sum(1, keepdim=True)
        spread: Tensor = torch.linalg.vector_norm(delta, dim=1, keepdim=True) / elements.clamp(min=1).sqrt()
        return spread.where(spread > 0, _BLIND_SPREAD)


def picked(attacks: Attacks, places: Tensor) -> Attacks:
    """Each input's attacks at `places` (B, k)."""
    inputs = torch.arange(len(places), device=places.device)[:, None]
    return attacks.map(lambda part: part[inputs, places])


def evenly(turns: Tensor, step: float = 0.618) -> Tensor:
    """Numbers from 0 to 1. The multiples of an irrational number spread evenly, however many there are."""
    return (step * turns) % 1
