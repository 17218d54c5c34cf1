"""A robot that is commanded by displacements of its hand, as Meta-World's is and many real arms are.

For each arm, the action holds a step along x, y and z of its base, perhaps a rotation vector in the same
axes, and the gripper's command. The model predicts these steps themselves. Their sums would be like other
bodies' moves, but a model's errors grow when one sum is taken from the next.

Each arm's part of the state begins with the hand's x, y and z, and ends with its gripper. A state that has no
room for those is not read.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from egopipe.actions import rotations
from egopipe.actions.camera_frame import camera_poses, extrinsics_in_use, step_layout
from egopipe.actions.framed import ROTATIONS, Gripper, relative_names
from egopipe.actions.joints import Joints, Names
from egopipe.actions.poses import POSITION, components, joined
from egopipe.config.actions import ActionSettings


class HandSteps(Joints):
    """Encode displacement commands as steps along the camera's axes.

    It extends `Joints`, since the recorded numbers have fixed ranges, which guard the robot.
    """

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        super().__init__(settings, state_dim, action_dim)
        assert settings.step_size
        self._count = step_layout(settings, action_dim).count
        self._metres, *radians = settings.step_size
        self._radians = radians[0] if radians else None
        extrinsics = extrinsics_in_use(settings, state_dim, action_dim, None)
        self._sides, camera = tuple(extrinsics), camera_poses(extrinsics)
        self._camera, self._camera_position = camera.rotation, camera.position
        self._reads_state = state_dim > self._count * len(POSITION) and not state_dim % self._count
        self._rotation_names, self._from_quaternion, self._to_quaternion = ROTATIONS[settings.rotation]
        self._gripper = Gripper(settings)

    @property
    def subtracts_only(self) -> bool:
        return False

    def owners(self, action_names: Sequence[str] | None) -> Names:
        return self._sides

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        pose = (*POSITION, *(self._rotation_names if self._radians else ()))
        state, chunk = relative_names(self._sides, pose, ("gripper",))
        return state if self._reads_state else (), chunk

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        if not self._reads_state:
            return state[:, :0]
        position, _, gripper = components(state[:, None], self._count, has_grippers=True)
        seen = rotations.rotate(rotations.inverse(self._camera), position - self._camera_position)
        return joined(seen, gripper)[:, 0]

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        return self._encoded(*self._in_camera_axes(window))

    def encode_steps(self, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Add up any number of steps to the path that they command."""
        position, turns, gripper = self._in_camera_axes(steps)
        if self._radians:
            so_far = accumulate(np.moveaxis(turns, -1, 0), lambda done, turn: rotations.compose(turn, done))
            turns = np.stack(list(so_far), axis=-1)
        return self._encoded(position.cumsum(axis=-1), turns, gripper)

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        position, turns, gripper = components(chunk, self._count, has_grippers=True)
        parts = [rotations.rotate(self._camera, position) / self._metres]
        if self._radians:
            turns = self._to_quaternion(turns)
            shortest = rotations.to_vector(np.where(turns[0] < 0, -turns, turns))
            parts.append(rotations.rotate(self._camera, shortest) / self._radians)
        return joined(*parts, self._gripper.decoded(gripper))

    def _in_camera_axes(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the actions' steps in metres, their turns as quaternions if any, and their grippers."""
        steps, turns, gripper = components(actions, self._count, has_grippers=True)
        to_camera = rotations.inverse(self._camera)
        if self._radians:
            turns = rotations.from_vector(rotations.rotate(to_camera, self._radians * turns))
        return rotations.rotate(to_camera, self._metres * steps), turns, gripper

    def _encoded(self, position: np.ndarray, turns: np.ndarray, gripper: np.ndarray) -> np.ndarray:
        turns = self._from_quaternion(turns) if self._radians else turns
        return joined(position, turns, self._gripper.encoded(gripper))
