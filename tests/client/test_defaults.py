"""What the client plays with no option set."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egopipe.policy.motion import motion_metadata
from egopipe.policy.recorded import recorded_in
from egopipe_client import Client, ClientError, Unsafe
from egopipe_client.motion import ActionLimiter
from tests.support.clients import at, patient, stepped
from tests.support.models import make_robot
from tests.support.rollouts import toy_robot, write_toy_model
from tests.support.serving import serving

SLOW = {"fps": 0.01, "timeout": 30, "pace": False}  # so that no action is outdated


class Episode(SimpleNamespace):
    def __len__(self):
        return len(self.action)


def largest_steps(*episodes, **actions):
    width = len(episodes[0][0])
    store = SimpleNamespace(
        episodes=[Episode(id="0", state=np.float32(each), action=np.float32(each)) for each in episodes],
        cameras=[],
        manifest=SimpleNamespace(about={}, state_names=None, action_names=None),
    )
    space = make_robot(actions={"horizon": 2} | actions, state_dim=width, action_dim=width).space
    return recorded_in(store, ["0"], space)["action_step"]


def default_limiter(state, action, names=None, hold=None, **actions):
    """Return the limiter of a client without options, for a model that was trained on this one episode."""
    store = SimpleNamespace(
        episodes=[Episode(id="0", state=np.float32(state), action=np.float32(action))],
        cameras=[],
        manifest=SimpleNamespace(about={}, state_names=names, action_names=names),
    )
    width, named = action.shape[1], {"state_names": names, "action_names": names}
    robot = make_robot(actions={"horizon": 2} | actions, state_dim=width, action_dim=width, **named)
    metadata = motion_metadata(replace(robot, recorded=recorded_in(store, ["0"], robot.space)))
    return ActionLimiter(metadata, None, hold)


def test_quaternions_that_flip_in_the_recordings_are_limited_by_their_rotation():
    turning = Rotation.from_rotvec(np.arange(60)[:, None] * 0.02 * np.array([0.6, 0.48, 0.64]))
    rows, signs = turning.as_quat(), np.random.default_rng(0).choice([-1, 1], (2, 60, 1))
    wrap = {f"action[{n}]": {"unit": "quaternion", "around": [0, 0, 0, 1]} for n in range(4)}
    limiter = default_limiter(*(signs * rows), wrap=wrap)
    start = limiter.standstill(np.float32(-rows[0]), np.float32(rows[1]))

    np.testing.assert_allclose(limiter.play(np.float32(0.98 * rows[1]), start), rows[1], atol=1e-6)
    assert not limiter.is_binding
    jumped = Rotation.from_quat(limiter.play(np.float32(rows[-1]), start))
    assert jumped.magnitude() == pytest.approx(2 * 0.02, rel=0.1)


@pytest.mark.parametrize(("planned", "played"), [(150, 143), (142, 142), (100, 139)])
def test_the_first_action_for_a_joint_that_sags_lies_as_near_to_it_as_the_recorded_ones(planned, played):
    state = np.tile(np.arange(60.0, 121)[:, None], 3)
    limiter = default_limiter(state, state + np.array([0, 0, 41]), ["pan", "lift", "elbow"])
    first = np.float32([100, 100, planned])
    assert limiter.play(first, limiter.standstill(np.float32([100] * 3), first))[2] == played


@pytest.mark.parametrize("hold", ["last", lambda last: last])
@pytest.mark.parametrize(
    ("angle", "planned", "played"),
    [(0, 380, 210), (0.05, 203, 203), (0, -50, 190), (0.6, 350, 350), (0.6, 900, 410)],
)
def test_a_first_action_that_no_joint_follows_starts_where_the_recordings_did(hold, angle, planned, played):
    """The state is a joint's angle, and the action a position in millimetres that moves by 5 a tick."""
    progress = np.linspace(0, 1, 41)[:, None]
    limiter = default_limiter(0.8 * progress, 200 + 200 * progress, hold=hold)
    first = np.float32([planned])
    assert limiter.play(first, limiter.standstill(np.float32([angle]), first)) == pytest.approx([played])


def test_a_loop_that_nothing_paces_is_held_to_the_recorded_rate(server):
    server.metadata |= {"targets": [0, 1], "action_step": [9, 9], "fps": 20}
    with Client(server.url) as client:
        client.step(at(0))
        started = time.monotonic()
        for tick in range(1, 11):
            client.step(at(tick))
        assert time.monotonic() - started > 8 / 20


def test_steps_are_measured_within_episodes_and_the_short_way_round():
    one, other = [[0, 178, 0], [3, -179, 0], [1, -178, 1]], [[90, 0, 0], [88, 1, 0]]
    wrap = {"action[1]": {"unit": "degrees", "around": 0}}
    assert largest_steps(one, other, [[500, 90, 0]], wrap=wrap) == [3, 3, 1]


def test_a_pose_steps_by_its_distance_and_angle_in_each_stride_and_not_where_tracking_was_lost():
    angles = np.pi + 0.05 * np.arange(-3, 4)  # through half a turn, where a rotation vector flips
    rotations = Rotation.from_euler("z", angles[:, None]).as_rotvec()
    rows = np.c_[np.arange(7)[:, None] * [0.003, 0.004, 0], rotations, np.arange(7) > 3]
    rows[0, :3] = 1e9
    found = largest_steps(rows, convention="relative_pose", stride=2)
    np.testing.assert_allclose(found, [0.01] * 3 + [0.1] * 3 + [1], rtol=1e-3)


def test_a_parked_joint_in_metres_does_not_borrow_the_step_of_one_in_degrees(server):
    ranges = [[-90, 90], [0.2, 0.2]]
    server.metadata |= {"targets": [0, 1], "action_step": [3, 0], "action_range": ranges, "fps": 10}
    server.extra = {"actions": np.full((7, 2), [5, 0.2], np.float32)}
    with Client(server.url, **SLOW) as client:
        played = np.array(stepped(client, range(25), lambda _: at(5)))
    np.testing.assert_allclose(played[:, 1], np.minimum(0.01 * np.arange(1, 26), 0.2), rtol=1e-4)


@pytest.mark.parametrize(
    ("known", "limits"),
    [
        ({"action_step": [13.5, 0.01]}, [27, 0.02]),
        ({"action_step": [0.25, 0]}, [0.5, 0.5]),  # a parked joint
        ({"action_range": [[-90, 90], [0, 1]]}, [18, 0.1]),  # as in 0.2, at 10 Hz
        ({"action_range": [[0, 4000], [0, 100]], "fps": 60, "action_names": ["pan", "gripper"]}, [200, 100]),
    ],
)
def test_the_limit_comes_from_the_recordings_and_binds_from_the_first_tick(server, caplog, known, limits):
    del server.metadata["action_step"]
    server.metadata |= {"targets": [0, 1]} | known
    server.extra = {"actions": np.full((7, 2), 1e5, np.float32)}
    with Client(server.url, **SLOW) as client:
        played = stepped(client, range(40), lambda _: at(5))
        assert client.limiting
    np.testing.assert_allclose(np.diff([[5, 0], *played], axis=0), [limits] * 40, rtol=1e-3)
    assert ["most ticks" in text for text in caplog.messages if "step limit" in text] == [False, True]


def test_motion_like_the_recorded_one_is_played_as_it_is_with_a_gripper_that_jumps(server, caplog):
    server.metadata |= {"targets": [0, 1], "action_step": [1, 100]}
    chunk = np.float32([[n, 100 * (n > 1)] for n in range(7)])
    server.extra = {"actions": chunk}
    with Client(server.url, **SLOW) as client:
        assert stepped(client, range(4)) == chunk[:4].tolist()
        assert not client.limiting
    assert not caplog.messages


@pytest.mark.parametrize(
    "actions",
    [
        np.float32([[0, 0]] * 6 + [[0, np.nan]]),
        np.float16([[np.inf, 0]] * 7),
        np.float64([[1e300, 0]] * 7),
        np.zeros((7, 1), np.float32),
        np.zeros(2),
        None,
    ],
)
@pytest.mark.parametrize("sound_ticks", [0, 3])
def test_a_reply_that_is_no_chunk_of_finite_numbers_is_never_played(server, actions, sound_ticks):
    with patient(server.url, on_warning="log") as client:
        stepped(client, range(sound_ticks))
        server.extra = {"actions": actions}
        with pytest.raises(ClientError, match="finite"):
            stepped(client, range(3, 5))


def test_a_state_that_is_not_finite_is_no_starting_point(server):
    server.metadata["targets"] = [0, 1]
    with patient(server.url) as client, pytest.raises(ClientError, match="not finite"):
        client.step(at(0) | {"state": [0, np.nan]})


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"state_dim": 0, "targets": None}, r"action\[0\], action\[1\]"),
        ({"state_dim": 0, "targets": None, "action_names": ["left", "right"]}, "left, right"),
        ({"convention": "aloha", "action_dim": 16, "targets": [*range(16)]}, r": action\[14\], action\[15\]"),
    ],
)
def test_what_may_be_a_velocity_needs_a_hold(server, metadata, named):
    server.metadata |= metadata
    with pytest.raises(ClientError, match=f"{named}.*hold"):
        Client(server.url)


def test_the_real_server_gives_warned_actions_only_to_a_client_that_asks_to_log(tmp_path):
    robot = toy_robot(recorded={"state_range": [[0, 0.1]] * 2})
    with serving(write_toy_model(tmp_path / "model.ckpt", robot)) as url:
        with patient(url) as client, pytest.raises(Unsafe, match="far outside"):
            client.step(at(50))
        with patient(url, on_warning="log") as client:
            assert client.step(at(50)).shape == (2,)


def test_a_server_of_release_0_2_is_refused_before_the_robot_moves(server):
    del server.metadata["strict"]
    with pytest.raises(ClientError, match="as new as this client"):
        patient(server.url)


def test_clients_that_end_episodes_together_in_one_folder_lose_none(server, tmp_path):
    together = threading.Barrier(3, timeout=30)

    def robot(ticks):
        with patient(server.url, record=tmp_path, fps=10, max_lag=99) as client:
            for _ in range(4):
                stepped(client, range(ticks))
                together.wait()
                client.end_episode(True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(robot, [2, 3, 4]))
    listed = [json.loads(line) for line in (tmp_path / "meta/episodes.jsonl").read_text().splitlines()]
    assert sorted(each["length"] for each in listed) == [2] * 4 + [3] * 4 + [4] * 4
    assert len(list(tmp_path.glob("data/*/*.parquet"))) == 12
    assert len((tmp_path / "trials.csv").read_text().splitlines()) == 13
