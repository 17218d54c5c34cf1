"""What is said of datasets that are trained together."""

import shutil

import numpy as np
import pytest

from egopipe import load_policy
from egopipe.config.datasets import DatasetConfig
from egopipe.stages.train.checks import mixture_warnings
from tests.support.lerobot import edit_info, edit_tables
from tests.support.projects import SMALL
from tests.support.stores import random_episodes, write_store


def warnings_of(tmp_path, *datasets):
    """A dataset is its rate, its horizon and its joints' names."""
    mix = {}
    for name, (fps, horizon, joints) in zip("abc", datasets, strict=False):
        episodes = random_episodes([2], width=len(joints), fps=fps)
        store = write_store(tmp_path / name, episodes, state_names=joints, action_names=joints)
        mix[name] = DatasetConfig(source=name, actions={"horizon": horizon}), store
    return list(mixture_warnings(mix))


def test_other_robots_whose_chunks_last_as_long_are_no_cause(tmp_path):
    assert warnings_of(tmp_path, (30, 30, ("hip", "knee")), (10, 10, ("pan", "tilt")), (10, 10, ("x",))) == []


def test_the_same_joints_in_another_order_are_one_robot(tmp_path):
    (warning,) = warnings_of(
        tmp_path, (10, 5, ("hip", "knee")), (10, 5, ("x", "y")), (10, 5, ("knee", "hip"))
    )
    assert warning.startswith("a and c look like one robot")


def test_training_names_each_rate_and_the_time_that_a_chunk_lasts(small, no_report):
    slow = shutil.copytree(small.source, small.root / "recordings/slow")
    edit_info(slow, fps=10)
    edit_tables(slow, lambda columns: columns.update(timestamp=np.array(columns["frame_index"]) / 10))
    small.edit("datasets.slow", {"source": "recordings/slow", "actions": {"horizon": 4}})
    small.edit("runs.small.datasets", ["coded", "slow"])
    small.say("normstats", "--dataset", "slow")
    printed = small.say("train", "--run", "small")
    assert (
        "0.13 s in coded" in printed
        and "4 frames at 30 fps" in printed
        and "0.40 s in slow" in printed
        and "4 frames at 10 fps" in printed
    )
    assert "coded and slow" in printed and "one robot" in printed


@pytest.mark.long
def test_both_versions_of_the_g1_set_train_as_one_robot(project, recordings):
    sources = [str(recordings / name) for name in ("g1_v21", "g1_v30")]
    project.edit("datasets.g1", {"source": sources, "images": {"size": 32}, "actions": {"horizon": 4}})
    project.edit("runs.g1", SMALL | {"datasets": "g1"})
    printed = project.snakemake(target="results/g1/model.ckpt")
    assert "g1_v21/10 = g1_v30/0" in (project.root / "results/data/g1/report.html").read_text("utf-8")
    assert "13 episodes to train on" in printed
    assert load_policy(project.root / "results/g1/model.ckpt").robot.name == "g1"
