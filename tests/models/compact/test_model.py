"""`compact` with any cameras, states, tasks and history."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from egopipe import InputError, load_policy
from egopipe.config.runs import RunConfig
from egopipe.models.compact.objective import Objective
from egopipe.models.compact.settings import CompactSettings
from egopipe.models.compact.vision import KeypointEncoder
from egopipe.models.interface import Example, Observation
from egopipe.policy.model_file import read_model_file
from egopipe.training.initial_model import fetch_assets, randomize_zero_layers
from tests.support.models import make_robot, random_noise, random_observation, write_model

PLAIN = {"actions": {"horizon": 4}, "action_dim": 2}


def policy_of(tmp_path, robot, **settings):
    assets = CompactSettings().pretrained_parts().fetch_assets(robot.tasks)
    return load_policy(
        write_model(tmp_path / "model.ckpt", [robot], name="compact", assets=assets, **settings)
    )


def example_for(model, robot, cameras):
    own, side = robot.embodiment, model.image_size
    state = torch.randn(3, own.state_dim)
    context = model.host_context(robot.name, robot.tasks[:1] * 3, state.numpy(), {})
    observation = Observation(
        robot.name, {name: torch.rand(3, 3, side, side) for name in cameras}, state, context
    )
    actions = torch.randn(3, own.horizon, own.action_dim)
    draws = model.draw(robot.name, 3, torch.Generator().manual_seed(0))
    return Example(observation, actions, torch.zeros(3, own.horizon, dtype=torch.bool), draws)


def test_keypoints_follow_what_moves_in_the_frame():
    torch.manual_seed(0)
    encoder, images = KeypointEncoder(CompactSettings(steering=False), 1).eval(), torch.zeros(2, 3, 96, 96)
    images[0, :, 32:48, 32:48] = images[1, :, 32:48, 48:64] = 1
    with torch.no_grad():
        encoder.scores.weight.fill_(100)  # each keypoint then lies on the one strongest place
        before, after = encoder(images, None).view(2, -1, 2)
    # Sixteen pixels are two of the eleven gaps between places, which span 5.
    torch.testing.assert_close(
        after - before, torch.tensor([0, 2 * 5 / 11]).expand_as(before), atol=1e-3, rtol=0
    )


def test_every_weight_gets_a_gradient_with_several_robots_and_a_missing_camera():
    robots = [
        make_robot(),
        make_robot("blind", state_dim=3, cameras={}, **PLAIN),
        make_robot("stateless", state_dim=0, cameras={"top": (8, 8)}, **PLAIN),
    ]
    settings = CompactSettings(image_size=32)
    model = settings.build(
        [robot.embodiment for robot in robots], settings.pretrained_parts().fetch_assets(robots[0].tasks)
    )
    losses, _ = model([example_for(model, robot, list(robot.cameras)[:2]) for robot in robots])
    assert [each.shape for each in losses] == [(3,)] * 3
    torch.cat(losses).sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("horizon", [4, 50], ids=["a narrow chunk", "a chunk that is wider than the MLP"])
def test_it_learns_to_sample_a_chunk(horizon):
    torch.manual_seed(0)
    robot, settings = (
        make_robot(actions={"horizon": horizon}, cameras={}),
        CompactSettings(width=128, depth=1, dropout=0),
    )
    model = settings.build([robot.embodiment], settings.pretrained_parts().fetch_assets(robot.tasks))
    example, optimizer = example_for(model, robot, []), torch.optim.Adam(model.parameters(), 4e-3, fused=True)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 4e-3 * min(1, 2 - step / 100)
        example.draws.update(model.draw(robot.name, 3, torch.Generator().manual_seed(step)))
        optimizer.zero_grad()
        model([example])[0][0].mean().backward()
        optimizer.step()
    sampled = model.sample_actions(example.observation, torch.randn_like(example.actions))
    assert (sampled - example.actions).square().mean() < 0.2  # noise is off by 2, and their mean by 0.67


def test_it_knows_its_tasks_by_their_words(tmp_path):
    robot = make_robot(tasks=["pull", "push"])
    policy, observation = policy_of(tmp_path, robot), random_observation(robot)
    pull, push = (
        policy.infer(observation | {"prompt": task}, random_noise(policy.noise_shape))["actions"]
        for task in robot.tasks
    )
    assert not np.allclose(pull, push)
    with pytest.raises(InputError, match="Did you mean 'push'"):
        policy.infer(observation | {"prompt": "push it"})


def test_an_absent_camera_acts_the_same_alone_and_beside_one_that_is_there(tmp_path):
    policy, whole = policy_of(tmp_path, make_robot()), random_observation(make_robot())
    lacking = whole | {"images": {"cam_high": whole["images"]["cam_high"]}}
    noise = random_noise(policy.noise_shape)
    together = policy.infer_batch([lacking, whole], [noise, noise])
    np.testing.assert_allclose(together[0], policy.infer(lacking, noise)["actions"], atol=1e-4)
    assert not np.allclose(together[0], together[1], atol=1e-3)


@pytest.mark.setting("runs.*.model.frames")
def test_with_a_history_it_reads_earlier_states_and_frames(tmp_path):
    robot = make_robot(history=CompactSettings(frames=2).window(1).history)
    policy, (now, earlier) = (
        policy_of(tmp_path, robot, frames=2),
        (random_observation(robot, n) for n in (0, 1)),
    )
    same, *others = (
        policy.infer(policy.with_past([now | change, now]), random_noise(policy.noise_shape))["actions"]
        for change in ({}, {"state": earlier["state"]}, {"images": earlier["images"]})
    )
    assert policy.history == (-1, 0)
    assert not any(np.allclose(same, other) for other in others)


@pytest.mark.setting("runs.*.model.temperature")
def test_the_temperature_scales_the_noise(tmp_path):
    observation, noise = random_observation(make_robot()), random_noise((6, 14))
    np.testing.assert_array_equal(
        policy_of(tmp_path, make_robot(), temperature=0.25).infer(observation, noise)["actions"],
        policy_of(tmp_path, make_robot(), temperature=1).infer(observation, noise / 4)["actions"],
    )


@pytest.mark.setting(
    "runs.*.model.channels",
    "runs.*.model.keypoints",
    "runs.*.model.width",
    "runs.*.model.depth",
    "runs.*.model.vision_depth",
)
def test_the_sizes_shape_the_networks():
    settings = CompactSettings(channels=6, keypoints=5, width=12, depth=2, vision_depth=3)
    model = settings.build([make_robot().embodiment], settings.pretrained_parts().fetch_assets([""]))
    assert model.ends[0].encoders[0].scores.weight.shape == (5, 6, 1, 1)
    assert model.ends[0].observation_in.weight.shape == (12, 14 + 3 * (2 * 5 + 6))
    assert len(model.ends[0].encoders[0].deeper) == 2
    assert len(model.blocks) == 2


def test_bfloat16_stays_near_float32(tmp_path):
    robot = make_robot()
    model = policy_of(tmp_path, robot, image_size=32)._model
    example = example_for(model, robot, robot.cameras)
    with torch.autocast("cpu", torch.bfloat16):
        (losses,), _ = model([example])
    torch.testing.assert_close(losses, model([example])[0][0], rtol=0.05, atol=0)


def test_a_task_keeps_its_vector_when_a_run_starts_from_another():
    settings, robot = CompactSettings(width=2), make_robot()
    model = settings.build(
        [robot.embodiment], settings.pretrained_parts().fetch_assets(["open", "pull", "turn"])
    )
    tables = ["task_table", "ends.0.encoders.0.task_table", "trunk.0.task_table"]
    earlier = dict.fromkeys(tables, torch.tensor([[1.0, 2], [3, 6]]))
    adapted = model.remap_state_dict(earlier, settings.pretrained_parts().fetch_assets(["pull", "push"]))
    assert model.state_dict().keys() >= set(tables)
    assert [adapted[name].tolist() for name in tables] == [[[2, 4], [1, 2], [2, 4]]] * 3


def test_an_episode_without_a_task_is_one_more_task():
    episodes = [SimpleNamespace(tasks=tasks) for tasks in (["push"], [], ["pull"])]
    run = RunConfig(datasets="arm", model={"name": "compact"})
    assets = fetch_assets(run, [SimpleNamespace(store=SimpleNamespace(episodes=episodes))])
    model = run.model.build([make_robot().embodiment], assets)
    assert model.host_context("arm", ["push", "", "pull"], None, {})["task"].tolist() == [2, 0, 1]


def test_the_numerics_check_reaches_behind_the_layers_that_start_at_zero():
    settings, robot = CompactSettings(image_size=32), replace(make_robot(), hides_state=True)
    model = settings.build([robot.embodiment], settings.pretrained_parts().fetch_assets(robot.tasks))
    randomize_zero_layers(model)
    model([example_for(model, robot, robot.cameras)])[0][0].sum().backward()
    assert [name for name, weight in model.named_parameters() if not weight.grad.any()] == []


@pytest.mark.setting("runs.*.model.shift")
def test_a_shift_shows_other_pixels_and_leaves_the_keypoints_in_place():
    torch.manual_seed(0)
    encoder, images, seen = (
        KeypointEncoder(CompactSettings(steering=False), 1).eval(),
        torch.zeros(1, 3, 96, 96),
        [],
    )
    images[0, :, 32:48, 32:48] = torch.rand(3, 16, 16)
    encoder.patches.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        encoder.scores.weight.fill_(100)
        moved, still = encoder(images, None, torch.tensor([8, -16])), encoder(images, None)
    torch.testing.assert_close(seen[0], images.roll((-8, 16), dims=(2, 3)))
    torch.testing.assert_close(moved, still, atol=1e-3, rtol=0)

    settings, robot = CompactSettings(shift=2), make_robot()
    model = settings.build([robot.embodiment], settings.pretrained_parts().fetch_assets([""]))
    assert model.draw(robot.name, 100, torch.Generator())["shift"].unique().tolist() == [-2, -1, 0, 1, 2]


@pytest.mark.setting("runs.*.model.dropout")
def test_dropout_acts_in_training_only():
    def repeats(settings, training):
        robot = make_robot(cameras={}, **PLAIN)
        model = settings.build(
            [robot.embodiment], settings.pretrained_parts().fetch_assets(robot.tasks)
        ).train(training)
        randomize_zero_layers(model)
        example = example_for(model, robot, [])
        return torch.equal(model([example])[0][0], model([example])[0][0])

    settings = CompactSettings(dropout=0.5)
    assert not repeats(settings, training=True)
    assert repeats(settings, training=False)
    assert repeats(settings.without_dropout(), training=True)


@pytest.mark.setting("runs.*.model.input_noise")
def test_input_noise_moves_the_state_and_the_keypoints_in_training_only():
    settings = CompactSettings(input_noise=0.3, image_size=32, keypoints=176, shift=0)
    robot, seen = make_robot(cameras={"top": (8, 8)}, state_dim=400, **PLAIN), []
    model = settings.build([robot.embodiment], settings.pretrained_parts().fetch_assets(robot.tasks))
    model.ends[0].observation_in.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    example = example_for(model, robot, robot.cameras)
    model.eval()([example])
    model.train()([example])
    example.draws["input_noise"].zero_()
    model([example])
    assert torch.equal(seen[0][:, :400], example.observation.state)
    for moved in (seen[1] - seen[2]).split(400, dim=1):
        assert moved.std().item() == pytest.approx(0.3, rel=0.1)


@pytest.mark.setting("runs.*.model.loss")
@pytest.mark.parametrize("loss", ["absolute", "squared"])
@pytest.mark.parametrize(("masks", "hides_state"), [(False, True), (True, True), (True, False)])
def test_the_loss_is_the_error_of_the_steps_that_are_not_masked(masks, hides_state, loss):
    settings = CompactSettings(mask_padded_steps=masks, loss=loss)
    robot = replace(make_robot(cameras={}, **PLAIN), hides_state=hides_state)
    model = settings.build([robot.embodiment], settings.pretrained_parts().fetch_assets(robot.tasks))
    for name, weight in model.named_parameters():
        if name.endswith("_out.bias"):
            torch.nn.init.zeros_(weight)  # so that it predicts zeros
    example = example_for(model, robot, [])
    example.action_is_pad[:, 3:] = True
    if loss == "squared":  # of the velocity
        errors = (example.draws["noise"] - example.actions[:, None]).square()
    else:  # of the chunk, which weighs more as the noise falls
        errors = example.actions[:, None].abs() / example.draws["time"].clamp(min=0.2)[:, :, None, None]
    steps = 3 if masks else 4
    by_step = errors.mean(dim=(1, 3)).numpy()[:, :steps]
    expected = by_step.mean(axis=1)
    if loss == "absolute" and hides_state:
        courses = np.stack([example.actions[:, : n + 1].mean(dim=1) for n in range(steps)], axis=1)
        expected = np.average(by_step, axis=1, weights=[9, 7.2304, 5.8522, 4.7789][:steps])
        expected += 1.5 * np.abs(courses).mean(axis=(1, 2))
    np.testing.assert_allclose(model([example])[0][0].detach(), expected, rtol=1e-4)


def test_the_first_steps_are_counted_from_the_end_of_those_that_are_held():
    errors, held = torch.rand(1, 6, 2), torch.arange(6)[None] < 2
    losses = Objective(first_step_bonus=8, course_weight=0).chunk_losses
    torch.testing.assert_close(losses(errors, 0, held), losses(errors[:, 2:], 0, None))


@pytest.mark.setting("runs.*.model.steering")
def test_the_task_steers_the_keypoints_to_its_own_object():
    torch.manual_seed(0)
    encoder = KeypointEncoder(CompactSettings(channels=12, keypoints=1), tasks=2)
    optimizer, rows = torch.optim.Adam(encoder.parameters(), 2e-2), torch.arange(16)
    for _ in range(120):
        # A red and a green square lie in random cells of a 4 x 4 grid. Task 0 wants red, and task 1 green.
        cells, task, images = torch.randint(4, (16, 2, 2)), rows % 2, torch.zeros(16, 3, 4, 4)
        for colour in (0, 1):
            images[rows, colour, cells[:, colour, 0], cells[:, colour, 1]] = 1
        found = encoder(images.repeat_interleave(8, 2).repeat_interleave(8, 3), task)[:, :2]
        error = (found - torch.linspace(-2.5, 2.5, 4)[cells[rows, task]]).abs().mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
    assert error < 0.3  # without the task, no guess is nearer than about 1


@pytest.mark.parametrize(
    ("given", "stored", "side"), [(None, (48, 64), 64), (None, (480, 640), 128), (96, (48, 64), 96)]
)
def test_frames_keep_their_stored_size_up_to_128(given, stored, side):
    robot = make_robot(cameras={"top": stored})
    assert CompactSettings(image_size=given).side_for([robot.embodiment]) == side


def test_a_file_without_the_newer_keys_has_the_network_of_its_time(tmp_path):
    robot, old = make_robot(**PLAIN), {"vision_depth": 1, "steering": False, "loss": "squared"}
    observation, noise = random_observation(robot), random_noise((4, 2))
    expected = policy_of(tmp_path, robot, **old).infer(observation, noise)["actions"]
    stored = torch.load(tmp_path / "model.ckpt", weights_only=True)
    for key in (*old, "text_encoder"):
        del stored["settings"]["model"][key]
    del stored["settings"]["train"]["state"], stored["robots"][0]["hides_state"]
    torch.save(stored, tmp_path / "old.ckpt")

    np.testing.assert_array_equal(
        load_policy(tmp_path / "old.ckpt").infer(observation, noise)["actions"], expected
    )
    assert read_model_file(tmp_path / "old.ckpt").settings.train.state == "shown"
