"""The step, beside the same step written plainly."""

import copy
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from egopipe.config.models import model_class
from egopipe.training.feed import batch_sizes
from tests.support.coded import coded_state
from tests.support.lerobot import write_lerobot
from tests.support.models import make_robot
from tests.support.projects import LENGTHS
from tests.support.training import largest_difference, make_trainer


@pytest.mark.setting(
    "runs.*.train.steps",
    "runs.*.train.lr",
    "runs.*.train.final_lr_share",
    "runs.*.train.warmup_steps",
    "runs.*.train.betas",
    "runs.*.train.weight_decay",
    "runs.*.train.clip",
)
def test_steps_equal_a_plain_adamw_loop(project):
    settings = ("train.steps=6", "train.warmup_steps=2", "train.weight_decay=0.1", "train.ema=0.3")
    settings += ("train.lr=1e-3", "train.final_lr_share=0.2", "train.betas=[0.8, 0.9]", "train.clip=0.5")
    trainer = make_trainer(project, "augment.enabled=false", *settings)
    plain = copy.deepcopy(trainer.model)
    adamw = torch.optim.AdamW(plain.parameters(), 1e-3, (0.8, 0.9), weight_decay=0.1, foreach=False)
    rates = [1 / 3, 2 / 3, *(0.6 + 0.4 * math.cos(math.pi * step / 4) for step in range(4))]
    average = {name: weight.detach().clone() for name, weight in plain.named_parameters()}

    for step, passes in enumerate(trainer.inputs(0, 6)):
        adamw.param_groups[0]["lr"] = 1e-3 * rates[step]
        (losses,), _ = plain([passes[0][0].example(plain.image_size)])
        adamw.zero_grad()
        losses.mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adamw.step()
        decay = [0.1, 2 / 11, 0.25, 0.3, 0.3, 0.3][step]
        for name, weight in plain.named_parameters():
            average[name] = decay * average[name] + (1 - decay) * weight.detach()

        assert norm > 0.5
        assert trainer.step(step, passes).tolist() == pytest.approx(
            [losses.mean().item(), norm.item()], rel=1e-4
        )
    # Adam magnifies the rounding of gradients that are nearly zero; a wrong rate or decay is off by 1e-3.
    assert largest_difference(trainer.model.state_dict(), plain.state_dict()) < 5e-5
    assert largest_difference(trainer.optimizer.average, average) < 5e-5


@pytest.mark.setting("runs.*.normalization")
def test_a_sample_is_the_recorded_chunk_normalized_from_training_episodes_only(project):
    trainer = make_trainer(project, "normalization=minmax")
    rows = np.concatenate([coded_state(episode, range(LENGTHS[episode])) for episode in (0, 2, 3)])
    low, span = rows.min(axis=0), np.ptp(rows, axis=0)

    def episodes_in(part):
        states = (part.observation.state.numpy() + 1) / 2 * span + low
        for (episode, frame, _), actions in zip(states.round().astype(int), part.actions, strict=True):
            frames = np.minimum(frame + np.arange(4), LENGTHS[episode] - 1)
            np.testing.assert_allclose(
                actions, 2 * (coded_state(episode, frames) - low) / span - 1, atol=1e-4
            )
            yield episode

    assert Counter(e for passes in trainer.inputs(0, 6) for e in episodes_in(passes[0][0])).keys() == {
        0,
        2,
        3,
    }
    assert {episode for part in trainer.feed.held_out() for episode in episodes_in(part)} == {1}


def gradients(trainer):
    (passes,) = trainer.inputs(2, 3)
    loss = trainer.backward(2, passes)
    return loss, {name: weight.grad for name, weight in trainer.model.named_parameters()}, len(passes)


@pytest.mark.setting("runs.*.train.accumulate")
@pytest.mark.parametrize("run", ["pi05", "hpt"])
def test_accumulated_passes_equal_one_large_pass(project, run):
    loss, whole, _ = gradients(make_trainer(project, "train.batch_size=7", run=run))
    summed, parts, passes = gradients(
        make_trainer(project, "train.batch_size=7", "train.accumulate=3", run=run)
    )
    assert passes == 3
    torch.testing.assert_close(summed, loss)
    torch.testing.assert_close(parts, whole, rtol=1e-3, atol=1e-5)


@pytest.mark.setting("runs.*.datasets", "runs.*.train.batch_size")
def test_datasets_share_the_batch_and_the_loss_by_weight(project, tmp_path):
    project.edit(
        "datasets.other", {"source": str(write_lerobot(tmp_path / "other", (5, 5), cameras=("top",)))}
    )
    settings = ("datasets={coded: 7, other: 3}", "train.batch_size=8", "augment.enabled=false")
    trainer = make_trainer(project, *settings, run="hpt")
    (passes,) = trainer.inputs(0, 1)
    (coded, other), _ = trainer.model([part.example(trainer.model.image_size) for part in passes[0]])

    assert (len(coded), len(other)) == (6, 2)
    torch.testing.assert_close(trainer.backward(0, passes), 0.7 * coded.mean() + 0.3 * other.mean())


def test_every_dataset_gets_a_sample():
    assert batch_sizes([0.98, 0.01, 0.01], 8) == [6, 1, 1]


def test_the_held_out_loss_depends_on_the_weights_alone(project):
    trainer, other = (
        make_trainer(project),
        make_trainer(project, "train.seed=5", "train.batch_size=3", "train.ema=null"),
    )
    for step, passes in enumerate(trainer.inputs(0, 2)):
        trainer.step(step, passes)
    trained = copy.deepcopy(trainer.model.state_dict())
    assert other.held_out_loss() != pytest.approx(trainer.held_out_loss(), rel=1e-4)

    other.model.load_state_dict(trainer.optimizer.average)
    assert other.held_out_loss() == pytest.approx(trainer.held_out_loss(), rel=1e-5)
    assert largest_difference(trainer.model.state_dict(), trained) == 0


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.__name__.partition(".")[0]] += 1
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("run", ["pi05", "hpt"])
def test_a_step_reads_no_value_and_passes_over_the_gradients_once(project, run):
    trainer = make_trainer(project, run=run)
    (passes,) = trainer.inputs(0, 1)
    with Operators() as operators:
        trainer.step(0, passes)
    assert not {"_local_scalar_dense", "nonzero"} & operators.counts.keys()
    assert operators.counts["_foreach_norm"] == operators.counts["_fused_adamw_"] == 1


@pytest.mark.setting("runs.*.model.time_alpha")
@pytest.mark.parametrize("name", ["pi05", "hpt", "compact"])
def test_noise_levels_have_the_mean_of_their_beta_distribution(name):
    robot, own = make_robot(), {} if name == "compact" else {"size": "tiny"}
    settings = model_class(name)(time_alpha=4, **own)
    model = settings.build([robot.embodiment], settings.pretrained_parts().fetch_assets(robot.tasks))
    times = model.draw(robot.name, 2000, torch.Generator().manual_seed(0))["time"]
    assert times.mean().item() == pytest.approx(4 / 5, abs=0.01)


@pytest.mark.setting("runs.*.model.noise_draws")
@pytest.mark.parametrize("name", ["pi05", "hpt", "compact"])
def test_several_draws_give_the_mean_of_their_separate_losses(project, name):
    project.edit("runs.hpt.model", {"name": name} | ({} if name == "compact" else {"size": "tiny"}))
    trainer = make_trainer(project, "model.noise_draws=3", run="hpt")
    (_, micro_batches) = trainer.inputs(0, 2)
    trainer.step(0, micro_batches)  # so that no layer is still at zero
    example, model = micro_batches[0][0].example(trainer.model.image_size), trainer.model.eval()
    one_by_one = [{key: example.draws[key][:, draw] for key in ("noise", "time")} for draw in range(3)]
    separately = [model([replace(example, draws=draws)])[0][0] for draws in one_by_one]
    assert not torch.allclose(separately[0], separately[1])
    torch.testing.assert_close(model([example])[0][0], sum(separately) / 3)
