"""Several ranks, with gloo on loopback, beside one process."""

import os
import shutil
import signal
import socket
import time

import psutil
import pytest
import torch

from tests.support.lerobot import write_lerobot
from tests.support.projects import wait_until
from tests.support.training import largest_difference, learning, options, outputs, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
# An odd batch, a binding clip and two passes, so that none of them can depend on the ranks unseen.
RUN = ("train.device=cpu", "train.batch_size=11", "train.accumulate=2", "train.clip=0.1", "train.ema=0.9")
ENDLESS = (*RUN, "train.steps=100000", "train.save_every=1")


def alone(project, *settings, run="pi05"):
    """One process's outcome, with its results removed again."""
    outcome = train(project, *settings, run=run)
    shutil.rmtree(project.root / "results" / run)
    return outcome


def assert_equal_to_rounding(outcome, expected, ranks):
    (model, metrics), (expected_model, expected_metrics) = outcome, expected
    assert model["provenance"]["ranks"] == ranks
    for name, values in learning(expected_metrics).items():
        assert metrics[name] == pytest.approx(values, rel=2e-4), name
    for part in ("state_dict", "ema"):
        assert {type(weight) for weight in model[part].values()} == {torch.Tensor}
        assert largest_difference(model[part], expected_model[part]) < 5e-4


def on_two_ranks(run, *settings):
    return ("egopipe", "train", "--run", run, "--devices", 2, *options(run, settings))


def has_checkpoint(project):
    return lambda: any(project.root.glob("results/*/history/*/checkpoints/step-*[0-9]"))


def ranks_of(launcher):
    return [child for child in psutil.Process(launcher.pid).children() if "LOCAL_RANK" in child.environ()]


@pytest.mark.setting("runs.*.train.strategy")
@pytest.mark.parametrize(
    ("run", "strategy", "setting"),
    [
        ("hpt", "ddp", "datasets=[coded, other]"),
        pytest.param("hpt", "fsdp", "datasets=[coded, other]", marks=pytest.mark.long),
        ("pi05", "fsdp", "model.mode=lora"),
        pytest.param("hpt", "fsdp", "train.optimizer=muon", marks=pytest.mark.long),
    ],
)
def test_two_ranks_train_as_one_does(project, tmp_path, run, strategy, setting):
    project.edit(
        "datasets.other", {"source": str(write_lerobot(tmp_path / "other", (5, 5), cameras=("top",)))}
    )
    expected = alone(project, *RUN, setting, run=run)
    project.run(*on_two_ranks(run, *RUN, setting, f"train.strategy={strategy}"), env=LOOPBACK)
    assert_equal_to_rounding(outputs(project, run), expected, ranks=2)


@pytest.mark.long
def test_compiled_ranks_train_as_one_eager_process_does(project):
    settings = (*RUN, "train.batch_size=8")
    expected = alone(project, *settings, run="hpt")
    for strategy in ("ddp", "fsdp"):
        compiled = (*settings, "train.compile.enabled=true", f"train.strategy={strategy}")
        project.run(*on_two_ranks("hpt", *compiled), env=LOOPBACK)
        outcome = outputs(project, "hpt")
        assert outcome[0]["provenance"]["compilation"]["graphs"] > 0
        assert_equal_to_rounding(outcome, expected, ranks=2)
        shutil.rmtree(project.root / "results/hpt")


@pytest.mark.long
def test_a_sharded_run_stops_on_request_and_resumes_on_one_rank(project, capsys):
    settings = (*RUN, "train.steps=30", "train.save_every=2")
    expected = alone(project, *settings)
    with project.start(*on_two_ranks("pi05", *settings, "train.strategy=fsdp"), env=LOOPBACK) as launcher:
        wait_until(has_checkpoint(project), launcher)
        launcher.send_signal(signal.SIGUSR1)
        printed, _ = launcher.communicate(timeout=120)
    assert "and saved" in printed
    assert "Traceback" not in printed
    assert any(project.root.glob("results/pi05/history/*/checkpoints/*/rank1-0.safetensors"))

    assert_equal_to_rounding(train(project, *settings), expected, ranks=1)
    assert "resuming from step" in capsys.readouterr().err


@pytest.mark.long
def test_two_nodes_under_plain_torchrun_match_one_process(project):
    settings = (*RUN, "model.mode=lora")
    expected = alone(project, *settings)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def node(number):
        torchrun = ("--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}")
        return (
            "torch.distributed.run",
            *torchrun,
            "-m",
            "egopipe",
            "train",
            "pi05",
            *options("pi05", settings),
        )

    with project.start(*node(1), env=LOOPBACK) as second:
        project.run(*node(0), env=LOOPBACK)
        assert second.wait(timeout=120) == 0
    assert_equal_to_rounding(outputs(project), expected, ranks=2)


@pytest.mark.setting("runs.*.train.timeout_minutes")
@pytest.mark.parametrize("fate", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
def test_no_rank_outlives_one_that_dies_or_hangs(project, fate):
    with project.start(
        *on_two_ranks("pi05", *ENDLESS, "train.timeout_minutes=0.25"), env=LOOPBACK
    ) as launcher:
        wait_until(has_checkpoint(project), launcher)
        survivor, victim = ranks_of(launcher)
        try:
            os.kill(victim.pid, fate)
            deadline = time.monotonic() + 60
            while survivor.is_running() and survivor.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            for rank in filter(psutil.Process.is_running, (survivor, victim)):
                rank.kill()
        assert launcher.wait(timeout=60) == 1
