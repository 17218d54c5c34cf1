"""Under `relative`, training moves the hand in the state and leads it back in the chunk."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from egopipe.actions.norm_stats import NormStats, Summary
from egopipe.base.errors import InputError
from egopipe.config.augment import AugmentSettings
from egopipe.config.training import TrainSettings
from egopipe.models.compact.settings import CompactSettings
from egopipe.models.pi05.settings import Pi05Settings
from egopipe.training.feed import Feed
from egopipe.training.hands import with_nudges
from egopipe.training.world import World
from tests.support.held_out import split_set
from tests.support.poses import somewhere
from tests.support.stores import random_episodes

FRAMES, HORIZON, SPEED = 60, 40, 0.01  # metres a frame
CAMERA = somewhere(3)
MOVES = {"convention": "camera_frame", "relative": True, "horizon": HORIZON}


def circling(folder, by_steps, spread=0.1, state=lambda rows: rows):
    """Return a dataset whose hand circles one metre in front of the camera."""
    angles = np.arange(FRAMES + 1) * SPEED / 0.1
    seen = np.column_stack([0.1 * np.cos(angles), 0.1 * np.sin(angles), np.ones((FRAMES + 1, 2))])
    places = (seen @ CAMERA.T)[:, :3]
    rows = np.float32(np.hstack([places, np.tile([1, 0, 0, 0, 1], (FRAMES + 1, 1))]))
    steps = np.float32(np.hstack([np.diff(places, axis=0) / 0.01, rows[1:, -1:]]))
    episodes = random_episodes((FRAMES, FRAMES), frame_shape=(16, 16))
    for each in episodes:
        each.state, each.action = np.float32(state(rows[:-1].copy())), steps if by_steps else rows[1:]
    settings = MOVES | {"extrinsics": {"right": CAMERA.tolist()}} | ({"step_size": 0.01} if by_steps else {})
    dataset = split_set(folder, episodes, ["1"], **settings)
    width = dataset.robot.space.model_action_dim
    stats = NormStats(
        Summary(np.array([0, 0, 1, 1.0]), np.array([0.1, 0.1, spread, 0.1])),
        Summary(np.zeros(width), np.full(width, 0.02 if by_steps else 0.05)),
    )
    return replace(dataset, robot=replace(dataset.robot, stats=stats, normalization="zscore"))


def nudged(dataset, model=None, **augment):
    (dataset,) = with_nudges([dataset], AugmentSettings(**augment), (model or CompactSettings()).capabilities)
    return dataset


def feed_of(dataset, rank=0, ranks=1):
    model = CompactSettings().build([dataset.robot.embodiment], {"tasks.json": b'["uncap the pen"]'})
    return Feed([dataset], model, TrainSettings(batch_size=400), World(torch.device("cpu"), rank, ranks))


def samples(dataset, step=0, rank=0, ranks=1):
    """Return a step's hand positions as the camera sees them, and its chunks."""
    (((batch,),),) = feed_of(dataset, rank, ranks).training(step, step + 1)
    usual = dataset.robot.normalizer.guarded().state
    seen = (batch.observation.state.numpy() * usual.std + usual.mean)[:, :3]
    return seen, dataset.robot.normalizer.unnormalize_actions(batch.actions.numpy())


@pytest.mark.setting("runs.*.augment.nudge")
@pytest.mark.parametrize("by_steps", [False, True])
def test_a_nudged_hand_is_led_back_to_the_recorded_path_at_a_gentle_speed(tmp_path, by_steps):
    dataset = circling(tmp_path, by_steps)
    (true, recorded), (seen, chunks) = samples(nudged(dataset, nudge=0)), samples(nudged(dataset))
    np.testing.assert_allclose((seen - true).std(axis=0), [0.01, 0.01, 0.02], rtol=0.1)
    np.testing.assert_array_equal(chunks[..., 3:], recorded[..., 3:])

    def path(start, moves):
        return start[:, None] + (moves[..., :3].cumsum(axis=1) if by_steps else moves[..., :3])

    # A nudge of 2 cm starts back at a fifth of 1 cm a frame, so it fades by a tenth in each frame.
    fading = np.exp(-0.1 * (np.arange(HORIZON) + by_steps))[:, None]
    np.testing.assert_allclose(
        path(seen, chunks) - path(true, recorded), (seen - true)[:, None] * fading, atol=3e-4
    )


def test_nudges_depend_on_the_step_and_not_on_the_ranks(tmp_path):
    dataset = circling(tmp_path, True)
    first, second = (samples(nudged(dataset), step)[0] - samples(dataset, step)[0] for step in (0, 1))
    assert abs(np.corrcoef(first[:, 2], second[:, 2])[0, 1]) < 0.2
    halves = [samples(nudged(dataset), 1, rank, 2)[0] for rank in (0, 1)]
    np.testing.assert_array_equal(np.vstack(halves), samples(nudged(dataset), 1)[0])


@pytest.mark.parametrize("spread", [0.004, 0.0004])  # the second is so small that normalizing widens it
def test_a_flat_task_is_hardly_nudged_out_of_its_plane(tmp_path, spread):
    dataset = circling(tmp_path, True, spread=spread)
    assert samples(nudged(dataset))[0][:, 2].std() == pytest.approx(spread / 2, rel=0.1)


def test_the_way_back_is_no_larger_than_the_hands_own_moves(tmp_path):
    dataset = circling(tmp_path, True)
    slow = Summary(np.zeros(4), np.array([0.01, 0.01, 5e-4, 0.01]))
    dataset = replace(dataset, robot=replace(dataset.robot, stats=replace(dataset.robot.stats, actions=slow)))
    assert samples(nudged(dataset))[1][:, 0, 2].std() == pytest.approx(5e-4, rel=0.1)


def test_a_robot_whose_first_target_is_nearly_its_pose_is_nudged_in_full(tmp_path):
    dataset = circling(tmp_path, False)
    spreads = (4e-4 + 0.005 * np.arange(HORIZON))[:, None] * np.ones(7)
    stats = replace(dataset.robot.stats, actions=Summary(np.zeros_like(spreads), spreads))
    dataset = replace(dataset, robot=replace(dataset.robot, stats=stats))
    assert samples(nudged(dataset))[0][:, 2].std() == pytest.approx(0.02, rel=0.1)


def test_all_frames_of_a_history_get_one_nudge_and_earlier_actions_none(tmp_path):
    dataset = circling(tmp_path, True)
    dataset = nudged(replace(dataset, robot=replace(dataset.robot, history=(-1, 0)), past_actions=1))
    (batch,) = dataset.training_loader(["0"], batch_size=5, steps=1, threads=1)
    drawn = dataset.nudges.draw(0, 5)
    moved = 0.1 * (dataset.model_state(batch, drawn) - dataset.model_state(batch))
    np.testing.assert_allclose(moved[..., :3], drawn[:, None].repeat(2, axis=1), atol=1e-5)
    added = 0.02 * (dataset.targets(batch, drawn)[0] - dataset.targets(batch)[0])
    assert not added[:, 0].any()
    np.testing.assert_allclose(added.sum(axis=1)[:, :3], -drawn, rtol=0.03)


def test_nothing_is_nudged_that_is_held_out_or_hidden_or_not_augmented(tmp_path):
    dataset = circling(tmp_path, True)
    for plain, held in zip(feed_of(dataset).held_out(), feed_of(nudged(dataset)).held_out(), strict=True):
        assert plain.actions.equal(held.actions) and plain.observation.state.equal(held.observation.state)
    hidden = replace(dataset, robot=replace(dataset.robot, hides_state=True))
    for each in nudged(hidden), nudged(dataset, enabled=False):
        np.testing.assert_array_equal(samples(each)[1], samples(dataset)[1])


@pytest.mark.parametrize(
    "state",
    [lambda rows: rows[:, ::-1], lambda rows: 1000 * rows, lambda rows: -rows],
    ids=["other columns", "millimetres", "other axes"],
)
def test_a_state_that_is_not_the_hands_position_is_refused_unless_it_is_hidden(tmp_path, state):
    dataset = circling(tmp_path, True, state=state)
    with pytest.raises(InputError, match=r"x, y and z, in metres.*datasets\.arm\.state.*hidden"):
        nudged(dataset)
    assert nudged(replace(dataset, robot=replace(dataset.robot, hides_state=True))).nudges is None


def test_each_arm_that_moves_must_have_its_position_in_the_state(tmp_path):
    def two_arms(name, second_state, second_action):
        angles = np.arange(FRAMES + 1) / 10
        rows = np.column_stack([0.1 * np.cos(angles), 0.1 * np.sin(angles), np.ones((FRAMES + 1, 2))])
        steps = np.diff(rows, axis=0) / 0.01
        episodes = random_episodes((FRAMES, FRAMES), frame_shape=(16, 16))
        for each in episodes:
            each.state = np.float32(np.hstack([rows, second_state * rows])[:-1])
            each.action = np.float32(np.hstack([steps, second_action * steps]))
        extrinsics = dict.fromkeys(("left", "right"), CAMERA.tolist())
        return split_set(tmp_path / name, episodes, ["1"], **MOVES, step_size=0.01, extrinsics=extrinsics)

    nudged(two_arms("both", 1, 1))
    nudged(two_arms("parked", 0, 0.01))  # its commands are too weak to move it
    with pytest.raises(InputError, match="x, y and z, in metres"):
        nudged(two_arms("missing", 0, 1))


def test_a_model_that_ignores_the_state_gets_no_nudges(tmp_path):
    dataset = circling(tmp_path, True)
    assert nudged(dataset, Pi05Settings()).nudges
    assert nudged(dataset, Pi05Settings(state_in_prompt=False)).nudges is None
