"""Whole runs, which must learn."""

import json

import numpy as np
import pytest

from egopipe import load_policy, open_store
from egopipe.commands.init import init_project
from tests.support.projects import Project
from tests.support.training import outputs

pytestmark = pytest.mark.long


@pytest.fixture
def default_project(tmp_path):
    init_project(tmp_path, None)
    return Project(tmp_path)


def action_error(project, run, dataset, frames, blank=False):
    """Mean squared error in robot units, over chunks that start at `frames` of each held-out episode."""
    policy = load_policy(project.root / f"results/{run}/model.ckpt")
    held_out = outputs(project, run)[0]["provenance"]["held_out_episodes"][dataset]
    episodes = [
        each for each in open_store(project.root / "results/data" / dataset).episodes if each.id in held_out
    ]
    errors = []
    for episode, frame in ((episode, frame) for episode in episodes for frame in frames):
        images = {name: episode.frames(name, [frame])[0] * np.uint8(not blank) for name in episode.cameras}
        actions = policy.infer({"state": episode.state[frame], "images": images})["actions"]
        errors.append(np.mean((actions - episode.action[frame : frame + len(actions)]) ** 2))
    return np.mean(errors)


@pytest.mark.parametrize("run", ["pi05", "hpt"])
def test_the_default_runs_use_their_cameras_and_beat_the_baselines(default_project, run):
    assert default_project.call("evaluate", "--run", run) == 0
    # In an episode's first frames the state does not yet say where the pen lies.
    seeing, blind = (
        action_error(default_project, run, "aloha_pen", range(4), blank) for blank in (False, True)
    )
    assert blind > 1.5 * seeing
    evaluation = json.loads((default_project.root / f"results/{run}/eval.json").read_text())
    assert (evaluation["beats_hold_still"], evaluation["beats_mean_action"]) == (True, True)


def test_a_parked_arm_and_a_single_episode_train_alone_and_beside_another_robot(default_project, recordings):
    for name, folder in (("agilex", "agilex_v21"), ("g1", "g1_v21")):
        assert default_project.call("convert", "--dataset", name, "--source", recordings / folder) == 0
    short = ("--set=runs.pi05.train.steps=20", "--set=runs.hpt.train.steps=20")
    assert default_project.call("train", "--run", "pi05", "--dataset", "agilex", *short) == 0
    assert default_project.call("train", "--run", "hpt", "--set=runs.hpt.datasets=[agilex, g1]", *short) == 0

    for run, dataset in (("pi05", "agilex"), ("hpt", "agilex"), ("hpt", "g1")):
        losses = list(outputs(default_project, run)[1]["loss"].values())
        assert np.mean(losses[-5:]) < losses[0] < 10
        episode = open_store(default_project.root / "results/data" / dataset).episodes[0]
        images = {name: episode.frames(name, [0])[0] for name in episode.cameras}
        policy = load_policy(default_project.root / f"results/{run}/model.ckpt", dataset=dataset)
        actions = policy.infer({"state": episode.state[0], "images": images, "prompt": episode.tasks[0]})[
            "actions"
        ]
        assert actions.shape == (50, episode.action.shape[1])
        assert np.isfinite(actions).all()
