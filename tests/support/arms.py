"""URDFs of three kinds of arm, and their forward kinematics in SciPy as an independent reference."""

from math import pi

import numpy as np
from scipy.spatial.transform import Rotation

# Each joint's name, type, xyz, rpy, axis and limits. The first has the SO-101's names and about its size.
SMALL = [
    ("shoulder_pan", "revolute", (0.039, 0, 0.062), (pi, 0, -pi), (0, 0, 1), (-1.92, 1.92)),
    ("shoulder_lift", "revolute", (-0.03, -0.018, -0.054), (-pi / 2, -pi / 2, 0), (0, 0, 1), (-1.75, 1.75)),
    ("elbow_flex", "revolute", (-0.113, -0.028, 0), (0, 0, pi / 2), (0, 0, 1), (-1.69, 1.69)),
    ("wrist_flex", "revolute", (-0.135, 0.005, 0), (0, 0, -pi / 2), (0, 0, 1), (-1.66, 1.66)),
    ("wrist_roll", "revolute", (0, -0.061, 0.018), (pi / 2, 0, pi), (0, 0, 1), (-2.74, 2.84)),
]
JAW = [("gripper", "revolute", (0.02, 0.019, -0.023), (pi / 2, 0, 0), (0, 0, 1), (-0.17, 1.75))]
SIX = [
    ("waist", "continuous", (0, 0, 0.08), (0, 0, 0), (0, 0, 1), None),
    ("shoulder", "revolute", (0, 0, 0.05), (0, 0, 0), (0, 1, 0), (-1.8, 1.8)),
    ("elbow", "revolute", (0, 0, 0.3), (0, 0, 0), (0, 1, 0), (-2.6, 2.6)),
    ("forearm_roll", "revolute", (0, 0, 0.2), (0, 0, 0), (0, 0, 1), (-3.1, 3.1)),
    ("wrist_angle", "revolute", (0, 0, 0.1), (0, 0, 0), (0, 1, 0), (-2, 2)),
    ("wrist_rotate", "revolute", (0, 0, 0.07), (0, 0, 0), (0, 0, 1), (-3.1, 3.1)),
]
ON_A_RAIL = [("rail", "prismatic", (0, 0, 0), (0, 0, 0.3), (0, 0.6, 0.8), (-0.2, 0.4)), *SIX]
FINGERS = [
    ("left_finger", "prismatic", (0.01, 0, 0.06), (0, 0, 0), (1, 0, 0), (0, 0.04)),
    ("right_finger", "prismatic", (-0.01, 0, 0.06), (0, 0, 0), (-1, 0, 0), (0, 0.04)),
]
SMALL_NAMES = [f"{name}.pos" for name, *_ in (*SMALL, *JAW)]


def _words(numbers):
    return " ".join(map(repr, numbers))


def urdf(*arms):
    """Write a URDF with these (joints, fingers) on one base. Its meshes do not exist."""
    lines = ['<?xml version="1.0"?>', '<robot name="arm">', '<link name="base"/>']
    for joints, fingers in arms:
        parents = ["base", *(f"{each[0]}_link" for each in joints)]
        parents += parents[-1:] * len(fingers)
        for parent, (name, kind, xyz, rpy, axis, limits) in zip(parents, (*joints, *fingers), strict=False):
            limit = (
                f'<limit lower="{limits[0]}" upper="{limits[1]}" effort="9" velocity="9"/>' if limits else ""
            )
            lines += [
                f'<link name="{name}_link"><visual><geometry><mesh filename="package://arm/{name}.stl"/>'
                "</geometry></visual></link>",
                f'<joint name="{name}" type="{kind}"><parent link="{parent}"/><child link="{name}_link"/>',
                f'  <origin xyz="{_words(xyz)}" rpy="{_words(rpy)}"/><axis xyz="{_words(axis)}"/>{limit}',
                "</joint>",
            ]
    return "\n".join([*lines, "</robot>\n"])


def last_link(joints, positions):
    """Return the 4x4 pose of an arm's last link, as the product of SciPy's matrices."""
    pose = np.eye(4)
    for (_, kind, xyz, rpy, axis, _), position in zip(joints, positions, strict=True):
        fixed, moved = np.eye(4), np.eye(4)
        fixed[:3, :3], fixed[:3, 3] = Rotation.from_euler("xyz", rpy).as_matrix(), xyz
        if kind == "prismatic":
            moved[:3, 3] = np.multiply(axis, position)
        else:
            moved[:3, :3] = Rotation.from_rotvec(np.multiply(axis, position)).as_matrix()
        pose = pose @ fixed @ moved
    return pose


def small_palm(positions):
    """Return the 4x4 pose of the small arm's palm: 23 mm along the fingers, with y away from the jaw."""
    in_the_link = np.array([[0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, -1, -0.023], [0, 0, 0, 1]])
    return last_link(SMALL, positions) @ in_the_link
