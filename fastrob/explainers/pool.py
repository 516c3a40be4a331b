"""Gains for sufficiency: keep a pool of the cheapest attacks, and price the features that block them."""

import math
from dataclasses import fields
from functools import partial

import torch
from torch import Tensor

from fastrob.explainers.attacks import Attacker, evenly, picked
from fastrob.solver import Attacks
from fastrob.solver.policy import SCOUT_STEPS

# Gradients that bring a known attack up to date.
_REFRESH_STEPS = 5
_SCOUT_SHARE = 0.72
_POOL_PER_ROUND = 2.4
# An attack that is this much dearer than the cheapest, as a share, counts 1/e as much.
_TEMPERATURE = 0.2
# Attacks that are more alike than this cosine are one, and the dearer gives up its place.
_SAME_ATTACK = 0.75
# In the journal, the moves and the pool come before the gains.
_POOL_STATE = 1 + len(fields(Attacks))


class AttackPool:
    """Fixing a feature blocks some attacks and leaves others, so each round refreshes the cheapest known ones
    and sends scouts for new ones. The rest of the pool is aged by its prices, at no gradient."""

    _pool: Attacks

    def __init__(self, attacker: Attacker, gradients_per_round: int) -> None:
        self._attacker, self._round = attacker, 0
        self.moves = attacker.problem.space.x.new_zeros(())  # (B, n) of each element, while it was last free
        self._scouts = max(1, round(_SCOUT_SHARE * gradients_per_round / SCOUT_STEPS))
        self._refreshed = max(1, (gradients_per_round - self._scouts * SCOUT_STEPS) // _REFRESH_STEPS)
        self._first_scouts = max(1, gradients_per_round // SCOUT_STEPS)
        self._size = round(_POOL_PER_ROUND * (self._scouts + self._refreshed))
        self._piece = attacker.problem.journal.piece()
        self._gains = list(self._piece.stored[_POOL_STATE:])  # of each round so far
        if self._gains:
            self.moves, self._pool = self._piece.stored[0], Attacks(*self._piece.stored[1:_POOL_STATE])

    def __call__(self, chosen: Tensor) -> Tensor:
        if self._round == len(self._gains):
            self._gains.append(self._priced(~chosen))
            self._piece.note(partial(tuple, [self.moves, *vars(self._pool).values(), *self._gains]))
        self._round += 1
        return self._gains[self._round - 1]

    def _priced(self, free: Tensor) -> Tensor:
        if self._round == 0:
            self._fill(free)
        else:
            self._age(free)
            self._renew(free)
        pool, limits = self._pool, torch.finfo(self._pool.delta.dtype)
        direction = torch.nn.functional.normalize(pool.delta, dim=2, eps=limits.tiny)
        repeats = (direction @ direction.mT > _SAME_ATTACK) & (
            pool.epsilon[:, None] < pool.epsilon[..., None]
        )
        pool.epsilon.masked_fill_(repeats.any(2), math.inf)
        # With every attack out of reach they all count alike.
        weights = (-pool.epsilon.clamp(max=limits.max).log() / _TEMPERATURE).softmax(1)
        moves = (weights[:, None] @ pool.delta)[:, 0]
        self.moves = moves.where(moves != 0, self.moves)
        return (weights[:, None] @ pool.prices)[:, 0]

    def _fill(self, free: Tensor) -> None:
        rivals = self._attacker.rivals[:, : min(self._first_scouts, self._size)]
        places = torch.arange(self._size, device=free.device) % rivals.shape[1]
        self._pool = self._attacker.attack(free[:, None], rivals).map(lambda part: part[:, places])
        self._pool.epsilon[:, rivals.shape[1] :] = math.inf

    def _age(self, free: Tensor) -> None:
        """On a linear margin, an attack that loses a share of its worth makes it up with the rest."""
        pool, problem = self._pool, self._attacker.problem
        prices = pool.prices * free[:, None]
        left = prices.sum(2).clamp(min=0.1, max=1)
        self._pool = Attacks(
            pool.delta * (problem.space.spread(free, self._attacker.owners)[:, None] / left[..., None]),
            prices / left[..., None],
            pool.epsilon / (left.sqrt() if problem.norm == 2 else left),
            pool.rival.clone(),
        )

    def _renew(self, free: Tensor) -> None:
        """Refreshes the cheapest attacks, and replaces the dearest with scouts."""
        attacker, refreshed = self._attacker, self._refreshed
        order = self._pool.epsilon.argsort(dim=1, stable=True)
        places = torch.cat([order[:, :refreshed], order[:, -self._scouts :]], 1)
        old, scouts = picked(self._pool, places), torch.arange(self._scouts, device=free.device)
        # Scouts take the rivals in turn, but every other one takes that of a cheap attack.
        turns = self._round * self._scouts + scouts
        in_turn = attacker.rivals[:, turns % attacker.rivals.shape[1]]
        favoured = old.rival[:, (scouts // 2 + self._round) % refreshed]
        old.rival[:, refreshed:] = favoured.where(scouts % 2 == self._round % 2, in_turn)
        spread = torch.zeros_like(old.epsilon)
        spread[:, refreshed:] = attacker.spread_of(old.delta[:, 0], free) * (0.5 + evenly(turns))
        new = attacker.attack(
            free[:, None], old.rival, old.delta, spread, steps=_REFRESH_STEPS, salt=self._round
        )
        inputs = torch.arange(len(places), device=places.device)[:, None]
        self._pool.map(lambda part, fresh: part.index_put_((inputs, places), fresh), new)
