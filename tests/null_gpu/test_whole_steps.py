"""What the host does for a whole step of a small model, loading included. These are counts, not times."""

from contextlib import closing
from importlib.util import find_spec

import pytest
import torch

from benchmarks.full_size import CASES
from benchmarks.small_models import SMALL_CASES, settling_steps, trainer_for
from egopipe.commands.doctor.cases import Case, generated_set, lerobot_case
from egopipe.training.trainer import Trainer
from egopipe.training.world import World
from tests import null_gpu
from tests.null_gpu.stand_ins import first_of

GPU = World(torch.device("cuda", 0))
needs_lerobot = pytest.mark.skipif(not find_spec("lerobot"), reason="`make test-lerobot` runs this")


def steady_counts(trainer, settling, steps):
    """The counts of an average step once the first have passed, and the counts of those first steps."""
    with closing(trainer.inputs(0, 10**6)) as inputs:

        def take(numbers):
            return null_gpu.counted(lambda: [trainer.take_step(each, inputs) for each in numbers])

        first, later = take(range(settling)), take(range(settling, settling + steps))
    return {name: count / steps for name, count in later.items()}, first


@pytest.mark.parametrize(
    ("name", "kernels", "kilobytes"),
    [
        ("compact", 900, 500),
        ("hpt", 3500, 4000),
        pytest.param("act-8", 2500, 10, marks=needs_lerobot),
        pytest.param("diffusion-8", 2500, 10, marks=needs_lerobot),
    ],
)
def test_a_whole_step_is_one_graph_and_its_frames_are_not_sent_again(tmp_path, name, kernels, kilobytes):
    case = (CASES | SMALL_CASES)[name]
    run, dataset = case.run(compile={"enabled": False}), case.dataset(tmp_path)
    trainer = trainer_for(run, dataset, GPU)
    step, first = steady_counts(trainer, settling_steps(trainer), 20)
    print(name, step, first)
    assert (step["graphs"], step["syncs"], first["recorded_host_copies"], trainer.checks.failed) == (
        1,
        0,
        0,
        {},
    )
    assert step["launches"] <= 5 and step["copies"] <= 30
    assert step["sent_bytes"] <= 1000 * kilobytes
    assert 100 < first["recorded"] <= kernels


@needs_lerobot
@pytest.mark.parametrize(("policy", "settings"), [("act", {"use_vae": False}), ("diffusion", {})])
def test_no_vae_and_a_random_crop_need_no_host(tmp_path, policy, settings):
    run = lerobot_case(policy, **settings).run()
    trainer = Trainer(run, [generated_set(tmp_path, run)], GPU)
    step, first = steady_counts(trainer, 5, 2)
    assert (step["graphs"], step["syncs"], first["recorded_host_copies"], trainer.checks.failed) == (
        1,
        0,
        0,
        {},
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: torch.rand(()), "random numbers on the CPU"),
        (lambda: torch.ones(1, device="cuda").item(), "captur"),
    ],
)
def test_a_model_that_needs_the_host_gets_no_graph(dataset, fault, cause):
    trainer = Trainer(Case("compact", "", {}).run(), [dataset], GPU)

    def hook(*_):
        fault()

    trainer.model.register_forward_hook(hook)
    step, _ = steady_counts(trainer, 3, 1)
    assert cause in trainer.checks.failed["step_graphs"] and step["graphs"] == 0


def test_augmentation_is_recorded_once_whatever_its_order(dataset):
    augment = {"brightness": 0.3, "contrast": 0.3, "saturation": 0.3, "hue": 0.1, "rotation": 5, "shift": 2}
    trainer = Trainer(Case("compact", "", {}, augment=augment).run(), [dataset], GPU)
    step, first = steady_counts(trainer, 15, 10)
    assert (step["graphs"], step["recorded"], step["syncs"], first["recorded_host_copies"]) == (1, 0, 0, 0)
    assert step["launches"] <= 5


def test_several_ranks_keep_their_frames_but_record_no_step(dataset):
    with first_of(2) as world:
        trainer = Trainer(Case("compact", "", {}).run(), [dataset], world)
        step, _ = steady_counts(trainer, 4, 1)
    assert (step["graphs"], list(trainer.checks.passed)) == (0, ["resident_frames"])
