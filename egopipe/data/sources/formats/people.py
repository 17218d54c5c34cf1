"""What the formats of people's recordings share: the columns of a head and of hands, and their checks."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from egopipe.actions import rotations
from egopipe.actions.egocentric import lost_tracking
from egopipe.actions.poses import POSITION, QUATERNION
from egopipe.config.extrinsics import SIDES
from egopipe.config.findings import stopping

HEAD = "head"
POSE = (*POSITION, *QUATERNION)
_TIPS = tuple(f"{finger}_{axis}" for finger in ("thumb", "index") for axis in POSITION)
_COLUMN = re.compile(rf"(?i)({HEAD}|{'|'.join(SIDES)})[\W_]?({'|'.join((*POSE, *_TIPS))}|gripper)")
_CLOSED, _OPEN = 0.02, 0.10  # metres between the two tips' joints, which lie inside the fingers
_MOSTLY = 0.9


def usual_name(column: str) -> str | None:
    """Returns `left.qw` for a column such as `Left_qw`, or None if it is no part of a head or a hand."""
    match = _COLUMN.fullmatch(column)
    return f"{match[1]}.{match[2]}".lower() if match else None


def pose_columns(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Returns a table's columns for the head and for each hand, in the order that `egocentric` needs.

    It returns none unless there are a head and a hand. Two fingertips may stand in a grasp's place.
    """
    columns = {usual_name(name): name for name in names}
    owners = [owner for owner in (HEAD, *SIDES) if all(f"{owner}.{part}" in columns for part in POSE)]
    if HEAD not in owners or len(owners) < 2:
        return {}
    grasps = (
        own for own in (("gripper",), _TIPS) if all(f"{s}.{p}" in columns for s in owners[1:] for p in own)
    )
    grasp = next(grasps, ())
    parts = {owner: POSE if owner == HEAD else (*POSE, *grasp) for owner in owners}
    return {owner: tuple(columns[f"{owner}.{part}"] for part in own) for owner, own in parts.items()}


def grasp_between(thumb: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Returns the opening from 0 to 1, given the positions (3, frames) of the two fingertips."""
    return np.asarray((np.linalg.norm(thumb - index, axis=0) - _CLOSED) / (_OPEN - _CLOSED)).clip(0, 1)


def tracked_poses(rows: np.ndarray) -> np.ndarray:
    """Returns the rows of a head's or a hand's `pose_columns`, with a grasp in place of fingertips.

    A row with a gap becomes zeros, which mark lost tracking.
    """
    if rows.shape[1] == len(POSE) + len(_TIPS):
        rows = np.column_stack([rows[:, : len(POSE)], grasp_between(*np.split(rows[:, len(POSE) :].T, 2))])
    return np.where(np.isnan(rows).any(axis=1, keepdims=True), 0, rows)


def pose_warnings(poses: Mapping[str, np.ndarray]) -> list[str]:
    """Warns of lost tracking, and of a head that faces away. `poses` has rows for the head and each hand."""
    lost = {owner: lost_tracking(rows[:, : len(POSE)]) for owner, rows in poses.items()}
    is_lost, warnings = np.any(list(lost.values()), axis=0), []
    if is_lost.any():
        # Without counts, so that the episodes are reported together. `normstats` counts the frames.
        owners = " and ".join(owner for owner, marks in lost.items() if marks.any())
        warnings.append(
            f"Tracking of {owners} is lost in {'most' if is_lost.mean() > 0.5 else 'some'} frames. An "
            "`actions.convention` for poses leaves those frames out of training."
        )
    hands = [rows[~is_lost].T for owner, rows in poses.items() if owner != HEAD]
    if HEAD in poses and hands and not is_lost.all():
        head = poses[HEAD][~is_lost].T
        back = rotations.inverse(rotations.unit(head[3:7]))
        depths = np.concatenate([rotations.rotate(back, hand[:3] - head[:3])[2] for hand in hands])
        if (depths < 0).mean() > _MOSTLY:
            warnings.append(
                stopping(
                    "wrong_convention",
                    "The hands are behind the camera. Its pose must have x right, y down and z forward. If "
                    "it has y up and z back, as in ARKit and OpenXR, turn it by half a turn about its own x.",
                )
            )
    return warnings
