from collections import Counter

import numpy as np
import pytest
from scipy import stats

from egopipe.stages.compare.abtest.paired import compare_seeds

TRIALS = 600


def simulated(rng, seeds, ratio, noise):
    """Seeds differ from one another by far more than the arms do, which pairing has to remove."""
    shared = rng.lognormal(0, 0.3, seeds)
    a, b = shared * rng.lognormal(0, noise / 2**0.5, (2, seeds))
    return list(a), list(ratio * b)


def shares(seeds, ratio, noise, margin, trials=TRIALS):
    rng = np.random.default_rng(0)
    counts = Counter(
        compare_seeds(*simulated(rng, seeds, ratio, noise), margin).verdict for _ in range(trials)
    )
    return Counter({verdict: count / trials for verdict, count in counts.items()})


def test_intervals_are_those_of_the_paired_t_test():
    a, b = simulated(np.random.default_rng(0), 5, 1.1, 0.05)
    comparison = compare_seeds(a, b, 0.05)
    difference, ratio = comparison.difference, comparison.ratio
    assert (difference.low, difference.high) == pytest.approx(stats.ttest_rel(b, a).confidence_interval())
    expected = np.exp(stats.ttest_rel(np.log(b), np.log(a)).confidence_interval())
    assert (ratio.low, ratio.high) == pytest.approx(expected)
    assert ratio.mean == pytest.approx(stats.gmean(b) / stats.gmean(a))


@pytest.mark.parametrize("seeds", [3, 10])
def test_false_alarms_come_at_the_nominal_rate(seeds):
    found = shares(seeds, ratio=1, noise=0.1, margin=0.001)
    assert 0.03 <= found["better"] + found["worse"] <= 0.07


def test_a_difference_as_large_as_the_margin_is_rarely_called_equivalent():
    assert shares(5, ratio=1.05, noise=0.01, margin=0.05)["equivalent"] <= 0.04


@pytest.mark.parametrize(
    ("ratio", "verdict"), [(1.2, "worse"), (0.8, "better"), (1, "equivalent"), (1.02, "equivalent")]
)
def test_clear_cases(ratio, verdict):
    assert shares(5, ratio, noise=0.005, margin=0.05, trials=20) == {verdict: 1}


def test_one_seed_that_ends_far_worse_does_not_hide_the_harm():
    a, b = [1.0] * 5, [20.0, 30.0, 25.0, 40.0, 2000.0]
    assert stats.ttest_rel(b, a).pvalue > 0.05
    assert compare_seeds(a, b, 0.05).verdict == "worse"


@pytest.mark.parametrize("b", [[1.0], [9.0], [1.0, 2.0], [9.0, 18.0], [None, None]])
def test_fewer_than_three_seeds_are_always_inconclusive(b):
    comparison = compare_seeds([1.0, 2.0][: len(b)], b, 0.05)
    assert (comparison.verdict, comparison.seeds_needed) == ("inconclusive", 3)


@pytest.mark.parametrize("losses", [[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]])
def test_identical_arms_are_equivalent(losses):
    assert compare_seeds(losses, losses, 0.05).verdict == "equivalent"


def test_the_estimated_seeds_give_a_verdict_four_times_in_five():
    logs = 0.08 + 0.15 * np.array([-1, 0, 1])  # a mean of 0.08, and a standard deviation of 0.15
    comparison = compare_seeds([1.0] * 3, list(np.exp(logs)), 0.05)
    assert comparison.verdict == "inconclusive"
    assert 0.74 <= shares(comparison.seeds_needed, np.exp(0.08), 0.15, 0.05, trials=300)["worse"] <= 0.87


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ([1, 1, 1], [None, None, 0.5], "worse"),
        ([None, None, None], [1, 1, 1], "better"),
        ([1, 1, 1, 1], [None, 1, 1, 1], "inconclusive"),
        ([None, 1, 1], [None, None, None], "inconclusive"),
    ],
)
def test_divergence_is_compared_without_an_interval(a, b, verdict):
    comparison = compare_seeds(a, b, 0.05)
    assert (comparison.verdict, comparison.ratio) == (verdict, None)
