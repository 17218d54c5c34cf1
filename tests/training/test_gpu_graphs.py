"""Whole steps as real CUDA graphs, with dropout, augmentation and frames that stay on the device."""

from importlib.util import find_spec

import pytest
import torch

from egopipe.commands.doctor.cases import Case, generated_set, lerobot_case
from egopipe.training.checkpoints import Checkpoints
from egopipe.training.fast_paths import FastPaths
from egopipe.training.trainer import Trainer
from egopipe.training.world import World, choose_device
from tests.support.training import largest_difference

AUGMENT = {"brightness": 0.3, "contrast": 0.3, "hue": 0.1, "crop_scale": (0.7, 1), "rotation": 5, "shift": 2}
# With a small rate, rounding hardly grows, and a loss depends on its own batch and random numbers.
TRAIN = {"precision": "float32", "steps": 12, "warmup_steps": 4, "lr": 1e-5}
needs_lerobot = pytest.mark.skipif(not find_spec("lerobot"), reason="needs LeRobot")
CASES = [
    pytest.param(Case("compact", "", {"optimizer": "muon"}, {"dropout": 0.2}, AUGMENT), id="compact"),
    pytest.param(Case("hpt", "", {"accumulate": 2}, {"dropout": 0.2}, AUGMENT), id="hpt"),
    *(
        pytest.param(lerobot_case(name), id=f"lerobot-{name}", marks=needs_lerobot)
        for name in ("act", "diffusion")
    ),
]
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("case", CASES)]


@pytest.fixture
def trainer_of(case, tmp_path):
    run = case.run()
    run = run.model_copy(update={"train": run.train.model_copy(update=TRAIN)})
    dataset = generated_set(tmp_path / "generated", run)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield lambda paths=None: Trainer(run, [dataset], World(choose_device("cuda")), fast_paths=paths)


def losses(trainer, start, stop):
    return [row["loss"] for row in trainer.timed(range(start, stop), trainer.inputs(start, stop))]


def test_each_replay_has_its_own_batch_rate_and_random_numbers(trainer_of):
    fast, plain = trainer_of(), trainer_of(FastPaths())
    before = {name: each.clone() for name, each in plain.model.named_parameters()}
    assert losses(fast, 0, 12) == pytest.approx(losses(plain, 0, 12), rel=2e-3)
    assert not fast.checks.failed and {"step_graphs", "resident_frames"} <= fast.checks.passed.keys()
    found, expected = (
        torch.cat([(each - before[name]).flatten() for name, each in trainer.model.named_parameters()])
        for trainer in (fast, plain)
    )
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_a_resumed_training_goes_on_as_the_unbroken_one(trainer_of, tmp_path):
    unbroken, resumed = trainer_of(), trainer_of()
    losses(unbroken, 0, 6)
    unbroken.held_out_loss()
    Checkpoints(tmp_path, 1, unbroken.world).save(6, unbroken.tensors())
    resumed.restore(Checkpoints(tmp_path, 1, resumed.world), 6)
    found, expected = losses(resumed, 6, 12), losses(unbroken, 6, 12)
    assert found[0] == expected[0], "an eager step and a replayed one run the same forward pass"
    assert found == pytest.approx(expected, rel=1e-4)  # atomic additions have no fixed order
    assert largest_difference(resumed.model.state_dict(), unbroken.model.state_dict()) < 1e-3
