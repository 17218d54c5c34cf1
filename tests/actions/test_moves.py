"""`relative`: hands' moves along the camera's axes, and people's moves as a robot's."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.linalg import inv
from pydantic import ValidationError
from scipy.spatial.transform import Rotation

from egopipe.actions import ActionSpace
from egopipe.actions.body import Body, Recorded
from egopipe.actions.grasps import intended_opening
from egopipe.actions.norm_stats import NormStats, Summary
from egopipe.actions.retargeting import retargeting, with_intent
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.datasets import DatasetConfig
from egopipe.training.datasets import Pupil
from egopipe.training.people import describe
from tests.support.held_out import split_set
from tests.support.poses import matrices, path, poses_in, rows_of, somewhere, written
from tests.support.stores import random_episodes

CAMERA = somewhere(3)
ROBOT = {
    "convention": "camera_frame",
    "relative": True,
    "horizon": 8,
    "extrinsics": {"right": CAMERA.tolist()},
}
PERSON = {"convention": "egocentric", "relative": True, "horizon": 8}
FPS, LAG, GRIPPER_LAG = 20, 2, 5


def space_of(state_dim, action_dim, settings, **more):
    return ActionSpace(ActionSettings(**settings | more), state_dim, action_dim)


def moves_seen(start, later):
    """Return the displacements and rotations from one pose to later ones, along the camera's axes."""
    start, later = inv(CAMERA) @ start, inv(CAMERA) @ later
    turns = Rotation.from_matrix(later[:, :3, :3] @ start[:3, :3].T)
    return np.hstack([later[:, :3, 3] - start[:3, 3], turns.as_euler("ZYX")])


@pytest.mark.setting("datasets.*.actions.relative")
def test_a_hand_and_a_gripper_with_other_axes_make_the_same_moves():
    poses, world = path(0, 8), somewhere(1)
    hand = poses @ matrices(np.zeros(3), Rotation.random(random_state=2))
    ours, theirs = rows_of([poses], "quaternion"), rows_of([world @ hand], "quaternion")
    head = written((world @ CAMERA)[None], "quaternion")
    for space, state, rows in (
        (space_of(8, 8, ROBOT), ours[:1], ours),
        (space_of(15, 8, PERSON), np.hstack([head, theirs[:1]]), theirs),
    ):
        chunk = space.encode_actions(state, rows[None])
        np.testing.assert_allclose(chunk[0, :, :6], moves_seen(poses[0], poses), atol=1e-5)
        np.testing.assert_allclose(
            poses_in(space.decode_actions(state, chunk)[0], 1), poses_in(rows, 1), atol=1e-5
        )
        place = (inv(CAMERA) @ poses[0])[:3, 3]
        np.testing.assert_allclose(space.encode_state(state)[0], [*place, state[0, -1]], atol=1e-5)


@pytest.mark.setting("datasets.*.actions.step_size")
@pytest.mark.parametrize("step_size", [0.01, [0.01, 0.5]])
def test_displacement_commands_are_seen_as_steps_that_add_up_to_the_same_moves(step_size):
    poses, turns = path(0, 9), np.ndim(step_size)
    spins = Rotation.from_matrix(poses[1:, :3, :3] @ inv(poses[:-1, :3, :3])).as_rotvec() / 0.5
    grip = np.linspace(-1, 1, 8)[:, None]
    commands = np.hstack([np.diff(poses[:, :3, 3], axis=0) / 0.01, spins[:, : 3 * turns], grip])
    space = space_of(5, commands.shape[1], ROBOT, step_size=step_size, gripper_range=(1, -1))
    state = np.zeros((1, 5))
    chunk = space.encode_actions(state, commands[None])
    steps = np.vstack([moves_seen(poses[n], poses[n + 1 : n + 2]) for n in range(8)])
    for found, moves in (
        (chunk[0], steps),
        (space.encode_path(state[0], commands), moves_seen(poses[0], poses[1:])),
    ):
        np.testing.assert_allclose(found, np.hstack([moves[:, : 3 + 3 * turns], (1 - grip) / 2]), atol=1e-5)
    np.testing.assert_allclose(space.decode_actions(state, chunk)[0], commands, atol=1e-4)


def test_the_state_of_a_robot_that_takes_displacements_is_its_hands_places_and_grippers():
    cameras = {"left": somewhere(5), "right": CAMERA}
    extrinsics = {side: each.tolist() for side, each in cameras.items()}
    state = np.random.default_rng(0).normal(size=(1, 16))
    expected = [
        [*(inv(camera) @ [*own[:3], 1])[:3], own[-1]]
        for camera, own in zip(cameras.values(), state.reshape(2, 8), strict=True)
    ]
    space = space_of(16, 8, ROBOT, step_size=0.01, extrinsics=extrinsics)
    np.testing.assert_allclose(space.encode_state(state).reshape(2, 4), expected, atol=1e-5)
    for width in (0, 6, 9):  # no room for two positions and grippers
        assert space_of(width, 8, ROBOT, step_size=0.01, extrinsics=extrinsics).model_state_dim == 0


def test_moves_get_statistics_for_each_step_unless_that_is_turned_off():
    assert DatasetConfig(source="x", actions=PERSON).stats.per_step
    assert not DatasetConfig(source="x", actions=PERSON, stats={"per_step": False}).stats.per_step
    assert not DatasetConfig(source="x").stats.per_step
    assert not DatasetConfig(source="x", actions=ROBOT | {"step_size": 0.01}).stats.per_step


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (ROBOT | {"window": 45}, "window"),
        (ROBOT | {"relative": False, "step_size": 0.01}, "relative: true"),
        (ROBOT | {"step_size": 0.01, "stride": 2}, "resample"),
        (ROBOT | {"slowdown": 2}, "egocentric"),
        ({"relative": True}, "camera_frame"),
    ],
)
def test_settings_that_would_be_ignored_or_wrong_are_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        ActionSettings(**settings)


def test_a_step_size_without_radians_is_refused_for_a_hand_that_turns():
    with pytest.raises(InputError, match=r"7 action dimensions.*\[metres, radians\]"):
        space_of(7, 7, ROBOT, step_size=0.01)


def hand_at(frames):
    """Return the task's poses and its grasp, which closes halfway, at any of the robot's frames."""
    times = np.asarray(frames, float)[:, None]
    position = 0.1 * np.sin(times / (7, 9, 11) + (0, 1, 2))
    grasp = 1 / (1 + np.exp((times - 50) / 3))
    return matrices(position, Rotation.from_rotvec(position)), grasp


def robot_doing_it(by_steps, gripper=(0, 100), **settings):
    """Return a robot whose hand and gripper follow its commands late. `gripper` is closed, then open."""
    frames = np.arange(100)
    (now, opening), (target, _), (before, _) = (hand_at(frames + ahead) for ahead in (0, LAG, LAG - 1))
    grip = gripper[0] + (gripper[1] - gripper[0]) * hand_at(frames + GRIPPER_LAG)[1]
    state, action = (
        np.hstack([written(now, "quaternion"), opening]),
        np.hstack([written(target, "quaternion"), grip]),
    )
    if by_steps:
        action, settings["step_size"] = np.hstack([(target - before)[:, :3, 3] / 0.01, grip]), 0.01
    return Body("arm", space_of(8, action.shape[1], ROBOT | settings), FPS, [Recorded(state, action, ("a",))])


def person_doing_it(scale=1, has_grasp=True, **settings):
    """Return a person who is 1.5 times as quick, with two frames for each of the robot's."""
    poses, grasp = hand_at(np.arange(200) / 2)
    poses[:, :3, 3] *= scale
    world = somewhere(4)
    hand = np.hstack([written(world @ poses, "quaternion"), 0.3 + 0.6 * grasp])[:, : 7 + has_grasp]
    state = np.hstack([np.tile(written((world @ CAMERA)[None], "quaternion"), (200, 1)), hand])
    space = space_of(state.shape[1], hand.shape[1], PERSON | settings)
    return Body("people", space, 60, [Recorded(state, hand, ("a",))])


@pytest.mark.parametrize(
    ("by_steps", "gripper"), [(False, (0, 100)), (False, (0, 0.08)), (True, (100, 0)), (True, (0, 0.08))]
)
def test_a_quicker_person_gives_the_chunks_that_the_robot_recorded(by_steps, gripper):
    robot, person = robot_doing_it(by_steps, gripper), person_doing_it()
    found = retargeting(person, robot, ["left"])
    assert found.slowdown == pytest.approx(1.5, rel=0.02)
    assert found.lags == (LAG / FPS, GRIPPER_LAG / FPS)
    (ours,), (theirs,), frames = robot.episodes, person.episodes, np.array([10, 40, 70])
    recorded = robot.space.encode_actions(ours.state[frames], ours.action[frames[:, None] + np.arange(8)])
    intended = with_intent(person.space, theirs.state, theirs.action)
    chunks = found.encode_actions(theirs.state[2 * frames], intended[2 * frames[:, None] + found.offsets])
    np.testing.assert_allclose(chunks[..., :-1], recorded[..., :-1], atol=4e-4 if by_steps else 2e-3)
    # The person's grasp changes more sharply, but at the same step, and between the same two commands.
    middle = np.mean(gripper)
    assert ((chunks[..., -1] > middle) != (recorded[..., -1] > middle)).sum() <= 1
    np.testing.assert_allclose(chunks[::2, :, -1], recorded[::2, :, -1], atol=0.03 * max(gripper))


@pytest.mark.parametrize(("by_steps", "reading"), [(False, (0, 1)), (True, (0, 0.04)), (True, (255, 10))])
def test_a_person_has_the_state_that_the_robot_had_in_the_same_place(by_steps, reading):
    robot, person = robot_doing_it(by_steps), person_doing_it()
    (ours,), (theirs,) = robot.episodes, person.episodes
    ours.state[:, -1] = np.interp(ours.state[:, -1], (0, 1), reading)
    matched = retargeting(person, robot, ["left"]).state.of(person.space.encode_state(theirs.state[::2]))
    expected = robot.space.encode_state(ours.state)
    np.testing.assert_allclose(matched[:, :3], expected[:, :3], atol=0.01)  # half a frame of motion
    np.testing.assert_allclose(matched[:, 3], expected[:, 3], atol=1e-3 * max(reading))


def test_a_palm_is_moved_to_the_grippers_height_but_not_to_where_its_few_objects_lay():
    def moved(body, columns, offsets):
        episodes = [body.episodes[0]._replace(state=body.episodes[0].state.copy()) for _ in offsets]
        for each, offset in zip(episodes, offsets, strict=True):
            each.state[:, columns] += offset
        return replace(body, episodes=episodes)

    table = np.array([(x, y, 0) for x in (-0.3, 0, 0.3) for y in (-0.3, 0, 0.3)])
    person = moved(person_doing_it(), slice(7, 10), table @ somewhere(4)[:3, :3].T)
    robot = moved(robot_doing_it(True), slice(0, 3), [(0.25, -0.25, -0.06)])
    offset = CAMERA[:3, :3] @ retargeting(person, robot, ["left"]).state.shift[:3]
    assert offset[2] == pytest.approx(-0.06, abs=0.005) and np.abs(offset[:2]).max() < 0.015


def test_train_tells_how_far_the_palms_are_moved_unless_the_state_is_hidden():
    robot = robot_doing_it(True)
    robot.episodes[0].state[:, 2] += 0.05
    moves = retargeting(person_doing_it(), robot, ["left"])

    def told(hides_state):
        pupil = Pupil(SimpleNamespace(name="arm", hides_state=hides_state), moves, {})
        return describe(SimpleNamespace(robot=SimpleNamespace(name="people"), pupil=pupil))

    assert "The palms are moved by" in told(False) and "palms" not in told(True)


def test_a_persons_fingers_do_not_stand_for_a_column_that_is_no_gripper():
    robot, person = robot_doing_it(True), person_doing_it()
    robot.episodes[0].state[:, -1] = 5 + np.sin(np.arange(100))
    states = person.space.encode_state(person.episodes[0].state)
    np.testing.assert_allclose(retargeting(person, robot, ["left"]).state.of(states)[:, -1], 5, atol=0.01)


def test_a_robot_without_a_state_is_taught_a_persons_first_step_too():
    robot, person = robot_doing_it(True), person_doing_it(slowdown=1.5)
    blind = [each._replace(state=each.state[:, :0]) for each in robot.episodes]
    robot = replace(robot, space=space_of(0, 4, ROBOT, step_size=0.01), episodes=blind)
    found, (theirs,) = retargeting(person, robot, ["right"]), person.episodes
    (chunk,) = found.encode_actions(theirs.state[[20]], theirs.action[None, 20 + np.array(found.offsets)])
    poses, _ = hand_at(range(10, 19))
    steps = np.vstack([moves_seen(poses[n], poses[n + 1 : n + 2]) for n in range(8)])
    np.testing.assert_allclose(chunk[:, :3], steps[:, :3], atol=1e-5)


@pytest.mark.parametrize("held", [0.1, 0.55])
def test_a_hand_closes_fully_on_an_object_of_any_width(held):
    grasp = np.interp(range(60), [10, 20, 40, 50], [0.95, held, held, 0.95])
    grasp += np.random.default_rng(0).uniform(-0.04, 0.04, 60)
    is_tracked = np.arange(60) != 30
    opening = intended_opening(np.where(is_tracked, grasp, 1), is_tracked)
    assert (opening[:12] == 1).all() and (opening[19:42] == 0).all() and (opening[49:] == 1).all()


def test_a_hand_that_never_moves_its_fingers_stays_as_it_is():
    tracked = np.ones(5, bool)
    assert [intended_opening(np.linspace(x, x + 0.2, 5), tracked).tolist() for x in (0.1, 0.7)] == [
        [0] * 5,
        [1] * 5,
    ]


@pytest.mark.setting("datasets.*.actions.slowdown")
def test_a_given_slowdown_decides_how_far_a_chunk_reaches():
    found = retargeting(person_doing_it(slowdown=3), robot_doing_it(False), ["right"])
    assert found.offsets[-1] == 7 + GRIPPER_LAG  # one of the person's frames for each of the robot's


def test_a_persons_earlier_frame_lies_one_of_the_robots_ticks_back(tmp_path):
    person, (episode,) = person_doing_it(), random_episodes((30,))
    episode.state, episode.action = (np.float32(table[:30]) for table in person.episodes[0][:2])
    people = split_set(tmp_path, [episode], (), **PERSON)
    pupil = Pupil(people.robot, retargeting(person, robot_doing_it(False), ["right"]), {})
    people = replace(people, robot=replace(people.robot, history=(-1, 0)), pupil=pupil)
    (batch,) = people.training_loader([episode.id], batch_size=30, threads=1)
    frames = np.maximum(0, batch["frame"][:, None] + [-2, 0])
    np.testing.assert_array_equal(batch["state"], episode.state[frames])


def test_lost_tracking_does_not_count_as_speed():
    person = person_doing_it()
    for table in person.episodes[0][:2]:
        table[::7, -8:-1] = 1e9
    assert retargeting(person, robot_doing_it(True), ["right"]).slowdown == pytest.approx(1.5, rel=0.03)


@pytest.mark.parametrize(
    ("person", "cause"),
    [
        ({"scale": 1000}, "metres.*slowdown"),
        ({"has_grasp": False}, "gripper.*fingertips"),
        ({"rotation": "6d"}, "actions.rotation"),
    ],
)
def test_people_who_cannot_be_retargeted_are_refused(person, cause):
    with pytest.raises(InputError, match=cause):
        retargeting(person_doing_it(**person), robot_doing_it(False), ["right"])


def test_a_gripper_whose_direction_the_recordings_do_not_show_needs_its_range():
    def shaking(**settings):
        robot = robot_doing_it(True, **settings)
        robot.episodes[0].action[:, -1] = np.abs(np.arange(100) - 50)
        return robot

    with pytest.raises(InputError, match="gripper_range"):
        retargeting(person_doing_it(), shaking(), ["right"])
    assert retargeting(person_doing_it(), shaking(gripper_range=(50, 0)), ["right"]).scale[-1] > 0


@pytest.mark.parametrize(("by_steps", "opened"), [(False, 1), (False, 100), (True, 1)])
def test_a_gripper_that_rests_closed_is_not_taken_for_a_reversed_one(by_steps, opened):
    gripper = opened, 0  # it opens where the person closes
    with pytest.raises(InputError, match="gripper_range"):
        retargeting(person_doing_it(), robot_doing_it(by_steps, gripper), ["right"])
    stated = robot_doing_it(by_steps, gripper, gripper_range=(0, opened))
    assert retargeting(person_doing_it(), stated, ["right"]).scale[-1] > 0


def test_a_robot_that_hardly_turns_is_not_taught_a_persons_turns():
    person = person_doing_it()
    (theirs,), frames = person.episodes, np.array([20, 80, 140])
    found = retargeting(person, robot_doing_it(False), ["right"])
    level = found.within(NormStats(None, Summary(np.zeros(7), np.array([0.03] * 3 + [1e-3] * 3 + [0]))))
    whole, cut = (
        each.encode_actions(theirs.state[frames], theirs.action[frames[:, None] + found.offsets])
        for each in (found, level)
    )
    assert np.abs(whole[..., 3:6]).max() > 0.05 and np.abs(cut[..., 3:6]).max() < 0.01
    np.testing.assert_array_equal(cut[..., [0, 1, 2, 6]], whole[..., [0, 1, 2, 6]])
