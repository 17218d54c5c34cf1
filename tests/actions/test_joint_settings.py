"""Mobile ALOHA, grippers in other units, and angles that wrap, on the way to a model and back."""

import numpy as np
import pytest

from egopipe.actions import ActionSpace
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from tests.support import plain_policy as plain
from tests.support.statistics import space_of


@pytest.mark.setting("datasets.*.actions.gripper_range")
@pytest.mark.parametrize("state_dim", [14, 16])
@pytest.mark.parametrize(("closed", "opened"), [(0, 1), (5, 70), (1, -1)])
def test_mobile_aloha_follows_openpi_and_keeps_its_base(state_dim, closed, opened):
    settings = {"horizon": 3, "convention": "aloha", "gripper_range": [closed, opened]}
    space, random = space_of(state_dim, 16, **settings), np.random.default_rng(0)
    state, chunk = random.uniform(0.1, 0.9, state_dim), random.uniform(0, 1, (3, 16))
    recorded = state.copy()
    recorded[[6, 13]] = closed + (opened - closed) * state[[6, 13]]
    expected = np.concatenate([plain.aloha_state(state[:14]), state[14:]])
    np.testing.assert_allclose(space.encode_state([recorded])[0], expected, atol=1e-5)

    commands = np.hstack([plain.aloha_command(chunk[:, :14]), chunk[:, 14:]])
    commands[:, [6, 13]] = closed + (opened - closed) * commands[:, [6, 13]]
    np.testing.assert_allclose(space.decode_actions([recorded], [chunk])[0], commands, atol=1e-4)
    np.testing.assert_allclose(space.encode_actions([recorded], [commands])[0], chunk, atol=1e-5)


def test_a_relative_angle_may_turn_further_than_half_a_turn_and_comes_back_without_a_jump():
    space = space_of(2, 2, horizon=4, delta="0-1", wrap={"1": "degrees"})
    state, window = [[0, 170]], [[[350, -110], [350, -30], [350, 50], [350, 130]]]
    chunk = space.encode_actions(state, window)
    assert chunk[0].T.tolist() == [[350] * 4, [80, 160, 240, 320]]
    assert space.decode_actions(state, chunk)[0, :, 1].tolist() == [250, 330, 410, 490]


def test_an_absolute_angle_needs_the_value_that_it_stays_near():
    with pytest.raises(InputError, match="around"):
        space_of(2, 2, wrap={"1": "degrees"})


def test_a_model_file_needs_no_names_to_mean_the_same():
    wrap = {"roll": {"unit": "degrees", "around": 180}}
    named = ActionSpace(
        ActionSettings(horizon=1, delta=["roll"], wrap=wrap), 3, 2, ["roll", "load", "x"], ["x", "roll"]
    )
    for space in (named, ActionSpace(ActionSettings(**named.settings.model_dump(mode="json")), 3, 2)):
        assert space.encode_state([[-179, -179, 7]]).tolist() == [[181, -179, 7]]
        assert space.encode_actions([[-179, -179, 7]], [[[8, 178]]]).tolist() == [[[8, -3]]]


def test_a_delta_is_never_taken_from_a_goal_in_the_state():
    for state, origins in (
        (["ee_x", "ee_y", "target_x", "target_y"], [0, 1]),
        (["leader_x", "leader_y", "follower_x", "follower_y"], [2, 3]),
    ):
        assert (
            ActionSpace(ActionSettings(delta="0-1"), 4, 2, state, ["x", "y"]).settings.delta_origins
            == origins
        )
