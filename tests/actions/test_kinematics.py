"""A robot that records joints, as poses by its URDF and back. SciPy's matrices are the reference."""

import json
import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egopipe.actions import ActionSpace
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.datasets import DatasetConfig
from tests.support.arms import FINGERS, JAW, ON_A_RAIL, SIX, SMALL, SMALL_NAMES, last_link, small_palm, urdf
from tests.support.poses import matrices, somewhere

STEPS = 20
SIX_NAMES = [*(name for name, *_ in SIX), "gripper"]
HOME = np.array([0, 0.2, 1.3, 0, 0.8, 0, 0.5])
AT_THE_BASE = {"right": np.eye(4).tolist()}


@pytest.fixture
def space_of(tmp_path):
    def space(text, names, state_names=None, actions=None, **keys):
        (tmp_path / "arm.urdf").write_bytes(text if isinstance(text, bytes) else text.encode())
        given = {"convention": "camera_frame", "horizon": STEPS, "window": STEPS, "rotation": "6d"}
        given |= {"extrinsics": AT_THE_BASE, "urdf": {"file": str(tmp_path / "arm.urdf"), **keys}}
        state_names = state_names or names
        return ActionSpace(
            ActionSettings(**given | (actions or {})), len(state_names), len(names), state_names, names
        )

    return space


def seen(encoded):
    """Return the 4x4 pose that ten of a model's numbers stand for."""
    x, y = encoded[3:6], encoded[6:9]
    return np.vstack([np.column_stack([x, y, np.cross(x, y), encoded[:3]]), (0, 0, 0, 1)])


def six_palm(joints, arm=SIX):
    return last_link(arm, joints[: len(arm)]) @ matrices((0, 0, 0.06), Rotation.from_euler("z", np.pi / 2))


def chunk_of(poses, gripper=0.5):
    return np.float32([[[*each[:3, 3], *each[:3, 0], *each[:3, 1], gripper] for each in poses]])


@pytest.mark.setting(
    "datasets.*.actions.urdf", "datasets.*.actions.urdf.file", "datasets.*.actions.urdf.unit"
)
@pytest.mark.parametrize("unit", ["radians", "degrees", "percent"])
def test_the_model_sees_the_palm_from_the_camera_and_the_grasp(space_of, unit):
    radians, camera = np.array([0.4, -0.7, 0.9, 0.5, -1.1]), somewhere(1)
    lower, upper = np.array([each[-1] for each in SMALL]).T
    percent = 200 * (radians - lower) / (upper - lower) - 100
    recorded = {"radians": radians, "degrees": np.degrees(radians), "percent": percent}[unit]
    actions = {"extrinsics": {"right": camera.tolist()}, "gripper_range": (100, 20)}
    space = space_of(urdf((SMALL, JAW)), SMALL_NAMES, actions=actions, unit=unit)
    encoded = space.encode_state(np.array([*recorded, 80]))
    np.testing.assert_allclose(seen(encoded), np.linalg.inv(camera) @ small_palm(radians), atol=1e-5)
    assert encoded[-1] == pytest.approx(0.25)
    assert space.names(None, None)[1][::9] == ("right_x", "right_gripper")


@pytest.mark.setting("datasets.*.actions.urdf.palm")
def test_the_palm_can_be_moved_and_turned(space_of):
    space = space_of(urdf((SIX, FINGERS)), SIX_NAMES, palm=(0, 0.01, 0.04, 0, 0, 180))
    moved = matrices((0, 0.01, 0.04), Rotation.from_euler("z", np.pi))
    np.testing.assert_allclose(seen(space.encode_state(HOME)), six_palm(HOME) @ moved, atol=1e-5)


def test_a_sliding_joint_stays_in_metres(space_of):
    space = space_of(urdf((ON_A_RAIL, FINGERS)), ["rail", *SIX_NAMES], unit="degrees")
    encoded = space.encode_state(np.array([0.3, *np.degrees(HOME)]))
    expected = six_palm([0.3, *HOME], ON_A_RAIL)
    np.testing.assert_allclose(seen(encoded)[:, 2:], expected[:, 2:], atol=1e-5)


@pytest.mark.parametrize("shares_a_file", [True, False])
def test_two_arms_are_matched_by_name_in_any_order(space_of, shares_a_file):
    sided = [
        ([(f"robot/{side}_{name}_joint", *rest) for name, *rest in SIX], [(f"{side}_jaw", *FINGERS[0][1:])])
        for side in ("left", "right")
    ]
    text = urdf((SIX, FINGERS)) if shares_a_file else urdf(*sided)
    names = [f"{side}_{name}.pos" for side in ("right", "left") for name in SIX_NAMES]
    both = {"extrinsics": AT_THE_BASE | {"left": somewhere(2).tolist()}}
    space = space_of(text, names, ["time", *names[::-1]], both)
    action = np.concatenate([HOME, HOME + 0.2])
    state = np.array([[9, *action[::-1]]])
    left, right = np.split(space.encode_state(state)[0], 2)
    from_the_camera = np.linalg.inv(somewhere(2)) @ six_palm(HOME + 0.2)
    # The single jaw lies off the axis, and the palm on it.
    np.testing.assert_allclose([seen(left), seen(right)], [from_the_camera, six_palm(HOME)], atol=1e-5)
    window = action + np.linspace(0, 0.2, STEPS)[None, :, None]
    np.testing.assert_allclose(
        space.decode_actions(state, space.encode_actions(state, window)), window, atol=1e-3
    )


@pytest.mark.setting("datasets.*.actions.urdf.joints")
def test_joints_that_have_other_names_must_be_listed(space_of):
    motors = [f"motor_{number}" for number in range(7)]
    with pytest.raises(InputError, match=r"motor_0.*waist.*actions\.urdf\.joints"):
        space_of(urdf((SIX, FINGERS)), motors)
    space = space_of(urdf((SIX, FINGERS)), motors, joints=SIX_NAMES[::-1])
    np.testing.assert_allclose(seen(space.encode_state(HOME[::-1])), six_palm(HOME), atol=1e-5)


@pytest.mark.parametrize("actions", [{}, {"relative": True, "window": 30}])
def test_five_joints_come_back_as_recorded_without_the_file(space_of, tmp_path, actions):
    made = space_of(
        urdf((SMALL, JAW)), SMALL_NAMES, actions=actions | {"gripper_range": (0, 100)}, unit="degrees"
    )
    (tmp_path / "arm.urdf").unlink()
    stored = json.dumps(made.settings.model_dump(mode="json"))
    assert "arm.urdf" not in stored
    space = ActionSpace(ActionSettings(**json.loads(stored)), 6, 6)
    state = np.array([0, -20, 30, 35, 0, 50]) + np.random.default_rng(0).uniform(-10, 10, (8, 6))
    swing = np.random.default_rng(1).uniform(-45, 45, (8, 1, 6)) * (1, 1, 1, 1, 1, 0.8)
    window = state[:, None] + swing * np.sin(np.linspace(0.1, 3, STEPS))[:, None]
    np.testing.assert_allclose(
        space.decode_actions(state, space.encode_actions(state, window)), window, atol=0.01
    )


def test_five_joints_reach_the_place_of_a_pose_that_needs_six(space_of):
    space, state = space_of(urdf((SMALL, JAW)), SMALL_NAMES), np.array([0, -0.3, 0.5, 0.6, 0, 0.5])
    wanted = small_palm(state[:5])
    wanted[1, 3] += 0.1  # sideways, without turning
    reached = small_palm(space.decode_actions(state[None], chunk_of([wanted] * STEPS))[0, -1, :5])
    assert np.linalg.norm(reached[:3, 3] - wanted[:3, 3]) < 0.005


@pytest.mark.parametrize("seed", range(8))
def test_an_arm_that_reaches_too_far_keeps_its_elbow_and_comes_back(space_of, seed):
    space = space_of(urdf((SIX, FINGERS)), SIX_NAMES, actions={"horizon": 60, "window": 60})
    poses = np.tile(six_palm(HOME), (60, 1, 1))
    away = np.random.default_rng(seed).uniform((0.5, -0.6, 0), (1.2, 0.6, 0.6))
    poses[:50, :3, 3] += np.minimum(1, 2 * np.sin(np.linspace(0, np.pi, 50)))[:, None] * away
    (path,) = space.decode_actions(HOME[None], chunk_of(poses))
    assert 0 < path[:, 2].min() < 0.4
    assert np.abs(np.diff(path[18:32], axis=0)).max() < 0.02
    np.testing.assert_allclose(path[-1], HOME, atol=1e-3)


def test_wild_poses_give_joints_within_their_limits_and_no_jump(space_of):
    space, random = space_of(urdf((SMALL, JAW)), SMALL_NAMES), np.random.default_rng(0)
    state = np.array([0, -1.85, 1, 1, 0, 0.5])  # the second rests beyond its limit
    wild = random.normal(size=(12, STEPS, 10)) * np.logspace(-1, 4, 12)[:, None, None]
    wild[::2] = wild[::2, :1]
    paths = space.decode_actions(np.tile(state, (12, 1)), wild)
    lower, upper = np.array([*(each[-1] for each in SMALL), (0, 1)]).T
    assert (paths >= np.minimum(lower, state) - 1e-6).all() and (paths <= upper + 1e-6).all()
    assert np.isclose(paths, upper)[..., :5].any()
    assert np.abs(np.diff(paths, axis=1, prepend=np.tile(state, (12, 1, 1))))[..., :5].max() < 0.3501
    still = space.decode_actions(
        state[None], space.encode_actions(state[None], np.tile(state, (1, STEPS, 1)))
    )
    np.testing.assert_allclose(still[0], np.tile(state, (STEPS, 1)), atol=1e-4)
    assert np.isnan(space.decode_actions(state[None], np.nan * wild[:1])).all()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\n" + text.replace("\n", "\r\n")).encode("utf-8-sig"),
        lambda text: text.replace('"arm"', '"bras à"').encode("cp1252"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(' effort="9" velocity="9"', "").replace('"0 0 1"', '" 0  0 2.0"'),
        lambda text: text.replace("<visual>", '<inertial><mass value="${heavy}"/></inertial><visual>'),
    ],
)
def test_a_urdf_as_people_save_it_gives_the_same_arm(space_of, saved):
    text = urdf((SMALL, JAW))
    assert space_of(saved(text), SMALL_NAMES).settings == space_of(text, SMALL_NAMES).settings


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("</robot>", "", "not valid XML"),
        ("robot", "mujoco", "<mujoco>"),
        ('<link name="base"/>', '<x:include xmlns:x="http://ros.org/wiki/xacro"/>', "Expand"),
        ("-0.113 -0.028", "-0,113 -0,028", "elbow_flex.*decimal points"),
        ("-0.113 -0.028", "nan 0", "elbow_flex.*plain"),
        ("-0.113 -0.028", "-113 -28", "elbow_flex.*metres"),
        ('"0 0 1"', '"0 0 0"', "shoulder_pan.*axis"),
        ('lower="-1.69" upper="1.69"', "", "elbow_flex.*limit"),
        ('<parent link="base"/>', '<parent link="wrist_roll_link"/>', "no single tree"),
        ('<parent link="elbow_flex_link"/>', '<parent link="elbow"/>', "no single tree.*elbow"),
        ('<parent link="elbow_flex_link"/>', '<parent link="base"/>', "not joints of one arm"),
        ('name="wrist_flex"', 'name="elbow_flex"', "shares 'elbow_flex'"),
        ('name="wrist_flex"', 'name="4"', r"wrist_flex\.pos.*actions\.urdf\.joints"),
    ],
)
def test_a_bad_urdf_is_refused_with_its_file_and_cause(space_of, capfd, old, new, cause):
    with pytest.raises(InputError, match=cause) as raised:
        space_of(urdf((SMALL, JAW)).replace(old, new), SMALL_NAMES)
    assert "arm.urdf" in str(raised.value) and not capfd.readouterr().err


@pytest.mark.parametrize(
    ("names", "cause"), [(SMALL_NAMES[1:], "also moves with shoulder_pan"), (SMALL_NAMES[:5], "one gripper")]
)
def test_an_arm_that_is_recorded_in_part_is_refused(space_of, names, cause):
    with pytest.raises(InputError, match=cause):
        space_of(urdf((SMALL, JAW)), names)


def test_the_fingerprint_has_the_files_content_and_not_its_place(tmp_path):
    def hashed(name, text):
        (tmp_path / name).write_text(text)
        actions = {"convention": "camera_frame", "extrinsics": AT_THE_BASE, "urdf": str(tmp_path / name)}
        return DatasetConfig(source="unused", actions=actions).statistics_settings()

    text = urdf((SMALL, JAW))
    assert hashed("a", text) == hashed("b", text) != hashed("a", re.sub("0.113", "0.114", text))


def test_a_camera_can_be_placed_by_where_it_is_and_looks():
    def matrix(**camera):
        return ActionSettings(convention="camera_frame", extrinsics={"right": camera}).extrinsics["right"]

    expected = [[0, -0.8, 0.6, -0.05], [-1, 0, 0, 0], [0, -0.6, -0.8, 0.5]]
    np.testing.assert_allclose(matrix(at=[-0.05, 0, 0.5], looks_at=[0.25, 0, 0.1]), expected)
    above = {"at": [0.2, 0, 1], "looks_at": [0.21, 0, 0]}
    with pytest.raises(ValueError, match=r"straight down.*up:"):
        matrix(**above)
    assert matrix(**above, up=[0, 1, 0])[1][1] == -1
