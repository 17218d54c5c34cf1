"""Finds the idle frames at the start of an episode."""

import numpy as np

from egopipe.data.sources.episode import Table

_MOVED = 0.01  # as a fraction of a dimension's range in the episode


def idle_frames(table: Table) -> int:
    """Returns the number of frames before the action first moves.

    It uses the state if there is no action, and always leaves one frame.
    """
    values = table.state if table.action is None else table.action
    if values is None or table.length < 3 or not np.isfinite(values).all():
        return 0
    joints = np.ascontiguousarray(values.T)  # NumPy reduces much faster along the last axis
    spans = joints.max(axis=1) - joints.min(axis=1)
    is_moving = (spans > 0) & (spans >= 0.02 * spans.max())
    for small in np.flatnonzero((spans > 0) & ~is_moving):
        is_moving[small] = not _only_jitters(joints[small])
    if not is_moving.any():
        return 0
    joints = joints[is_moving]
    distance = (np.abs(joints - joints[:, :1]) / spans[is_moving, None]).max(axis=0)
    start = int(np.argmax(distance > _MOVED))
    while 0 < distance[start - 1] < distance[start]:  # a gentle start belongs to the motion
        start -= 1
    return start if start > 1 else 0


def _only_jitters(values: np.ndarray) -> bool:
    """Returns whether a joint shows only sensor noise, which covers its whole range within a few steps."""
    steps = np.abs(np.diff(values))
    return bool(np.ptp(values) < 10 * np.median(steps[steps > 0]))
