"""How often a point is called worse than the best."""

import numpy as np
import pytest
from scipy import stats

from egopipe.stages.compare.sweep.run import is_beyond_noise


def share_called_worse(points, seeds, handicap):
    """Of the first point, whose true figure is higher by `handicap` noises. Seeds act on all alike."""
    generator, called = np.random.default_rng(0), 0
    for _ in range(2000):
        figures = generator.normal(size=(points, seeds)) + 3 * generator.normal(size=seeds)
        figures[0] += handicap
        best = figures.mean(axis=1).argmin()
        called += best != 0 and is_beyond_noise(figures[0] - figures[best], points - 1)
    return called / 2000


@pytest.mark.parametrize(("points", "seeds"), [(2, 2), (3, 3), (12, 3), (6, 8)])
def test_an_equal_point_is_seldom_called_worse(points, seeds):
    assert share_called_worse(points, seeds, 0) < 0.06


def test_a_far_worse_point_is_found():
    assert share_called_worse(3, 3, 8) > 0.95


def test_it_is_the_paired_t_test_at_a_divided_level():
    for shortfalls in np.random.default_rng(0).normal(1.5, 1, (200, 4)):
        p = stats.ttest_1samp(shortfalls, 0, alternative="greater").pvalue
        assert is_beyond_noise(shortfalls, 3) == (p < 0.05 / 3)


def test_seeds_that_agree_by_chance_do_not_hide_the_episodes_noise():
    assert is_beyond_noise([0.01, 0.01], 1)
    assert not is_beyond_noise([0.01, 0.01], 1, least_spread=0.02)
