import numpy as np
import pytest
from pydantic import ValidationError
from scipy.spatial.transform import Rotation, Slerp

from egopipe.actions import ActionSpace
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from tests.support.statistics import random_poses, space_of

ARMS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12]


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("0-5,7-12", "0-5,7-12"),
        (" 7 - 12, 0-3 4,5, ", "0-5,7-12"),
        (ARMS, "0-5,7-12"),
        (["0-2", 2, 4], "0-2,4"),
        (0, "0"),
        *((nothing, None) for nothing in (None, "none", "None", "null", "", [])),
    ],
)
def test_delta_has_one_spelling(typed, canonical):
    assert ActionSettings(delta=typed).delta == canonical


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"delta": typed}, "rising range") for typed in ("5-0", "-1", 1.5, True, "0-99999999")),
        ({"stride": 3}, "only with convention"),
        ({"convention": "egocentric", "delta": "0"}, "already relative"),
        ({"convention": "egocentric", "window": 2, "stride": 3}, "larger than window"),
    ],
)
def test_senseless_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        ActionSettings(**settings)


@pytest.mark.parametrize(
    ("widths", "settings", "message"),
    [
        ((3, 0), {}, "no actions"),
        ((0, 3), {"delta": 0}, "dimension 0.*have 0 state"),
        ((9, 3), {"delta": "0-3"}, "dimension 3"),
        ((14, 15), {"convention": "aloha"}, "14 and 15"),
        ((3, 3), {"delta": "arms"}, "have no names"),
        ((14, 14), {"convention": "egocentric"}, "14 and 14"),
    ],
)
def test_settings_must_fit_the_recordings(widths, settings, message):
    with pytest.raises(InputError, match=message):
        space_of(*widths, **settings)


@pytest.mark.setting("datasets.*.actions.delta")
def test_every_step_is_relative_to_the_current_state():
    space = space_of(4, 3, horizon=2, delta="0,2")
    chunk = space.encode_actions([[1, 2, 3, 4]], [[[10, 20, 30], [11, 21, 31]]])
    assert chunk.tolist() == [[[9, 20, 27], [10, 21, 28]]]


@pytest.mark.setting("datasets.*.actions.convention")
def test_aloha_gives_the_values_that_openpi_does():
    recorded = np.full((3, 14), 0.25, np.float32)
    recorded[:, 6] = recorded[:, 13] = [0, 0.5, 1]
    space = space_of(14, 14, horizon=1, convention="aloha")
    state, action = space.encode_state(recorded), space.encode_actions(recorded, recorded[:, None])[:, 0]
    for gripper in 6, 13:
        np.testing.assert_allclose(state[:, gripper], [-1.07987, -0.14006, 0.94565], atol=1e-5)
        np.testing.assert_allclose(action[:, gripper], [-1.1689, -0.11275, 0.9434], atol=1e-5)
    signs = [1, -1, -1, 1, 1, 1] * 2
    assert (state[:, ARMS] * 4 == signs).all() and (action[:, ARMS] * 4 == signs).all()

    with_delta = space_of(14, 14, horizon=1, convention="aloha", delta="0-13")
    np.testing.assert_array_equal(
        with_delta.encode_actions(recorded, recorded[:, None])[:, 0], action - state
    )


@pytest.mark.parametrize("convention", ["none", "aloha"])
@pytest.mark.parametrize("delta", [None, ARMS, "0-13"])
def test_joints_come_back_and_the_input_is_untouched(convention, delta):
    rng = np.random.default_rng(0)
    state, window = rng.random((5, 14), np.float32), rng.random((5, 4, 14), np.float32)
    state.flags.writeable = window.flags.writeable = False
    space = space_of(14, 14, horizon=4, convention=convention, delta=delta)
    decoded = space.decode_actions(state, space.encode_actions(state, window))
    assert decoded.dtype == np.float32
    np.testing.assert_allclose(decoded, window, atol=1e-6)


def rotation_of(poses):
    return Rotation.from_quat(np.asarray(poses, np.float64)[..., 3:], scalar_first=True)


def plain_egocentric(head, poses, horizon, form):
    to_head = rotation_of(head).inv()
    recorded_at, wanted_at = np.linspace(0, 1, len(poses)), np.linspace(0, 1, horizon)
    position = [np.interp(wanted_at, recorded_at, axis) for axis in to_head.apply(poses[:, :3] - head[:3]).T]
    rotation = Slerp(recorded_at, to_head * rotation_of(poses))(wanted_at)
    matrix = rotation.as_matrix()
    columns = rotation.as_euler("ZYX") if form == "euler" else np.hstack([matrix[:, :, 0], matrix[:, :, 1]])
    return np.hstack([np.transpose(position), columns])


@pytest.mark.setting("datasets.*.actions.window", "datasets.*.actions.stride", "datasets.*.actions.rotation")
@pytest.mark.parametrize("form", ["euler", "6d"])
@pytest.mark.parametrize(("hands", "window", "stride", "horizon"), [(2, 30, 3, 100), (1, 12, 1, 5)])
def test_egocentric_chunks_match_scipy(form, hands, window, stride, horizon):
    settings = {"window": window, "stride": stride, "horizon": horizon, "rotation": form}
    space = space_of(7 + 7 * hands, 7 * hands, convention="egocentric", **settings)
    assert space.offsets == tuple(range(0, window, stride))
    rng = np.random.default_rng(1)
    state, poses = random_poses(rng, 4, 1 + hands), random_poses(rng, 4, len(space.offsets), hands)
    chunks, encoded_state = space.encode_actions(state, poses), space.encode_state(state)
    assert chunks.dtype == np.float32 and chunks.shape == (4, horizon, space.model_action_dim)
    for sample in range(4):
        head, *now = np.split(state[sample], 1 + hands)
        expected = [plain_egocentric(head, hand, horizon, form) for hand in np.hsplit(poses[sample], hands)]
        np.testing.assert_allclose(chunks[sample], np.hstack(expected), atol=1e-5)
        expected = [plain_egocentric(head, np.stack([hand, hand]), 1, form)[0] for hand in now]
        np.testing.assert_allclose(encoded_state[sample], np.hstack(expected), atol=1e-5)


@pytest.mark.parametrize("form", ["euler", "6d"])
def test_egocentric_poses_come_back_in_the_world_frame(form):
    rng = np.random.default_rng(2)
    state, poses = random_poses(rng, 50, 2), random_poses(rng, 50, 6, 1)
    state[0, 3:7] = [1, 0, 0, 0]
    awkward = [[30, 90, 10], [30, -90, 10], [180, 0, 0], [0, 0, 180], [0, 0, 0], [0, 0, 0]]
    poses[0, :, 3:] = Rotation.from_euler("ZYX", awkward, degrees=True).as_quat(scalar_first=True)
    space = space_of(14, 7, convention="egocentric", window=6, horizon=6, rotation=form)
    decoded = space.decode_actions(state, space.encode_actions(state, poses)).reshape(-1, 7)
    np.testing.assert_allclose(decoded[:, :3], poses.reshape(-1, 7)[:, :3], atol=1e-5)
    assert (rotation_of(decoded).inv() * rotation_of(poses.reshape(-1, 7))).magnitude().max() < 1e-5


def test_a_models_rough_6d_rotation_is_straightened():
    space = space_of(14, 7, convention="egocentric", horizon=1, rotation="6d")
    state = [[1, 0, 0, 1, 0, 0, 0] * 2]
    decoded = space.decode_actions(state, [[[0, 0, 0, 0, 3, 0, -2, 1, 0]]])
    np.testing.assert_allclose(decoded[0, 0], [1, 0, 0, 0.5**0.5, 0, 0, 0.5**0.5], atol=1e-6)


def test_a_step_that_leans_on_a_repeated_frame_is_padding():
    space = space_of(14, 7, convention="egocentric", window=3, horizon=5)
    assert space.encode_padding(np.array([[False, False, True]])).tolist() == [[False] * 3 + [True] * 2]


@pytest.mark.parametrize("mark", [[1e9] * 7, [0, 0, 0, 1, 0, 0, 0], [1, 2, 3, 0, 0, 0, 0]])
def test_lost_tracking_spoils_exactly_the_samples_that_would_use_it(mark):
    state = random_poses(np.random.default_rng(3), 20, 3)
    state[10, 14:] = state[19, 7:14] = state[1, :7] = mark
    space = space_of(21, 14, convention="egocentric", window=5, stride=2)
    unusable = np.flatnonzero(~space.usable_frames(state, state[:, 7:]))
    assert unusable.tolist() == [1, 6, 8, 10, 15, 16, 17, 18, 19]
    with pytest.raises(InputError, match="lost tracking"):
        space.encode_state(state[1:2])


def test_a_frame_whose_history_has_lost_tracking_makes_no_sample():
    space = ActionSpace(ActionSettings(convention="egocentric", window=1, horizon=1), 14, 7)
    state = np.tile(np.float32([1, 2, 3, 1, 0, 0, 0]), (6, 2))
    action = state[:, 7:].copy()
    state[1, 0] = 1e9
    assert np.flatnonzero(~space.usable_frames(state, action)).tolist() == [1]
    assert np.flatnonzero(~space.usable_frames(state, action, (-3, 0))).tolist() == [1, 4]
