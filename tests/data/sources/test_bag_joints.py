"""Each column of a bag's store holds one joint, and `delta` subtracts the joint that a command moves."""

import re

import numpy as np
import pytest
import yaml

from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.examine import examine_store
from tests.support.bags import recording
from tests.support.converting import convert, refusal_of


def write(path, names, seed=0, scale=1.0, commanded=None):
    """The commands are the next positions of the first joints, as an array without names."""
    random = np.random.default_rng(seed)
    phases = random.uniform(2, 6, len(names)) * np.linspace(0, 1, 31)[:, None] + random.uniform(
        0, 6, len(names)
    )
    positions = scale * (np.arange(len(names)) + 0.3 * np.sin(phases))
    with recording(path) as bag:
        for n in range(30):
            bag.joints("/joint_states", 100 * n, names, positions[n])
            bag.array("/controller/commands", 100 * n - 1, positions[n + 1, :commanded])


def test_a_bag_with_other_joints_is_faulty(tmp_path):
    for seed, jaw in enumerate(["zimmer_jaw", "finger", "finger"]):
        write(tmp_path / f"bags/take_{seed}", ["shoulder", "wrist", jaw], seed)
    assert re.search("take_0.* has zimmer_jaw where most episodes have finger", refusal_of(tmp_path / "bags"))
    store = convert(tmp_path / "bags", {"on_bad_episode": "skip"})
    assert [each.id for each in store.episodes] == ["take_1", "take_2"]


@pytest.mark.parametrize(
    ("names", "scale", "width", "expected"),
    [
        (["pan", "lift", "elbow"], 1, 3, {"0": "pan", "2": "elbow"}),
        (["waist", "wrist", "finger"], 57.3, 2, {"0": "waist", "1": "wrist"}),
        (["a", "b", "c"], 1, 3, None),
    ],
)
def test_commands_in_another_order_stop_training_until_the_line_is_pasted(
    tmp_path, names, scale, width, expected
):
    for seed in range(3):
        write(tmp_path / f"bags/take_{seed}", names, seed, scale, width)
    store = convert(tmp_path / "bags")

    def stops(**more):
        settings = DatasetConfig(source="bags", actions={"delta": f"0-{width - 1}", **more})
        return {each.kind: each.text for each in examine_store(store, settings)[1] if each.kind}

    line = yaml.safe_load(re.findall("`(delta_from.*?)`", stops()["joint_order"])[0]) if expected else {}
    assert line.get("delta_from") == expected
    assert not stops(**line)
