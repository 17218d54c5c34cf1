"""The shipped Push-T config, cut short, from the recordings to a policy that acts in the simulator."""

import json

import gymnasium
import numpy as np
import pytest

from egopipe import load_policy
from egopipe.commands.init import init_project
from tests.support.projects import Project

EPISODES, SEED = 32, 7000


def score_of_doing_nothing(seed):
    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state")
    state, _ = env.reset(seed=seed)
    return max(env.step(state[:2])[1] for _ in range(5))


@pytest.mark.slow
@pytest.mark.long
def test_a_brief_training_clearly_beats_doing_nothing(tmp_path, recordings):
    init_project(tmp_path, None)
    project = Project(tmp_path)
    project.config = tmp_path / "config/pusht.yaml"
    project.edit("datasets.pusht.source", str(recordings / "pusht_full.zarr.zip"))
    project.edit("runs.pusht.train", {"steps": 400, "batch_size": 48})
    project.edit("runs.pusht.rollout", {"env": "pusht", "episodes": EPISODES, "seed": SEED})
    project.snakemake("--configfile", project.config, target="results/pusht/rollout.html")

    assert load_policy(tmp_path / "results/pusht/model.ckpt").robot.state_dim == 2
    result = json.loads((tmp_path / "results/pusht/rollout.json").read_text())
    nothing = np.mean([score_of_doing_nothing(SEED + number) for number in range(EPISODES)])
    assert result["score_interval"][0] > nothing + 0.05
