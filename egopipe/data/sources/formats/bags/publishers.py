"""Finds a second node that publishes the same joints on one topic."""

import numpy as np

from egopipe.base.errors import InputError

_FEWEST_SPIKES = 3
_SPIKE = 10  # times as far as the messages on both sides of it are from each other
# A smaller jump, absolute or as a fraction of the largest value, may be an encoder's flicker.
_LEAST_JUMP, _LEAST_FRACTION = 0.05, 0.02


def own_messages(positions: np.ndarray, where: str) -> np.ndarray:
    """Returns which messages to keep, given their positions (messages, joints).

    A publisher that always sends the same values, as a forgotten `joint_state_publisher` does, is dropped.
    Raises InputError if two publishers both move.
    """
    every = np.ones(len(positions), bool)
    if not np.isfinite(positions).all() or not _alternates(positions):
        return every
    vectors, kinds, counts = np.unique(positions, axis=0, return_inverse=True, return_counts=True)
    # The commonest values may as well be those of the robot at rest.
    for kind in np.argsort(-counts)[:2] if len(vectors) > 2 else ():
        others = kinds.ravel() != kind
        if (
            counts[kind] >= _FEWEST_SPIKES
            and _is_apart(positions, others)
            and not _alternates(positions[others])
        ):
            return others
    if positions.shape[1] == 1:  # a gripper may do this by itself
        return every
    raise InputError(
        f"The joints on {where} jump back and forth, as if two publishers sent them. Give each node its own "
        "topic and record again, or choose another topic with `state` or `action`."
    )


def _alternates(positions: np.ndarray) -> bool:
    """Returns whether single messages often lie far from the two beside them."""
    if len(positions) < 2 * _FEWEST_SPIKES + 1:
        return False
    jumps = np.abs(positions[1:-1] - positions[:-2])
    across = np.abs(positions[2:] - positions[:-2]).max(axis=1)
    least = max(_LEAST_JUMP, _LEAST_FRACTION * np.abs(positions).max(), _SPIKE * np.quantile(across, 0.25))
    is_far = jumps > np.maximum(least, _SPIKE * across)[:, None]
    return int((is_far.sum(axis=1) >= min(2, positions.shape[1])).sum()) >= _FEWEST_SPIKES


def _is_apart(positions: np.ndarray, others: np.ndarray) -> bool:
    """Returns whether the kept messages move, and the dropped ones are spread evenly among them."""
    dropped = np.flatnonzero(~others)
    waits = np.diff(dropped)
    is_steady = waits.max() <= 4 * max(1.0, float(waits.mean()))
    return bool(
        is_steady and np.ptp(dropped) > len(positions) / 4 and np.ptp(positions[others], axis=0).any()
    )
