"""The verdict by rollouts, calibrated on simulated trainings and episodes."""

from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

from egopipe.stages.compare.abtest.closed_loop import compare_episodes

TRIALS = 600


def simulated(rng, seeds, episodes, gain=0.0, luck=0.4, skill=0.3):
    """Successes (arm, seed, episode). A start is hard or easy for both arms, and a training has its luck."""
    odds = skill + rng.normal(0, 1, (seeds, episodes)) + rng.normal(0, luck, (2, seeds, 1))
    odds[1] += gain
    return rng.random(odds.shape) < special.expit(odds)


def true_difference(gain, luck=0.4, skill=0.3):
    spread = np.hypot(1, luck)
    a, b = (stats.norm(mean, spread).expect(special.expit) for mean in (skill, skill + gain))
    return b - a


def compared(*arguments, margin=0.001, trials=TRIALS, **options):
    rng = np.random.default_rng(0)
    return [
        compare_episodes(*simulated(rng, *arguments, **options).tolist(), margin, is_rate=True)
        for _ in range(trials)
    ]


def shares(judgements):
    counts = Counter(each.verdict for each in judgements)
    return Counter({verdict: count / len(judgements) for verdict, count in counts.items()})


def test_the_interval_is_the_paired_t_test_of_the_seeds():
    a, b = simulated(np.random.default_rng(0), 5, 200)
    difference = compare_episodes(a.tolist(), b.tolist(), 0.05, is_rate=True).difference
    expected = stats.ttest_rel(b.mean(axis=1), a.mean(axis=1)).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(expected)


@pytest.mark.parametrize("seeds", [3, 10])
def test_false_alarms_come_at_the_nominal_rate_where_counting_episodes_gives_far_more(seeds):
    found = shares(compared(seeds, 300))
    assert 0.03 <= found["better"] + found["worse"] <= 0.07
    rng = np.random.default_rng(0)
    pooled = [simulated(rng, seeds, 300).reshape(2, -1).astype(float) for _ in range(100)]
    assert np.mean([stats.ttest_rel(a, b).pvalue < 0.05 for a, b in pooled]) > 0.3


@pytest.mark.parametrize(
    ("seeds", "episodes", "luck", "skill"),
    [(3, 100, 0.4, 0.3), (5, 50, 0, 0.3), (3, 10, 0.4, -3), (3, 1, 0.4, 0.3), (5, 20, 0, 4)],
)
def test_the_interval_covers_the_truth_even_with_few_or_rare_successes(seeds, episodes, luck, skill):
    truth = true_difference(0.5, luck, skill)
    intervals = [each.difference for each in compared(seeds, episodes, gain=0.5, luck=luck, skill=skill)]
    assert np.mean([each.low <= truth <= each.high for each in intervals]) >= 0.935


def test_a_difference_as_large_as_the_margin_is_rarely_called_equivalent():
    margin = true_difference(0.25, luck=0.05)
    assert shares(compared(5, 500, gain=0.25, luck=0.05, margin=margin))["equivalent"] <= 0.04


@pytest.mark.parametrize(("gain", "verdict"), [(1.5, "better"), (-1.5, "worse"), (0, "equivalent")])
def test_clear_cases(gain, verdict):
    assert shares(compared(8, 1000, gain=gain, luck=0.02, margin=0.05, trials=10)) == {verdict: 1}


def test_the_seeds_that_are_asked_for_give_a_verdict_about_four_times_in_five():
    first = compared(8, 100, gain=0.3, trials=100)
    needed = int(np.median([each.seeds_needed or 8 for each in first]))
    assert 0.6 <= shares(compared(needed, 100, gain=0.3, trials=200))["better"] <= 0.95


@pytest.mark.parametrize(("episodes", "verdict"), [(5, "inconclusive"), (100, "equivalent")])
def test_arms_that_never_differ_are_equivalent_only_after_enough_episodes(episodes, verdict):
    same = [[1.0] * episodes] * 3
    assert compare_episodes(same, same, 0.05, is_rate=True).verdict == verdict
    stages = [[4.0] * episodes] * 3
    assert compare_episodes(stages, stages, 0.05, is_rate=False).verdict == verdict


@pytest.mark.parametrize(("seeds", "episodes"), [(3, 1), (3, 5), (5, 50)])
def test_the_interval_of_scores_covers_the_truth_when_most_episodes_tie(seeds, episodes):
    rng, stages, chances = np.random.default_rng(0), [0, 1, 4], ([0.05, 0.05, 0.9], [0.15, 0.15, 0.7])
    truth = np.dot(chances[1], stages) - np.dot(chances[0], stages)
    arms = ([rng.choice(stages, (seeds, episodes), p=p).tolist() for p in chances] for _ in range(TRIALS))
    intervals = [compare_episodes(a, b, 0.05, is_rate=False).difference for a, b in arms]
    assert np.mean([each.low <= truth <= each.high for each in intervals]) >= 0.935


def test_a_margin_of_scores_is_a_share_of_the_baseline():
    a = np.random.default_rng(0).normal(-200, 1, (3, 50))
    verdicts = [
        compare_episodes(a.tolist(), (a + gain).tolist(), 0.05, False).verdict for gain in (-15, -5, 15)
    ]
    assert verdicts == ["worse", "equivalent", "better"]


@pytest.mark.parametrize("is_rate", [False, True])
def test_arms_that_never_score_are_not_called_equivalent(is_rate):
    nothing = [[0.0] * 500] * 3
    assert compare_episodes(nothing, nothing, 0.05, is_rate).verdict == "inconclusive"


def test_divergence_and_too_few_seeds():
    won, lost = [1.0] * 50, [0.0] * 50
    assert compare_episodes([lost] * 3, [None, None, won], 0.05, True).verdict == "worse"
    for seeds in 1, 2:
        comparison = compare_episodes([lost] * seeds, [won] * seeds, 0.05, True)
        assert (comparison.verdict, comparison.seeds_needed) == ("inconclusive", 3)
