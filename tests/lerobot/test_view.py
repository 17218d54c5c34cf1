"""LeRobotView against LeRobot itself."""

import re

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from benchmarks.feeding import converted
from egopipe import LeRobotView
from tests.support.files import ROOT
from tests.support.stores import random_episodes, write_store

SMALL = {"device": "cpu", "pretrained_backbone_weights": None}
SMALL_ACT = {"dim_model": 32, "dim_feedforward": 64, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
SMALL_POLICIES = {
    "act": SMALL | SMALL_ACT | {"chunk_size": 8, "n_action_steps": 8, "optimizer_lr": 1e-3},
    "diffusion": SMALL | {"down_dims": (32, 64), "horizon": 8, "n_action_steps": 4, "optimizer_lr": 1e-3},
}


@pytest.fixture(scope="module")
def examples():
    page = ROOT / "docs/python-api.md"
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def small_store(tmp_path_factory):
    episodes = random_episodes([16, 16], frame_shape=(64, 64))
    for number, episode in enumerate(episodes):
        episode.action[:] = episode.state[:] = number
    return write_store(tmp_path_factory.mktemp("store"), episodes, codec="jpeg")


def assert_same_items(view, dataset, indices):
    for index in indices:
        found, expected = view[index], dataset[index]
        assert found.pop("task") == expected.pop("task")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.long
def test_real_recordings_equal_lerobots_to_the_pixel(recordings, tmp_path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    source = recordings / "g1_v30"
    store = converted(source, tmp_path, "g1", "size=null", "codec=raw")
    deltas = {
        "observation.images.cam_high": [-1 / 30, 0],
        "observation.state": [-1 / 30, 0],
        "action": [step / 30 for step in range(-1, 50)],
    }
    for options in ({}, {"delta_timestamps": deltas, "return_uint8": True, "episodes": [1, 4, 11]}):
        view, dataset = LeRobotView(store, **options), LeRobotDataset("local/g1", source, **options)
        assert len(view) == len(dataset)
        assert view.absolute_to_relative_idx == dataset.absolute_to_relative_idx
        firsts = np.cumsum([0, *(len(store.episodes[at]) for at in view.episodes or range(12))])
        spread = np.random.default_rng(0).integers(len(view), size=20)
        assert_same_items(view, dataset, np.concatenate([firsts[:-1], firsts[1:] - 1, spread]).tolist())

    assert view.fps == dataset.fps
    assert {key: (f["dtype"], f["shape"]) for key, f in view.features.items()} == {
        key: (f["dtype"], f["shape"]) for key, f in dataset.features.items()
    }
    for key, tolerance in (
        ("observation.state", 1e-4),
        ("action", 1e-4),
        ("observation.images.cam_high", 0.02),
    ):
        for name in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(
                view.meta.stats[key][name], dataset.meta.stats[key][name], atol=tolerance
            )


def test_smolvlas_batch_equals_lerobots_with_two_cameras_and_several_tasks(recordings, tmp_path):
    from lerobot.datasets.factory import resolve_delta_timestamps
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig

    source = recordings / "coded_v30"
    store = converted(source, tmp_path, "coded", "size=null", "codec=raw")
    deltas = resolve_delta_timestamps(SmolVLAConfig(device="cpu"), LeRobotView(store).meta)
    view, dataset = LeRobotView(store, deltas), LeRobotDataset("local/coded", source, delta_timestamps=deltas)
    assert deltas == resolve_delta_timestamps(SmolVLAConfig(device="cpu"), dataset.meta)
    assert_same_items(view, dataset, range(0, len(dataset), 3))
    batch = default_collate([view[0], view[-1]])
    assert (batch["action"].shape, batch["action_is_pad"].shape) == ((2, 50, 3), (2, 50))
    assert batch["observation.state"].shape == (2, 1, 3)


@pytest.mark.parametrize("policy_name", SMALL_POLICIES)
@pytest.mark.long
def test_the_documented_loop_trains(examples, small_store, policy_name):
    names = {}
    exec(next(example for example in examples if "LeRobotView" in example), names)
    torch.manual_seed(0)
    _, losses = names["train"](small_store.path, policy_name, epochs=5, **SMALL_POLICIES[policy_name])
    assert len(losses) == 20
    assert np.mean(losses[-4:]) < 0.85 * np.mean(losses[:4])
