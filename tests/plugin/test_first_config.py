"""`init` with a simulator's suite as the source."""

import json

import pytest

from tests.support.projects import Project


@pytest.mark.long
def test_the_config_rolls_out_on_the_sources_own_tasks(plugin, tmp_path):
    project = Project(tmp_path)
    assert "results/compact/rollout.json" in project.say(
        "init", "--source", "sim:rail?tasks=left,end&episodes=3"
    )
    short = ["train.steps=2", "train.batch_size=4", "train.eval_samples=4", "rollout.episodes=1"]
    project.say("rollout", "--run", "compact", *(f"--set={each}" for each in short))
    assert json.loads((tmp_path / "results/compact/rollout.json").read_text())["tasks"].keys() == {
        "left",
        "end",
    }


@pytest.mark.long
def test_every_run_trains_on_tasks_that_differ_only_by_instruction(plugin, tmp_path):
    project = Project(tmp_path)
    project.say("init", "--source", "sim:rail?episodes=3")
    short = [f"--set=train.{each}" for each in ("steps=2", "batch_size=4", "eval_samples=4")]
    assert "reads no instruction" in project.say(
        "train", "--run", "hpt", "--set=model.text_encoder=null", *short, status=2
    )
    for run in "pi05", "hpt":
        project.say("train", "--run", run, *short)
        assert (tmp_path / "results" / run / "model.ckpt").exists()
