"""What a model file says of how it was made."""

import base64
import io
import json
import re
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from egopipe.models.compact.model import Compact
from tests.support.lerobot import write_lerobot
from tests.support.projects import Project
from tests.support.training import largest_difference, train, weights

MODEL = "results/small/model.ckpt"


def facts(project, file=MODEL):
    return dict(re.findall(r"^  (\S.*?) {2,}(.*)$", project.say("describe", file), re.MULTILINE))


def git(project, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(
        ["git", *who, *arguments], cwd=project.root, check=True, capture_output=True, text=True
    ).stdout.strip()


def repeated(project, file, folder):
    (elsewhere := Project(folder)).root.mkdir()
    (folder / "again.yaml").write_text(project.say("describe", file, "--as-config"))
    elsewhere.say("train", "--run=small", "--config=again.yaml")
    return folder


@pytest.mark.long
@pytest.mark.usefixtures("no_report")
def test_the_file_alone_tells_the_commit_the_source_and_the_episodes(small, tmp_path):
    small.edit("datasets.coded.episodes", {"exclude": [2]})
    git(small, "init")
    git(small, "add", "config")
    git(small, "commit", "-m", "Start")
    train(small, run="small")
    alone = shutil.copy(small.root / MODEL, tmp_path / "alone.ckpt")
    told = facts(Project(tmp_path), alone)

    assert told["git commit"] == git(small, "rev-parse", "HEAD")
    assert told["source"] == str(small.source)
    assert [told[f"episodes {which}"] for which in ("trained on", "held out", "left out")] == [
        "2 (0, 3)",
        "1 (1)",
        "1 (2) by the config",
    ]
    assert (told["actions.horizon"], told["model.image_size"], told["step"]) == ("4", "16", "10 of 10")

    write_lerobot(small.source, (9, 8, 7, 10))
    small.edit("runs.small.train.seed", 1)
    train(small, run="small")
    later = facts(small)
    assert later["git commit"].endswith("with changes that were not committed")
    assert all(later[key] != told[key] for key in told if key.startswith("hash of the"))
    assert json.loads(small.say("describe", MODEL, "--json"))["datasets"]["coded"]["frames"] == 27


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
@pytest.mark.setting("runs.*.train.compute_threads")
def test_its_config_trains_the_same_weights_in_an_empty_folder(small, tmp_path, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    small.edit(
        "datasets.coded",
        {
            "source": "recordings/coded",
            "task": "1e3",
            "holdout": 0.5,
            "actions": {"horizon": 3, "delta": "0-1"},
            "images": {"size": 16},
        },
    )
    train(small, "train.steps=2", run="small")
    shutil.copy(small.root / MODEL, small.root / "start.ckpt")
    settings = ("init_from=start.ckpt", "train.schedule=wsd", "train.snapshot_every=4", "train.seed=7")
    train(small, *settings, "train.compute_threads=1", run="small")
    torch.set_num_threads(2)
    model, _ = train(small, *settings, "train.steps=15", run="small")
    assert [(each["from_step"], each["threads"]) for each in model["provenance"]["attempts"]] == [
        (0, 1),
        (8, 2),
    ]

    used, forward = [], Compact.forward
    monkeypatch.setattr(
        Compact,
        "forward",
        lambda model, examples: (
            model.training and used.append(torch.get_num_threads()),
            forward(model, examples),
        )[1],
    )
    again = repeated(small, MODEL, tmp_path / "empty")
    assert largest_difference(weights(again / MODEL), weights(small.root / MODEL)) == 0
    assert used[:15] == [1] * 8 + [2] * 7
    assert facts(Project(again))["training"] == model["provenance"]["fingerprint"]

    early = "results/small/snapshots/step-4.ckpt"
    again = repeated(small, early, tmp_path / "another")
    assert largest_difference(weights(again / early), weights(small.root / early)) == 0


def test_the_page_shows_the_same_facts_and_the_batch_that_the_model_got(small, monkeypatch):
    batches, forward = [], Compact.forward

    def watched(model, examples):
        if model.training:
            batches.append(examples[0].observation.images["top"].clone())
        return forward(model, examples)

    monkeypatch.setattr(Compact, "forward", watched)
    small.edit("datasets.coded.task", "<b>lift</b>")
    train(small, "augment.brightness=0.9", run="small")
    page = (small.root / "results/small/report.html").read_text()

    assert facts(small)["hash of the frames"] in page
    assert "&lt;b&gt;lift" in page
    assert "<b>lift" not in page
    shown = re.findall(r'base64,([^"]*)" alt="Sample', page)[:4]
    means = [np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))).mean() for each in shown]
    got = batches[0].flatten(1).mean(dim=1).numpy()
    assert np.ptp(means) > 5
    assert np.corrcoef(means, got)[0, 1] > 0.99
