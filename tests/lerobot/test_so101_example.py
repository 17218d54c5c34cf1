"""Takeovers with the leader arm, on LeRobot's own classes for the SO-101, whose buses are stand-ins."""

import importlib
import io
import os
import queue
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

from egopipe_client import ServerLost
from tests.support.converting import convert
from tests.support.files import ROOT
from tests.support.rollouts import toy_robot, write_toy_model
from tests.support.serving import serving


class Bus:
    """Motors that go where they are told. `each_read` may move them."""

    def __init__(self, motors, **_):
        self.motors, self.is_connected, self.is_calibrated = motors, False, True
        self.angles, self.goals, self.each_read = np.zeros(len(motors)), [], lambda: None

    def connect(self, *_, **__):
        self.is_connected = True

    def disconnect(self, disable_torque=True):
        self.is_connected, self.has_torque = False, not disable_torque

    def sync_read(self, *_, **__):
        self.each_read()
        return dict(zip(self.motors, self.angles.tolist(), strict=True))

    def sync_write(self, _, goals):
        self.angles = np.array([goals[motor] for motor in self.motors])
        self.goals.append(self.angles)

    def __getattr__(self, name):  # the motors' settings
        return MagicMock()


def test_the_leader_takes_over_without_a_jump_and_the_executed_actions_are_recorded(tmp_path, monkeypatch):
    import draccus

    monkeypatch.syspath_prepend(ROOT / "client/examples")
    monkeypatch.setattr("lerobot.robots.so_follower.so_follower.SerialMotorsBus", Bus)
    monkeypatch.setattr("lerobot.teleoperators.so_leader.so_leader.SerialMotorsBus", Bus)
    example, keys = importlib.import_module("so101"), queue.SimpleQueue()
    stdin = MagicMock(__iter__=lambda _: iter(keys.get, None), isatty=lambda: False)
    monkeypatch.setattr(sys, "stdin", stdin)
    devices = [
        *("--robot.type=so101_follower", "--robot.port=unused", f"--robot.calibration_dir={tmp_path}"),
        *("--teleop.type=so101_leader", "--teleop.port=unused", f"--teleop.calibration_dir={tmp_path}"),
    ]
    own = ["--robot.max_relative_target=2.5", f"--record={tmp_path / 'out'}", "--trials=1"]
    options = draccus.parse(example.Options, args=[*devices, *own])
    robot = example.make_robot_from_config(options.robot)
    leader = example.make_teleoperator_from_config(options.teleop)
    monkeypatch.setattr(example, "make_robot_from_config", lambda _: robot)
    monkeypatch.setattr(example, "make_teleoperator_from_config", lambda _: leader)
    camera = MagicMock(use_rgb=True, use_depth=False, is_connected=False)
    camera.connect.side_effect = lambda: setattr(camera, "is_connected", True)
    frames = (np.full((16, 16, 3), 60 + n % 100, np.uint8) for n in range(10**6))
    camera.read_latest.side_effect = camera.async_read.side_effect = frames
    robot.cameras = {"front": camera}

    leader.bus.angles += 30  # far from the follower
    script = iter([None] * 4 + [""] + [None] * 14 + [""] + [None] * 8 + ["y"])
    look, guide, first_goal = example.Operator.look, example.Operator.guide, []

    def types_and_looks(operator):
        first_goal.append(len(robot.bus.goals))
        if (line := next(script)) is not None:
            keys.put(line + "\n")
            while operator._lines.empty():
                pass
        if operator.has_control and len(first_goal) > 8:  # the hand rests at first
            leader.bus.angles = leader.bus.angles + 2
        look(operator)

    def guides(operator, *arguments):
        leader.bus.each_read = lambda: (keys.put("\n"), setattr(leader.bus, "each_read", lambda: None))
        guide(operator, *arguments)

    monkeypatch.setattr(example.Operator, "look", types_and_looks)
    monkeypatch.setattr(example.Operator, "guide", guides)
    names = list(robot.action_features)
    recorded = {"action_step": [9] * 6, "targets": list(range(6))}
    about = toy_robot(state_dim=6, action_dim=6, state_names=names, action_names=names, recorded=recorded)
    with serving(write_toy_model(tmp_path / "model.ckpt", about)) as options.url:
        example.main(options)
    keys.put(None)
    assert not robot.bus.has_torque

    (episode,) = convert(tmp_path / "out").episodes
    goals = np.array(robot.bus.goals[first_goal[0] : first_goal[-1]])
    np.testing.assert_allclose(episode.action, goals, atol=1e-5)
    assert episode.succeeded and np.flatnonzero(episode.marks["intervention"]).tolist() == [*range(4, 19)]
    moves = np.diff(goals, axis=0)
    np.testing.assert_allclose(moves[3:7], 0, atol=1e-5)  # the arm waits for the hand to move
    np.testing.assert_allclose(moves[7:18], 2.5, atol=1e-5)  # 1.5 times the hand's, cut by LeRobot
    np.testing.assert_allclose(moves[18], 0, atol=1e-5)  # it holds until the policy has planned anew
    assert np.abs(moves[19:]).max() > 0


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "client/examples")
    return importlib.import_module("so101")


@pytest.fixture
def rig(example, monkeypatch):
    """An arm whose camera has failed. `events` lists its goals, and how its motors were left."""
    rig = MagicMock(events=[])
    robot, config = rig.robot, rig.robot.config
    robot.action_features, config.disable_torque_on_disconnect = ["lift.pos"], True
    robot.bus.sync_read.return_value = {"lift": 50}
    robot.get_observation.side_effect = TimeoutError("no frame")
    robot.send_action.side_effect = lambda goal: rig.events.append(goal["lift.pos"])
    robot.__exit__.side_effect = lambda *_: rig.events.append(
        "motors off" if config.disable_torque_on_disconnect else "motors on"
    )
    rig.leader.get_action.side_effect = [{"lift.pos": 50}, {"lift.pos": 40}]
    rig.ticks = rig.client.__enter__.return_value.ticks
    rig.ticks.side_effect = [(), range(2)]  # before the trial, and after it
    monkeypatch.setattr(example, "make_robot_from_config", lambda _: robot)
    monkeypatch.setattr(example, "make_teleoperator_from_config", lambda _: rig.leader)
    monkeypatch.setattr(example, "Client", lambda *_, **__: rig.client)
    monkeypatch.setattr(example, "run_trial", rig.run_trial)
    return rig


@pytest.mark.parametrize("error", [ServerLost("gone"), TimeoutError("no frame"), KeyboardInterrupt()])
@pytest.mark.parametrize("has_leader", [True, False])
def test_after_an_error_the_motors_stay_on_until_the_arm_is_safe(
    example, rig, monkeypatch, error, has_leader
):
    if not has_leader:
        rig.leader.get_action.side_effect = ConnectionError("unplugged")
    rig.run_trial.side_effect = error
    monkeypatch.setattr(example.Operator, "_read", lambda _: None)
    monkeypatch.setattr(example.Operator, "_next_line", lambda _: rig.events.append("Enter"))
    with pytest.raises(type(error)):
        example.main(example.Options(None, None, "unused"))
    assert rig.events == ["Enter", *([50, 40] if has_leader else []), "Enter", "motors off"]


@pytest.mark.parametrize(("last_key", "motors"), [(b"\n", "motors off"), (b"\x04", "motors on")])
def test_after_ctrl_d_only_enter_turns_the_motors_off(example, rig, monkeypatch, last_key, motors):
    keyboard, terminal = os.openpty()

    def ticks_then(key, count):
        yield from range(count)
        os.write(keyboard, key)

    rig.ticks.side_effect = [ticks_then(b"\x04", 0), ticks_then(last_key, 2)]
    monkeypatch.setattr(sys, "stdin", os.fdopen(terminal))
    with pytest.raises(KeyboardInterrupt):
        example.main(example.Options(None, None, "unused"))
    assert rig.events == [50, 40, motors]


def test_without_a_keyboard_the_motors_stay_on(example, rig, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    with pytest.raises(SystemExit, match="terminal"):
        example.main(example.Options(None, None, "unused"))
    assert rig.events == ["motors on"] and "stay on" in capsys.readouterr().out


def test_only_an_empty_line_hands_back(example, monkeypatch):
    monkeypatch.setattr(example.Operator, "_read", lambda _: None)
    operator, in_control = example.Operator(None), []
    for line in "yes", "yes", "", "":
        operator._lines.put(line)
        operator.look()
        in_control.append(operator.has_control)
    assert in_control == [True, True, False, True]
