"""Group joints whose errors can be averaged: those of one kind, on one side, and of about one size."""

import re
from collections.abc import Sequence

import numpy as np

_KINDS = {
    "gripper": r"grip|finger|jaw|claw|thumb|pinky|hand.?index|hand(?!.*(?:[xyz]|angle)$)",
    "position": r"(?:^|[^a-z])d?[xyz]$",
    "rotation": r"(?<!wrist_)angle$|(?:^|[^a-z])[rq][wxyz]$|^d?(?:roll|pitch|yaw)$",
}
_OTHER_UNIT = 10  # a joint whose spread is this many times the next smaller one's begins a new group


def joint_groups(names: Sequence[str], spreads: np.ndarray) -> dict[str, list[int]]:
    """Return the joints' indices by group, such as "left gripper". `spreads` says how far each one moves."""
    by_name: dict[str, list[int]] = {}
    for number, name in enumerate(map(str.lower, names)):
        side = next((f"{each} " for each in ("left", "right") if each in name), "")
        kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "joints")
        by_name.setdefault(side + kind, []).append(number)
    groups = {}
    for label, joints in by_name.items():
        parts = _by_size(joints, spreads)
        for number, part in enumerate(parts, 1):
            groups[f"{label} {number}" if len(parts) > 1 else label] = part
    return groups


def _by_size(joints: Sequence[int], spreads: np.ndarray) -> list[list[int]]:
    parts: list[list[int]] = [[]]
    smaller = 0.0
    for joint in sorted(joints, key=lambda each: spreads[each]):
        if 0 < _OTHER_UNIT * smaller < spreads[joint]:
            parts.append([])
        parts[-1].append(joint)
        smaller = spreads[joint]
    return sorted(map(sorted, parts))
