"""Turn planned actions into played ones: limit each tick's change, and hold when there is no plan."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from egopipe_client.errors import ClientError

Hold = Literal["last"] | Callable[[np.ndarray], ArrayLike]

_QUATERNION = 4  # dimensions; a rotation vector has 3
_GRIPPER = re.compile("grip|finger|thumb|hand|claw|jaw", re.IGNORECASE)
_VELOCITY = re.compile("(?<![a-z])q?v(el|[xyz](?![a-z]))|speed", re.IGNORECASE)


class ActionLimiter:
    """Apply the client's `max_step` and `hold`."""

    def __init__(self, metadata: Mapping[str, Any], max_step: ArrayLike | None, hold: Hold | None) -> None:
        self._metadata = metadata
        self._max_step = None if max_step is None else _checked_step(max_step, metadata["action_dim"])
        if not (hold is None or hold == "last" or callable(hold)):
            raise ClientError(f'hold is {hold!r}. Give "last", or a function of the last action.')
        if hold is None and (moving := _not_positions(metadata)):
            raise ClientError(
                f"These actions do not look like positions: {', '.join(moving)}. If they are velocities or "
                "steps, repeating the last one would keep the robot moving when the server is lost. Say how "
                'to hold: hold="last", or a function of the last action, such as hold=numpy.zeros_like.'
            )
        self._hold = hold if callable(hold) else None

    def standstill(self, state: np.ndarray | None, first: np.ndarray) -> np.ndarray:
        """Return a stand-in for the action before an episode's first.

        That lets `max_step` limit the first action too. Dimensions that command a joint of the state take
        that joint's value.
        """
        before = self._hold_after(first).copy()
        if state is not None:
            if len(state) != self._metadata["state_dim"]:  # the model uses only a part of the state
                state = state[self._metadata["state_kept"]]
            for dimension, target in enumerate(self._metadata["targets"] or ()):
                if target is not None:
                    before[dimension] = state[target]
        return before

    def held(self, last: np.ndarray) -> np.ndarray:
        """Return the action for a tick that has no chunk.

        Only positions are limited by `max_step`. Anything else may be a velocity, which must stop at once.
        """
        action = self._hold_after(last)
        targets = self._metadata["targets"]
        if self._hold is None or not targets:
            return action
        is_position = [
            target is not None and not _VELOCITY.search(name)
            for name, target in zip(_names(self._metadata), targets, strict=True)
        ]
        return np.where(is_position, self.limited(action, last), action)

    def _hold_after(self, last: np.ndarray) -> np.ndarray:
        """Return the result of the user's `hold` function, or `last` if there is none."""
        if self._hold is None:
            return last
        action = np.array(self._hold(last.copy()), np.float32)
        if action.shape != last.shape or not np.isfinite(action).all():
            raise ClientError(f"hold gave {action!r}. It must return {len(last)} finite numbers.")
        return action

    def limited(self, action: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return `action`, clipped to within `max_step` of `last`."""
        if self._max_step is None:
            return action
        last, rotations = last.copy(), self._metadata["rotations"]
        # Rewrite the last action's rotations and angles in the form nearest to the new one, so that a sign
        # flip or a whole turn does not count as a change.
        for dimensions in rotations:
            last[dimensions] = _nearest_equivalent(last[dimensions], action[dimensions])
        for dimension, turn in self._metadata["turns"]:
            last[dimension] += turn * np.rint((action[dimension] - last[dimension]) / turn)
        limited = np.minimum(np.maximum(action, last - self._max_step), last + self._max_step)
        for dimensions in rotations:
            if len(dimensions) == _QUATERNION:
                limited[dimensions] /= np.linalg.norm(limited[dimensions]) or 1
        return limited

    def simulate(self, planned: np.ndarray, last: np.ndarray, ticks: int) -> np.ndarray:
        """Return the actions that will be played from a plan, padded with holds to at least `ticks`."""
        played = []
        for tick in range(max(ticks, len(planned))):
            last = self.limited(planned[tick], last) if tick < len(planned) else self.held(last)
            played.append(last)
        return np.array(played, np.float32)


def _names(metadata: Mapping[str, Any]) -> list[str]:
    names, width = metadata["action_names"] or [], metadata["action_dim"]
    return names if len(names) == width else [f"action[{n}]" for n in range(width)]


def _not_positions(metadata: Mapping[str, Any]) -> list[str]:
    """Return the names of the actions that may be velocities or increments, not positions.

    An action is suspect if its name says velocity, or if no state dimension tracks it. A gripper or a named
    joint may just stop short of its target, so it is excused unless most actions are untracked.
    """
    names, joints = _names(metadata), metadata["state_names"] or ()
    targets = metadata["targets"] or list(range(len(names)))
    most_are_unmatched = 2 * targets.count(None) > len(targets)
    return [
        name
        for name, target in zip(names, targets, strict=True)
        if _VELOCITY.search(name)
        or (target is None and (most_are_unmatched or not (name in joints or _GRIPPER.search(name))))
    ]


def _nearest_equivalent(rotation: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the quaternion or rotation vector that equals `rotation` and is nearest to `other`.

    Interpolating between two forms of one rotation would spin a whole turn.
    """
    if len(rotation) == _QUATERNION:
        return -rotation if rotation @ other < 0 else rotation
    if not (angle := np.linalg.norm(rotation)):
        return rotation
    turns = np.round((rotation @ other / angle - angle) / (2 * np.pi))
    return rotation * (1 + 2 * np.pi * turns / angle)


def _checked_step(given: ArrayLike, width: int) -> np.ndarray:
    """Return `max_step` as one positive number for each action dimension."""
    try:
        steps = np.broadcast_to(np.asarray(given, np.float32), (width,))
    except (TypeError, ValueError):
        steps = np.zeros(1, np.float32)
    if not (steps > 0).all():
        raise ClientError(
            f"max_step is {given!r}. Give a number above 0, or one for each of {width} actions."
        )
    return steps
