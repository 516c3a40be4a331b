"""Gains measured by solving many subsets: in pairs, or by the paper's regression."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.criteria.caps import Caps
from fastrob.explainers.effects import Effects
from fastrob.explainers.options import Options
from fastrob.explainers.regression import coefficients
from fastrob.solver import Jobs, Problem, Search, solver_for
from fastrob.solver.choice import replaces_words
from fastrob.solver.journal import Journal

MOST_FEATURES = 5000
MOST_SUBSETS = 100_000
_MOST_DESIGN_ENTRIES = 10**8
_PAPER_SUBSETS = 5000
_SUBSETS_PER_FEATURE = 16
# One subset's error is averaged away, so each gets a short search.
_QUICK = Search(effort=0.25)
# The sampled subsets look ahead, but what is judged next is the chosen set itself.
_SAMPLED_WEIGHT = 0.5
# A feature's effect on the margin, times epsilon, adds this much to its gain: where the set flips, and where
# it does not and the sets beside it may say nothing. The last only settles ties.
_EFFECT_WEIGHT, _FAILED_EFFECT_WEIGHT, _TIE_WEIGHT = 0.05, 0.25, 1e-6
# Greedy-AS solves for this many columns a round, by their effects, so that wide tables stay quick.
_SHORTLIST = 24
# Keeps one seed's rounds apart from the next seed's.
_SEED_STRIDE = 1_000_003
# Keeps the fit defined when there are fewer subsets than features, and is otherwise negligible.
_RIDGE = 1e-9
# The journal holds the witnesses of one block of masks, which has this many elements or fills these passes.
_BLOCK_ELEMENTS, _LEAST_BLOCK_PASSES = 2**24, 8


class _Epsilons:
    """Solves masks of the inputs `owners`. A side of the criterion frees a set (True) or holds it (False)."""

    def __init__(self, problem: Problem, options: Options, owners: Tensor) -> None:
        features = problem.space.counted.sum(1)
        if features.max() > MOST_FEATURES:
            raise ValueError(
                f"solving subset by subset is limited to {MOST_FEATURES:,} features, and an input has "
                f"{int(features.max()):,}. Use 'greedy-as' with estimator='dual', or make larger groups"
            )
        most = min(MOST_SUBSETS, _MOST_DESIGN_ENTRIES // int(features.max()))
        if options.subsets is not None and options.subsets > most:
            raise ValueError(
                f"subsets is limited to {most:,} here, not {options.subsets:,}; use estimator='dual'"
            )
        self._solver = solver_for(problem, options.solver or _QUICK)
        self.sides = {"necessity": [True], "sufficiency": [False], "both": [True, False]}[options.criterion]
        self.caps, self.effects = Caps.of(problem, owners, features[owners]), Effects(problem, owners)
        self._owners = owners
        # Each search of words builds on the earlier ones, so none can be skipped.
        self._journal = Journal(problem.model) if replaces_words(problem) else problem.journal
        self._block = max(
            _LEAST_BLOCK_PASSES * problem.model.chunk, _BLOCK_ELEMENTS // problem.space.x.shape[1]
        )

    def once(self, work: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """The journal's, for work that may find more effects."""
        *results, seen = self._journal.once(lambda: [*work(), self.effects.any.clone()])
        self.effects.any |= seen
        return results

    def solved(self, source: Tensor, free: Callable[[Tensor], Tensor]) -> Iterator[Sequence[Tensor]]:
        """For some masks at a time: their numbers, their epsilons, and the features (k, F) that moved."""

        def block(ids: Tensor) -> list[Tensor]:
            found = [
                (ids[one.ids], one.epsilon, self.effects.moved(source[ids[one.ids]], one.witness))
                for one in self._solver.solve(Jobs(self._owners[source[ids]], lambda some: free(ids[some])))
            ]
            return [torch.cat(parts) for parts in zip(*found, strict=True)]

        for ids in torch.arange(len(source), device=source.device).split(self._block)[: len(source)]:
            yield self.once(partial(block, ids))

    def capped(self, epsilon: Tensor, source: Tensor) -> Tensor:
        caps = Caps(self.caps.failure[source], self.caps.unbounded[source])
        return caps.applied(epsilon[:, None])[:, 0]


class PairedGains:
    """What adding each feature changes, averaged over the empty subset and `subsets - 1` sampled ones.

    With one subset this is plain Greedy. Pairing cancels the subset's own worth, so a few are enough. A pair
    counts only if its wider mask's witness moves the feature, since otherwise that witness serves both.
    """

    def __init__(
        self, problem: Problem, options: Options, owners: Tensor, subsets: int, inclusion: float = 0.0
    ) -> None:
        self._epsilons, self._counted = _Epsilons(problem, options, owners), problem.space.counted[owners]
        self._subsets, self._inclusion, self._seed = subsets, inclusion, problem.seed
        self._shortlist = _SHORTLIST if inclusion and problem.classifier.variables else MOST_FEATURES

    def __call__(self, chosen: Tensor) -> Tensor:
        self._seed += _SEED_STRIDE
        return self._epsilons.once(lambda: [self._gains(chosen)])[0]

    def _gains(self, chosen: Tensor) -> Tensor:
        draws = torch.rand(chosen.shape[1], self._subsets, generator=generator(self._seed)).T
        drawn = (draws < self._inclusion).to(chosen.device)
        drawn[0] = False
        sets, candidates = chosen[:, None] | drawn, self._counted & ~chosen
        gains = [self._side(sets if frees else ~sets, candidates) for frees in self._epsilons.sides]
        return torch.stack(gains).sum(0) * self._epsilons.effects.any

    def _side(self, free: Tensor, candidates: Tensor) -> Tensor:
        """(B, F) from the masks `free` (B, subsets, F), each with one feature at a time toggled."""
        epsilons, (inputs, subsets, features) = self._epsilons, free.shape
        everyone = torch.arange(inputs, device=free.device)
        source, masks = everyone.repeat_interleave(subsets), free.flatten(0, 1)
        own, moved = epsilons.caps.failure.new_empty(len(masks)), torch.empty_like(masks)
        for ids, epsilon, movers in epsilons.solved(source, masks.__getitem__):
            own[ids], moved[ids] = epsilon, movers
        capped = epsilons.capped(own, source)
        effect = epsilons.effects.within(own[::subsets])

        # Holding a feature that did not move, or freeing one whose least step is too dear, changes nothing.
        asked = moved.where(masks, epsilons.effects.least_step < own[:, None]) & candidates[source]
        ranks = (effect * candidates).argsort(dim=1, descending=True, stable=True).argsort(1)
        few_moved = moved & (moved.sum(1, keepdim=True) <= self._shortlist)
        mask, toggled = (asked & (few_moved | (ranks < self._shortlist)[source])).nonzero().unbind(1)
        columns, change = torch.arange(features, device=free.device), torch.zeros_like(masks, dtype=own.dtype)
        for ids, epsilon, movers in epsilons.solved(
            source[mask], lambda ids: masks[mask[ids]] ^ (columns == toggled[ids, None])
        ):
            at, feature = mask[ids], toggled[ids]
            rise = epsilons.capped(epsilon, source[at]) - capped[at]
            change[at, feature] = rise.where(
                masks[at, feature], -rise * movers.gather(1, feature[:, None])[:, 0]
            )

        change = change.clamp(min=0).view_as(free)
        sampled = _SAMPLED_WEIGHT * change[:, 1:].sum(1) / max(1, subsets - 1)
        weight = torch.where(own[::subsets].isinf(), _FAILED_EFFECT_WEIGHT, _EFFECT_WEIGHT)
        weight = (weight if self._inclusion else _TIE_WEIGHT) * capped[::subsets]
        return change[:, 0] + sampled + weight[:, None] * effect


class RegressionGains:
    """Fits worth(chosen + subset) by least squares on the subset's indicator vector.

    An input with so few features left that all their subsets fit the allowance gets them all, weighted by
    their probability, which makes the fit exact.
    """

    def __init__(self, problem: Problem, options: Options, owners: Tensor, inclusion: float) -> None:
        self._epsilons, self._counted = _Epsilons(problem, options, owners), problem.space.counted[owners]
        self._inclusion = inclusion
        self._subsets, self._seed = options.subsets, problem.seed

    def __call__(self, chosen: Tensor) -> Tensor:
        self._seed += _SEED_STRIDE
        return self._epsilons.once(lambda: [self._gains(chosen)])[0]

    def _gains(self, chosen: Tensor) -> Tensor:
        unchosen = self._counted & ~chosen
        gains = torch.zeros(chosen.shape, dtype=torch.float64, device=chosen.device)
        sizes = unchosen.sum(1)
        for size in sizes[sizes > 0].unique().tolist():
            owners = (sizes == size).nonzero()[:, 0]
            features = unchosen[owners].nonzero()[:, 1].view(len(owners), size)
            gains[owners[:, None], features] = self._fit(chosen, owners, features)
        caps, effects = self._epsilons.caps.failure, self._epsilons.effects
        return (gains.clamp(min=0) + _TIE_WEIGHT * caps[:, None] * effects.within(caps)) * effects.any

    def _fit(self, chosen: Tensor, owners: Tensor, features: Tensor) -> Tensor:
        """(k, size) for inputs with equally many unchosen `features` (k, size), which share one design."""
        subsets, weights = (part.to(chosen.device) for part in self._design(features.shape[1]))
        count = len(subsets)

        def sets(ids: Tensor) -> Tensor:
            return chosen[owners[ids // count]].scatter(1, features[ids // count], subsets[ids % count])

        worth = self._worth(owners.repeat_interleave(count), sets).view(len(owners), count)
        return coefficients(subsets, worth, weights, _RIDGE)

    def _worth(self, source: Tensor, sets: Callable[[Tensor], Tensor]) -> Tensor:
        """Minus a set's epsilon for necessity, and its complement's for sufficiency."""
        worth = self._epsilons.caps.failure.new_zeros(len(source))
        for frees in self._epsilons.sides:
            for ids, epsilon, _ in self._epsilons.solved(source, sets if frees else lambda ids: ~sets(ids)):
                worth[ids] += self._epsilons.capped(epsilon, source[ids]) * (-1 if frees else 1)
        return worth

    def _design(self, size: int) -> tuple[Tensor, Tensor]:
        count = self._subsets or min(_PAPER_SUBSETS, max(256, _SUBSETS_PER_FEATURE * size))
        if 2**size <= count:
            subsets = (torch.arange(2**size)[:, None] >> torch.arange(size)) & 1 == 1
            held = subsets.sum(1).double()
            return subsets, self._inclusion**held * (1 - self._inclusion) ** (size - held)
        subsets = torch.rand(count, size, generator=generator(self._seed)) < self._inclusion
        return subsets, torch.full((count,), 1 / count, dtype=torch.float64)
