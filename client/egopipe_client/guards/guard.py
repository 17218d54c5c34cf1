"""Warn of observations and actions that are unlike anything that the model was trained on.

The text up to a warning's first colon stays the same while its numbers change, so clients can log each once.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from .observation import CheckedObservation, Expected, checked_state
from .ranges import Limits, Ranges

_BLACK_BELOW = 20  # levels, of the brightest pixel
_FROZEN_REQUESTS, _CLEAR_MOTION = 3, 0.15  # the latter in margins
_FROZEN_SECONDS = 0.5  # a slow camera may repeat its image for less
_CLEAR_POSE_MOTION = 0.01  # metres or radians


class Poses(Protocol):
    """The geometry of a robot whose state and actions are poses."""

    def values(self, state: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Encode a recorded state (1, D) and its chunk (steps, D), and keep the dimensions with a range."""

    def distance(self, state: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return the most that two states (D,) differ in any position, angle or gripper."""


class Guard:
    """Check single requests against the recordings. It keeps no state between them."""

    def __init__(self, expected: Expected, state: Ranges, actions: Ranges, poses: Poses | None) -> None:
        self.expected, self.ranges, self.poses = expected, {"state": state, "actions": actions}, poses
        self._state, self._actions = Limits(state), Limits(actions)

    def warnings(self, checked: CheckedObservation, actions: np.ndarray) -> list[str]:
        """Return warnings for a state or actions far out of range, and for missing or black cameras."""
        state = checked.state[None] if self.expected.history is None else checked.state[-1:]
        if self.poses:
            state, actions = self.poses.values(state, actions)
        found = [*self._range_warnings(state), *self._camera_warnings(checked)]
        if len(self._actions.low) and (joints := self._actions.describe(actions, "reaches")):
            found.append(
                f"The actions are far outside the recorded range: {joints}. Check that the robot and its "
                "scene are as in the recordings."
            )
        return found

    def _range_warnings(self, state: np.ndarray) -> list[str]:
        if not (len(self._state.low) and (joints := self._state.describe(state, "is"))):
            return []
        return [
            f"The state is far outside the recorded range: {joints}. {self._state.guess(state[0])}Check its "
            "units, the order of its joints and the robot's calibration."
        ]

    def has_moved(self, first: np.ndarray, state: np.ndarray) -> bool:
        """Return whether the robot has clearly moved since `first`. Without a state, assume that it has."""
        if self.poses:  # they have no range, and q and -q are the same rotation
            return bool(self.poses.distance(state, first) > _CLEAR_POSE_MOTION)
        scale = self._state.scale
        return not len(state) or bool(
            (np.abs(state - first) > (_CLEAR_MOTION * scale if len(scale) else 0)).any()
        )

    def _camera_warnings(self, checked: CheckedObservation) -> Iterator[str]:
        for camera, recorded in self.expected.cameras.items():
            if (frames := checked.frames.get(camera)) is None:
                if not recorded.sometimes_absent:
                    yield (
                        f"The camera {camera!r} is missing: every recorded episode had it. Send it, or train "
                        "without it."
                    )
            elif not recorded.often_black:
                brightest = (frames if self.expected.history is None else frames[-1]).max()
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
        guard, expected = self._guard, self._guard.expected
        state = checked_state(observation.get("state"), expected)
        for name, image in observation.get("images", {}).items():
            camera = expected.names.get(name, name)
            if camera not in expected.cameras:
                continue
            now = time.monotonic()
            frame, first, since, count = self._since.get(camera, (None, state, now, 0))
            if frame is None or not np.array_equal(frame, image):
                frame, first, since, count = np.asarray(image), state, now, 0
            self._since[camera] = frame, first, since, count + 1
            has_lasted = count + 1 >= _FROZEN_REQUESTS and now - since >= _FROZEN_SECONDS
            if has_lasted and frame.any() and guard.has_moved(first, state):
                moved = ", while the robot moved" if len(state) else ""
                yield (
                    f"The camera {camera!r} is frozen: it gave the same image in {count + 1} requests"
                    f"{moved}. Check its driver and its cable."
                )
