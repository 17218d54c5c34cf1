"""Model files from the middle of a training."""

import json
import re
import shutil

import numpy as np
import pytest

from egopipe import load_policy
from tests.support.projects import SMALL
from tests.support.rollouts import add_toy_env
from tests.support.training import crash, largest_difference, options, stop, train, weights

pytestmark = pytest.mark.usefixtures("no_report")
FLAT = ("train.schedule=wsd", "train.decay_share=0")  # so that a shorter training is a part of a longer one
EVERY_4 = "train.snapshot_every=4"


def shown(project):
    return sorted(path.name for path in project.root.glob("results/small/snapshots/*.ckpt"))


def snapshot(project, step):
    return project.root / f"results/small/snapshots/step-{step}.ckpt"


def trained_apart(project, steps):
    project.say("train", "--run=small", "--results=apart", *options("small", [*FLAT, f"train.steps={steps}"]))
    return weights(project.root / "apart/small/model.ckpt")


@pytest.mark.setting("runs.*.train.snapshot_every")
def test_a_snapshot_is_the_model_of_its_step_and_works_while_training_goes_on(small, mishaps):
    seen = {}

    def look(_):
        seen["files"] = shown(small)
        images = dict.fromkeys(("top", "wrist"), np.zeros((32, 64, 3), np.uint8))
        observation = {"state": np.zeros(3), "images": images, "prompt": "pick the cube"}
        seen["actions"] = load_policy(snapshot(small, 4)).infer(observation)["actions"]

    mishaps[6] = look
    train(small, *FLAT, EVERY_4, run="small")

    assert seen["files"] == ["step-4.ckpt"]
    assert seen["actions"].shape == (4, 3)
    assert shown(small) == ["step-4.ckpt", "step-8.ckpt"]
    assert largest_difference(weights(snapshot(small, 4)), trained_apart(small, 4)) == 0
    # Neither writing a snapshot nor using one disturbs the training.
    assert largest_difference(weights(small.root / "results/small/model.ckpt"), trained_apart(small, 10)) == 0


def test_another_interval_makes_nothing_stale_and_the_cost_is_told_first(small, steps_taken):
    printed = small.say("train", "--run=small", *options("small", [EVERY_4]))
    size, unit = re.search(r"2 snapshots of ([\d.]+) (\w+) each", printed).groups()
    held = sum(each.numel() * each.element_size() for each in weights(snapshot(small, 4)).values())
    assert (float(size), unit) == (pytest.approx(held / 1000, rel=0.05), "kB")
    log = (small.root / "results/small/train.log").read_text()
    assert log.index("Disk:") < log.index("step 0:")

    train(small, "train.snapshot_every=3", run="small")
    assert len(steps_taken) == 10
    assert shown(small) == ["step-4.ckpt", "step-8.ckpt"]


def test_snapshots_outlive_their_training_and_come_back_with_it(small):
    train(small, EVERY_4, run="small")
    first, kept = weights(snapshot(small, 8)), snapshot(small, 8).resolve()

    assert str(kept.parent.relative_to(small.root)) in small.say(
        "train", "--run=small", "--set=runs.small.train.seed=1"
    )
    assert shown(small) == []
    assert largest_difference(weights(kept), first) == 0

    train(small, run="small")
    assert largest_difference(weights(snapshot(small, 8)), first) == 0
    small.say("clean", "--delete")
    assert shown(small) == ["step-4.ckpt", "step-8.ckpt"]


def test_clean_names_the_snapshots_that_it_deletes_and_spares_a_changed_one(small):
    train(small, EVERY_4, "train.seed=1", run="small")
    own, changed = snapshot(small, 4).resolve(), snapshot(small, 8).resolve()
    changed.write_bytes(b"mine")
    train(small, run="small")

    assert re.search(r"at step 10, held-out loss .* 2 snapshot.*train.seed=1", small.say("clean", "--delete"))
    assert not own.exists()
    assert changed.read_bytes() == b"mine"


def test_a_folder_in_the_link_s_place_is_kept(small):
    (folder := small.root / "results/small/snapshots").mkdir(parents=True)
    (folder / "step-4.ckpt").write_bytes(b"mine")
    train(small, EVERY_4, run="small")
    assert (small.root / "results/small/snapshots.kept-1/step-4.ckpt").read_bytes() == b"mine"
    assert shown(small) == ["step-4.ckpt", "step-8.ckpt"]


def test_a_resumed_training_misses_no_snapshot(small, mishaps):
    mishaps[6] = crash
    train(small, EVERY_4, "train.save_every=3", run="small", status=1)
    before = snapshot(small, 4).read_bytes()
    train(small, EVERY_4, run="small")
    assert shown(small) == ["step-4.ckpt", "step-8.ckpt"]
    assert snapshot(small, 4).read_bytes() == before


def test_a_stopped_training_becomes_a_model_file(small, mishaps, steps_taken):
    assert "after train.save_every steps" in small.say("snapshot", "--run=small", status=2)
    mishaps[7] = stop
    train(small, *FLAT, run="small", status=1)
    assert "saved at step 7" in small.say("status", *options("small", FLAT))
    assert "1 other." in small.say("snapshot", "--run=small", status=2)

    assert "results/small/snapshots/step-7.ckpt is ready" in small.say(
        "snapshot", "--run=small", *options("small", FLAT)
    )
    assert len(steps_taken) == 7
    assert largest_difference(weights(snapshot(small, 7)), trained_apart(small, 7)) == 0
    assert "7 of 10, a snapshot" in small.say("describe", snapshot(small, 7))


def test_a_run_cannot_start_from_its_own_snapshot(small):
    train(small, EVERY_4, run="small")
    own = "--set=runs.small.init_from=results/small/snapshots/step-4.ckpt"
    assert "one of its own snapshots" in small.say("train", "--run=small", own, status=2)


@pytest.mark.long
def test_evaluate_plots_each_snapshot_and_the_model(small, steps_taken):
    assert "train.snapshot_every" in small.say("evaluate", "--run=small", "--snapshots", status=2)
    assert steps_taken == []
    train(small, EVERY_4, run="small")
    small.say("evaluate", "--run=small", "--snapshots")
    (curve,) = json.loads((small.root / "results/small/by-step/eval.json").read_text())["curves"].values()

    small.say("evaluate", "--run=small")
    shutil.copy(snapshot(small, 4), small.root / "early.ckpt")
    small.say("evaluate", "--checkpoint=early.ckpt", "--dataset=coded", "--samples=8", "--out=early")
    early, last = (
        json.loads((small.root / folder / "eval.json").read_text())["datasets"]["coded"]["errors"]["policy"][
            "mean"
        ]
        for folder in ("early", "results/small")
    )
    assert [point["step"] for point in curve] == [4, 8, 10]
    assert (curve[0]["value"], curve[2]["value"]) == (early, last)
    assert early != last


@pytest.mark.long
def test_rollout_plots_each_snapshot(small):
    add_toy_env(small.root)
    small.edit(
        "datasets.coded",
        {
            "source": "recordings/coded",
            "actions": {"horizon": 4},
            "cameras": [],
            "state": ["observation.state[0:2]"],
            "action": ["action[0:2]"],
        },
    )
    section = {"env": "toy_env:Swirl-v0", "state": ["x", "y"], "episodes": 3, "execute": 2, "fps": 30}
    small.edit("runs.small.rollout", section | {"prompt": "pick the cube"})
    train(small, "train.snapshot_every=5", run="small")

    small.say("rollout", "--run=small", "--snapshots", "--threads=1")
    small.say("rollout", "--run=small", "--threads=1")
    curve = json.loads((small.root / "results/small/by-step/rollout.json").read_text())["curves"]["score"]
    final = json.loads((small.root / "results/small/rollout.json").read_text())["score"]
    assert [point["step"] for point in curve] == [5, 10]
    assert curve[0]["value"] != curve[1]["value"] == final


def test_the_snapshot_that_a_published_model_started_from_is_kept(small):
    train(small, EVERY_4, run="small")
    start = snapshot(small, 4).resolve()
    small.edit("runs.next", SMALL | {"init_from": "results/small/snapshots/step-4.ckpt"})
    assert start.parent.parent.name in small.say("train", "--run=next")
    small.edit("runs.small.train.lr", 0.001)
    train(small, EVERY_4, run="small")
    small.say("clean", "--delete")
    assert start.is_file()


def test_a_file_system_without_links_still_gets_snapshots(small, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.symlink_to", refuse)
    train(small, EVERY_4, run="small")
    small.say("evaluate", "--run=small", "--snapshots")
    assert json.loads((small.root / "results/small/by-step/eval.json").read_text())["steps"] == [4, 8, 10]
