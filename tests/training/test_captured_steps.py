"""Whole steps as graphs, on the CPU. A tape of operators stands in for a CUDA graph."""

import pytest
import torch

from egopipe.commands.doctor.cases import Case, generated_set
from egopipe.training import captured_passes, captured_steps
from egopipe.training.augment import augmenter, colour
from egopipe.training.checkpoints import Checkpoints
from egopipe.training.fast_paths import FastPaths
from egopipe.training.optimizer import Optimizer
from egopipe.training.trainer import Trainer
from egopipe.training.world import World
from tests.support.tapes import taped_graphs
from tests.support.training import largest_difference

CPU = World(torch.device("cpu"))
AUGMENT = {"brightness": 0.3, "contrast": 0.3, "hue": 0.1, "crop_scale": (0.7, 1), "rotation": 5, "shift": 2}
TRAIN = {"precision": "float32", "steps": 6, "warmup_steps": 3, "batch_size": 4, "weight_decay": 0.1}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return generated_set(tmp_path_factory.mktemp("generated"))


@pytest.fixture(autouse=True)
def tapes(monkeypatch):
    taped_graphs(monkeypatch)


def trainer_of(dataset, graphs, **train):
    run = Case("compact", "", TRAIN | train, {"dropout": 0.2}, AUGMENT).run()
    return Trainer(run, [dataset], CPU, fast_paths=FastPaths(step_graphs=graphs))


def figures(trainer, start=0, stop=6):
    return torch.stack([trainer.step(*each) for each in enumerate(trainer.inputs(start, stop), start)])


@pytest.mark.parametrize("train", [{}, {"optimizer": "muon"}, {"optimizer": "adam", "accumulate": 2}])
def test_replayed_steps_are_the_plain_ones(dataset, train):
    plain, replayed = (trainer_of(dataset, graphs, **train) for graphs in (False, True))
    torch.testing.assert_close(figures(replayed), figures(plain), rtol=1e-3, atol=0)
    assert (len(replayed.captured_steps.graphs), replayed.checks.failed) == (1, {})
    assert largest_difference(replayed.tensors(), plain.tensors()) < 1e-3
    assert replayed.held_out_loss() == pytest.approx(plain.held_out_loss(), rel=1e-3)


def test_large_frames_are_augmented_before_the_graph_with_the_plain_result(dataset, monkeypatch):
    monkeypatch.setattr(augmenter, "_MOST_VALUES_FOR_A_FIXED_ORDER", 0)
    monkeypatch.delattr(colour, "in_fixed_order")
    plain, replayed = (trainer_of(dataset, graphs, accumulate=2) for graphs in (False, True))
    torch.testing.assert_close(figures(replayed), figures(plain), rtol=1e-3, atol=0)
    assert (len(replayed.captured_steps.graphs), replayed.checks.failed) == (1, {})


def test_a_resumed_training_equals_an_unbroken_one_bit_for_bit(dataset, tmp_path):
    unbroken, resumed = (trainer_of(dataset, True, optimizer="muon") for _ in range(2))
    figures(unbroken, 0, 3)
    unbroken.held_out_loss()
    Checkpoints(tmp_path, 1, CPU).save(3, unbroken.tensors())
    resumed.restore(Checkpoints(tmp_path, 1, CPU), 3)
    assert torch.equal(figures(resumed, 3), figures(unbroken, 3))
    assert largest_difference(resumed.tensors(), unbroken.tensors()) == 0


def keeps_its_rates(monkeypatch):
    apply = Optimizer.apply
    monkeypatch.setattr(Optimizer, "apply", lambda self, rates: apply(self, [float(x) for x in rates]))


def ignores_its_batch(monkeypatch):
    record = captured_passes.Recorder.record
    monkeypatch.setattr(
        captured_passes.Recorder,
        "record",
        lambda self, run, blank: record(self, lambda inputs: run((blank[0], inputs[1])), blank),
    )


def cannot_be_recorded(monkeypatch):
    def record(_, run, blank):
        run(blank)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(captured_passes.Recorder, "record", record)


def lacks_memory(monkeypatch):
    monkeypatch.setattr(captured_passes, "free_bytes", lambda _: 1000)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (keeps_its_rates, "in the weights"),
        (ignores_its_batch, "in the loss"),
        (cannot_be_recorded, "not permitted"),
        (lacks_memory, "memory"),
    ],
)
def test_a_faulty_graph_gives_way_and_leaves_no_trace(dataset, monkeypatch, capsys, fault, cause):
    plain, faulty = (trainer_of(dataset, graphs) for graphs in (False, True))
    expected = figures(plain, 0, 3)
    fault(monkeypatch)
    torch.testing.assert_close(figures(faulty, 0, 3), expected, rtol=1e-3, atol=0)
    assert largest_difference(faulty.tensors(), plain.tensors()) < 1e-3
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "takes over" in line)
    assert cause in warning and not faulty.captured_steps.graphs


def test_a_step_that_overflows_is_not_the_one_that_is_checked(dataset):
    trainer = trainer_of(dataset, True, precision="float16")
    trainer.optimizer.loss_scale.factor.fill_(2.0**60)
    figures(trainer, 0, 2)  # the first has no gradient below its output layer, and does not overflow
    assert (trainer.optimizer.loss_scale.factor, trainer.checks.passed) == (2.0**59, {})
    trainer.optimizer.loss_scale.factor.fill_(16)
    figures(trainer, 2, 3)
    assert "step_graphs" in trainer.checks.passed


@pytest.mark.parametrize(
    ("repeated", "replayed", "is_kept"), [(1.3, 0.6, True), (1, 0.6, False), (2, 0, False)]
)
def test_a_graph_may_differ_as_plain_steps_do_but_must_update(
    dataset, monkeypatch, repeated, replayed, is_kept
):
    outcome_of, factors = captured_steps._Saved.outcome_of, iter([1, repeated, replayed])

    def noisy(self, step):
        outcome = outcome_of(self, step)
        return outcome | {"weights": outcome["weights"] * next(factors)}

    monkeypatch.setattr(captured_steps._Saved, "outcome_of", noisy)
    trainer = trainer_of(dataset, True)
    figures(trainer, 0, 2)
    assert bool(trainer.captured_steps.graphs) == is_kept


def test_an_evaluation_that_does_not_fit_beside_the_graph_displaces_it(dataset):
    roomy, tight = (trainer_of(dataset, True) for _ in range(2))

    def overflow(model, _):
        if not model.training and tight.captured_steps.graphs:
            raise torch.OutOfMemoryError

    tight.model.register_forward_pre_hook(overflow)
    assert torch.equal(figures(tight, 0, 2), figures(roomy, 0, 2))
    assert tight.held_out_loss() == roomy.held_out_loss()
    assert roomy.captured_steps.graphs and not tight.captured_steps.graphs
    assert torch.equal(figures(tight, 2, 4), figures(roomy, 2, 4))
    assert tight.captured_steps.graphs and largest_difference(tight.tensors(), roomy.tensors()) == 0
