"""Episodes with another zero, joint order or orientation stop training. Another way of moving does not."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egopipe.config.datasets import Rescaling
from tests.data.checks.test_stops import kinds_in, record
from tests.support.converting import convert, stop_of
from tests.support.motions import following, remedy_in, wave, write_motions

ONE_TASK = {"task": "reach"}


def reaching(seed, width):
    """Return a motion from the robot's home, out to about each joint's usual place, and back."""
    random, times = np.random.default_rng(seed), np.linspace(0, 1, 61)[:, None]
    home, far = np.linspace(-0.5, 0.5, width), np.linspace(1, 1.5, width) * (-1) ** np.arange(width)
    swing = np.sin(np.pi * times ** random.uniform(0.8, 1.2, width))
    return home + random.normal(0, 0.005, width) + random.uniform(0.9, 1.1, width) * far * swing


def days(width, edit, unit=1, counts=(9, 6)):
    true = [unit * reaching(number, width) for number in range(sum(counts))]
    return true, [following(each) for each in (*true[: counts[0]], *map(edit, true[counts[0] :]))]


@pytest.mark.setting("datasets.*.rescale.offset")
@pytest.mark.parametrize(
    ("kind", "width", "unit", "counts"), [("lerobot", 6, 57.3, (9, 6)), ("aloha", 14, 1, (30, 8))]
)
def test_a_joint_with_another_zero(tmp_path, kind, width, unit, counts):
    true, episodes = days(width, lambda rows: rows + 0.3 * unit * (np.arange(width) == 2), unit, counts)
    source = record(tmp_path, kind, episodes)
    stop = stop_of(source, ONE_TASK)
    assert kinds_in(stop) == ["other_zero"]
    mended = ONE_TASK | remedy_in(stop, "rescale")
    assert stop_of(source, mended) == ""
    for episode, rows in zip(convert(source, mended).episodes, true, strict=True):
        np.testing.assert_allclose([episode.state, episode.action], following(rows), atol=0.015 * unit)


def test_poses_that_are_taken_relative_to_the_gripper_may_have_any_origin(tmp_path):
    source = record(tmp_path, "aloha", days(7, lambda rows: rows + np.eye(7)[0])[1])
    assert kinds_in(stop_of(source)) == ["other_zero"]
    assert stop_of(source, {"actions.convention": "relative_pose"}) == ""


def test_a_rescaling_without_an_offset_keeps_its_fingerprint():
    hashed = Rescaling(episodes=["1"], factor=2).for_recipe()
    assert hashed == {"episodes": ["1"], "factor": 2.0, "state": None, "action": None}


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: rows[0] + 1.6 * (rows - rows[0]),
        lambda rows: rows + 0.4 * np.linspace(1, 0, len(rows))[:, None] ** 8,
        lambda rows: rows[0] + (rows - rows[0]) * [1, 1, 1, 0.01] + [0, 0, 0, 0.7],
    ],
    ids=["objects elsewhere", "another home", "a joint parked elsewhere"],
)
def test_another_way_of_moving_is_sound(tmp_path, edit):
    assert stop_of(record(tmp_path, "lerobot", days(4, edit)[1]), ONE_TASK) == ""


@pytest.mark.parametrize(("width", "seed"), [(6, 0), (14, 1), (14, 2)])
def test_a_day_with_another_home_and_objects_elsewhere_is_sound(tmp_path, width, seed):
    home, goal = np.random.default_rng(seed).normal(0, 0.3, (2, width))
    swing = np.sin(np.linspace(0, np.pi, 61))[:, None]
    episodes = days(width, lambda rows: rows + home + swing * (goal - home))[1]
    assert stop_of(record(tmp_path, "lerobot", episodes), ONE_TASK) == ""


def test_a_body_whose_many_idle_joints_sag_may_park_them_elsewhere(tmp_path):
    sag = np.linspace(0, 0.004, 61)[:, None] * np.ones(20)
    episodes = [np.c_[reaching(n, 4), sag * (1 + n / 50) + (0.5 if n < 9 else 0.6)] for n in range(15)]
    assert stop_of(record(tmp_path, "lerobot", [*map(following, episodes)]), ONE_TASK) == ""


@pytest.mark.parametrize(("kind", "width", "unit"), [("lerobot", 4, 1), ("robomimic", 7, 1000)])
def test_a_day_on_which_two_joints_changed_places(tmp_path, kind, width, unit):
    source = record(tmp_path, kind, days(width, lambda rows: rows[:, [2, 1, 0, *range(3, width)]], unit)[1])
    stop = stop_of(source, ONE_TASK)
    assert set(kinds_in(stop)) == {"joint_order"}
    assert len(convert(source, remedy_in(stop, "episodes")).episodes) == 9


def test_one_episode_in_which_two_alike_joints_follow_each_others_actions(tmp_path):
    episodes = [following(wave(number, 121, 6)) for number in range(4)]
    episodes[2] = episodes[2][0][:, [0, 4, 2, 3, 1, 5]], episodes[2][1]
    stop = stop_of(record(tmp_path, "lerobot", episodes))
    assert "joint_1 and joint_4" in stop and remedy_in(stop, "episodes") == {"episodes": {"exclude": ["2"]}}


def test_grippers_that_start_in_all_directions_are_sound(tmp_path):
    rotations = [*Rotation.random(11, rng=0)]
    rotations.append(Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]) * rotations[0])
    episodes = [
        np.c_[wave(n, 41, 3), np.tile(each.as_quat(True, scalar_first=True), (41, 1)), wave([n, 1], 41, 1)]
        for n, each in enumerate(rotations)
    ]
    names = [f"right.{name}" for name in ("x", "y", "z", "qw", "qx", "qy", "qz", "gripper")]
    assert stop_of(write_motions(tmp_path / "source", [*map(following, episodes)], names)) == ""


@pytest.mark.parametrize(
    ("sides", "turned"),
    [(["left", "right"], [0]), (["right"], [2, 3]), (["right"], []), (["left"], range(5))],
)
def test_a_mixture_of_evas_two_orientations(tmp_path, sides, turned):
    later = Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])

    def arm(number, side):
        rotation = Rotation.from_euler("xyz", [0.3, 0.9, side] + 0.1 * wave([number, side], 41, 3))
        rotation = later * rotation if number in turned else rotation
        values = wave([number, side, 1], 41, 4)
        return np.c_[values[:, :3], rotation.as_quat(True, scalar_first=True), values[:, 3]]

    episodes = [following(np.hstack([arm(n, side) for side in range(len(sides))])) for n in range(5)]
    parts = ("x", "y", "z", "qw", "qx", "qy", "qz", "gripper")
    source = write_motions(tmp_path / "source", episodes, [f"{side}.{n}" for side in sides for n in parts])
    settings = {"actions": {"convention": "camera_frame", "extrinsics": "x5Dec13_2"}}
    stop = stop_of(source, settings)
    assert kinds_in(stop) == ["wrong_convention"] * (0 < len(turned) < 5)
    if stop:
        assert remedy_in(stop, "episodes") == {"episodes": {"exclude": [*map(str, turned)]}}
