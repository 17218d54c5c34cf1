"""What each kind of edit makes stale. Stand-ins take the stages' place, unless Snakemake matters."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
import torch

from tests.support.lerobot import edit_table, table_file, write_lerobot
from tests.support.projects import LENGTHS, MODEL, Project, rules_in, wait_until

NOTHING = "Nothing to be done"


@contextmanager
def computes(project, *expected):
    """Assert which stages, and how many episodes, the block computes, and that it loses no earlier work."""
    before = project.finished_work()
    yield
    after = project.finished_work()
    assert {folder: after.get(folder) for folder in before} == before
    stages = [
        json.loads((project.root / folder / "receipt.json").read_text())["recipe"]["stage"]
        if folder.parent.name == "history"
        else "episode"
        for folder in after.keys() - before.keys()
    ]
    assert sorted(stage for stage in stages if stage not in ("convert", "report")) == sorted(expected)


def trained_with(project):
    return torch.load(project.root / MODEL, weights_only=True)["settings"]["train"]


def test_a_repeat_or_an_irrelevant_edit_computes_nothing(project):
    assert NOTHING in project.snakemake()

    project.edit("runs.hpt.train.lr", 0.5)
    project.edit("runs.pi05.train.threads", 3)
    project.edit("runs.pi05.train.log_every", 1)
    project.edit("runs.pi05.train.save_every", 2)
    project.edit("runs.pi05.train.lr", "1e-3")
    project.config.write_text(f"# a comment\n{project.config.read_text()}")
    assert NOTHING in project.snakemake("--cores", "2")


@pytest.mark.slow
def test_a_learning_rate_retrains_and_undoing_it_brings_the_model_back(project, capsys):
    first = (project.root / MODEL).read_bytes()
    project.edit("runs.pi05.train.lr", 2e-3)
    project.call("status")
    assert "stale: train.lr: 0.001 -> 0.002" in capsys.readouterr().out
    with computes(project, "train"):
        assert rules_in(project.snakemake()) == {"train"}
    assert trained_with(project)["lr"] == 2e-3

    project.edit("runs.pi05.train.lr", 1e-3)
    with computes(project):
        project.snakemake()
    assert (project.root / MODEL).read_bytes() == first


EDITS = {
    "actions.horizon": (3, ["normstats", "train"]),
    "actions.delta": ("0-1", ["normstats", "train"]),
    "holdout": (0.5, ["normstats", "train"]),
    "images.size": (4, ["convert", "train"]),
    "images.codec": ("jpeg", ["convert", "train"]),
}


@pytest.mark.parametrize("key", EDITS)
def test_a_datasets_setting_redoes_only_the_stages_that_read_it(cheap, key):
    value, stages = EDITS[key]
    cheap.edit("datasets.d.images.codec", "raw")
    cheap.say("train", "--run=base")
    cheap.edit(f"datasets.d.{key}", value)
    expected = ["episode"] * 3 + ["train"] if "convert" in stages else stages
    with computes(cheap, *expected):
        cheap.say("train", "--run=base")


@pytest.mark.long
def test_snakemake_schedules_only_those_stages(project):
    for key, (value, stages) in (EDITS | {"images.codec": ("raw", ["convert", "train"])}).items():
        config = project.config.read_text()
        project.edit(f"datasets.coded.{key}", value)
        assert project.scheduled() == set(stages), key
        project.config.write_text(config)


@pytest.mark.long
def test_a_changed_and_an_added_episode_are_all_that_is_converted(project):
    videos = {path: path.read_bytes() for path in project.source.rglob("*.mp4")}
    write_lerobot(project.source, (*LENGTHS, 6))
    for path, content in videos.items():  # x264 does not always give the same bytes twice
        path.write_bytes(content)
    table = table_file(project.source, 2)
    times = table.stat()
    edit_table(table, lambda columns: columns["action"][3].__setitem__(2, 0.25))
    os.utime(table, ns=(times.st_atime_ns, times.st_mtime_ns))
    with computes(project, "episode", "episode", "normstats", "train"):
        project.snakemake()


def test_touching_and_moving_compute_nothing(project, tmp_path):
    for path in project.source.rglob("*"):
        path.touch()
    shutil.move(project.source, tmp_path / "elsewhere")
    project.edit("datasets.coded.source", str(tmp_path / "elsewhere"))
    shutil.rmtree(project.root / ".snakemake")
    moved = Project(shutil.move(project.root, tmp_path / "moved"))
    assert NOTHING in moved.snakemake()


@pytest.mark.long
def test_a_new_readme_in_the_source_computes_nothing(project):
    (project.source / "README.md").write_text("Recorded on a Tuesday.")
    with computes(project):
        project.snakemake()
    assert NOTHING in project.snakemake()


@pytest.mark.long
def test_an_edit_is_noticed_without_snakemakes_records(project):
    shutil.rmtree(project.root / ".snakemake")
    os.utime(project.root / MODEL, (2**32, 2**32))  # as after a copy from a machine whose clock is ahead
    project.edit("runs.pi05.train.seed", 1)
    with computes(project, "train"):
        project.snakemake()
    assert trained_with(project)["seed"] == 1


@pytest.mark.slow
def test_a_stage_run_by_hand_does_not_pass_for_current(project):
    assert project.call("train", "--run", "pi05", "--set", "runs.pi05.train.steps=2") == 0
    with computes(project):
        assert rules_in(project.snakemake()) == {"train"}
    assert trained_with(project)["steps"] == 3

    project.edit("runs.pi05.train.steps", 2)
    with computes(project):
        assert rules_in(project.snakemake()) == {"train"}
    assert trained_with(project)["steps"] == 2


@pytest.mark.slow
def test_a_killed_retraining_keeps_the_old_model_and_resumes(project):
    first = (project.root / MODEL).read_bytes()
    project.edit("runs.pi05.train.steps", 30)
    project.edit("runs.pi05.train.save_every", 2)
    with project.start("snakemake", "--cores", "1", MODEL) as snakemake:
        wait_until(
            lambda: any(project.root.glob("results/pi05/history/*/checkpoints/step-*[0-9]")), snakemake
        )
    assert [path.read_bytes() for path in project.root.glob("results/pi05/history/*/model.ckpt")] == [first]

    project.snakemake("--unlock")
    assert "resuming from step" in project.snakemake()
    assert trained_with(project)["steps"] == 30


@pytest.mark.long
def test_a_failed_retraining_keeps_the_old_model(project):
    first = (project.root / MODEL).read_bytes()
    output = project.snakemake("--config", "runs={pi05: {train: {lr: 1e30}}}", status=1)
    assert "not finite" in output
    with computes(project):
        project.snakemake()
    assert (project.root / MODEL).read_bytes() == first


@pytest.mark.long
def test_without_a_target_every_run_is_trained_and_several_targets_work(project):
    assert rules_in(project.run("snakemake", "--dry-run")) == {"train", "all"}
    assert project.scheduled("results/hpt/profile.json", "results/pi05/eval.json") == {"profile", "evaluate"}


@pytest.mark.long
def test_snakemake_and_the_cli_read_overrides_alike(project):
    same = "runs={pi05: {train: {lr: 1e-3, steps: 3, threads: null, compile: {enabled: false}}}}"
    assert NOTHING in project.snakemake("--config", same)

    (project.root / "faster.yaml").write_text("runs: {pi05: {train: {lr: 3e-3}}}")
    assert project.call("train", "--run", "pi05", "--set", "runs.pi05.train.lr=0.003") == 0
    assert NOTHING in project.snakemake("--configfile", "faster.yaml")


@pytest.mark.long
def test_snakemake_refuses_a_misspelt_name_as_the_cli_does(project):
    wrong_key = project.snakemake("--config", "runs={pi05: {train: {stesp: 3}}}", status=2)
    wrong_run = project.snakemake(target="results/pi5/model.ckpt", status=2)
    assert "Did you mean 'steps'" in wrong_key
    assert "Did you mean 'pi05'" in wrong_run
    assert "Traceback" not in wrong_key + wrong_run
