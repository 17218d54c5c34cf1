"""float8 and the 8-bit optimizer, on a CPU, which rounds as a GPU does."""

from contextlib import closing

import pytest
import torch
from pydantic import ValidationError
from torch import nn

from egopipe import InputError, load_policy
from egopipe.commands.doctor.cases import Case, cases, generated_set
from egopipe.commands.doctor.comparing import compare
from egopipe.config.training import TrainSettings
from egopipe.models import low_precision
from egopipe.training.checkpoints import Checkpoints
from egopipe.training.fast_paths import Checks
from egopipe.training.first_use import check_compiled_update, check_float8
from egopipe.training.trainer import Trainer
from egopipe.training.world import World
from tests.support.models import random_observation
from tests.support.projects import Project
from tests.support.training import largest_difference, train

CPU = World(torch.device("cpu"))
FLOAT8, EIGHT_BITS = {"precision": "float8"}, {"optimizer": "adamw8bit", "precision": "bfloat16"}
needs_torchao = pytest.mark.long


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return generated_set(tmp_path_factory.mktemp("generated"))


def trainer_of(dataset, train, model="pi05", world=CPU, **model_settings):
    return Trainer(Case(model, "", train, model_settings).run(), [dataset], world)


def losses_of(trainer, start, stop):
    with closing(trainer.inputs(start, stop)) as inputs:
        return [trainer.step(step, batch)[0].item() for step, batch in enumerate(inputs, start)]


@pytest.mark.parametrize(
    ("train", "model", "settings", "said"),
    [
        (FLOAT8, "hpt", {}, "float8 has no effect"),
        (FLOAT8, "pi05", {"mode": "lora"}, "float8 has no effect"),
        (FLOAT8, "pi05", {}, r"float8 needs torchao.*egopipe\[torchao\]"),
        (EIGHT_BITS, "pi05", {}, r"adamw8bit needs torchao.*egopipe\[torchao\]"),
        (EIGHT_BITS | {"precision": "float16"}, "hpt", {}, "float16.*float32"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(dataset, monkeypatch, train, model, settings, said):
    monkeypatch.setattr(low_precision, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=said):
        trainer_of(dataset, train, model, **settings)


def test_eight_bit_states_are_not_sharded():
    with pytest.raises(ValidationError, match=r"adamw8bit.*ddp"):
        TrainSettings(optimizer="adamw8bit", strategy="fsdp")


@needs_torchao
@pytest.mark.parametrize("train", [FLOAT8, EIGHT_BITS])
def test_it_changes_the_numbers_but_learns_as_bfloat16_does(dataset, train):
    found, expected = (
        losses_of(trainer_of(dataset, each), 0, 20) for each in (train, {"precision": "bfloat16"})
    )
    assert found != expected and found[-1] < 0.9 * found[0]
    assert found == pytest.approx(expected, rel=0.02)


@needs_torchao
def test_a_checkpoint_resumes_exactly_whatever_was_evaluated(dataset, tmp_path):
    train = EIGHT_BITS | FLOAT8 | {"accumulate": 2}
    whole, first, second = (trainer_of(dataset, train) for _ in range(3))
    expected = losses_of(whole, 0, 4)
    losses_of(first, 0, 2)
    with first.optimizer.averaged_weights():
        name, average = next(
            (k, v) for k, v in first.optimizer.average.items() if k.endswith("mlp.up.weight")
        )
        assert torch.equal(first.model.get_parameter(name), average.bfloat16())
    checkpoints = Checkpoints(tmp_path, 1, CPU)
    checkpoints.save(2, first.tensors())
    second.restore(checkpoints, 2)
    assert losses_of(second, 2, 4) == expected[2:]
    assert largest_difference(second.tensors(), whole.tensors()) == 0
    assert second.tensors()[f"exp_avg_codes/{name}"].dtype == torch.uint8


def moved_by_tiny_steps(dataset, rank):
    trainer = trainer_of(dataset, EIGHT_BITS | {"lr": 1e-4, "final_lr_share": 1.0, "clip": None})
    trainer.world = World(CPU.device, rank, 1)
    weight = trainer.model.get_parameter("expert.blocks.0.mlp.up.weight")
    weight.data.fill_(1.5)
    for step in range(10):
        torch.manual_seed(rank)
        weight.grad = torch.ones_like(weight)
        trainer.optimizer.update(step)
    return weight.detach().float() - 1.5


@needs_torchao
def test_steps_far_below_bfloat16s_resolution_add_up_alike_on_every_rank(dataset):
    first, second = (moved_by_tiny_steps(dataset, rank) for rank in (0, 1))
    assert first.mean().item() == pytest.approx(-1e-3, rel=0.05)  # a value here moves in steps of 8e-3
    assert torch.equal(first, second)


@needs_torchao
@pytest.mark.parametrize("traced", [False, True])
def test_float8_adds_each_pass_to_the_sum_of_a_working_weight(traced):
    from egopipe.training.float8 import train_in_float8

    torch.manual_seed(0)
    plain, summing = nn.Linear(32, 48), nn.Linear(32, 48)
    summing.working, summing.summed_gradient = plain.weight.detach().requires_grad_(), torch.zeros(48, 32)
    train_in_float8([plain, summing], CPU.device)
    if traced:
        summing.compile(backend="aot_eager", fullgraph=True)
    for inputs, gradient in zip(torch.randn(2, 16, 32), torch.randn(2, 16, 48).bfloat16(), strict=True):
        for layer in plain, summing:
            layer(inputs.clone().requires_grad_()).backward(gradient)
    torch.testing.assert_close(summing.summed_gradient, plain.weight.grad, atol=0.1, rtol=0)  # of about 6
    assert summing.weight.grad is None and summing.working.grad is None


@needs_torchao
@pytest.mark.parametrize("is_sound", [True, False])
def test_the_checks_at_first_use_pass_only_sound_kernels(monkeypatch, is_sound):
    def miscompiled(function, **_):
        return lambda inputs, *others: function(inputs if is_sound else inputs.flip(0), *others)

    monkeypatch.setattr(torch, "compile", miscompiled)
    checks, layer = Checks(), nn.Linear(64, 128)
    assert check_float8(checks, layer, CPU.device, compiled=True) == is_sound
    assert check_compiled_update(checks, layer.weight.bfloat16(), TrainSettings()) == is_sound
    assert len(checks.failed) == (0 if is_sound else 2)


@needs_torchao
def test_float8_that_fails_its_check_gives_way_to_bfloat16(dataset, monkeypatch, capsys):
    from egopipe.training import float8

    monkeypatch.setattr(float8.Float8Linear, "forward", lambda *_: 1 / 0)
    trainer = trainer_of(dataset, FLOAT8)
    assert trainer.named_precision == "bfloat16" and "float8 could not run" in capsys.readouterr().err
    assert losses_of(trainer, 0, 2) == losses_of(trainer_of(dataset, {"precision": "bfloat16"}), 0, 2)


@needs_torchao
@pytest.mark.setting("runs.*.train.precision", "runs.*.train.optimizer")
def test_the_model_file_is_an_ordinary_one(tmp_path):
    project = Project.create(tmp_path / "project")
    ordinary, _ = train(project)
    stored, _ = train(project, "train.precision=float8", "train.optimizer=adamw8bit")
    for part in "state_dict", "ema":
        found, expected = (
            {k: (v.shape, v.dtype) for k, v in each[part].items()} for each in (stored, ordinary)
        )
        assert found == expected
    assert stored["provenance"]["precision"] == "float8"
    policy = load_policy(project.root / "results/pi05/model.ckpt", device="cpu")
    assert policy.infer(random_observation(policy.robot) | {"prompt": "x"})["actions"].std() > 0


@needs_torchao
def test_the_doctors_cases_stay_within_its_bounds(dataset):
    ordinary = cases(has_bfloat16=True, can_compile=True)
    added = [each for each in cases(True, True, has_torchao=True, has_float8=True) if each not in ordinary]
    assert len(added) == 2
    for case in added:
        found = compare(case, dataset, CPU.device)
        print(found.differences, found.self_checks)
        assert not found.faults()
