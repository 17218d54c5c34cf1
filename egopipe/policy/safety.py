"""Warnings of an observation, or of actions, unlike anything that the model was trained on.

Each has an opening, up to its first colon, that stays the same while its numbers change.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from egopipe.policy.observations import Checked
from egopipe.policy.pose_ranges import pose_ranges
from egopipe.policy.robot import Robot

_FAR = 0.4  # of a joint's span, beyond either end
_LEAST_MARGIN = 0.2  # of a usual joint's span, so that a joint which was parked may lie a little elsewhere
_FAR_TOGETHER = 0.4  # of the margin, where most joints are outside at once
_OVERSHOOT = 2  # margins for an action, since a sound policy errs by more than a robot strays
_BLACK_BELOW = 20  # levels, of the brightest pixel
_FROZEN_REQUESTS, _CLEAR_MOTION = 3, 0.15  # the latter in margins
_CLEAR_POSE_MOTION = 0.01  # metres or radians
_JOINTS_NAMED = 4


class _Unit(NamedTuple):
    name: str
    kind: str
    size: float
    zero: float
    largest: tuple[float, float]  # where the greatest value of a robot in this unit lies


_UNITS = (
    _Unit("degrees", "angle", 1, 0, (7, 370)),
    _Unit("radians", "angle", 180 / math.pi, 0, (0, 7)),
    _Unit("servo ticks", "angle", 360 / 4096, 2048, (370, 4500)),
    _Unit("metres", "length", 1000, 0, (0, 3)),
    _Unit("millimetres", "length", 1, 0, (3, 3000)),
    _Unit("fractions of 1", "share", 100, 0, (0, 1.1)),
    _Unit("percent", "share", 1, 0, (1.1, 110)),
)


class _Limits:
    """The recorded range of the state or of the actions, with a margin."""

    def __init__(self, what: str, ranges: Any, names: Sequence[str] | None, robot: Robot) -> None:
        self.low, self.high = np.array(ranges, np.float64).reshape(-1, 2).T
        self.names = names or [f"{what}[{number}]" for number in range(len(self.low))]
        span = self.high - self.low
        usual = np.quantile(span, 0.75) if len(span) else 0
        is_share = (self.low > -0.1) & (self.high < 1.1) & (span > 0.5)  # such as a gripper among degrees
        self.margin = np.maximum(_FAR * span, _LEAST_MARGIN * usual * ~is_share) + 1e-4 * (
            1 + np.abs(self.high)
        )
        self.margin *= _OVERSHOOT if what == "action" else 1
        turning = [f"{what}[{number}]" in (robot.actions.wrap or {}) for number in range(len(span))]
        self.margin[turning] = np.inf

    def excess(self, values: np.ndarray) -> np.ndarray:
        """How far each value lies outside the range, in margins."""
        return np.maximum(self.low - values, values - self.high) / self.margin

    def is_far(self, excess: np.ndarray) -> np.ndarray:
        outside = excess > _FAR_TOGETHER
        return outside if outside.sum() > max(1, len(excess) / 2) else excess > 1

    def describe(self, rows: np.ndarray, verb: str) -> str:
        """Name the joints that are far outside, the worst first."""
        excess = self.excess(rows)
        worst, values = excess.max(axis=0), rows[excess.argmax(axis=0), np.arange(rows.shape[1])]
        is_far = self.is_far(worst)
        far = [joint for joint in np.argsort(-worst) if is_far[joint]]
        named = [
            f"{self.names[n]!r} {verb} {values[n]:.4g} (recorded {self.low[n]:.4g} to {self.high[n]:.4g})"
            for n in far[:_JOINTS_NAMED]
        ]
        return ", ".join(named) + f", and {len(far) - len(named)} more" * (len(far) > len(named))

    def guess(self, state: np.ndarray) -> str:
        """Name the units, if any, from which the joints that are far outside would come into range."""
        far, guesses = self.is_far(self.excess(state)), []
        ends = np.maximum(np.abs(self.low), np.abs(self.high))
        # If most joints fit as they are, a few may still have a unit of their own, such as the grippers.
        for judged in np.ones_like(far), far:
            for sent, ours in ((a, b) for a in _UNITS for b in _UNITS if a is not b and a.kind == b.kind):
                fits = self.excess((state - sent.zero) * sent.size / ours.size + ours.zero) <= _FAR_TOGETHER
                if (
                    np.abs(state[judged]).max() <= sent.largest[1]
                    and ours.largest[0] <= ends[judged].max() <= ours.largest[1]
                    and min(fits[judged].mean(), fits[far].mean()) >= 0.75
                ):
                    guesses.append(f"in {sent.name} where the recordings are in {ours.name}")
            if guesses:
                return f"It may be {', or '.join(guesses)}. "
        return ""


class Guard:
    """Judges one request by itself."""

    def __init__(self, robot: Robot, cameras: Sequence[str]) -> None:
        self.robot, self.cameras, self.recorded = robot, cameras, robot.recorded
        self.state = _Limits("state", self.recorded.get("state_range", ()), robot.state_names, robot)
        self._actions = _Limits("action", self.recorded.get("action_range", ()), robot.action_names, robot)
        self._state, self._poses = self.state, pose_ranges(robot)
        if self._poses:
            self._state = _Limits("state", self._poses.state.ends, self._poses.state.names, robot)
            self._actions = _Limits("action", self._poses.actions.ends, self._poses.actions.names, robot)

    def warnings(self, checked: Checked, actions: np.ndarray) -> list[str]:
        state = self.robot.present_state(checked.state[None])
        if self._poses:
            state, actions = self._poses.values(state, actions)
        found = []
        if len(self._state.low) and (joints := self._state.describe(state, "is")):
            found.append(
                f"The state is far outside the recorded range: {joints}. {self._state.guess(state[0])}Check "
                "its units, the order of its joints and the robot's calibration."
            )
        found += self._of_cameras(checked)
        if len(self._actions.low) and (joints := self._actions.describe(actions, "reaches")):
            found.append(
                f"The actions are far outside the recorded range: {joints}. Do not play them, and check that "
                "the robot and its scene are as in the recordings."
            )
        return found

    def _of_cameras(self, checked: Checked) -> Iterator[str]:
        for camera in self.cameras:
            if (frames := checked.frames.get(camera)) is None:
                if camera not in self.robot.sometimes_absent:
                    yield (
                        f"The camera {camera!r} is missing: every recorded episode had it. Send it, or train "
                        "without it."
                    )
            elif camera not in self.recorded.get("often_black", ()):
                brightest = (frames if self.robot.history is None else frames[-1]).max()
                if brightest < _BLACK_BELOW:
                    yield (
                        f"The camera {camera!r} is black: its brightest pixel is {brightest} of 255. Check "
                        "its lens and its cable, and that floats from 0 to 1 were not cast to uint8."
                    )


class FreezeWatch:
    """Follows one robot's requests. A picture may stay the same only while the robot does."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._since: dict[str, tuple[np.ndarray, np.ndarray, int]] = {}  # a frame, its first state, a count

    def warnings(self, observation: Mapping[str, Any]) -> Iterator[str]:
        """`observation` is one that the policy has accepted."""
        guard, intake = self._guard, self._guard.robot.intake or {}
        state = np.asarray([] if observation.get("state") is None else observation["state"], np.float64)
        if len(state) == intake.get("state_width"):
            state = state[list(intake["state_kept"])]
        for name, image in observation.get("images", {}).items():
            camera = intake.get("names", {}).get(name, name)
            if camera not in guard.cameras:
                continue
            frame, first, count = self._since.get(camera, (None, state, 0))
            if frame is None or not np.array_equal(frame, image):
                frame, first, count = np.asarray(image), state, 0
            self._since[camera] = frame, first, count + 1
            if count + 1 >= _FROZEN_REQUESTS and frame.any() and self._has_moved(first, state):
                yield (
                    f"The camera {camera!r} is frozen: it gave the same picture in {count + 1} requests"
                    f"{', while the robot moved' * bool(len(state))}. Check its driver and its cable."
                )

    def _has_moved(self, first: np.ndarray, state: np.ndarray) -> bool:
        arms = self._guard.robot.space.arms
        if arms and arms.has_grippers:  # poses have no range, and a rotation has two spellings
            moved = arms.errors(state[-arms.width :], first[-arms.width :])
            return bool(moved.max() > _CLEAR_POSE_MOTION)
        margin = self._guard.state.margin
        return not len(state) or bool(
            (np.abs(state - first) > (_CLEAR_MOTION * margin if len(margin) else 0)).any()
        )
