from itertools import product

import numpy as np
import pytest
from scipy import stats

from fastrob.study import Report
from fastrob.study.results import Results
from fastrob.study.statistics import fewest_inputs, holm, mean_interval, other_caps, paired_p


def report_of(levels, capped=None, criterion="necessity"):
    """Flat curves at `levels` (inputs, methods), over one percentage point. The last method is random."""
    count, methods = levels.shape
    names = [*"abcdefg"[: methods - 1], "random"]
    manifest = {
        "settings": {"criteria": [criterion], "fractions": [0.1, 0.11]},
        "methods": {name: {"kind": "built-in", "name": name, "goals": [None]} for name in names},
        "data": {"inputs": count},
        "model": {},
        "versions": {},
    }
    capped = np.zeros_like(levels, dtype=bool) if capped is None else capped
    values, capped = (one[:, None, :, None].repeat(2, 3) for one in (levels, capped))
    costs = np.zeros((3, count, 1, methods))
    point_cap = np.full((count, 1, 2), np.inf)
    control = np.full_like(values, np.nan, dtype=float)
    return Report(
        manifest, Results(np.arange(count), np.zeros(count), values, capped, point_cap, *costs, control, [])
    )


def test_intervals_match_the_plain_bootstrap_for_many_inputs():
    samples = np.random.default_rng(0).exponential(size=(400, 2))
    plain = stats.bootstrap((samples,), np.mean, method="percentile", random_state=1).confidence_interval
    assert np.array(mean_interval(samples)) == pytest.approx(np.array(plain), abs=0.006)


@pytest.mark.parametrize("count", [8, 60])
def test_intervals_cover_the_mean_95_times_in_100(count):
    low, high = mean_interval(np.random.default_rng(0).normal(size=(count, 800)))
    assert ((low < 0) & (high > 0)).mean() == pytest.approx(0.95, abs=0.025)


def test_p_values_match_enumeration():
    differences = np.random.default_rng(0).normal(0.5, size=(9, 4))
    sums = np.abs(np.array(list(product((-1, 1), repeat=9))) @ differences)
    assert paired_p(differences) == pytest.approx((sums >= np.abs(differences.sum(0)) - 1e-12).mean(0))


@pytest.mark.parametrize("count", [10, 200])
def test_equal_methods_are_told_apart_one_time_in_20(count):
    random = np.random.default_rng(0)
    differences = random.lognormal(size=(count, 1000)) - random.lognormal(size=(count, 1000))
    assert 0.02 < (paired_p(differences) < 0.05).mean() < 0.07


@pytest.mark.parametrize("count", [20, 200])
def test_constant_differences_have_a_p_value(count):
    same, apart = paired_p(np.tile([0.0, 0.1], (count, 1)))
    assert same == 1 and apart < 0.001


def test_holm_matches_a_worked_example():
    assert holm(np.array([0.04, 0.005, 0.03, 0.01, 0.6])) == pytest.approx([0.09, 0.025, 0.09, 0.04, 0.6])


@pytest.mark.parametrize("methods", [2, 4])
def test_too_few_inputs_are_named_as_the_cause(methods):
    needed = fewest_inputs(methods * (methods - 1) // 2)
    levels = np.random.default_rng(0).random((needed, methods)) + 2 * np.arange(methods)
    assert report_of(levels).pairwise().distinct.all()
    assert not report_of(levels[1:]).pairwise().distinct.any()
    assert f"at least {needed}" in report_of(levels[1:]).verdict()[0]
    assert "cannot be told apart on 1 input" in str(report_of(levels[:1]))


def test_pairing_finds_a_small_steady_lead_and_the_direction_is_the_criterions():
    random = np.random.default_rng(0)
    levels = 10 * random.random((30, 1)) + [1, 1.1, 1.1, 2] + 0.02 * random.normal(size=(30, 4))
    lower, higher = report_of(levels), report_of(levels, criterion="sufficiency")
    assert lower.table().necessity.tolist() == pytest.approx(levels.mean(0))
    assert lower.verdict()[0] == "a is best on necessity."
    pairs = lower.pairwise().set_index(["first", "second"])
    assert pairs.low["a", "b"] < 0.1 < pairs.high["a", "b"] and pairs.wins["a", "b"] == 1
    assert pairs.verdict.tolist().count("cannot be told apart") == 1
    assert higher.verdict()[0] == "random is best on sufficiency."


def test_the_verdict_names_ties_and_methods_no_better_than_random():
    noise = 0.1 * np.random.default_rng(1).normal(size=(30, 5))
    headline, line = report_of(noise + np.array([1, 1, 2, 3, 2])).verdict()
    assert headline == "No single method is best on necessity."
    assert "has the best mean, but cannot be told apart from" in line
    assert line.endswith("c cannot be told apart from a random ranking. d is worse than a random ranking.")


def test_an_order_that_rests_on_the_cap_is_flagged():
    levels, capped = np.tile([1.0, 2, 5], (10, 1)), np.zeros((10, 3), dtype=bool)
    levels[0, 2], capped[0, 2] = 100, True
    assert "The order is the same under three other caps" in report_of(levels, capped).verdict()[-1]
    levels[1, 0], capped[1, 0] = 30, True
    report = report_of(levels, capped)
    assert "The order of b and a depends on the cap" in report.verdict()[-1]
    assert report.table().necessity_capped.tolist() == [0.1, 0, 0.1]


def test_other_caps_are_never_below_a_solved_value():
    values = np.array([[[9.0, 9, 1], [4, 2, 1]]])
    by_size, least, double = other_caps(values, values == 9, np.array([[3.0, 5, 9]]))
    assert [one[0, 0].tolist() for one in (by_size, least, double)] == [[4, 5, 1], [4, 4, 1], [18, 18, 1]]
    assert all((one[0, 1] == values[0, 1]).all() for one in (by_size, least, double))
