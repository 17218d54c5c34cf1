"""A fixed model on other recordings, and results that a new model outdates."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch

from egopipe import load_policy, open_store
from tests.support.lerobot import edit_features, write_lerobot
from tests.support.training import train

pytestmark = pytest.mark.usefixtures("no_report")
MODEL = "results/small/model.ckpt"


@pytest.fixture
def trained(small):
    small.edit("runs.small.model.temperature", 0)
    train(small, run="small")
    return small


def record(project, lengths, **options):
    project.edit("datasets.later", {"source": "recordings/later", "actions": {"horizon": 2, "delta": "0-2"}})
    return write_lerobot(project.root / "recordings/later", lengths, **options)


def judge(project, status=0):
    printed = project.say(
        "evaluate", f"--checkpoint={MODEL}", "--dataset=later", "--out=judged", status=status
    )
    return printed if status else (printed, json.loads((project.root / "judged/eval.json").read_text()))


def test_the_model_is_evaluated_as_it_is_with_its_own_statistics(trained, steps_taken):
    record(trained, {20: 6, 21: 5})
    before = (trained.root / MODEL).read_bytes()
    printed, result = judge(trained)

    policy, errors = load_policy(trained.root / MODEL), []
    for episode in open_store(trained.root / "results/data/later").episodes:
        for frame in range(len(episode)):
            images = {camera: episode.frames(camera, [frame])[0] for camera in episode.cameras}
            seen = {"state": episode.state[frame], "images": images, "prompt": episode.tasks[0]}
            recorded = episode.action[frame : frame + 4]
            errors += list(np.abs(policy.infer(seen)["actions"][: len(recorded)] - recorded))
    assert result["datasets"]["later"]["errors"]["policy"]["mean"] == pytest.approx(np.mean(errors), rel=1e-4)
    assert result["provenance"]["model_sha256"] == hashlib.sha256(before).hexdigest()
    assert "trained on" not in printed
    assert steps_taken == []
    assert (trained.root / MODEL).read_bytes() == before
    assert not (trained.root / "results/data/later/norm_stats.json").exists()


def test_episodes_that_it_trained_on_are_known_by_content_and_left_out(trained):
    record(trained, {0: 9, 1: 8, 2: 5})  # the first is the model's own; the last has only its id
    printed, result = judge(trained)
    message = " ".join(printed.split())
    assert "trained on 1 of the 3" in message and "left out: 0." in message
    assert result["datasets"]["later"]["episodes"] == ["1", "2"]
    assert "trained on 1 of the 3" in (trained.root / "judged/eval.html").read_text()


@pytest.mark.long
def test_so_are_those_of_the_model_that_it_started_from(trained):
    record(trained, {20: 6, 21: 5, 22: 6})
    shutil.copy(trained.root / MODEL, trained.root / "start.ckpt")
    trained.edit("datasets.later.actions", {"horizon": 4})
    train(trained, "init_from=start.ckpt", "datasets=later", run="small")
    trained.edit("datasets.later", {"source": "recordings/coded", "episodes": {"exclude": [1]}})
    assert "trained on every episode" in " ".join(judge(trained, status=2).split())


def test_every_misfit_is_named_at_once(trained):
    source = record(trained, {20: 6}, cameras=("top",), fps=10)
    edit_features(
        source, {"action": {"dtype": "float32", "shape": [3], "names": ["frame", "episode", "wave"]}}
    )
    trained.edit("datasets.later.state", ["observation.state[0:2]"])
    printed = judge(trained, status=2)
    for words in (
        "state has 3 dimensions, and the dataset's 2",
        "action are in another order",
        "the camera wrist, and the dataset has top",
        "30 times a second, and the dataset has 10",
    ):
        assert words in printed
    assert not (trained.root / "judged/eval.json").exists()


@pytest.mark.long
def test_a_run_on_another_dataset_says_first_that_it_trains(trained):
    record(trained, (6, 6, 6))
    printed = trained.say("evaluate", "--run=small", "--dataset=later")
    warning = printed.splitlines()[0]
    assert "trains on it" in warning and f"replaces {MODEL}" in warning
    assert f"--checkpoint {MODEL} --dataset later" in warning
    assert "trains on it" not in trained.say("evaluate", "--run=small", "--dataset=later")


def test_an_evaluation_is_withdrawn_with_its_model_and_returns_with_it(trained):
    trained.say("evaluate", "--run=small")
    result = trained.root / "results/small/eval.json"
    first = result.read_bytes()

    assert "withdrawn" in trained.say("train", "--run=small", "--set=runs.small.train.seed=1")
    assert list(result.parent.glob("eval.*")) == []
    trained.say("evaluate", "--run=small")
    assert result.read_bytes() == first


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "either --run"),
        ([f"--checkpoint={MODEL}"], "needs --dataset"),
        (["--checkpoint=absent.ckpt", "--dataset=coded"], "absent.ckpt is no file"),
        (["--run=small", "--out=here"], "apply to --checkpoint"),
    ],
)
def test_options_that_do_not_fit_are_refused(small, steps_taken, options, words):
    assert words in small.say("evaluate", *options, status=2)
    assert steps_taken == []


def test_new_recordings_under_the_old_ids_are_unseen(trained):
    shutil.rmtree(trained.source)
    write_lerobot(trained.source, (5, 6, 4, 5))
    trained.edit("datasets.later", {"source": "recordings/coded", "images": {"size": 16}})
    assert "images.size" in judge(trained, status=2)
    trained.edit("datasets.later.accept", ["small_frames"])
    printed, result = judge(trained)
    assert result["datasets"]["later"]["episodes"] == ["0", "1", "2", "3"]
    assert "trained on" not in printed


@pytest.mark.long
def test_a_start_that_does_not_know_its_episodes_passes_the_doubt_on(trained):
    old = torch.load(trained.root / MODEL, weights_only=True)
    del old["provenance"]["datasets"]
    torch.save(old, trained.root / "start.ckpt")
    record(trained, {20: 6, 21: 5, 22: 6})
    trained.edit("datasets.later.actions", {"horizon": 4})
    train(trained, "init_from=start.ckpt", "datasets=later", run="small")
    trained.edit("datasets.later.source", "recordings/coded")
    options = "--checkpoint=results/small/model.ckpt", "--dataset=later"
    assert "maybe_seen" in trained.say("evaluate", *options, status=2)
