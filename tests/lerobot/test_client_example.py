"""The client's example, with LeRobot's own class for the SO-101 arm."""

import runpy
from unittest.mock import MagicMock, patch

import numpy as np

from egopipe import load_policy
from egopipe_client import Client
from tests.support.files import ROOT
from tests.support.rollouts import toy_robot, write_toy_model
from tests.support.serving import serving

MOTORS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]


def test_the_example_drives_an_so101_whose_bus_and_camera_are_stand_ins(tmp_path):
    from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig

    with patch("lerobot.robots.so_follower.so_follower.SerialMotorsBus"):
        arm = SO101Follower(SO101FollowerConfig(port="unused", calibration_dir=tmp_path))
    arm.bus.motors = dict.fromkeys(MOTORS)
    arm.bus.sync_read.return_value = {motor: float(number) for number, motor in enumerate(MOTORS)}
    camera, frame = MagicMock(), np.full((16, 16, 3), 90, np.uint8)
    camera.read_latest.return_value = camera.async_read.return_value = frame
    camera.use_rgb, camera.use_depth = True, False
    arm.cameras = {"front": camera}

    names = [f"{motor}.pos" for motor in MOTORS]
    robot = toy_robot(state_dim=6, action_dim=6, state_names=names, action_names=names, recorded={})
    file = write_toy_model(tmp_path / "model.ckpt", robot)
    with serving(file) as url, Client(url, max_step=np.inf, hold="last") as client:
        runpy.run_path(ROOT / "client/examples/lerobot_trial.py")["run_trial"](arm, client, seconds=0.3)

    expected = load_policy(file, device="cpu").infer({"state": range(6), "images": {"front": frame}})[
        "actions"
    ]
    goals = [call.args for call in arm.bus.sync_write.call_args_list]
    assert goals == [("Goal_Position", dict(zip(MOTORS, action, strict=True))) for action in expected[:3]]
