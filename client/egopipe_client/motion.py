"""Turn planned actions into played ones: limit each tick's change, and hold when there is no plan."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from egopipe_client.errors import ClientError

log = logging.getLogger("egopipe_client")

Hold = Literal["last"] | Callable[[np.ndarray], ArrayLike]

_QUATERNION = 4  # dimensions; a rotation vector has 3
_GRIPPER = re.compile("grip|finger|thumb|hand|claw|jaw", re.IGNORECASE)
_VELOCITY = re.compile(
    "(?<![a-z])(q?v(el|[xyz](?![a-z]))|d[xyz](?![a-z]))|speed|twist[._/]|delta|torque|effort", re.IGNORECASE
)
_ALOHA_JOINTS = 14  # Mobile ALOHA's further actions are its base's velocities
_HEADROOM = 2  # the default limit, in largest recorded steps
# Where only the recorded range is known, crossing it takes at least this long.
_SECONDS_TO_CROSS, _TICKS_TO_CROSS = 1 / 3, 10
_LEAST_LIMIT = 1e-4  # for a joint that never moved in the recordings
_NEAR_THE_START = 0.1  # a fraction of a joint's recorded range
_SECONDS_TO_PARK = 2
_TICKS_FOR_A_CRAWL = 30


def state_as_read(metadata: Mapping[str, Any], state: np.ndarray) -> np.ndarray:
    """Return the part of a robot's state that the model uses."""
    return state if len(state) == metadata["state_dim"] else state[metadata["state_kept"]]


class ActionLimiter:
    """Apply `max_step` and `hold` to the actions of the model that a server's `metadata` describes.

    Without a `max_step`, the limit comes from the model's recordings.
    """

    def __init__(self, metadata: Mapping[str, Any], max_step: ArrayLike | None, hold: Hold | None) -> None:
        self._metadata = metadata
        if not (hold is None or hold == "last" or callable(hold)):
            raise ClientError(f'hold is {hold!r}. Give "last", or a function of the last action.')
        if hold is None and (moving := _not_positions(metadata)):
            raise ClientError(
                f"Nothing shows that these actions are positions: {', '.join(moving)}. If they are "
                "velocities or steps, repeating the last one would keep the robot moving when the server is "
                'lost. Say how to hold: hold="last", or a function of the last action, such as '
                "hold=numpy.zeros_like."
            )
        self._hold = hold if callable(hold) else None
        width = metadata["action_dim"]
        limit = _recorded_limit(metadata) if max_step is None else _checked_step(max_step, width)
        self._is_parked = limit <= 0
        self._slowest = _LEAST_LIMIT if self._is_parked.all() else limit[~self._is_parked].min()
        self.max_step = _checked_step(np.where(self._is_parked, _LEAST_LIMIT, limit), width)
        self._is_position = [
            target is not None and not _is_stated_velocity(metadata, dimension)
            for dimension, target in enumerate(metadata["targets"] or ())
        ]
        self.begin_episode()

    def begin_episode(self) -> None:
        """Start counting anew how often the limit binds."""
        self._ticks = self._limited_ticks = 0
        self._crawls = self.is_binding = False

    def play(self, action: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return what to play of a planned action.

        Log when the limit first binds in an episode, and again if it binds on most ticks.
        """
        played, action = self.limited(action, last), self._with_unit_quaternions(action)
        cut = np.abs(played - action) / self.max_step
        cut[self._is_parked & (np.abs(played - action) <= self._slowest)] = 0  # the model's noise
        self.is_binding = bool(cut.max() > 0.01)  # less may come from rounding
        self._ticks += 1
        self._limited_ticks += self.is_binding
        if not self.is_binding or self._crawls:
            return played
        self._crawls = self._ticks >= _TICKS_FOR_A_CRAWL and 2 * self._limited_ticks > self._ticks
        if self._crawls or self._limited_ticks == 1:
            worst = int(cut.argmax())
            advice = " If the arm crawls, check the units of max_step, or raise it." if self._crawls else ""
            log.warning(
                "The step limit binds%s: %r is told to go from %.4g to %.4g, and max_step is %.4g a tick.%s",
                " on most ticks" if self._crawls else "",
                *(_names(self._metadata)[worst], last[worst], action[worst], self.max_step[worst], advice),
            )
        return played

    def standstill(self, state: np.ndarray | None, first: np.ndarray) -> np.ndarray:
        """Return a stand-in for the action before an episode's first.

        That lets `max_step` limit the first action too. Dimensions that command a joint of the state take
        that joint's value. Those that a joint follows only loosely come as near to it as any recorded action.
        The rest start from the nearest action with which a recording may have begun.
        """
        if state is not None:
            state = state_as_read(self._metadata, state)
        before = self._hold_after(self._nearest_start(state, first)).copy()
        if state is not None:
            leads = dict(enumerate(self._metadata.get("action_lead") or ()))
            for dimension, target in enumerate(self._metadata["targets"] or ()):
                if target is not None:
                    before[dimension] = state[target]
                elif self._hold is None and (lead := leads.get(dimension)):
                    joint = state[self._metadata["state_names"].index(_names(self._metadata)[dimension])]
                    bounds = np.clip(joint + np.array(lead), *self._metadata["action_range"][dimension])
                    before[dimension] = np.clip(before[dimension], *bounds)
        if not np.isfinite(before).all():
            raise ClientError(f"The state {state} is not finite. Check the sensor that it comes from.")
        self.pace_parked_joints(before, first)
        return before

    def _nearest_start(self, state: np.ndarray | None, first: np.ndarray) -> np.ndarray:
        """Return `first`, clipped to the range of the recordings' first actions.

        A robot whose state shows that it starts elsewhere would jump to those, so it gets the range of all
        recorded actions.
        """
        metadata = self._metadata
        ranges = metadata.get("action_start") or metadata["action_range"]
        if state is not None and metadata.get("state_start"):
            low, high = np.transpose(metadata["state_start"])
            margin = _NEAR_THE_START * np.ptp(metadata["state_range"], axis=1) + _LEAST_LIMIT
            if ((state < low - margin) | (state > high + margin)).any():
                ranges = metadata["action_range"]
        return np.clip(first, *np.transpose(ranges)).astype(first.dtype) if ranges else first

    def pace_parked_joints(self, before: np.ndarray, first: np.ndarray) -> None:
        """Let each joint that never moved in the recordings take a fixed time to reach its place.

        Its own distance is the only measure in its unit. The other joints' steps can only slow it further.
        """
        if not self._is_parked.any():
            return
        ranges = self._metadata["action_range"]
        place = np.clip(first, *np.transpose(ranges)) if ranges else first
        step = np.abs(place - before) / (_SECONDS_TO_PARK * self._metadata["fps"])
        step = np.minimum(np.maximum(step, _LEAST_LIMIT), self._slowest)
        self.max_step = np.where(self._is_parked, step, self.max_step).astype(np.float32)

    def taken_over(self, action: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return what to play of a person's action. A person may move a joint that the recordings did not."""
        self.max_step = np.where(self._is_parked, self._slowest, self.max_step).astype(np.float32)
        played = self.limited(action, last)
        self.is_binding = bool(np.any(np.abs(played - action) > 0.01 * self.max_step))
        return played

    def held(self, last: np.ndarray) -> np.ndarray:
        """Return the action for a tick that has no chunk.

        Only positions are limited by `max_step`. Anything else may be a velocity, which must stop at once.
        """
        action = self._hold_after(last)
        if self._hold is None or not self._metadata["targets"]:
            return action
        return np.where(self._is_position, self.limited(action, last), action)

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
        action, last = self._with_unit_quaternions(action), last.copy()
        # Rewrite the last action's rotations and angles in the form nearest to the new one, so that a sign
        # flip or a whole turn does not count as a change.
        for dimensions in self._metadata["rotations"]:
            last[dimensions] = _nearest_equivalent(last[dimensions], action[dimensions])
        for dimension, turn in self._metadata["turns"]:
            last[dimension] += turn * np.rint((action[dimension] - last[dimension]) / turn)
        return self._with_unit_quaternions(np.clip(action, last - self.max_step, last + self.max_step))

    def _with_unit_quaternions(self, action: np.ndarray) -> np.ndarray:
        action = action.copy()
        for dimensions in self._metadata["rotations"]:
            if len(dimensions) == _QUATERNION:
                action[dimensions] /= np.linalg.norm(action[dimensions]) or 1
        return action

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


def _recorded_limit(metadata: Mapping[str, Any]) -> np.ndarray:
    """Return the default `max_step`: a multiple of each dimension's largest recorded step, which may be 0.

    A model or a server of release 0.2 states only the recorded range, so the limit is a fraction of that. A
    gripper gets all of it, as does an action that the state shows to be no position.
    """
    if metadata.get("action_step"):
        limit = _HEADROOM * np.array(metadata["action_step"], np.float64)
    elif metadata["action_range"]:
        ticks = max(_TICKS_TO_CROSS, _SECONDS_TO_CROSS * metadata["fps"])
        spans = np.ptp(np.array(metadata["action_range"], np.float64), axis=1)
        targets = metadata["targets"] or range(len(spans))
        may_jump = [
            target is None or bool(_GRIPPER.search(name))
            for name, target in zip(_names(metadata), targets, strict=True)
        ]
        limit = np.where(may_jump, spans, spans / ticks)
    else:
        raise ClientError(
            "This model does not say how far its recordings moved in a tick. Give max_step, the most that an "
            "action may change, in the recordings' units. Or train it again."
        )
    return limit


def _is_stated_velocity(metadata: Mapping[str, Any], dimension: int) -> bool:
    """Return whether the convention, the action's name or that of its state dimension says velocity."""
    names, target = [_names(metadata)[dimension]], metadata["targets"][dimension]
    if target is not None:
        names += (metadata["state_names"] or [])[target : target + 1]
    is_base = metadata["convention"] == "aloha" and dimension >= _ALOHA_JOINTS
    return is_base or any(map(_VELOCITY.search, names))


def _not_positions(metadata: Mapping[str, Any]) -> list[str]:
    """Return the names of the actions that may be velocities or increments, not positions.

    An action is suspect if it is stated to be a velocity, or if no state dimension tracks it. Unless most are
    untracked, two kinds are excused: a gripper, which stops short of its target, and a joint of the state
    whose action was never zero, as a velocity is at rest.
    """
    names, targets, ranges = _names(metadata), metadata["targets"], metadata["action_range"]
    if not targets:
        return names

    def is_excused(dimension: int) -> bool:
        never_zero = bool(ranges) and ranges[dimension][0] * ranges[dimension][1] > 0
        is_joint = names[dimension] in (metadata["state_names"] or ())
        is_minority = 2 * targets.count(None) <= len(targets)
        return is_minority and (bool(_GRIPPER.search(names[dimension])) or (is_joint and never_zero))

    return [
        name
        for dimension, (name, target) in enumerate(zip(names, targets, strict=True))
        if _is_stated_velocity(metadata, dimension) or (target is None and not is_excused(dimension))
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
