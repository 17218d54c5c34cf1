"""Each key of a run has its effect."""

import copy
import json
import re
import shutil
import sys
import threading

import pytest
import torch

from egopipe.training.loop import TrainingLoop
from egopipe.training.trainer import Trainer
from tests.support.training import (
    assert_identical,
    largest_difference,
    learning,
    make_trainer,
    outputs,
    train,
)

pytestmark = pytest.mark.usefixtures("no_report")


def first_step(project, *settings):
    """Return the initial weights, the first batch's states, its loss, and the trained weights' types."""
    trainer = make_trainer(project, *settings)
    start = copy.deepcopy(trainer.model.state_dict())
    (passes,) = trainer.inputs(0, 1)
    states = passes[0][0].observation.state.clone()
    loss, _ = trainer.step(0, passes).tolist()
    return start, states, loss, {weight.dtype for weight in trainer.model.parameters()}


@pytest.mark.setting("runs.*.train.seed")
def test_the_seed_decides_the_initial_weights_and_the_batches(project):
    first, again, other = (first_step(project, f"train.seed={seed}") for seed in (1, 1, 2))
    assert largest_difference(first[0], again[0]) == 0 < largest_difference(first[0], other[0])
    assert torch.equal(first[1], again[1]) and not torch.equal(first[1], other[1])


@pytest.mark.setting("runs.*.train.precision")
def test_bfloat16_only_rounds_the_loss_and_keeps_float32_weights(project):
    _, _, exact, _ = first_step(project, "train.precision=float32")
    _, _, rounded, types = first_step(project, "train.precision=bfloat16")
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.02)
    assert types == {torch.float32}


@pytest.mark.setting("runs.*.train.ema", "runs.*.train.eval_samples")
def test_settings_that_change_only_the_held_out_loss(project):
    usual, usual_metrics = train(project, "train.ema=0.5")
    for setting in ("train.ema=null", "train.ema=0.05", "train.eval_samples=6"):
        model, metrics = train(project, setting)
        assert largest_difference(model["state_dict"], usual["state_dict"]) == 0
        assert metrics["heldout_loss"][3] != usual_metrics["heldout_loss"][3]


def calls_to(monkeypatch, owner, name, note):
    """What `note` says at each call of a method, given the call's arguments."""
    notes, method = [], getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *arguments: (notes.append(note(*arguments)), method(*arguments))[1]
    )
    return notes


def retrain(project, *settings):
    shutil.rmtree(project.root / "results/pi05")
    return train(project, "train.steps=6", *settings)


@pytest.mark.setting("runs.*.train.log_every", "runs.*.train.eval_every", "runs.*.train.threads")
def test_intervals_and_threads_change_no_result(project, monkeypatch):
    def loader_threads(*_):
        return sum(thread.name.startswith("egopipe-loader") for thread in threading.enumerate())

    usual = retrain(project)
    reads = calls_to(monkeypatch, Trainer, "read", lambda _, records: records[-1].step)
    threads = calls_to(monkeypatch, Trainer, "step", loader_threads)
    model, metrics = retrain(project, "train.log_every=2", "train.eval_every=5", "train.threads=3")

    assert reads == [2, 4, 5, 6]
    assert max(threads) in (2, 3)
    assert list(metrics["heldout_loss"]) == [0, 5, 6]
    del metrics["heldout_loss"][5]
    assert_identical((model, metrics), usual)


@pytest.mark.setting("runs.*.train.save_every", "runs.*.train.save_minutes", "runs.*.train.keep")
def test_checkpoints_come_by_step_and_by_time_and_few_are_kept(project, monkeypatch):
    def on_disk(*_):
        return sorted(
            int(path.name[5:]) for path in project.root.glob("results/pi05/history/*/checkpoints/*")
        )

    seen = calls_to(monkeypatch, TrainingLoop, "_after_step", on_disk)
    retrain(project, "train.save_every=2")
    assert seen == [[], [], [2], [2], [2, 4], [2, 4]]
    retrain(project, "train.save_minutes=1e-9", "train.keep=3")
    assert seen[-1] == [3, 4, 5]
    assert on_disk() == []


@pytest.mark.setting("runs.*.train.device")
def test_a_missing_gpu_is_an_error(project, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    train(project, "train.device=cuda", "train.seed=1", status=2)
    assert re.search("0 CUDA devices.*train.device", capsys.readouterr().err)


@pytest.mark.setting("runs.*.norm_stats")
def test_a_named_statistics_file_is_used_and_must_fit(project, capsys):
    own = json.loads((project.root / "results/data/coded/norm_stats.json").read_text())
    figures = {"mean": [0] * 3, "std": [1] * 3, "q01": [-9] * 3, "q99": [9] * 3}
    (project.root / "base.json").write_text(
        json.dumps({"norm_stats": {"state": figures, "actions": figures}})
    )
    model, _ = train(project, "norm_stats=base.json")
    assert model["robots"][0]["stats"]["norm_stats"]["actions"]["q99"] == [9, 9, 9]

    own["computed_from"]["actions"]["horizon"] = 50
    (project.root / "base.json").write_text(json.dumps(own))
    train(project, "norm_stats={coded: base.json}", status=2)
    message = capsys.readouterr().err
    assert "actions.horizon is 50 there" in message and "4 here" in message


@pytest.mark.setting("runs.*.init_from")
def test_a_run_starts_from_anothers_served_weights(project, capsys):
    first, first_metrics = outputs(project)
    shutil.copy(project.root / "results/pi05/model.ckpt", project.root / "first.ckpt")
    _, metrics = train(project, "init_from=first.ckpt", "train.seed=1")
    assert metrics["heldout_loss"][0] == pytest.approx(first_metrics["heldout_loss"][3], rel=1e-5)

    adapted = make_trainer(project, "init_from=first.ckpt", "model.mode=lora").model.state_dict()
    assert len(adapted) > len(first["ema"])
    assert largest_difference({name: adapted[name] for name in first["ema"]}, first["ema"]) == 0

    train(project, "init_from=first.ckpt", run="hpt", status=2)
    assert re.search("first.ckpt does not fit.*init_from", capsys.readouterr().err)
    train(project, "init_from=first.ckpt", "model.standardize_images=true", status=2)
    assert "Set model.standardize_images to false" in capsys.readouterr().err


def test_lora_in_bfloat16_trains_float32_adapters_over_frozen_weights(project):
    settings = ("model.mode=lora", "train.precision=bfloat16")
    start = make_trainer(project, *settings).model
    weights = train(project, *settings)[0]["state_dict"]
    for name, weight in start.named_parameters():
        assert weights[name].dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
        if start.is_adapter(name) or not weight.requires_grad:
            assert torch.equal(weights[name], weight) != weight.requires_grad, name


@pytest.mark.long
@pytest.mark.setting("runs.*.train.loggers")
def test_loggers_get_the_metrics(project, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": str(project.root),
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    _, metrics = retrain(project, "train.loggers=[tensorboard, wandb]")
    (work,) = project.root.glob("results/pi05/history/*")

    events = EventAccumulator(str(work / "tensorboard")).Reload()
    for name, values in learning(metrics).items():
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(values)
    (wandb_log,) = work.glob("wandb/offline-run-*/*.wandb")
    assert repr(metrics["loss"][6]).encode() in wandb_log.read_bytes()


def test_a_logger_that_is_not_installed_is_named(project, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(project, "train.loggers=wandb", "train.seed=1", status=2)
    assert "pip install wandb" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("has_it", "name", "used"), [(True, "compact", True), (False, "compact", False), (True, "hpt", False)]
)
def test_a_cpu_computes_in_bfloat16_only_for_a_model_that_gains(project, monkeypatch, has_it, name, used):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_it)
    if name == "compact":
        project.edit("runs.hpt.model", {"name": name})
    assert (make_trainer(project, run="hpt").precision == "bfloat16") == used


@pytest.mark.setting("runs.*.train.freeze_batch_norm")
@pytest.mark.parametrize("frozen", ["null", "true"])
def test_batch_norm_keeps_its_statistics_only_if_frozen(project, frozen):
    project.edit("runs.hpt.model", {"name": "compact", "channels": 4, "width": 16})
    trainer = make_trainer(project, f"train.freeze_batch_norm={frozen}", run="hpt")
    trainer.step(0, *trainer.inputs(0, 1))
    means = [each for name, each in trainer.model.state_dict().items() if name.endswith("running_mean")]
    assert {bool(each.any()) for each in means} == {frozen == "null"}
