import numpy as np
import pytest
import torch

from egopipe.config.augment import AugmentSettings
from egopipe.models.hpt.settings import AUGMENT as HPT_AUGMENT
from egopipe.models.pi05.settings import AUGMENT as PI05_AUGMENT
from egopipe.stages.compare.abtest.augmentation import compare_augmentation, stored_frames
from egopipe.training.augment import Augmenter
from tests.support.held_out import split_set
from tests.support.stores import random_episodes


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Frames that differ in tint and brightness by far more than jitter changes them."""
    episodes, rng = random_episodes((40, 4)), np.random.default_rng(0)
    for episode in episodes:
        tints = rng.uniform(0.2, 0.9, (len(episode), 1, 1, 3))
        episode.images["top"] = (tints * (128 + episode.images["top"] // 2)).astype(np.uint8)
    dataset = split_set(tmp_path_factory.mktemp("store"), episodes, {"1"})
    return stored_frames([dataset], None, torch.device("cpu"))


def augmenter(base=HPT_AUGMENT, **changes):
    return Augmenter(AugmentSettings(**base | changes))


def differing(result):
    return {(test["statistic"], test["kind"]) for test in result["tests"] if test["differs"]}


@pytest.mark.parametrize("base", [HPT_AUGMENT, PI05_AUGMENT, {"brightness": 0.2}], ids=["hpt", "pi05", "one"])
def test_batched_passes_for_torchvision(frames, base):
    result = compare_augmentation(augmenter(base, batched=False), augmenter(base), frames, batches=300)
    assert not result["differs"]
    assert len({test["statistic"] for test in result["tests"]}) >= 8


@pytest.mark.long
def test_a_jitter_range_of_015_is_told_from_01(frames):
    result = compare_augmentation(augmenter(), augmenter(brightness=0.15), frames)
    assert ("brightness", "image") in differing(result)
    assert ("hue", "spread") not in differing(result)
    for test in result["tests"]:
        assert test["differs"] == (test["distance"] > result["critical_distance"])
    # Uniform distributions of these two widths lie 1/6 apart.
    brightness = result["tests"][0]
    assert brightness["distance"] == pytest.approx(1 / 6, abs=0.05)
    assert brightness["distance_bound"] > 1 / 6


def test_a_draw_that_a_batch_shares_shows_only_in_the_spread(frames):
    real = augmenter()

    def shared(images, present, seed):
        """A sample's history shares its draws, so the batch goes in as the history of one sample."""
        ((camera, batch),) = images.items()
        return {camera: real({camera: batch[None]}, {camera: present[camera][:1]}, seed)[camera][0]}

    found = differing(compare_augmentation(real, shared, frames, batches=200))
    assert ("brightness", "spread") in found
    assert {kind for _, kind in found} == {"spread"}


@pytest.mark.long
def test_false_alarms_come_at_the_nominal_rate_even_if_a_batch_shares_its_draw(frames):
    """If several images of such a batch were counted as samples, nearly every test would raise one."""

    def one_factor(images, present, seed):
        return {
            camera: batch * np.random.default_rng(seed).uniform(0.7, 1) for camera, batch in images.items()
        }

    for augment in one_factor, augmenter():
        results = [
            compare_augmentation(augment, augment, frames, batches=40, seed=seed, alpha=0.1)
            for seed in range(40)
        ]
        assert sum(result["differs"] for result in results) <= 0.1 * len(results)
        p_values = np.array([test["p_value"] for result in results for test in result["tests"]])
        assert 0.03 <= (p_values < 0.1).mean() <= 0.14
