"""Intervals and paired tests over inputs. Resampling is seeded, so a folder always gives one report."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fastrob.study.records import Array
from fastrob.study.results import Results

LEVEL = 0.05
_RESAMPLES = 9999
# Resamples are drawn in batches of about this many values, so that memory does not grow with the inputs.
_BATCH_VALUES = 2**19
# Above this many inputs the mean difference is nearly normal, and the t-test stands in for sign flips.
MOST_PERMUTED = 50
# Differences below this share of the scores' size are rounding, however steady their sign.
_ROUNDING = 1e-5


def mean_interval(samples: Array) -> tuple[Array, Array]:
    """The 95 % bootstrap interval of the mean over axis 0; NaN for one sample.

    It is the expanded percentile interval: the plain one is too narrow for few inputs.
    """
    from scipy import stats

    count, columns = len(samples), samples.reshape(len(samples), -1)
    if count < 2:
        return np.full(samples.shape[1:], np.nan), np.full(samples.shape[1:], np.nan)

    def means(rows: Array, axis: int) -> Array:
        draws = rows.reshape(-1, count).astype(np.intp)
        times = np.bincount((draws + count * np.arange(len(draws))[:, None]).ravel(), minlength=draws.size)
        return (times.reshape(draws.shape) @ columns / count).T.reshape(-1, *rows.shape[:-1])

    tail = stats.norm.sf(math.sqrt(count / (count - 1)) * stats.t.isf(LEVEL / 2, count - 1))
    low, high = stats.bootstrap(
        (np.arange(count),),
        means,
        n_resamples=_RESAMPLES,
        batch=max(1, _BATCH_VALUES // count),
        vectorized=True,
        confidence_level=min(1 - 2 * tail, 1 - 1e-9),
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return np.asarray(low).reshape(samples.shape[1:]), np.asarray(high).reshape(samples.shape[1:])


def paired_p(differences: Array) -> Array:
    """(pairs,) two-sided p-values for a mean difference of zero, from differences (inputs, pairs)."""
    from scipy import stats

    count, pairs = differences.shape
    p, tested = np.ones(pairs), differences.any(0) & (count > 1)
    if count > MOST_PERMUTED:
        steady = tested & np.isclose(differences, differences[0], rtol=1e-9, atol=0).all(0)
        p[steady], tested = 0, tested & ~steady
        p[tested] = stats.ttest_1samp(differences[:, tested], 0).pvalue
    elif tested.any():
        p[tested] = stats.permutation_test(
            (differences[:, tested].T,),
            lambda flipped, axis: np.abs(flipped.sum(axis)),
            axis=-1,
            batch=max(1, _BATCH_VALUES // differences.size),
            permutation_type="samples",
            vectorized=True,
            n_resamples=max(_RESAMPLES, round(4 * pairs / LEVEL)),
            alternative="greater",
            random_state=np.random.default_rng(0),
        ).pvalue
    return p


def holm(p: Array) -> Array:
    """Holm's adjusted p-values, which bound the chance of any false claim among them."""
    order, adjusted = p.argsort(), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted


def fewest_inputs(pairs: int) -> int:
    """Below this many inputs, even a difference with the same sign on all of them is not significant."""
    return math.floor(math.log2(2 * pairs / LEVEL)) + 1


def areas(values: Array, fractions: Array) -> Array:
    from scipy.integrate import trapezoid

    return np.asarray(trapezoid(values.astype(np.float64), 100 * fractions))


def leads_over(own: Array, other: Array, higher_is_better: bool) -> Array:
    """By how much each area is better than the other."""
    leads = own - other if higher_is_better else other - own
    return np.where(np.abs(leads) > _ROUNDING * np.abs(own), leads, 0)


def other_caps(values: Array, capped: Array, point_cap: Array) -> list[Array]:
    """Curves (N, M, G) with failures counted in three other ways, none below a solved value at that point.

    These: the largest norm that the mask's size allows, the input's largest solved value, and twice the cap.
    """
    solved, cap = np.where(capped, 0, values), values.max((1, 2), keepdims=True)
    largest = solved.max((1, 2), keepdims=True)
    by_size = np.where(np.isfinite(point_cap[:, None]), point_cap[:, None], cap)
    caps = [np.maximum(by_size, solved.max(1, keepdims=True)), np.where(largest > 0, largest, cap), 2 * cap]
    return [np.where(capped, one, values) for one in caps]


@dataclass(frozen=True)
class Pair:
    """Two methods on one criterion. `first` has the better mean, and `lead` is by how much."""

    first: int
    second: int
    lead: float
    low: float
    high: float
    wins: float  # the share of inputs on which `first` is better; a tie counts half
    p: float
    p_holm: float
    survives_caps: bool  # whether `first` stays ahead under each of the other caps

    @property
    def distinct(self) -> bool:
        return self.p_holm < LEVEL


@dataclass(frozen=True, eq=False)
class Standing:
    """M methods on one criterion."""

    auc: Array  # (N, M)
    low: Array  # (M,) of the mean
    high: Array
    capped: Array  # (M,) the share of points
    order: list[int]  # from the best mean
    pairs: list[Pair]

    @property
    def mean(self) -> Array:
        return self.auc.mean(0)

    @property
    def leaders(self) -> list[int]:
        """The method with the best mean, and those that cannot be told apart from it."""
        best = self.order[0]
        return [best, *(pair.second for pair in self.pairs if pair.first == best and not pair.distinct)]


def standing_of(results: Results, criterion: int, fractions: Array, higher_is_better: bool) -> Standing:
    values, capped = results.values[:, criterion], results.capped[:, criterion]
    auc, sign = areas(values, fractions), 1 if higher_is_better else -1
    order = (-sign * auc.mean(0)).argsort(kind="stable").tolist()
    first, second = np.array(list(combinations(order, 2))).T

    def leads_in(scores: Array) -> Array:
        return leads_over(scores[:, first], scores[:, second], higher_is_better)

    leads = leads_in(auc)
    (low, high), p = mean_interval(np.hstack([auc, leads])), paired_p(leads)
    survives = np.ones(len(first), dtype=bool)
    for other in other_caps(values, capped, results.point_cap[:, criterion]) if capped.any() else ():
        survives &= np.sign(leads_in(areas(other, fractions)).mean(0)) == np.sign(leads.mean(0))
    methods, wins = len(order), (np.sign(leads).mean(0) + 1) / 2
    columns = (first, second, leads.mean(0), low[methods:], high[methods:], wins, p, holm(p), survives)
    pairs = [Pair(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
    return Standing(auc, low[:methods], high[:methods], capped.mean((0, 2)), order, pairs)
