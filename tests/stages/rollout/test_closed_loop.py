"""The shipped run `pusht_quick`, from the recordings to a policy that does its task in the simulator."""

import json

import pytest

from egopipe import load_policy
from egopipe.commands.init import init_project
from tests.support.projects import Project
from tests.support.pusht import pusht_recordings

EPISODES = 100
# Three training seeds scored 0.83 to 0.87, and doing nothing scores about 0.1.
LEAST_SCORE = 0.70


@pytest.mark.slow
def test_a_minutes_training_pushes_the_block_onto_its_target(tmp_path):
    init_project(tmp_path, None)
    project = Project(tmp_path)
    project.config = tmp_path / "config/pusht.yaml"
    project.edit("datasets.pusht.source", str(pusht_recordings()))
    project.edit("runs.pusht_quick.rollout.episodes", EPISODES)
    project.snakemake("--configfile", project.config, target="results/pusht_quick/rollout.html")

    results = tmp_path / "results/pusht_quick"
    assert load_policy(results / "model.ckpt").robot.state_dim == 2, "it must not see the block's pose"
    scores = [episode["score"] for episode in json.loads((results / "rollout.json").read_text())["episodes"]]
    assert len(scores) == EPISODES
    assert sum(scores) / EPISODES >= LEAST_SCORE
