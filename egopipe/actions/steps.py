"""A robot that is commanded by displacements of its hand, as Meta-World's is and many real arms are.

For each arm, the action holds a step along x, y and z of its base, perhaps a rotation vector in the same
axes, and the gripper's command. Added up, the steps are the moves that `relative` gives for any other body.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from egopipe.actions import rotations
from egopipe.actions.camera_frame import camera_poses, extrinsics_in_use, step_layout
from egopipe.actions.framed import ROTATIONS, Gripper, move_names
from egopipe.actions.joints import Joints, Names
from egopipe.actions.poses import POSITION, components, joined
from egopipe.config.actions import ActionSettings


class HandSteps(Joints):
    """Encode displacement commands as moves along the camera's axes. The state is not read.

    It extends `Joints`, since the recorded numbers have fixed ranges, which guard the robot.
    """

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        super().__init__(settings, state_dim, action_dim)
        assert settings.step_size
        self._count = step_layout(settings, action_dim).count
        self._metres, *radians = settings.step_size
        self._radians = radians[0] if radians else None
        extrinsics = extrinsics_in_use(settings, state_dim, action_dim, None)
        self._sides, self._camera = tuple(extrinsics), camera_poses(extrinsics).rotation
        self._rotation_names, self._from_quaternion, self._to_quaternion = ROTATIONS[settings.rotation]
        self._gripper = Gripper(settings)

    @property
    def subtracts_only(self) -> bool:
        return False

    def owners(self, action_names: Sequence[str] | None) -> Names:
        return self._sides

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        pose = (*POSITION, *(self._rotation_names if self._radians else ()))
        return (), move_names(self._sides, pose, ("gripper",))

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        return state[:, :0]

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        steps, turns, gripper = components(window, self._count, has_grippers=True)
        to_camera = rotations.inverse(self._camera)
        position = rotations.rotate(to_camera, self._metres * steps.cumsum(axis=-1))
        if self._radians:
            each = rotations.from_vector(rotations.rotate(to_camera, self._radians * turns))
            so_far = accumulate(np.moveaxis(each, -1, 0), lambda done, turn: rotations.compose(turn, done))
            turns = self._from_quaternion(np.stack(list(so_far), axis=-1))
        return joined(position, turns, self._gripper.encoded(gripper))

    def encode_steps(self, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Encode any number of steps."""
        return self.encode_actions(state, steps)

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        position, turned, gripper = components(chunk, self._count, has_grippers=True)
        steps = np.concatenate([position[..., :1], position[..., 1:] - position[..., :-1]], axis=-1)
        parts = [rotations.rotate(self._camera, steps) / self._metres]
        if self._radians:
            so_far = self._to_quaternion(turned)
            later = rotations.compose(so_far[..., 1:], rotations.inverse(so_far[..., :-1]))
            each = np.concatenate([so_far[..., :1], later], axis=-1)
            shortest = rotations.to_vector(np.where(each[0] < 0, -each, each))
            parts.append(rotations.rotate(self._camera, shortest) / self._radians)
        return joined(*parts, self._gripper.decoded(gripper))
