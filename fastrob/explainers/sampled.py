"""Gains measured by solving many subsets: in pairs, or by the paper's regression."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.criteria.caps import failure_cap
from fastrob.explainers.options import Options
from fastrob.solver import Jobs, Problem, Search, solver_for

MOST_FEATURES = 5000
MOST_SUBSETS = 100_000
_MOST_DESIGN_ENTRIES = 10**8
_PAPER_SUBSETS = 5000
_SUBSETS_PER_FEATURE = 16
# One subset's error is averaged away, so each gets a short search.
_QUICK = Search(effort=0.25)
# The sampled subsets look ahead, but what is judged next is the chosen set itself.
_SAMPLED_WEIGHT = 0.5
# Keeps one seed's rounds apart from the next seed's.
_SEED_STRIDE = 1_000_003
# Keeps the fit defined when there are fewer subsets than features, and is otherwise negligible.
_RIDGE = 1e-9


class _Worth:
    """The worth of a set of features: minus its epsilon for necessity, its complement's for sufficiency."""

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
        self._sides = {"necessity": [True], "sufficiency": [False], "both": [True, False]}[options.criterion]
        self._owners, self._cap = owners, failure_cap(problem, owners, features[owners])

    def __call__(self, source: Tensor, sets: Callable[[Tensor], Tensor]) -> Tensor:
        worth = self._cap.new_zeros(len(source))
        for frees_set in self._sides:
            jobs = Jobs(self._owners[source], sets if frees_set else lambda ids: ~sets(ids))
            epsilon = torch.empty_like(worth)
            for solved in self._solver.solve(jobs):
                epsilon[solved.ids] = solved.epsilon
            cap = self._cap.scatter_reduce(0, source, epsilon.nan_to_num(posinf=0), "amax")
            worth += epsilon.minimum(cap[source]) * (-1 if frees_set else 1)
        return worth


class PairedGains:
    """What adding each feature changes, averaged over the empty subset and `subsets - 1` sampled ones.

    With one subset this is plain Greedy. Pairing cancels the subset's own worth, so a few are enough.
    """

    def __init__(
        self, problem: Problem, options: Options, owners: Tensor, subsets: int, inclusion: float = 0.0
    ) -> None:
        self._worth, self._counted = _Worth(problem, options, owners), problem.space.counted[owners]
        self._subsets, self._inclusion, self._seed = subsets, inclusion, problem.seed

    def __call__(self, chosen: Tensor) -> Tensor:
        self._seed += _SEED_STRIDE
        inputs, features = chosen.shape
        draws = torch.rand(features, self._subsets, generator=generator(self._seed)).T
        drawn = (draws < self._inclusion).to(chosen.device)
        drawn[0] = False
        # Column `features` stands for toggling none, which gives the subset's own worth.
        asked = torch.nn.functional.pad(self._counted & ~chosen, (0, 1), value=True)
        source, subset, toggled = asked[:, None].expand(-1, self._subsets, -1).nonzero().unbind(1)
        columns = torch.arange(features, device=chosen.device)

        def sets(ids: Tensor) -> Tensor:
            return chosen[source[ids]] | (drawn[subset[ids]] ^ (columns == toggled[ids, None]))

        found = self._worth(source, sets)
        worth = found.new_zeros(inputs, self._subsets, features + 1).index_put_(
            (source, subset, toggled), found
        )
        change = (worth[..., :-1] - worth[..., -1:]) * (1 - 2 * drawn.to(worth.dtype))
        return change[:, 0] + _SAMPLED_WEIGHT * change[:, 1:].sum(1) / max(1, self._subsets - 1)


class RegressionGains:
    """Fits worth(chosen + subset) by least squares on the subset's indicator vector.

    An input with so few features left that all their subsets fit the allowance gets them all, weighted by
    their probability, which makes the fit exact.
    """

    def __init__(self, problem: Problem, options: Options, owners: Tensor, inclusion: float) -> None:
        self._worth, self._counted = _Worth(problem, options, owners), problem.space.counted[owners]
        self._inclusion = inclusion
        self._subsets, self._seed = options.subsets, problem.seed

    def __call__(self, chosen: Tensor) -> Tensor:
        self._seed += _SEED_STRIDE
        unchosen = self._counted & ~chosen
        gains = torch.zeros(chosen.shape, dtype=torch.float64, device=chosen.device)
        sizes = unchosen.sum(1)
        for size in sizes[sizes > 0].unique().tolist():
            owners = (sizes == size).nonzero()[:, 0]
            features = unchosen[owners].nonzero()[:, 1].view(len(owners), size)
            gains[owners[:, None], features] = self._fit(chosen, owners, features)
        return gains

    def _fit(self, chosen: Tensor, owners: Tensor, features: Tensor) -> Tensor:
        """(k, size) for inputs with equally many unchosen `features` (k, size), which share one design."""
        subsets, weights = (part.to(chosen.device) for part in self._design(features.shape[1]))
        count = len(subsets)

        def sets(ids: Tensor) -> Tensor:
            return chosen[owners[ids // count]].scatter(1, features[ids // count], subsets[ids % count])

        worth = self._worth(owners.repeat_interleave(count), sets).view(len(owners), count).double()
        centred = subsets.double() - weights @ subsets.double()
        gram = centred.T @ (weights[:, None] * centred)
        gram.diagonal().add_(_RIDGE)
        fitted: Tensor = torch.linalg.solve(
            gram, (((worth - (worth @ weights)[:, None]) * weights) @ centred).T
        )
        return fitted.T

    def _design(self, size: int) -> tuple[Tensor, Tensor]:
        count = self._subsets or min(_PAPER_SUBSETS, max(256, _SUBSETS_PER_FEATURE * size))
        if 2**size <= count:
            subsets = (torch.arange(2**size)[:, None] >> torch.arange(size)) & 1 == 1
            held = subsets.sum(1).double()
            return subsets, self._inclusion**held * (1 - self._inclusion) ** (size - held)
        subsets = torch.rand(count, size, generator=generator(self._seed)) < self._inclusion
        return subsets, torch.full((count,), 1 / count, dtype=torch.float64)
