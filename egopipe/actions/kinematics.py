"""One arm's forward and inverse kinematics, on Pinocchio's model of its chain."""

from typing import Any

import numpy as np

from egopipe.actions import rotations
from egopipe.base.errors import InputError
from egopipe.config.urdf import Arm, Pose

MOST_CHANGE = 0.35  # of a joint from one action to the next, in radians, or in reaches if it slides
_POSES_KEPT = 1 << 17
_ITERATIONS, _SETTLED = 12, 1e-4  # the latter in radians
# Lengths are in units of the arm's reach. A radian of the gripper's rotation counts as much as this length,
# so an arm with too few joints gets to the position, and turns as far as it then can.
_RADIAN = 0.1
_NEARLY_SINGULAR = 0.02  # the Jacobian's least singular value
_LEAST_DAMPING = 1e-6


def pinocchio() -> Any:
    """Import Pinocchio, which is an extra."""
    try:
        import pinocchio
    except ModuleNotFoundError:
        raise InputError("actions.urdf needs Pinocchio. Run `pip install 'egopipe[urdf]'`.") from None
    return pinocchio


def as_pose(placement: Any) -> Pose:
    """Convert Pinocchio's SE3 to x, y, z, qw, qx, qy, qz."""
    x, y, z, qx, qy, qz, qw = pinocchio().SE3ToXYZQUAT(placement).tolist()
    return x, y, z, qw, qx, qy, qz


def _as_placement(pose: Any) -> Any:
    x, y, z, qw, qx, qy, qz = map(float, pose)
    rotation = pinocchio().Quaternion(qw, qx, qy, qz).normalized()
    return pinocchio().SE3(rotation.matrix(), np.array([x, y, z]))


class Chain:
    """Converts between an arm's joints, in radians and metres, and its palm's pose in the base's frame."""

    def __init__(self, arm: Arm) -> None:
        pin = pinocchio()
        self._model, last = pin.Model(), 0
        for joint in arm.joints:
            kind = pin.JointModelPrismaticUnaligned if joint.slides else pin.JointModelRevoluteUnaligned
            last = self._model.addJoint(last, kind(*joint.axis), _as_placement(joint.placement), joint.name)
        self._palm = self._model.addFrame(pin.Frame("palm", last, _as_placement(arm.palm), pin.OP_FRAME))
        self.lower, self.upper = np.array([each.limits or (-np.inf, np.inf) for each in arm.joints]).T
        slides = np.array([each.slides for each in arm.joints])
        links = [*(each.placement for each in arm.joints[1:]), arm.palm]
        lengths = (
            np.linalg.norm(np.array(links)[:, :3], axis=1).sum() + (self.upper - self.lower)[slides].sum()
        )
        self.reach = max(float(lengths), 0.01)
        self._joint_unit = np.where(slides, self.reach, 1)
        self._weights = np.repeat([1 / self.reach, _RADIAN], 3)
        self._known: dict[bytes, Pose] = {}

    def poses(self, joints: np.ndarray) -> np.ndarray:
        """Return the pose (N, 7) of each row of joints.

        Chunks overlap, so training asks for each frame many times, and the results are kept.
        """
        pin, model, data = pinocchio(), self._model, self._model.createData()
        if len(self._known) > _POSES_KEPT:
            self._known = {}
        known, found = self._known, []
        for row in np.ascontiguousarray(joints, np.float64):
            if (pose := known.get(key := row.tobytes())) is None:
                pin.forwardKinematics(model, data, row)
                pose = known[key] = as_pose(pin.updateFramePlacement(model, data, self._palm))
            found.append(pose)
        return np.array(found).reshape(-1, 7)

    def follow(self, start: np.ndarray, poses: np.ndarray) -> np.ndarray:
        """Return joints (steps, D) that lead from `start` along the poses, or as near to them as is safe.

        Each step continues from the one before, by at most `MOST_CHANGE`. A joint stays within its limits.
        One that starts beyond a limit goes no further, and is not jerked back either.
        """
        data, joints, path = self._model.createData(), np.array(start, np.float64), []
        for pose in poses:
            most = MOST_CHANGE * self._joint_unit
            lower = np.maximum(np.minimum(self.lower, joints), joints - most)
            upper = np.minimum(np.maximum(self.upper, joints), joints + most)
            joints = self._approach(data, joints, _as_placement(pose), lower, upper)
            path.append(joints)
        return np.array(path)

    def _approach(
        self, data: Any, joints: np.ndarray, target: Any, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        """Descend towards a pose by damped least squares, within bounds."""
        pin = pinocchio()
        for _ in range(_ITERATIONS):
            jacobian = self._jacobian(data, joints)
            palm = pin.updateFramePlacement(self._model, data, self._palm)
            turn = pin.log3(target.rotation @ palm.rotation.T)
            error = self._weights * np.concatenate([target.translation - palm.translation, turn])
            slope = error @ jacobian
            is_free = ~(((joints <= lower) & (slope < 0)) | ((joints >= upper) & (slope > 0)))
            # This bounds the curvature that the Jacobian leaves out, so that no step overshoots.
            damping = np.linalg.norm(error[:3]) + _RADIAN * np.linalg.norm(error[3:]) / 2 + _LEAST_DAMPING
            free = jacobian * is_free
            step = np.linalg.solve(free.T @ free + damping * np.eye(len(joints)), slope * is_free)
            step = self._short_of_a_singularity(data, joints, jacobian, error, step)
            before, joints = joints, np.clip(joints + step * self._joint_unit, lower, upper)
            if np.abs(joints - before).max() < _SETTLED:
                break
        return joints

    def _short_of_a_singularity(
        self, data: Any, joints: np.ndarray, jacobian: np.ndarray, error: np.ndarray, step: np.ndarray
    ) -> np.ndarray:
        """Remove the part of a step that would straighten the arm for a pose out of its reach.

        From a straight elbow, the way back could bend it to either side.
        """
        directions, values, motions = np.linalg.svd(jacobian, full_matrices=False)
        is_beyond = abs(directions[:, -1] @ error) > MOST_CHANGE * values[-1]
        if values[-1] > _NEARLY_SINGULAR or not is_beyond:
            return step
        nudged = np.array(
            [self._jacobian(data, joints + each) for each in np.diag(_SETTLED * self._joint_unit)]
        )
        towards = rotations.unit(values[-1] - directions[:, -1] @ nudged @ motions[-1])  # the value's descent
        return step - max(0, step @ towards) * towards

    def _jacobian(self, data: Any, joints: np.ndarray) -> np.ndarray:
        pin = pinocchio()
        pin.computeJointJacobians(self._model, data, joints)
        jacobian = pin.getFrameJacobian(self._model, data, self._palm, pin.LOCAL_WORLD_ALIGNED)
        return self._weights[:, None] * jacobian.reshape(6, -1) * self._joint_unit
