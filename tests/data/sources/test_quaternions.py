"""A commanded quaternion that flips between q and -q is stored with one sign."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egopipe.actions.quaternions import without_flips
from egopipe.policy.motion import motion_metadata
from egopipe.policy.recorded import recorded_in
from egopipe_client.motion import ActionLimiter
from tests.support.bags import recording
from tests.support.converting import convert, stop_of
from tests.support.models import make_robot


def pointing_down(ticks, phase):
    """Return poses that wobble about half a turn, where a quaternion with w >= 0 flips."""
    wobble = np.sin(ticks[:, None] / [4, 7, 9] + phase)
    turned = Rotation.from_euler("xyz", [np.pi, 0, 0] + wobble * [0.05, 0.2, 0.2])
    return np.c_[wobble, turned.as_quat(canonical=True)]


@pytest.mark.parametrize("storage", ["mcap", "ros1"])
def test_a_bags_action_gets_one_sign_and_the_client_starts_from_a_state_of_either(tmp_path, storage):
    ticks, settings = np.arange(40), {"state": "/pose", "action": "/target"}
    for episode in range(3):
        with recording(tmp_path / "bags" / f"{episode}{'.bag' * (storage == 'ros1')}", storage) as bag:
            for topic, lead in ("/pose", 0), ("/target", 0.3):
                for tick, row in enumerate(pointing_down(ticks + lead, 2 * episode)):
                    parts = (
                        bag.make("geometry_msgs/Point", *row[:3]),
                        bag.make("geometry_msgs/Quaternion", *row[3:]),
                    )
                    bag.add(topic, 100 * tick, bag.make("geometry_msgs/Pose", *parts))
    store = convert(tmp_path / "bags", settings)
    assert not stop_of(tmp_path / "bags", settings)
    for number, episode in enumerate(store.episodes):
        sent = pointing_down(ticks + 0.3, 2 * number)
        sent[:, 3:] *= np.sign(sent[:, [3]])
        np.testing.assert_allclose(episode.action, sent, atol=1e-6)
        np.testing.assert_allclose(episode.state, pointing_down(ticks, 2 * number), atol=1e-6)

    robot = make_robot(actions={"horizon": 2}, state_dim=7, action_dim=7)
    robot = replace(robot, recorded=recorded_in(store, [each.id for each in store.episodes], robot.space))
    limiter, episode = ActionLimiter(motion_metadata(robot), None, None), store.episodes[0]
    flipped = episode.state[:, 3].argmin()
    state, action = episode.state[flipped], episode.action[flipped]
    np.testing.assert_allclose(limiter.play(action, limiter.standstill(state, action)), action, atol=1e-6)


@pytest.mark.parametrize(
    ("prefix", "axes", "scale", "is_mended"),
    [
        ("tool.q", "wxyz", 1, True),
        ("ee_quat_", "xyzw", 1, True),
        ("tool.", "xyzw", 1, False),
        ("q", "xyzw", 2, False),
    ],
)
def test_only_what_is_named_as_a_quaternion_and_has_length_one_is_changed(prefix, axes, scale, is_mended):
    rows = scale * pointing_down(np.arange(40), 0)[:, 3:]
    expected = rows * np.sign(rows[:, [0]]) if is_mended else rows.copy()
    np.testing.assert_array_equal(without_flips(rows, [prefix + axis for axis in axes]), expected)
