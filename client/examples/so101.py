"""Trials of a served policy on an SO-101, in which a person can take over with the leader arm.

It takes LeRobot's own `--robot.*` and `--teleop.*` options. See docs/improving.md.
"""

import queue
import sys
import threading
from dataclasses import dataclass
from typing import Any

import draccus
from lerobot.cameras import opencv, realsense  # noqa: F401 (importing a device registers its `type`)
from lerobot.robots import RobotConfig, make_robot_from_config, so_follower  # noqa: F401
from lerobot.teleoperators import TeleoperatorConfig, make_teleoperator_from_config, so_leader  # noqa: F401
from lerobot_trial import Clutch, run_trial

from egopipe_client import Client, ClientError

_VERDICTS = {"y": True, "n": False}
_TO_REST = "Lower the arm to rest with the leader, and press Enter to turn its motors off."


@dataclass
class Options:
    robot: RobotConfig
    teleop: TeleoperatorConfig
    record: str  # the folder for the episodes and trials.csv
    url: str = "ws://127.0.0.1:8000"
    trials: int = 10
    seconds: float = 30.0  # the longest trial
    task: str | None = None


class Operator:
    """The person at the keyboard. Enter takes over and hands back, and y or n with Enter ends the trial."""

    def __init__(self, leader: Any) -> None:
        self.leader, self.has_control = leader, False
        self.success: bool | None = None
        self._has_keyboard = True
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        while self._has_keyboard:
            for line in sys.stdin:
                self._lines.put(line.strip().lower())
            self._has_keyboard = sys.stdin.isatty()  # a terminal goes on after Ctrl-D
            self._lines.put(None)

    def _next_line(self) -> str:
        if (line := self._lines.get()) is not None:
            return line
        if self._has_keyboard:
            raise KeyboardInterrupt
        self._lines.put(None)  # for whoever waits next
        sys.exit("The keyboard's input has ended, so nobody could take over. Use a terminal.")

    def look(self) -> None:
        if self._lines.empty():
            return
        line = self._next_line()
        self.success = _VERDICTS.get(line)
        if self.success is None:
            self.has_control = bool(line) or not self.has_control  # a mistyped verdict never hands back
            print("You have control." if self.has_control else "The policy has control.")

    def guide(self, robot: Any, client: Client, request: str) -> None:
        """Let the leader move the arm, unrecorded, until Enter."""
        while not self._lines.empty():  # a key that was meant for the last trial must not start this one
            self._next_line()
        print(request)
        joints = list(robot.action_features)
        angles = robot.bus.sync_read("Present_Position", num_retry=2)  # a camera may have failed
        clutch = Clutch([angles[joint.removesuffix(".pos")] for joint in joints])
        for _ in client.ticks():
            if not self._lines.empty():
                break
            pose = self.leader.get_action()
            goal = clutch.follow([pose[joint] for joint in joints])
            robot.send_action(dict(zip(joints, goal.tolist(), strict=True)))
        self._next_line()
        self.has_control, self.success = False, None

    def secure(self, robot: Any, client: Client, cause: str) -> None:
        """Return once the arm is at rest, or in the person's hand. Ctrl-C or Ctrl-D ends the wait."""
        try:
            try:
                self.guide(robot, client, f"{cause}\n{_TO_REST}")
            except Exception as error:
                print(f"{error}\nThe leader cannot move the arm. Hold the arm by hand, and press Enter.")
                self._next_line()
        except (KeyboardInterrupt, SystemExit):
            print("The motors stay on. Hold the arm before you switch it off or connect to it again.")
            raise

    def verdict(self) -> bool:
        while self.success is None:
            print("Time is up. Was the task done? y or n")
            self.success = _VERDICTS.get(self._next_line())
        return self.success


def main(options: Options) -> None:
    robot, leader = make_robot_from_config(options.robot), make_teleoperator_from_config(options.teleop)
    # Without its motors a raised arm falls. So however this ends, they stay on unless the person says so.
    releases, robot.config.disable_torque_on_disconnect = robot.config.disable_torque_on_disconnect, False
    with Client(options.url, record=options.record) as client, leader, robot:
        operator = Operator(leader)  # only now, since a calibration reads the keyboard too
        ending = "Stopped."
        try:
            for _ in range(options.trials):
                operator.guide(robot, client, "Set up the scene, and the arm with the leader. Press Enter.")
                print("Enter takes over and hands back. y or n, then Enter, says whether the task was done.")
                run_trial(robot, client, options.seconds, options.task, operator)
                client.end_episode(operator.verdict())
            ending = "That was the last trial."
        except Exception as error:
            ending = str(error)
            raise
        finally:
            operator.secure(robot, client, ending)
            robot.config.disable_torque_on_disconnect = releases


if __name__ == "__main__":
    try:
        main(draccus.parse(Options))
    except ClientError as error:
        sys.exit(str(error))
