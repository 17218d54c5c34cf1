import numpy as np
import pytest
from scipy import stats

from egopipe.stages.rollout.intervals import rate_interval, score_interval


@pytest.mark.parametrize(("successes", "count"), [(0, 1), (0, 50), (3, 7), (327, 500), (20, 20)])
def test_the_interval_of_a_rate_is_wilsons(successes, count):
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    assert rate_interval(successes, count) == pytest.approx(list(expected), abs=1e-12)


def test_the_interval_of_symmetric_scores_is_students():
    scores = [-3, -1, 0, 1, 3]
    assert score_interval(scores) == pytest.approx(list(stats.ttest_1samp(scores, 0).confidence_interval()))


def test_it_claims_neither_certainty_nor_an_impossible_score():
    assert score_interval([0.1] * 7) is None
    low, high = score_interval([1] * 19 + [0])
    assert high > 1
    assert score_interval([1] * 19 + [0], (0, 1)) == [low, 1]


@pytest.mark.parametrize("episodes", [100, 500])
def test_it_covers_the_mean_of_a_good_policy_that_sometimes_fails(episodes):
    """One episode in twenty fails, as on Push-T. Student's interval falls short there."""
    rng, shape = np.random.default_rng(0), (2000, episodes)
    scores = np.where(rng.random(shape) < 0.05, rng.random(shape), 1 - 0.02 * rng.random(shape))
    truth = 0.05 * 0.5 + 0.95 * 0.99
    low, high = np.array([score_interval(each) for each in scores]).T
    covered = np.mean((low <= truth) & (truth <= high))
    assert 0.93 <= covered <= 0.97
    assert covered > np.mean(stats.ttest_1samp(scores, truth, axis=1).pvalue > 0.05)
