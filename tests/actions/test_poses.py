"""The conventions for robots' poses, against 4x4 matrices and SciPy's rotations."""

import numpy as np
import pytest
from numpy.linalg import inv
from pydantic import ValidationError
from scipy.spatial.transform import Rotation, Slerp

from egopipe.actions import ActionSpace
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from tests.support.poses import matrices, opening, path, poses_in, rows_of, somewhere, written
from tests.support.statistics import space_of

UMI = {"convention": "relative_pose", "horizon": 6, "stride": 3}
CAMERAS = {"left": somewhere(1), "right": somewhere(2)}
LAYOUTS = [(arms, form) for arms in (1, 2) for form in ("vector", "quaternion")]
STARTS = np.array([0, 7, 20])


def eva(cameras=CAMERAS, **settings):
    extrinsics = {side: each.tolist() for side, each in cameras.items()}
    return {"convention": "camera_frame", "extrinsics": extrinsics, "window": 6, "horizon": 6} | settings


def samples(space, state, action):
    return state[STARTS], action[STARTS[:, None] + space.offsets]


def recording(arms, form, move=lambda _: np.eye(4)):
    """A robot whose commands are not where it is."""
    paths = [[move(arm) @ path([kind, arm], 40) for arm in range(arms)] for kind in (0, 1)]
    return paths, [rows_of(each, form) for each in paths]


@pytest.mark.parametrize(("arms", "form"), LAYOUTS)
def test_relative_poses_are_those_that_umi_trains_on(arms, form):
    (measured, commanded), (state, action) = recording(arms, form)
    space = space_of(state.shape[1], action.shape[1], **UMI)
    assert (space.model_state_dim, space.model_action_dim) == (1 if arms == 1 else 20, 10 * arms)
    chunks, seen = space.encode_actions(*samples(space, state, action)), space.encode_state(state)
    for start, chunk in zip(STARTS, chunks, strict=True):
        frames = slice(start, start + 18, 3)
        for arm, own in enumerate(np.hsplit(chunk, arms)):
            expected = written(inv(measured[arm][start]) @ commanded[arm][frames], "6d")
            np.testing.assert_allclose(own, np.hstack([expected, opening(arm, 40)[frames]]), atol=2e-6)
    for arm, own in enumerate(np.hsplit(seen, arms)):
        from_other = [written(inv(measured[1 - arm]) @ measured[arm], "6d")] if arms == 2 else []
        np.testing.assert_allclose(own, np.hstack([*from_other, opening(arm, 40)]), atol=2e-6)


@pytest.mark.parametrize(("arms", "form"), LAYOUTS)
def test_moving_the_worlds_origin_changes_nothing_that_the_model_sees(arms, form):
    def seen(world, **settings):
        _, (state, action) = recording(arms, form, lambda _: world)
        space = space_of(state.shape[1], action.shape[1], **settings)
        chunks = space.encode_actions(*samples(space, state, action))
        return np.concatenate([space.encode_state(state).ravel(), chunks.ravel()])

    at_the_gripper = inv(path([0, 0], 1)[0])  # which for a person would mark lost tracking
    for world in (somewhere(3), somewhere(4), at_the_gripper):
        np.testing.assert_allclose(seen(world, **UMI), seen(np.eye(4), **UMI), atol=5e-6)
        assert np.abs(seen(world, horizon=6) - seen(np.eye(4), horizon=6)).max() > 0.1


@pytest.mark.setting("datasets.*.actions.extrinsics")
def test_camera_frame_actions_are_egoverses_fourteen_wherever_the_bases_stand():
    (measured, commanded), _ = recording(2, "quaternion")
    recorded_at, wanted_at = np.linspace(0, 1, 5), np.linspace(0, 1, 12)
    for move in (lambda _: np.eye(4), lambda arm: somewhere(5 + arm)):
        _, (state, action) = recording(2, "quaternion", move)
        cameras = {side: move(arm) @ camera for arm, (side, camera) in enumerate(CAMERAS.items())}
        space = space_of(16, 16, **eva(cameras, window=10, stride=2, horizon=12))
        chunks, seen = space.encode_actions(*samples(space, state, action)), space.encode_state(state)
        assert chunks.shape == (3, 12, 14) and space.names(None, None)[1][6:8] == ("left_gripper", "right_x")
        for arm, camera in enumerate(CAMERAS.values()):
            own = slice(7 * arm, 7 * arm + 7)
            expected = np.hstack([written(inv(camera) @ measured[arm], "euler"), opening(arm, 40)])
            np.testing.assert_allclose(seen[:, own], expected, atol=2e-5)
            for start, chunk in zip(STARTS, chunks, strict=True):
                frames = slice(start, start + 10, 2)
                poses = inv(camera) @ commanded[arm][frames]
                lines = [*poses[:, :3, 3].T, opening(arm, 40)[frames, 0]]
                *position, gripper = (np.interp(wanted_at, recorded_at, each) for each in lines)
                angles = Slerp(recorded_at, Rotation.from_matrix(poses[:, :3, :3]))(wanted_at).as_euler("ZYX")
                expected = np.column_stack([*position, angles, gripper])
                np.testing.assert_allclose(chunk[:, own], expected, atol=2e-5)


@pytest.mark.parametrize("rotation", ["euler", "6d"])
@pytest.mark.parametrize(("settings", "form"), [(UMI, "vector"), (UMI, "quaternion"), (eva(), "quaternion")])
def test_decoding_gives_the_recorded_poses_without_a_jump_from_the_state(settings, form, rotation):
    paths = [path(arm, 40) for arm in range(2)]
    rows = rows_of(paths, form)
    space = space_of(rows.shape[1], rows.shape[1], **settings, rotation=rotation)
    state, window = rows[:20], rows[np.arange(20)[:, None] + space.offsets]
    decoded = space.decode_actions(state, space.encode_actions(state, window))
    flat = [each.reshape(-1, rows.shape[1]) for each in (decoded, window)]
    np.testing.assert_allclose(*(poses_in(each, 2) for each in flat), atol=1e-5)
    np.testing.assert_array_equal(decoded[..., -1], window[..., -1])
    jumps = [np.abs(np.diff(each, axis=1, prepend=state[:, None])).max() for each in (decoded, window)]
    assert jumps[0] < 0.5 and jumps[1] > 1.5


def test_no_rotation_at_all_is_a_pose_like_any_other():
    state = rows_of([matrices(np.zeros((1, 3)), Rotation.identity(1))], "vector")
    space = space_of(7, 7, convention="relative_pose", horizon=1)
    chunk = space.encode_actions(state, state[:, None])
    np.testing.assert_allclose(chunk[0, 0], [0, 0, 0, 1, 0, 0, 0, 1, 0, 0.04], atol=1e-7)
    np.testing.assert_array_equal(space.decode_actions(state, chunk)[0], state)


def test_a_robots_lost_pose_spoils_its_samples_and_is_refused_in_a_request():
    rows = rows_of([path(0, 12)], "quaternion")
    rows[8, 3:7] = 0
    space = space_of(8, 8, convention="relative_pose", horizon=3, stride=3)
    assert np.flatnonzero(~space.usable_frames(rows, rows)).tolist() == [2, 5, 8]
    with pytest.raises(InputError, match="lost tracking"):
        space.encode_state(rows[8])


def test_one_arm_takes_its_own_side_of_a_calibration():
    settings = ActionSettings(convention="camera_frame", extrinsics="x5Dec13_2")
    names = [f"right.{part}" for part in ("x", "y", "z", "qw", "qx", "qy", "qz", "gripper")]
    space = ActionSpace(settings, 8, 8, names, names)
    at_the_right_camera = [-0.01998031, 0.32539554, 0.64809634, 1, 0, 0, 0, 1]
    for each in (space, ActionSpace(space.settings, 8, 8)):  # a model file keeps the settings, not the names
        np.testing.assert_allclose(each.encode_state(np.array(at_the_right_camera))[:3], 0, atol=1e-6)
        assert each.names(None, None)[1][0] == "right_x"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"convention": "camera_frame"}, "needs extrinsics"),
        ({"extrinsics": "x5Dec13_2"}, "only with convention: camera_frame"),
        (UMI | {"window": 9}, "only with convention: egocentric or camera_frame"),
        (eva(extrinsics="x5dec13"), "Did you mean 'x5Dec13_2'"),
        (eva(extrinsics={"front": np.eye(4).tolist()}), "`left`, `right` or both"),
        (eva(extrinsics={"left": [1, 2, 3]}), "three rows of four"),
        (eva({"left": somewhere(1).T}), "three rows of four"),
        (eva({"left": np.diag([1, 1, -1, 1])}), "left.*rotation"),
        (eva({"left": np.diag([1, 1, 2, 1])}), "left.*rotation"),
    ],
)
def test_senseless_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        ActionSettings(**settings)


@pytest.mark.parametrize(
    ("widths", "settings", "names", "message"),
    [
        ((9, 7), UMI, None, "have 9 and 7"),
        ((21, 14), eva(), None, "For people"),
        ((16, 16), {"convention": "egocentric"}, None, "camera_frame for one of EgoVerse's robots"),
        ((8, 8), eva(), None, "do not say which"),
        ((16, 16), eva({"left": np.eye(4)}), None, "lacks `right`"),
        ((16, 16), eva(), ["right.x"] * 8 + ["left.x"] * 8, "left arm first"),
    ],
)
def test_settings_must_fit_the_recordings(widths, settings, names, message):
    with pytest.raises(InputError, match=message):
        ActionSpace(ActionSettings(**settings), *widths, names, names)
