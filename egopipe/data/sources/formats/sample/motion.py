"""Generates the motion of two arms that uncap a pen.

The arms first unfold in the same way in every episode, so the state does not reveal the pen's position until
later. The table is seen from above, in metres: x to the right and y away from the operator.
"""

from dataclasses import dataclass

import numpy as np

JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
ARM_BASES = np.array([[-0.46, 0.0], [0.46, 0.0]])
PEN_LENGTH = 0.28
GRIP_FROM_MIDDLE = 0.085

_FACING = np.array([0.0, np.pi])
_LINK = 0.33
_PULL = 0.07
# The fraction of an episode at which the arms are folded, hovering, on the pen, closed, and apart.
_KEY_TIMES = (0.0, 0.42, 0.72, 0.82, 1.0)
_SENSOR_NOISE = 0.002


@dataclass(frozen=True)
class ScriptedMotion:
    pen_middle: np.ndarray
    pen_angle: float
    hands: np.ndarray  # (T, arm, 5): x, y, height, heading, opening
    state: np.ndarray  # (T, 14)
    action: np.ndarray


def demonstrate(seed: int) -> ScriptedMotion:
    rng = np.random.default_rng(seed)
    length = int(rng.integers(66, 75))
    middle = rng.uniform((-0.11, -0.24), (0.11, 0.24))
    angle = float(rng.uniform(-0.4, 0.4))
    keys = _key_poses(middle, angle)
    steps = np.arange(length)
    hands = _poses_at(keys, (steps - 2) / (length - 1))  # the arms follow their commands two steps late
    state = _joints(hands) + rng.normal(0, _SENSOR_NOISE, (length, 14))
    state[:, 6::7] = state[:, 6::7].clip(0, 1)
    action = _joints(_poses_at(keys, steps / (length - 1)))
    return ScriptedMotion(middle, angle, hands, state.astype(np.float32), action.astype(np.float32))


def _key_poses(middle: np.ndarray, angle: float) -> np.ndarray:
    """Returns the poses in which the left hand takes the barrel and the right hand the cap."""
    along = np.array([np.cos(angle), np.sin(angle)])
    arms = []
    for base, side, facing in zip(ARM_BASES, (-1, 1), _FACING, strict=True):
        grip = middle + side * GRIP_FROM_MIDDLE * along
        arms.append(
            [
                [base[0] - side * 0.12, 0, 0.10, facing, 0.1],
                [base[0] - side * 0.19, 0, 0.26, facing, 1.0],
                [*grip, 0.02, facing + angle, 1.0],
                [*grip, 0.02, facing + angle, 0.25],
                [*(grip + side * _PULL * along), 0.06, facing + angle, 0.25],
            ]
        )
    return np.array(arms).swapaxes(0, 1)


def _poses_at(keys: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    position = np.interp(fractions, _KEY_TIMES, np.arange(len(_KEY_TIMES)))
    before = np.minimum(position.astype(int), len(_KEY_TIMES) - 2)
    part = (position - before)[:, None, None]
    eased = part * part * (3 - 2 * part)
    return keys[before] + eased * (keys[before + 1] - keys[before])


def _joints(hands: np.ndarray) -> np.ndarray:
    """Solves the inverse kinematics of two equal links. Joints are radians, and grippers 0 (closed) to 1."""
    x, y = np.moveaxis((hands[..., :2] - ARM_BASES) * np.cos(_FACING)[:, None], -1, 0)
    height, heading, opening = np.moveaxis(hands[..., 2:], -1, 0)
    waist, reach = np.arctan2(y, x), np.hypot(x, y)
    fold = np.arccos(np.hypot(reach, height) / (2 * _LINK))
    shoulder = np.pi / 2 - np.arctan2(height, reach) - fold
    elbow = 2 * fold - np.pi / 2
    twist = heading - _FACING - waist
    joints = (waist, shoulder, elbow, 0.25 * twist, 1.2 - shoulder - elbow, 0.75 * twist, opening)
    return np.stack(joints, axis=-1).reshape(len(hands), 14)
