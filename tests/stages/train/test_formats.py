"""From recordings in RLDS, ManiSkill's layout and bags to a trained model."""

import numpy as np
import pytest
import yaml

from egopipe import load_policy
from tests.support import rlds
from tests.support.bags import write_steady
from tests.support.projects import SMALL, Project

pytestmark = pytest.mark.long


def trained(root, source, **settings):
    project = Project.create(root)
    dataset = {"source": str(source), "actions": {"horizon": 4}, **settings}
    project.config.write_text(yaml.safe_dump({"datasets": {"coded": dataset}, "runs": {"small": SMALL}}))
    project.say("train", "--run", "small")
    return load_policy(root / "results/small/model.ckpt")


def assert_acts(policy, state, cameras, width):
    images = dict.fromkeys(cameras, np.zeros((64, 64, 3), np.uint8))
    observation = {"state": np.zeros(state, np.float32), "images": images, "prompt": "put carrot on plate"}
    actions = policy.infer(observation)["actions"]
    assert actions.shape == (4, width) and np.isfinite(actions).all()


@pytest.mark.parametrize(
    ("name", "state", "cameras", "action"),
    [("rlds_bridge", 7, ["image_0", "image_1", "image_2"], 7), ("maniskill_so101", 36, [], 6)],
)
def test_real_recordings_train(recordings, tmp_path, name, state, cameras, action):
    accept = ["failed_episodes"] if name == "maniskill_so101" else []  # its one episode is marked so
    assert_acts(trained(tmp_path, recordings / name, accept=accept), state, cameras, action)


def test_bags_train(tmp_path):
    for number in range(3):
        write_steady(tmp_path / f"bags/run_{number}", number, frames=8)
    assert_acts(trained(tmp_path / "project", tmp_path / "bags"), 3, ["top"], 3)


def test_rlds_trains_when_some_episodes_have_filler_for_a_camera(tmp_path):
    filler = {
        "steps/observation/image": [b""] * 6,
        "steps/language_instruction": [b"put carrot on plate"] * 6,
    }
    episodes = [rlds.episode(number, 6) | (filler if number % 2 else {}) for number in range(6)]
    source = rlds.write_rlds(tmp_path / "lab", {"train": [episodes]})
    assert_acts(trained(tmp_path / "project", source, fps=10), 7, ["image", "wrist_image"], 7)
