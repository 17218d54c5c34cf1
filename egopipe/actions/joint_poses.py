"""`camera_frame` for a robot that records joints: the model sees its grippers' poses, by the URDF."""

import math
from typing import Literal

import numpy as np

from egopipe.actions.camera_frame import CameraFrame, of_the_arms
from egopipe.actions.joints import Names
from egopipe.actions.kinematics import Chain
from egopipe.actions.matching import kinematics_of
from egopipe.actions.naming import Vector
from egopipe.actions.poses import Arms
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.extrinsics import matrices_of
from egopipe.config.urdf import Arm, Kinematics, UrdfSettings

Column = Literal["state", "action"]


class ArmPoses:
    """Converts recorded rows of joints to each arm's x, y, z, qw, qx, qy, qz and gripper, and back."""

    def __init__(self, kinematics: Kinematics, gripper_range: tuple[float, float] | None) -> None:
        self.arms = kinematics.arms
        self.chains = [Chain(arm) for arm in self.arms]
        self._least_gripper, self._most_gripper = sorted(gripper_range or (0, 1))

    def positions(self, arm: Arm, rows: np.ndarray, column: Column) -> np.ndarray:
        """Return an arm's joints in radians and metres, given rows of the state or the action."""
        scale, zero = np.array([(each.scale, each.zero) for each in arm.joints]).T
        return zero + scale * rows[..., [getattr(each, column) for each in arm.joints]]

    def poses(self, rows: np.ndarray, column: Column) -> np.ndarray:
        """Convert (..., width) of the state or the action to poses, (..., 8) for each arm."""
        *leading, width = rows.shape
        rows, parts = rows.reshape(math.prod(leading), width), []
        for arm, chain in zip(self.arms, self.chains, strict=True):
            gripper = rows[:, [getattr(arm.gripper, column)]]
            parts += [chain.poses(self.positions(arm, rows, column)), gripper]
        return np.hstack(parts, dtype=np.float32).reshape(*leading, 8 * len(self.arms))

    def actions(self, state: np.ndarray, poses: np.ndarray) -> np.ndarray:
        """Return recorded actions (steps, D) that follow one chunk of poses, from one state."""
        actions = np.full((len(poses), sum(len(arm.joints) + 1 for arm in self.arms)), np.nan, np.float32)
        if not np.isfinite(poses).all():  # the policy refuses these
            return actions
        for arm, chain, own in zip(self.arms, self.chains, np.hsplit(poses, len(self.arms)), strict=True):
            path = chain.follow(self.positions(arm, state, "state"), own[:, :-1])
            for joint, positions in zip(arm.joints, path.T, strict=True):
                actions[:, joint.action] = (positions - joint.zero) / joint.scale
            actions[:, arm.gripper.action] = own[:, -1].clip(self._least_gripper, self._most_gripper)
        return actions


class JointPoses:
    """Encode joints as `CameraFrame` encodes their poses. `ActionSpace` documents the methods."""

    has_poses = True
    uses_pi_joints = False
    ignored_cameras: Names = ()

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        assert isinstance(settings.urdf, Kinematics), "ActionSpace has read the file"
        recorded = [each for arm in settings.urdf.arms for each in (*arm.joints, arm.gripper)]
        is_whole = sorted(each.action for each in recorded) == list(range(action_dim))
        if not is_whole or max(each.state for each in recorded) >= state_dim:
            raise InputError(
                "The arms in actions.urdf are another robot's. Set it to this robot's URDF file."
            )
        self.pairs = {each.action: each.state for each in recorded}
        self.converter = ArmPoses(settings.urdf, settings.gripper_range)
        width = Arms(len(settings.urdf.arms), has_grippers=True).width
        self.framed = CameraFrame(settings, width, width)
        self.offsets = self.framed.offsets

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        return self.framed.names(state_names, action_names)

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        return self.framed.encode_state(self.converter.poses(state, "state"))

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        poses = self.converter.poses
        return self.framed.encode_actions(poses(state, "state"), poses(window, "action"))

    def encode_steps(self, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
        poses = self.converter.poses
        return self.framed.encode_steps(poses(state, "state"), poses(steps, "action"))

    def encode_padding(self, is_pad: np.ndarray) -> np.ndarray:
        return self.framed.encode_padding(is_pad)

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        poses = self.framed.decode_actions(self.converter.poses(state, "state"), chunk)
        return np.stack([self.converter.actions(*sample) for sample in zip(state, poses, strict=True)])


def with_kinematics(settings: ActionSettings, state: Vector, action: Vector) -> ActionSettings:
    """Return the settings with the kinematics in place of the URDF's path, and the extrinsics of its arms."""
    kinematics, given = settings.urdf, matrices_of(settings.extrinsics)
    if isinstance(kinematics, UrdfSettings):
        kinematics = kinematics_of(kinematics, state, action, list(given))
    assert kinematics
    sides = [arm.side for arm in kinematics.arms]
    return settings.model_copy(update={"urdf": kinematics, "extrinsics": of_the_arms(given, sides)})
