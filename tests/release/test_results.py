"""A project that the released code made and filled goes on working, with nothing computed again."""

import csv
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock

pytestmark = pytest.mark.slow

STEPS, STOPPED_AT = 6, 3
EPISODES = {"include": ["0", "1", "2", "3"]}  # the hash holds out episode 1
SHORT = {
    "train": {"steps": STEPS, "batch_size": 2, "lr": 1e-3, "eval_samples": 2, "ema": 0.9},
    "evaluate": {"samples": 2},
    "profile": {"variants": ["batched"], "warmup": 1, "steps": 2, "traced_steps": 1},
}
CONFIG = {
    "datasets": {
        "jpeg": {
            "source": "sample:aloha_pen",
            "episodes": EPISODES,
            "images": {"size": 64, "codec": "jpeg"},
            "actions": {"horizon": 8, "delta": "0-5,7-12", "convention": "aloha"},
        },
        "raw": {
            "source": "recordings",
            "episodes": EPISODES,
            "cameras": ["cam_high", "cam_left_wrist"],
            "images": {"size": 48, "codec": "raw"},
            "actions": {"horizon": 4},
        },
    },
    "runs": {
        "pi05": {"datasets": "jpeg", "model": {"name": "pi05", "size": "tiny"}, **SHORT},
        # Dropout and crops, so that resuming must repeat the random draws and spare the wrist camera.
        "hpt": {
            "datasets": "raw",
            "model": {"name": "hpt", "size": "tiny", "dropout": 0.2},
            "augment": {"crop_scale": [0.8, 1.0]},
            **SHORT,
        },
    },
    "abtests": {"rate": {"run": "hpt", "seeds": 2, "both": {"train.steps": 2}, "b": {"train.lr": 2e-3}}},
}
# Each run has an identical twin, which is stopped midway. Its own file keeps it out of `rule all`.
TWINS = {f"{name}_stopped": run for name, run in CONFIG["runs"].items()}
TWINS_CONFIG = "config/stopped.yaml"
BUILT = {
    **{f"convert {name}": f"results/data/{name}/manifest.json" for name in CONFIG["datasets"]},
    **{f"report {name}": f"results/data/{name}/report.html" for name in CONFIG["datasets"]},
    **{f"normstats {name}": f"results/data/{name}/norm_stats.json" for name in CONFIG["datasets"]},
    **{f"train {name}": f"results/{name}/model.ckpt" for name in CONFIG["runs"]},
    "evaluate pi05": "results/pi05/eval.json",
    "profile hpt": "results/hpt/profile.json",
    "abtest rate": "results/abtests/rate/result.json",
}


def build(released, root):
    root.mkdir()
    released.egopipe("init", cwd=root)
    (root / "config/config.yaml").write_text(yaml.safe_dump(CONFIG))
    (root / TWINS_CONFIG).write_text(yaml.safe_dump({"datasets": CONFIG["datasets"], "runs": TWINS}))
    released.egopipe("fetch", "--dataset", "jpeg", cwd=root)
    # A source on disk is fingerprinted by its content, and the sample only by its name.
    shutil.copytree(root / "results/sources/aloha_pen-v1", root / "recordings")
    released.snakemake(*BUILT.values(), cwd=root)
    assert released.script("stop_training.py", STOPPED_AT, TWINS_CONFIG, *TWINS, cwd=root) == [1, 1]
    (root / "readings.json").write_text(json.dumps(released.script("readings.py", cwd=root)))


@pytest.fixture(scope="module")
def original(released, tmp_path_factory):
    """The released project, built once for all of xdist's workers. Today's code only ever gets copies."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "released-project"
    with FileLock(root.with_suffix(".lock")):
        if not (root / "readings.json").exists():
            shutil.rmtree(root, ignore_errors=True)
            build(released, root)
    return root


@pytest.fixture
def upgraded(original, tmp_path):
    return shutil.copytree(original, tmp_path / "project")


def finished_work(project):
    """Returns a mark for each piece of finished work, which changes if it is computed again."""
    marks = [
        *project.glob("results/**/history/*/receipt.json"),
        *project.glob("results/data/*/episodes/**/*"),
    ]
    return {path.relative_to(project): path.stat().st_mtime_ns for path in marks if path.is_file()}


def test_status_calls_every_result_current(today, upgraded):
    printed = today.egopipe("status", cwd=upgraded)

    def is_current(step):
        stage, name = step.split()
        return re.search(rf"^\W*{stage}\W+{name}\s.*up to date", printed, re.MULTILINE)

    assert [step for step in BUILT if not is_current(step)] == [], printed
    assert not is_current("evaluate hpt"), "it was never built"


def test_the_released_snakefile_has_nothing_to_do(today, original, upgraded):
    targets = ("all", *BUILT.values())
    assert "Nothing to be done" in today.snakemake(*targets, "--dry-run", cwd=upgraded)
    assert "Nothing to be done" in today.snakemake(*targets, cwd=upgraded)
    assert finished_work(upgraded) == finished_work(original)


def test_the_commands_open_every_result_and_compute_nothing(today, original, upgraded):
    for dataset in CONFIG["datasets"]:
        assert "4 episodes" in today.egopipe("verify", "--dataset", dataset, cwd=upgraded)
        today.egopipe("convert", "--dataset", dataset, cwd=upgraded)
        today.egopipe("normstats", "--dataset", dataset, cwd=upgraded)
    today.egopipe("train", "--run", "hpt", cwd=upgraded)
    today.egopipe("evaluate", "--run", "pi05", cwd=upgraded)
    today.egopipe("profile", "--run", "hpt", cwd=upgraded)
    today.egopipe("abtest", "--name", "rate", cwd=upgraded)

    assert finished_work(upgraded) == finished_work(original)
    for output in BUILT.values():
        assert (upgraded / output).read_bytes() == (original / output).read_bytes(), output


def test_stores_read_the_same_and_models_give_the_same_actions(today, upgraded):
    old = json.loads((upgraded / "readings.json").read_bytes())
    new = today.script("readings.py", cwd=upgraded)

    assert {name: len(episodes) for name, episodes in old["stores"].items()} == {"jpeg": 4, "raw": 4}
    assert new["stores"] == old["stores"]
    for run in CONFIG["runs"]:
        for case, actions in old["actions"][run].items():
            np.testing.assert_array_equal(new["actions"][run][case], actions, f"{run}, with {case}")


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("run", CONFIG["runs"])
def test_a_stopped_training_resumes_and_ends_as_the_release_did(today, original, upgraded, run):
    twin = f"{run}_stopped"
    (unfinished,) = original.glob(f"results/{twin}/history/*/")
    printed = today.egopipe("train", "--run", twin, "--config", TWINS_CONFIG, "--threads", "1", cwd=upgraded)

    assert f"resuming from step {STOPPED_AT}" in printed
    resumed, undisturbed = upgraded / "results" / twin, original / "results" / run
    # Steps that were taken again would have other times.
    times = [[row["step_s"] for row in metrics(folder)] for folder in (resumed, unfinished)]
    assert times[0][: STOPPED_AT + 1] == times[1]
    assert [row["loss"] for row in metrics(resumed)] == [row["loss"] for row in metrics(undisturbed)]
    new, old = (torch.load(folder / "model.ckpt", weights_only=True) for folder in (resumed, undisturbed))
    for part in ("state_dict", "ema"):
        assert old[part]
        torch.testing.assert_close(new[part], old[part], rtol=0, atol=0)


def test_its_trainings_are_listed_and_its_models_described(today, upgraded):
    found = json.loads(today.egopipe("runs", "--json", cwd=upgraded))
    states = {(each["run"], each["state"], each["step"]) for each in found}
    assert {
        (run, "published", settings["train"]["steps"]) for run, settings in CONFIG["runs"].items()
    } <= states
    assert {(run, "stopped", STOPPED_AT) for run in TWINS} <= states

    told = today.egopipe("describe", BUILT["train pi05"], cwd=upgraded)
    assert re.search(r"source +not recorded", told)
    assert re.search(r"episodes held out +1 ", told)
    assert "Fill in datasets." in today.egopipe("describe", BUILT["train pi05"], "--as-config", cwd=upgraded)
