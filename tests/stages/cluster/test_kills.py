"""Twenty times `kill -9`, across all stages."""

import csv
import json
import random
import signal

import pytest
import torch

from egopipe import open_store
from tests.support.kills import run_stage
from tests.support.lerobot import write_lerobot
from tests.support.projects import MODEL, Project, wait_until

COMMANDS = {
    "convert": ("convert", "--dataset=coded", "--threads=1"),
    "normstats": ("normstats", "--dataset=coded", "--threads=1"),
    "train": ("train", "--run=pi05", "--threads=1"),
}
# The twentieth kill is of Snakemake itself.
KILLS = {
    "convert": {"startup": 1, "work": 5, "publishing": 1},
    "normstats": {"startup": 1, "work": 2, "publishing": 1},
    "train": {"startup": 1, "work": 6, "publishing": 1},
}


def new_project(root):
    project = Project.create(root)
    write_lerobot(project.source, (9, 8, 7, 9, 6, 8, 9, 7))
    for key, value in {"steps": 40, "save_every": 2, "ema": 0.9}.items():
        project.edit(f"runs.pi05.train.{key}", value)
    return project


def saved_step(project):
    """How far training has come for good."""
    if any(project.root.glob("results/pi05/history/*/receipt.json")):
        return float("inf")
    saved = project.root.glob("results/pi05/history/*/checkpoints/step-*[0-9]")
    return max((int(path.name.removeprefix("step-")) for path in saved), default=0)


def kill_and_check(project, stage, phase, operations):
    finished, step = project.finished_work(), saved_step(project)
    status, counts, output = run_stage(project, COMMANDS[stage], (phase, operations))
    assert (status, list(counts)[-1]) == (-signal.SIGKILL, phase), output
    assert finished.items() <= project.finished_work().items()
    assert saved_step(project) >= step
    assert "damaged" not in output


def kill_snakemake_in_training(project):
    step = saved_step(project)
    with project.start("snakemake", "--cores", "1", MODEL) as snakemake:
        wait_until(lambda: saved_step(project) > step, snakemake)
    assert snakemake.returncode == -signal.SIGKILL


def outcome(project):
    results = project.root / "results"
    model = torch.load(project.root / MODEL, weights_only=True)
    rows = csv.DictReader((results / "pi05/metrics.csv").read_text().splitlines())
    statistics = json.loads((results / "data/coded/norm_stats.json").read_text())
    return {
        "episodes": open_store(results / "data/coded").manifest.episodes,
        "statistics": statistics["norm_stats"],
        "losses": [(row["step"], row["loss"], row["heldout_loss"]) for row in rows],
        "weights": {name: tensor.numpy().tobytes() for name, tensor in model["state_dict"].items()},
        "ema": {name: tensor.numpy().tobytes() for name, tensor in model["ema"].items()},
    }


@pytest.mark.long
def test_twenty_kills_lose_no_finished_work_and_change_nothing(tmp_path):
    calm, project = new_project(tmp_path / "calm"), new_project(tmp_path / "killed")
    chance, progress = random.Random(8), []
    for stage, kills in KILLS.items():
        status, operations, output = run_stage(calm, COMMANDS[stage])
        assert status == 0, output
        for phase, times in kills.items():
            if (stage, phase) == ("train", "work"):
                kill_snakemake_in_training(project)
            # Training goes on from where it was, so long stretches would soon take it to its end.
            reach = operations[phase] // (2 if stage == "train" else 1)
            for moment in sorted(chance.sample(range(reach), times)):
                kill_and_check(project, stage, phase, moment)
                progress.append((stage, phase, len(project.finished_work()), saved_step(project)))
        if stage != "train":
            assert run_stage(project, COMMANDS[stage])[0] == 0

    assert len(progress) + 1 == 20
    for stage in ("convert", "train"):  # the kills fell at several depths of the work
        assert len({entry for entry in progress if entry[:2] == (stage, "work")}) >= 3, progress

    finished = project.finished_work()
    assert "cannot be locked" in project.snakemake(status=1)
    project.snakemake("--unlock")
    project.snakemake()
    assert project.finished_work() == finished
    assert project.call("verify", "--dataset", "coded") == 0
    expected, found = outcome(calm), outcome(project)
    assert expected["ema"]
    assert [part for part in expected if found[part] != expected[part]] == []
