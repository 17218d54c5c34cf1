"""Warn of observations and actions that are unlike anything that the model was trained on.

The text up to a warning's first colon stays the same while its numbers change, so clients can log each once.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from egopipe.policy.observations import CheckedObservation
from egopipe.policy.pose_ranges import pose_ranges
from egopipe.policy.robot import Robot

_FAR = 0.4  # the margin beyond either end, as a fraction of a joint's span
_LEAST_MARGIN = 0.2  # a fraction of a typical joint's span, so that a parked joint may lie a little elsewhere
_FAR_TOGETHER = 0.4  # a fraction of the margin, which applies if most joints are outside at once
_OVERSHOOT = 2  # actions get this many margins, since a good policy errs by more than a robot strays
_BLACK_BELOW = 20  # levels, of the brightest pixel
_FROZEN_REQUESTS, _CLEAR_MOTION = 3, 0.15  # the latter in margins
_FROZEN_SECONDS = 0.5  # a slow camera may repeat its image for less
_CLEAR_POSE_MOTION = 0.01  # metres or radians
_JOINTS_NAMED = 4


class _Unit(NamedTuple):
    name: str
    kind: str
    size: float
    zero: float
    largest: tuple[float, float]  # the range in which a robot's greatest value lies, in this unit


_UNITS = (
    _Unit("degrees", "angle", 1, 0, (7, 370)),
    _Unit("radians", "angle", 180 / math.pi, 0, (0, 7)),
    _Unit("servo ticks", "angle", 360 / 4096, 2048, (370, 4500)),
    _Unit("metres", "length", 1000, 0, (0, 3)),
    _Unit("millimetres", "length", 1, 0, (3, 3000)),
    _Unit("fractions of 1", "fraction", 100, 0, (0, 1.1)),
    _Unit("percent", "fraction", 1, 0, (1.1, 110)),
)


class _Limits:
    """The recorded range of the state or of the actions, with a margin."""

    def __init__(self, what: str, ranges: Any, names: Sequence[str] | None, robot: Robot) -> None:
        self.low, self.high = np.array(ranges, np.float64).reshape(-1, 2).T
        self.names = names or [f"{what}[{number}]" for number in range(len(self.low))]
        span = self.high - self.low
        usual = np.quantile(span, 0.75) if len(span) else 0
        is_fraction = (self.low > -0.1) & (self.high < 1.1) & (span > 0.5)  # such as a gripper among degrees
        least = np.where(is_fraction, 0, _LEAST_MARGIN * usual)
        rounding = 1e-4 * (1 + np.abs(self.high))
        self.margin = np.maximum(_FAR * span, least) + rounding
        self.margin *= _OVERSHOOT if what == "action" else 1
        turning = [f"{what}[{number}]" in (robot.actions.wrap or {}) for number in range(len(span))]
        self.margin[turning] = np.inf

    def excess(self, values: np.ndarray) -> np.ndarray:
        """Return how far each value lies outside the range, in margins."""
        return np.maximum(self.low - values, values - self.high) / self.margin

    def is_far(self, excess: np.ndarray) -> np.ndarray:
        """Return a mask of the joints to warn about.

        The threshold is lower if most joints are outside at once.
        """
        outside = excess > _FAR_TOGETHER
        return outside if outside.sum() > max(1, len(excess) / 2) else excess > 1

    def describe(self, rows: np.ndarray, verb: str) -> str:
        """Describe the joints that are far outside, the worst first. Return "" if there are none."""
        excess = self.excess(rows)
        worst, values = excess.max(axis=0), rows[excess.argmax(axis=0), np.arange(rows.shape[1])]
        is_far = self.is_far(worst)
        far = [joint for joint in np.argsort(-worst) if is_far[joint]]
        named = [
            f"{self.names[n]!r} {verb} {values[n]:.4g} (recorded {self.low[n]:.4g} to {self.high[n]:.4g})"
            for n in far[:_JOINTS_NAMED]
        ]
        more = f", and {len(far) - len(named)} more" if len(far) > len(named) else ""
        return ", ".join(named) + more

    def guess(self, state: np.ndarray) -> str:
        """Return a sentence about mixed-up units, if a conversion would bring the state into range."""
        far, guesses = self.is_far(self.excess(state)), []
        ends = np.maximum(np.abs(self.low), np.abs(self.high))
        # Try all joints, then only the far ones: a few, such as the grippers, may have a unit of their own.
        for considered in np.ones_like(far), far:
            for sent, recorded in ((a, b) for a in _UNITS for b in _UNITS if a is not b and a.kind == b.kind):
                fits = (
                    self.excess((state - sent.zero) * sent.size / recorded.size + recorded.zero)
                    <= _FAR_TOGETHER
                )
                if (
                    np.abs(state[considered]).max() <= sent.largest[1]
                    and recorded.largest[0] <= ends[considered].max() <= recorded.largest[1]
                    and min(fits[considered].mean(), fits[far].mean()) >= 0.75
                ):
                    guesses.append(f"in {sent.name} where the recordings are in {recorded.name}")
            if guesses:
                return f"It may be {', or '.join(guesses)}. "
        return ""


class Guard:
    """Check single requests against the recordings. It keeps no state between them."""

    def __init__(self, robot: Robot, cameras: Sequence[str]) -> None:
        self.robot, self.cameras, self.recorded = robot, cameras, robot.recorded
        self.state = _Limits("state", self.recorded.get("state_range", ()), robot.state_names, robot)
        self._actions = _Limits("action", self.recorded.get("action_range", ()), robot.action_names, robot)
        self._state, self._poses = self.state, pose_ranges(robot)
        if self._poses:
            self._state = _Limits("state", self._poses.state.ends, self._poses.state.names, robot)
            self._actions = _Limits("action", self._poses.actions.ends, self._poses.actions.names, robot)

    def warnings(self, checked: CheckedObservation, actions: np.ndarray) -> list[str]:
        """Return warnings for a state or actions far out of range, and for missing or black cameras."""
        state = self.robot.present_state(checked.state[None])
        if self._poses:
            state, actions = self._poses.values(state, actions)
        found = []
        if len(self._state.low) and (joints := self._state.describe(state, "is")):
            found.append(
                f"The state is far outside the recorded range: {joints}. {self._state.guess(state[0])}Check "
                "its units, the order of its joints and the robot's calibration."
            )
        found += self._camera_warnings(checked)
        if len(self._actions.low) and (joints := self._actions.describe(actions, "reaches")):
            found.append(
                f"The actions are far outside the recorded range: {joints}. Check that the robot and its "
                "scene are as in the recordings."
            )
        return found

    def _camera_warnings(self, checked: CheckedObservation) -> Iterator[str]:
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


class FrozenCameraDetector:
    """Detect frozen cameras in one robot's requests: an image that stays the same while the robot moves."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        # Each camera's frame, the state and the time at which it first came, and how often it did.
        self._since: dict[str, tuple[np.ndarray, np.ndarray, float, int]] = {}

    def warnings(self, observation: Mapping[str, Any]) -> Iterator[str]:
        """Yield a warning for each frozen camera. `observation` must be one that the policy has accepted."""
        guard, intake = self._guard, self._guard.robot.intake or {}
        state = np.asarray([] if observation.get("state") is None else observation["state"], np.float64)
        if len(state) == intake.get("state_width"):
            state = state[list(intake["state_kept"])]
        for name, image in observation.get("images", {}).items():
            camera = intake.get("names", {}).get(name, name)
            if camera not in guard.cameras:
                continue
            now = time.monotonic()
            frame, first, since, count = self._since.get(camera, (None, state, now, 0))
            if frame is None or not np.array_equal(frame, image):
                frame, first, since, count = np.asarray(image), state, now, 0
            self._since[camera] = frame, first, since, count + 1
            has_lasted = count + 1 >= _FROZEN_REQUESTS and now - since >= _FROZEN_SECONDS
            if has_lasted and frame.any() and self._has_moved(first, state):
                moved = ", while the robot moved" if len(state) else ""
                yield (
                    f"The camera {camera!r} is frozen: it gave the same image in {count + 1} requests"
                    f"{moved}. Check its driver and its cable."
                )

    def _has_moved(self, first: np.ndarray, state: np.ndarray) -> bool:
        """Return whether the robot has clearly moved since `first`. Without a state, assume that it has."""
        arms = self._guard.robot.space.arms
        if arms and arms.has_grippers:  # poses have no range, and q and -q are the same rotation
            moved = arms.errors(state[-arms.width :], first[-arms.width :])
            return bool(moved.max() > _CLEAR_POSE_MOTION)
        margin = self._guard.state.margin
        return not len(state) or bool(
            (np.abs(state - first) > (_CLEAR_MOTION * margin if len(margin) else 0)).any()
        )
