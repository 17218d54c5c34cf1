"""Interrupted, damaged and diverging runs."""

import csv
import errno
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from egopipe.base.files import exclusive
from egopipe.stages.train import run as train_job
from tests.support.files import flip_a_bit
from tests.support.projects import MODEL
from tests.support.training import assert_identical, crash, train

pytestmark = pytest.mark.usefixtures("no_report")
RUN = ("train.steps=12", "train.save_every=2", "train.eval_every=3", "train.ema=0.9")


def checkpoints(project):
    return sorted(project.root.glob("results/*/history/*/checkpoints/*"))


@pytest.mark.parametrize(("run", "model"), [("pi05", "model.mode=full"), ("hpt", "model.dropout=0.2")])
def test_an_interrupted_run_ends_bit_for_bit_as_an_undisturbed_one(project, mishaps, capsys, run, model):
    undisturbed = train(project, *RUN, model, run=run)
    shutil.rmtree(project.root / "results" / run)

    for step, number in ((1, signal.SIGTERM), (3, signal.SIGUSR1), (7, signal.SIGINT)):
        mishaps[step] = lambda _, number=number: os.kill(os.getpid(), number)
        train(project, *RUN, model, f"train.threads={step}", run=run, status=1)
        assert f"step {step} of 12, and saved" in capsys.readouterr().err
    mishaps[10] = crash  # after step 9 is logged, and before it is saved
    train(project, *RUN, model, run=run, status=1)
    resumed = train(project, *RUN, model, run=run)

    assert "resuming from step 8" in capsys.readouterr().err
    assert_identical(resumed, undisturbed)
    with (project.root / "results" / run / "metrics.csv").open() as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(13))


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("*.safetensors", lambda path: flip_a_bit(path, at=-5)),
        ("*.safetensors", Path.unlink),
        ("index.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(project, mishaps, capsys, pattern, harm):
    mishaps[6] = crash
    train(project, *RUN, status=1)
    harm(next(checkpoints(project)[-1].glob(pattern)))

    mishaps[3] = crash
    train(project, *RUN, status=1)
    printed = capsys.readouterr().err
    assert "step-000000004 is damaged" in printed
    assert "resuming from step 2" in printed


def test_a_full_disk_costs_only_the_steps_since_the_last_checkpoint(project, mishaps, monkeypatch, capsys):
    undisturbed = train(project, *RUN)
    shutil.rmtree(project.root / "results/pi05")

    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    with monkeypatch.context() as full_disk:
        mishaps[5] = lambda _: full_disk.setattr(Path, "write_bytes", write_half)
        train(project, *RUN, status=1)
    assert "The disk is full" in capsys.readouterr().err
    assert_identical(train(project, *RUN), undisturbed)
    assert "resuming from step 4" in capsys.readouterr().err


def test_a_failure_after_the_last_step_costs_no_step(project, mishaps, monkeypatch):
    with monkeypatch.context() as failing:
        failing.setattr(train_job, "write_model_file", lambda path, _: crash(path))
        train(project, *RUN, status=1)
    mishaps[12] = crash
    assert list(train(project, *RUN)[1]["loss"]) == list(range(1, 13))


def test_a_loss_that_is_not_finite_stops_the_run_at_the_last_good_checkpoint(project, mishaps, capsys):
    earlier = (project.root / MODEL).read_bytes()
    mishaps[5] = lambda trainer: next(trainer.model.parameters()).data.fill_(torch.nan)
    train(project, *RUN, status=1)

    printed = capsys.readouterr().err
    assert re.search(r"loss is nan.*step 5\b.*train\.lr", printed)
    assert "step-000000004" in printed
    assert checkpoints(project)[-1].name == "step-000000004"
    assert (project.root / MODEL).read_bytes() == earlier


def test_a_second_writer_is_refused(project, capsys):
    with exclusive(project.root / "results/pi05/.train.lock", lambda: None):
        train(project, *RUN, status=1)
    assert "Another process is training pi05" in capsys.readouterr().err
