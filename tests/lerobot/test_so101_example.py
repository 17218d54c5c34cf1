"""Takeovers with the leader arm, on LeRobot's own classes for the SO-101, whose buses are stand-ins."""

import importlib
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
    monkeypatch.setattr(sys, "stdin", iter(keys.get, None))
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
    module = importlib.import_module("so101")
    monkeypatch.setattr(module.Operator, "_read", lambda _: None)
    return module


@pytest.mark.parametrize("error", [ServerLost("gone"), TimeoutError("no frame"), KeyboardInterrupt()])
@pytest.mark.parametrize("has_leader", [True, False])
def test_after_an_error_the_motors_stay_on_until_the_arm_is_safe(example, monkeypatch, error, has_leader):
    robot, leader, client, events = MagicMock(action_features=["lift.pos"]), MagicMock(), MagicMock(), []
    robot.bus.sync_read.return_value = {"lift": 50}
    robot.get_observation.side_effect = TimeoutError("no frame")
    robot.send_action.side_effect = lambda goal: events.append(goal["lift.pos"])
    robot.__exit__.side_effect = lambda *_: events.append("motors off")
    poses = [{"lift.pos": 50}, {"lift.pos": 40}] if has_leader else [ConnectionError("unplugged")]
    leader.get_action.side_effect = poses
    client.__enter__.return_value.ticks.side_effect = [(), range(2)]  # before the trial, and after it
    monkeypatch.setattr(example, "make_robot_from_config", lambda _: robot)
    monkeypatch.setattr(example, "make_teleoperator_from_config", lambda _: leader)
    monkeypatch.setattr(example, "Client", lambda *_, **__: client)
    monkeypatch.setattr(example, "run_trial", MagicMock(side_effect=error))
    monkeypatch.setattr(example.Operator, "_next_line", lambda _: events.append("Enter"))
    with pytest.raises(type(error)):
        example.main(example.Options(None, None, "unused"))
    assert events == ["Enter", *([50, 40] if has_leader else []), "Enter", "motors off"]


def test_only_an_empty_line_hands_back(example):
    operator, in_control = example.Operator(None), []
    for line in "yes", "yes", "", "":
        operator._lines.put(line)
        operator.look()
        in_control.append(operator.has_control)
    assert in_control == [True, True, False, True]
