"""Validate one observation from a robot, and bring it into the form that training saw."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from egopipe.base.text import plain_task
from egopipe.images import crop_and_resize, crop_box, resize, rotate_and_flip, rotated_size
from egopipe.policy.guards.observation import Camera, CheckedObservation, Expected, check, finite_array
from egopipe.policy.input_transform import InputTransform
from egopipe.policy.robot import Robot

__all__ = [
    "AS_STORED",
    "CheckedObservation",
    "check_observation",
    "expected_by",
    "finite_array",
    "stored_frame",
]

AS_STORED = "as_stored"  # marks an observation that comes from a store, and so is already transformed


def check_observation(
    given: Any, robot: Robot, cameras: Collection[str], default_prompt: str | None
) -> CheckedObservation:
    """Validate and transform an observation and its past. `cameras` are those that the model reads."""
    intake = None if isinstance(given, Mapping) and given.get(AS_STORED) is True else robot.intake
    expected, scale = expected_by(robot, cameras, intake), partial(stored_frame, robot, intake)
    checked = check(given, expected, default_prompt, scale, [AS_STORED])
    return replace(checked, prompt=plain) if (plain := plain_task(checked.prompt)) in robot.tasks else checked


def stored_frame(robot: Robot, intake: InputTransform | None, camera: str, whole: np.ndarray) -> np.ndarray:
    """Rotate, flip, crop and resize a camera's uint8 frame (H, W, 3) as `convert` did."""
    degrees, flip = (intake or {}).get("views", {}).get(camera, (0, None))
    if crop := (intake or {}).get("crops", {}).get(camera):
        return crop_and_resize(rotate_and_flip(whole, degrees, flip), crop["edges"], *robot.cameras[camera])
    scaled = resize(np.ascontiguousarray(whole, like=whole), *rotated_size(*robot.cameras[camera], degrees))
    return rotate_and_flip(scaled, degrees, flip) if degrees or flip else scaled


def expected_by(robot: Robot, cameras: Collection[str], intake: InputTransform | None) -> Expected:
    """Describe the observations that `intake` turns into the robot's stored ones.

    Of several cameras, only the first scene camera is required.
    """
    intake, known = intake or InputTransform(), (*robot.cameras, *robot.space.convention.ignored_cameras)
    main = next((name for name in cameras if robot.role(name) == "scene"), None)
    return Expected(
        cameras={name: _camera(robot, intake, name, is_main=name == main) for name in cameras},
        unread_cameras=[name for name in known if name not in cameras],
        names=intake.get("names", {}),
        state_dim=robot.state_dim,
        state_width=intake.get("state_width"),
        state_kept=intake.get("state_kept", ()),
        history=robot.history,
        rate=robot.rate,
        tasks=robot.tasks,
    )


def _camera(robot: Robot, intake: InputTransform, name: str, is_main: bool) -> Camera:
    degrees, flip = intake.get("views", {}).get(name, (0, None))
    whole = stored = rotated_size(*robot.cameras[name], degrees)
    box = None
    if crop := intake.get("crops", {}).get(name):
        height, width = crop["whole"]
        whole = rotated_size(height, width, degrees)
        left, top, right, bottom = crop_box(crop["edges"], height, width)
        # Undo the flip and then the rotation, on what the crop cuts from each side.
        cut = [left, top, width - right, height - bottom]
        if flip:
            side = 1 if flip == "vertical" else 0
            cut[side], cut[side + 2] = cut[side + 2], cut[side]
        left, top, right, bottom = (cut[(side + degrees // 90) % 4] for side in range(4))
        box = left, top, whole[1] - right, whole[0] - bottom
    absent, black = name in robot.sometimes_absent, name in robot.recorded.get("often_black", ())
    return Camera(
        whole, stored, box, is_required=is_main and not absent, sometimes_absent=absent, often_black=black
    )
