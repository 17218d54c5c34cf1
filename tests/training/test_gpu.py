import gzip
import json

import pytest
import torch

from egopipe.commands.doctor.cases import standalone_set
from egopipe.config.runs import ProfileSettings, RunConfig
from egopipe.stages.profile.measuring import Variant, measure
from egopipe.training.checkpoints import Checkpoints
from egopipe.training.trainer import Trainer
from egopipe.training.world import World, choose_device
from tests.support.stores import random_episodes, write_store

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("model", ["pi05", "hpt"])]


@pytest.fixture
def trainer_on(tmp_path, model):
    store = write_store(tmp_path / "store", random_episodes([20] * 3, frame_shape=(48, 64)), "jpeg")

    def trainer(device, **train):
        run = RunConfig(
            datasets="robot", model={"name": model, "size": "tiny"}, train={"batch_size": 8, **train}
        )
        return Trainer(
            run, [standalone_set("robot", store, tmp_path, horizon=4)], World(choose_device(device))
        )

    return trainer


def first_loss(trainer):
    (passes,) = trainer.inputs(0, 1)
    return trainer.backward(0, passes).item()


def loss_curve(trainer, nudge_seed=None):
    """Train for 120 steps, and return the mean loss of each 20. A nudge is far below bfloat16's rounding."""
    if nudge_seed is not None:
        generator = torch.Generator().manual_seed(nudge_seed)
        for weight in trainer.model.parameters():
            weight.data.mul_(1 + 1e-5 * torch.randn(weight.shape, generator=generator).to(weight.device))
    losses = [row["loss"] for row in trainer.timed(range(120), trainer.inputs(0, 120))]
    return torch.tensor(losses).view(-1, 20).mean(dim=1)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_fast_paths_learn_as_the_plain_ones_do(trainer_on, accumulate, precision):
    """The control is how far plain runs drift apart. For HPT in bfloat16 that is 4%, on a CPU too."""
    train = {"accumulate": accumulate, "precision": precision, "steps": 120, "lr": 1e-3}
    # cuDNN's default for float32 convolutions, TF32, keeps only three digits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fast = loss_curve(trainer := trainer_on("cuda", **train))
        plain, *controls = (
            loss_curve(trainer_on("cuda", fast_paths=False, **train), seed) for seed in (None, 0, 1)
        )
    drift = max(float((each / plain - 1).abs().max()) for each in controls)
    assert not trainer.checks.failed and {"step_graphs", "resident_frames"} <= trainer.checks.passed.keys()
    assert plain[-1] < 0.9 * plain[0]
    assert drift < 0.1, "plain runs differ so much that the comparison shows nothing"
    torch.testing.assert_close(fast, plain, rtol=0.01 + 2 * drift, atol=0)


def test_a_step_never_waits_for_the_device(trainer_on):
    trainer = trainer_on("cuda")
    *first, last = trainer.inputs(0, 3)
    for step, batch in enumerate(first):  # which record a graph, and read back what its check needs
        trainer.step(step, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = trainer.step(2, last)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.isfinite().all()


@pytest.mark.parametrize(
    ("train", "tolerance"),
    [({"precision": "bfloat16"}, 0.03), ({"precision": "float32", "compile": {"enabled": True}}, 1e-3)],
)
def test_a_cpu_checkpoint_gives_the_same_loss_on_the_gpu(trainer_on, tmp_path, train, tolerance):
    on_cpu, on_gpu = trainer_on("cpu"), trainer_on("cuda", **train)
    Checkpoints(tmp_path, 1, on_cpu.world).save(0, on_cpu.tensors())
    on_gpu.restore(Checkpoints(tmp_path, 1, on_gpu.world), 0)
    assert first_loss(on_gpu) == pytest.approx(first_loss(on_cpu), rel=tolerance)
    assert on_gpu.held_out_loss() == pytest.approx(on_cpu.held_out_loss(), rel=tolerance)


def test_a_profile_counts_what_its_trace_holds(trainer_on, tmp_path):
    trainer = trainer_on("cuda", fast_paths=False)
    variants = {"own": Variant(trainer.augmenter, False, tmp_path / "trace.json.gz")}
    result = measure(trainer, variants, ProfileSettings(steps=5, traced_steps=4))["own"]
    assert 0 < result["roofline_ms"] < result["step_ms"]
    trace = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))
    kernels = sum(event.get("cat") == "kernel" for event in trace["traceEvents"])
    assert result["kernel_launches_per_step"] == pytest.approx(kernels / 4, rel=0.05)
    assert result["syncs_per_step"] == 0
    assert result["bytes_to_device"] == pytest.approx(result["batch_bytes"], rel=0.5)
    assert 0 < result["device_ms"] < 2 * result["step_ms"]
