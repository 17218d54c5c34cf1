"""An episode that is unlike the others gets the highest score, whichever way it differs."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from egopipe.data.checks import outliers
from egopipe.data.checks.outliers import MOMENTS, episode_features, outlier_scores
from egopipe.stages.convert.rows import episode_rows
from tests.support.converting import convert


def demonstration(seed, direction=1.0, brightness=100):
    """A reach at a speed of its own, a parked joint's noise, and a grey scene."""
    random = np.random.default_rng(seed)
    along = np.linspace(0, 1, random.integers(40, 120))
    reach = direction * np.sin(3 * along) + random.normal(0, 0.05)
    rows = np.column_stack([reach, along + random.normal(0, 0.05), random.normal(0, 1e-4, len(along))])
    return episode_features(
        [rows], {"top": random.normal(brightness, 20, (MOMENTS, 12, 16, 3)).astype(np.uint8)}
    )


def highest(scores, count=1):
    return sorted(np.argsort(-scores)[:count].tolist())


def test_motion_and_images_each_count():
    episodes = [demonstration(seed) for seed in range(12)]
    episodes[3], episodes[8] = demonstration(3, direction=-1), demonstration(8, brightness=160)
    scores = outlier_scores(episodes)
    assert (highest(scores.motion), highest(scores.images), highest(scores.overall, 2)) == (
        [3],
        [8],
        [3, 8],
    )


def test_a_second_task_is_no_outlier_and_copies_do_not_vouch_for_one_another():
    episodes = [demonstration(seed, direction=-1 if seed < 30 else 1) for seed in range(100)]
    scores = outlier_scores([*episodes, *[demonstration(0, direction=0)] * 25]).motion
    assert scores[:100].max() < 3 < scores[100:].min()


def test_the_score_is_the_distance_from_the_nearest_third_over_the_median(monkeypatch):
    monkeypatch.setattr(outliers, "_BLOCK", 4)
    frames = np.random.default_rng(0).integers(0, 256, (9, MOMENTS, 8, 8, 3), np.uint8)
    enlarged = frames.repeat(4, axis=2).repeat(4, axis=3)
    scores = outlier_scores([episode_features([], {"top": each}) for each in enlarged])
    flat = frames.reshape(9, -1)
    distances = np.sort(cdist(flat, flat))[:, 1:4].mean(axis=1)
    np.testing.assert_allclose(scores.overall, distances / np.median(distances))
    assert scores.motion is None and outlier_scores([demonstration(0), demonstration(1)]).overall is None


@pytest.mark.long
def test_the_g1_episodes_that_move_the_bottle_the_other_way(recordings, tmp_path):
    store = convert(recordings / "g1_v30", results=tmp_path)
    rows = sorted(episode_rows(store, (), [], threads=2).rows, key=lambda row: -row.score)
    assert {"5", "9"} <= {row.episode.id for row in rows[:3]}
