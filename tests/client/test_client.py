"""The client's loop, against a scripted server and against the real one, both on loopback."""

import ast
import re
import runpy
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from urllib.parse import urlsplit

import gymnasium
import numpy as np
import pytest
from websockets.server import ServerProtocol

from egopipe import load_policy
from egopipe.config.rollout import RolloutSettings
from egopipe.images import resize
from egopipe_client import Client, ClientError, Refused, ServerLost, Unsafe
from egopipe_client.link import Link
from egopipe_client.motion import ActionLimiter
from egopipe_client.observations import Shrinker
from tests.support.clients import answered, at, patient, stepped
from tests.support.files import ROOT
from tests.support.rollouts import plain_episode, see_toy, toy_robot, write_toy_model
from tests.support.serving import serving


@pytest.mark.parametrize(("chunking", "frames"), [("plain", 1), ("guided", 3), ("trained", 1)])
def test_an_episode_is_that_of_a_plain_loop_at_the_same_delay(tmp_path, chunking, frames):
    history = tuple(range(1 - frames, 1)) if frames > 1 else None
    robot = toy_robot(actions={"horizon": 7, "delta": "0-1"}, recorded={}, history=history)
    file = write_toy_model(tmp_path / "model.ckpt", robot, max_delay=2, frames=frames)
    policy, env = load_policy(file, device="cpu"), gymnasium.make("Swirl-v0", disable_env_checker=True)
    infer = policy.infer
    policy.infer = lambda seen, previous=(), **keys: infer(
        seen, **{"previous": previous, **keys} if len(previous) else {}
    )
    expected, *_ = plain_episode(policy, env, seed=41, delay=1, chunking=chunking)
    assert len(expected) > 9

    observation, _ = env.reset(seed=41)
    with serving(file) as url, patient(url, chunking=chunking) as client:
        for action in expected:
            np.testing.assert_array_equal(client.step(see_toy(observation, env)), action)
            observation, *_ = env.step(action)  # it writes into the arrays that the client was given
            answered(client)


def test_a_late_chunk_starts_at_the_present_and_the_next_request_allows_for_it(server):
    with patient(server.url) as client:
        stepped(client, range(3))
        server.answers = threading.Semaphore(0)
        meanwhile = [client.step(at(tick)).tolist() for tick in (3, 4, 5)]
        server.answers.release(99)
        answered(client)
        assert meanwhile + stepped(client, [6]) == [[0, 3], [0, 4], [0, 5], [3, 3]]
        assert (client.delay, client.holding) == (3, False)
    assert server.requests[-1]["delay"] == 3
    assert server.requests[-1]["previous"].tolist() == [[3, 3], [3, 4], [3, 5], [3, 6]]


def test_it_holds_when_the_chunk_runs_out_and_drops_one_that_comes_too_late(server, caplog):
    with patient(server.url, hold=lambda last: last * [1, 0]) as client:
        stepped(client, range(3))
        server.answers = threading.Semaphore(0)
        assert [client.step(at(tick)).tolist() for tick in range(3, 10)][3:] == [[0, 6], *[[0, 0]] * 3]
        server.answers.release(99)
        answered(client)
        assert stepped(client, [10]) == [[0, 0]]
        assert client.holding
        assert stepped(client, [11]) == [[10, 1]]
        server.answers = threading.Semaphore(0)
        for tick in range(12, 25):
            client.step(at(tick))
        assert client.holding  # again, which is not logged
        server.answers.release(99)
        stepped(client, range(25, 28))
        assert not client.holding
    assert not server.requests[2]["previous"].any()
    assert [each.message[:15] for each in caplog.records] == ["The robot holds", "A fresh chunk h"]


@pytest.mark.parametrize(("copy_frames", "sent"), [(True, 53), (False, 0)])
def test_a_frame_is_safe_from_its_driver_unless_copying_is_off(server, copy_frames, sent):
    with patient(server.url, copy_frames=copy_frames) as client:
        stepped(client, range(3))
        client._worker.submit((overwritten := threading.Event()).wait, 30)
        client.step(seen := at(3))
        seen["images"]["front"][:] = 0
        overwritten.set()
        answered(client)
    assert (server.requests[1]["images"]["front"] == sent).all()


def test_a_chunk_from_before_a_pause_is_not_played(server, caplog):
    with patient(server.url, fps=100, max_lag=0.05) as client:
        first = client.step(at(0)).tolist()
        time.sleep(0.1)
        assert client.step(at(1)).tolist() == first
        assert client.holding
    assert "It paused" in caplog.text


def test_a_new_episode_gets_nothing_of_the_last(server):
    with patient(server.url) as client:
        stepped(client, range(4))
        client.end_episode()
        assert stepped(client, [50, 51]) == [[50, 0], [50, 1]]
    assert not server.requests[2]["previous"].size


def test_it_holds_while_the_real_server_is_away_and_then_goes_on(tmp_path, caplog):
    file = write_toy_model(tmp_path / "model.ckpt")
    with serving(file) as url:
        client = patient(url)
        stepped(client, range(3))
    with client:
        last, *held = stepped(client, range(3, 8))
        assert (held, client.holding) == ([last] * 4, True)
        with serving(file, port=urlsplit(url).port):
            assert stepped(client, range(8, 12))[-1] != last
            assert not client.holding
    assert caplog.text.count("holds while the client reconnects") == 1


def test_a_silent_server_counts_as_lost_and_its_late_reply_is_never_used(server):
    with patient(server.url) as client:
        stepped(client, range(3))
        server.answers = threading.Semaphore(0)
        with pytest.MonkeyPatch.context() as patch:  # on a busy machine, any other reply may be as late
            patch.setattr(client._requester.link, "_timeout", 0.05)
            stepped(client, [3])
        server.answers.release(99)
        assert stepped(client, range(4, 7)) == [[0, 3], [0, 3], [5, 1]]


@pytest.mark.parametrize(
    ("key", "value"),
    [("action_names", ["y", "x"]), ("action_range", [[0, 4095]] * 2), ("default_prompt", "pour")],
)
def test_another_model_after_a_restart_stops_it(server, key, value):
    with patient(server.url) as client:
        stepped(client, range(3))
        server.metadata[key] = value
        server.hang_up()
        with pytest.raises(ClientError, match=f"another model, which differs in {key}"):
            stepped(client, range(3, 9))


@pytest.mark.parametrize(
    ("extra", "error"), [({"warnings": ["Dark: 1."]}, Unsafe), ({"refusal": "Dark: 1."}, Refused)]
)
def test_a_warning_or_a_refusal_stops_the_episode(server, extra, error):
    with patient(server.url) as client:
        stepped(client, range(3))
        server.extra = extra
        stepped(client, [3])
        server.extra = {}
        for _ in range(2):
            with pytest.raises(error, match="Dark"):
                client.step(at(4))
        client.end_episode()
        assert stepped(client, [9]) == [[9, 0]]


def test_warnings_can_be_logged_once_instead(server, caplog):
    with patient(server.url, on_warning="log") as client:
        for tick in range(9):
            server.extra = {"warnings": [f"Dark: {tick}."]}
            stepped(client, [tick])
    assert caplog.messages == ["Dark: 0."]


def test_the_limit_starts_from_the_state_and_the_server_is_told_what_will_really_run(server):
    server.metadata |= {"targets": [0, 1], "state_kept": [0, 2]}
    with patient(server.url, max_step=[9, 0.5]) as client:
        actions = stepped(client, range(4), lambda tick: at(tick) | {"state": [tick, 77, -3]})
    assert [second for _, second in actions] == [-2.5, -2, -1.5, -1]
    assert server.requests[1]["previous"][:, 1].tolist() == [-1, -0.5, 0, 0.5]


@pytest.mark.parametrize(
    ("options", "metadata", "cause"),
    [
        ({"hold": None}, {"targets": [None, None]}, "Say how to hold"),
        ({"max_step": None}, {}, "Give max_step"),
        ({"fade": -1}, {}, "from 0"),
        ({"record": "s3://lab/trials"}, {}, "local folder"),
        ({"chunking": "trained"}, {}, "Choose from: plain, guided"),
        ({"max_step": [1, 2, 3]}, {}, "each of 2 actions"),
        ({"max_step": float("nan")}, {}, "above 0"),
        ({"execute": 0}, {}, "above 0"),
        ({"on_warning": "ignore"}, {}, "stop, log"),
    ],
)
def test_mistakes_are_refused_before_the_robot_moves(server, options, metadata, cause):
    server.metadata |= metadata
    with pytest.raises(ClientError, match=cause):
        patient(server.url, **options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"images": {"front": None}}, "The camera 'front' gave None"),
        ({"state": {"pan": 1}}, "The state gave {'pan': 1}"),
        ({"joints": [0, 0]}, "with nothing else"),
    ],
)
def test_a_failed_reading_is_named(server, change, cause):
    with patient(server.url) as client, pytest.raises(ClientError, match=cause):
        client.step(at(0) | change)


def test_an_absent_server_a_wrong_address_and_a_wrong_key_are_explained(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ServerLost, match="Start `egopipe serve`"):
            Client(f"127.0.0.1:{unused.getsockname()[1]}", timeout=0.05)
    with serving(write_toy_model(tmp_path / "model.ckpt"), api_key="k") as url:
        with pytest.raises(ClientError, match="such as ws://"):
            Client(url.replace("ws:", "http:"))
        with pytest.raises(Refused, match=r"API key.*EGOPIPE_API_KEY"):
            Client(url, api_key="wrong")
        patient(url, api_key="k").close()


def test_frames_are_shrunk_as_conversion_does():
    frame = np.random.default_rng(0).integers(0, 256, (121, 161, 3), np.uint8)
    forms = {"a": frame, "b": frame.transpose(2, 0, 1) / 255, "square": frame[:, :121], "unknown": frame}
    found = Shrinker(dict.fromkeys(["a", "b", "square"], (30, 40)))({"images": forms})["images"]
    for name, expected in (forms | dict.fromkeys("ab", resize(frame, 30, 40))).items():
        np.testing.assert_array_equal(found[name], expected)


class Arm:
    """Has the two methods of a LeRobot `Robot`, and reuses its frame as a camera's driver may."""

    observation_features = action_features = ("lift.pos", "pan.pos")

    def __init__(self):
        self.sent, self.frame = [], np.zeros((16, 16, 3), np.uint8)

    def get_observation(self):
        self.frame[:] = 50 + len(self.sent)
        return {"lift.pos": 0.5, "pan.pos": 0.25, "front": self.frame, "spare": self.frame}

    def send_action(self, action):
        self.sent.append(action)


@pytest.mark.parametrize("names", [["pan.pos", "lift.pos"], ["pan", "lift"]])
def test_the_lerobot_example_goes_by_the_joints_names(tmp_path, names):
    robot, arm = toy_robot(state_names=names, action_names=names, recorded={}, fps=50), Arm()
    file = write_toy_model(tmp_path / "model.ckpt", robot)
    with serving(file) as url, Client(url, max_step=99, hold="last") as client:
        run_trial = runpy.run_path(ROOT / "client/examples/lerobot_trial.py")["run_trial"]
        run_trial(arm, client, seconds=0.1)
        arm.action_features = ("pan.pos", "tilt.pos")
        with pytest.raises(ClientError, match="tilt"):
            run_trial(arm, client, seconds=0.1)
    seen = {"state": [0.25, 0.5], "images": {"front": np.full((16, 16, 3), 50, np.uint8)}}
    assert len(arm.sent) == 5
    assert arm.sent[0] == dict(
        zip(["pan.pos", "lift.pos"], load_policy(file, device="cpu").infer(seen)["actions"][0], strict=True)
    )


def test_the_docs_example_runs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.metadata |= {"fps": 2000, "targets": [0, 1], "action_step": [9, 9]}
    page = (ROOT / "docs/deploy.md").read_text()
    (text,) = re.findall(r"```python\n(from egopipe_client.*?)```", page, re.DOTALL)
    sent = []
    names = {
        "read_joints": lambda: [0, 0],
        "read_camera": lambda: at(0)["images"]["front"],
        "move": sent.append,
    }
    exec(text.replace("ws://127.0.0.1:8000", server.url), names)
    assert len(sent) == 300
    assert (tmp_path / "trials/trials.csv").read_text().splitlines()[1].startswith("0,a,1,300,")


def test_the_package_is_python_3_10_and_imports_only_what_it_declares():
    declared = set(re.findall(r'"(\w+)>=', (ROOT / "client/pyproject.toml").read_text()))
    imported = set()
    for file in (ROOT / "client/egopipe_client").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                imported.add((getattr(node, "module", None) or node.names[0].name).partition(".")[0])
    assert imported - sys.stdlib_module_names == declared - {"hatchling"} | {"egopipe_client"}


@pytest.mark.parametrize(
    ("third", "target", "refused"),
    [
        ("base.0", None, True),
        (None, None, True),
        ("x.vel", 2, True),
        ("left_gripper", None, False),
        ("yaw", None, True),
        ("elbow", None, False),
        ("forward", 4, True),
        ("twist.linear.x", 2, True),
    ],
)
def test_one_velocity_among_positions_is_not_repeated_either(server, third, target, refused):
    names = third and ["level.pos", "lift.pos", third]
    server.metadata |= {"action_dim": 3, "action_names": names, "targets": [0, 1, target]}
    server.metadata["state_names"] = ["level.pos", "lift.pos", "yaw", "elbow", "odom_vx"]
    server.metadata["action_range"] = [[-1, 1], [-1, 1], [2, 3] if third == "elbow" else [0, 1]]
    with pytest.raises(ClientError, match=third or r"action\[2\]") if refused else nullcontext():
        Client(server.url).close()
    patient(server.url, hold="last").close()


def test_the_limit_takes_an_angle_that_wraps_the_short_way_round(tmp_path):
    actions = {"horizon": 7, "delta": "0-1", "wrap": {"action[1]": "degrees"}}
    file = write_toy_model(tmp_path / "model.ckpt", toy_robot(actions=actions, recorded={}))
    with serving(file) as url, patient(url) as client:
        motion = ActionLimiter(client.metadata, 5, None)
    played = motion.simulate(np.float32([[-179, -179], [-170, -170]]), np.float32([179, 179]), 0)
    assert played.tolist() == [[174, -179], [169, -174]]


def test_the_limit_covers_a_hold_of_a_position_and_lets_a_velocity_stop_at_once(server):
    server.metadata["targets"] = [0, None]
    with patient(server.url, max_step=1, hold=np.zeros_like) as client:
        stepped(client, [50, 51, 52])
        server.hang_up()
        assert stepped(client, [53, 54]) == [[50, 3], [49, 0]]


def test_a_first_observation_that_waited_for_the_server_is_not_acted_on(server):
    with patient(server.url, max_lag=0.05, hold=np.zeros_like) as client:
        server.hang_up()  # reconnecting takes at least 0.1 s
        assert stepped(client, [7, 8, 9]) == [[0, 0], [0, 0], [8, 1]]


def test_a_server_that_stops_reading_counts_as_lost():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        link = Link(f"127.0.0.1:{listener.getsockname()[1]}", None, 30)
        opening, protocol = pool.submit(link.open), ServerProtocol()
        with listener.accept()[0] as deaf:
            while not (events := protocol.events_received()):
                protocol.receive_data(deaf.recv(4096))
            protocol.send_response(protocol.accept(events[0]))
            protocol.send_binary(b"\x80")
            deaf.sendall(b"".join(protocol.data_to_send()))
            opening.result()
            link._timeout = 0.05
            with pytest.raises(ServerLost, match="no answer"):
                pool.submit(link.ask, {"state": np.zeros(2_000_000)}).result(15)


@pytest.mark.parametrize(
    ("horizon", "chunking", "every"),
    [(16, "plain", 8), (50, "plain", 8), (16, "trained", 4), (50, "trained", 8)],
)
def test_by_default_it_asks_as_often_as_a_rollout_does(server, horizon, chunking, every):
    server.metadata |= {"chunkings": ["plain", "guided", chunking], "horizon": horizon, "max_delay": 2}
    server.extra["actions"] = np.zeros((horizon, 2), np.float32)
    with patient(server.url, chunking=None, execute=None) as client:
        stepped(client, range(17))
    assert [each["state"][0] for each in server.requests] == [*range(0, 17, every)]
    assert {each.get("chunking", "plain") for each in server.requests} == {chunking}
    assert RolloutSettings(env="pusht", chunking=chunking, delay=1).interval(horizon) == every


@pytest.mark.parametrize(("horizon", "delay"), [(4, 1), (8, 3), (16, 7), (32, 12)])
def test_by_default_a_slow_server_starves_neither_the_client_nor_a_rollout(server, horizon, delay):
    server.metadata["horizon"] = horizon
    server.extra["actions"] = np.zeros((horizon, 2), np.float32)
    with patient(server.url, chunking="plain", execute=None) as client:
        stepped(client, [0])
        client._delays.append(delay)  # as if the first reply had taken as long as the others
        server.answers = threading.Semaphore(0)
        for tick in range(1, 3 * horizon):
            if client._episode.pending and tick == client._episode.asked.tick + delay:
                server.answers.release()
                answered(client)
            client.step(at(tick))
            assert not client.holding
        server.answers.release()
    assert delay <= RolloutSettings(env="pusht", delay=delay).interval(horizon) <= horizon - delay


@pytest.mark.parametrize(("fade", "rows"), [({}, 1), ({"fade": 2}, 3)])
def test_guidance_pulls_only_for_the_delay_and_the_fade(server, fade, rows):
    options = {"fps": 0.01, "pace": False, "max_step": 99, "hold": "last"}
    with Client(server.url, chunking="guided", **options, **fade) as client:
        stepped(client, range(2))
    assert server.requests[1]["previous"].tolist() == [[0, 1 + n] for n in range(rows)]
