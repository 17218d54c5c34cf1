"""Camera roles: whether a camera watches the scene or moves with a wrist."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from egopipe.base.errors import InputError, suggest

Role = Literal["scene", "wrist"]

_WRIST_WORDS = ("wrist", "hand", "gripper")
UMI_CAMERA = re.compile(r"camera[01]_rgb")  # UMI numbers the grippers' cameras first


class Cameras(NamedTuple):
    """One dataset's cameras. Without `roles`, each camera's role is guessed from its name."""

    names: Sequence[str]
    roles: Mapping[str, Role]

    def role(self, camera: str) -> Role:
        return self.roles[camera] if self.roles else guessed_role(camera)


def guessed_role(camera: str) -> Role:
    """Guess a camera's role from its name."""
    return "wrist" if any(word in camera.lower() for word in _WRIST_WORDS) else "scene"


def camera_roles(dataset: str, cameras: Sequence[str], given: Mapping[str, Role]) -> dict[str, Role]:
    """Decide each camera's role: the one that the config gives, or else the one that its name suggests."""
    for camera in given:
        if camera not in cameras:
            raise InputError(
                f"datasets.{dataset}.camera_roles names {camera!r}, which the dataset does not have. "
                f"{suggest(camera, cameras)}"
            )
    return {camera: given.get(camera) or guessed_role(camera) for camera in cameras}
