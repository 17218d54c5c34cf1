"""Which of a robot's joints and cameras are which of a model's inputs and outputs."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from egopipe.base.errors import InputError
from egopipe.policy.robot import Robot

_ROLLOUT = "lerobot.rollout.context"


@dataclass(frozen=True)
class Joints:
    state: Sequence[int]  # the place in the robot's state of each dimension of the model's
    actions: Sequence[int]  # the place in the model's action of each of the robot's

    @classmethod
    def by_name(
        cls,
        robot: Robot,
        given: dict[str, Sequence[str] | None],
        state_names: Sequence[str],
        action_names: Sequence[str],
    ) -> Self:
        """`given` may rename the model's `state` and `action`. The robot may measure more than it reads."""
        state = _places("state", given["state"] or robot.state_names, robot.state_dim, state_names)
        actions = _places("action", given["action"] or robot.action_names, robot.action_dim, action_names)
        if idle := [name for place, name in enumerate(action_names) if place not in actions]:
            raise InputError(
                f"The robot needs actions for {', '.join(idle)}, which the model does not give. Train on all "
                "of its joints, or drive it with egopipe's client."
            )
        return cls(state, [actions.index(place) for place in range(len(action_names))])


def _places(what: str, names: Sequence[str] | None, width: int, offered: Sequence[str]) -> list[int]:
    remedy = (
        f"Give the robot's name for each of the model's {width}, in the order of the recordings, as in "
        f"--policy.{what}_names='[a, b]'. The robot has: {', '.join(offered) or 'none'}."
    )
    if width and (names is None or len(set(names)) != width or len(names) != width):
        raise InputError(f"The model has no name of its own for each dimension of its {what}. {remedy}")
    places = []
    for name in (names or ()) if width else ():
        found = next((each for each in (name, f"{name}.pos") if each in offered), None)
        if found is None or offered.index(found) in places:
            raise InputError(f"The model's {what} has the joint {name!r}, which the robot lacks. {remedy}")
        places.append(offered.index(found))
    return places


def camera_keys(
    robot: Robot, cameras: Sequence[str], keys: Collection[str], is_simulated: bool
) -> dict[str, str]:
    """Find each camera's key in a batch, under its name in the store or in the recordings."""
    pictures = [key for key in keys if key.startswith("observation.image") and not key.endswith("_is_pad")]
    recorded = {new: old for old, new in (robot.intake or {}).get("names", {}).items()}
    if is_simulated and len(cameras) == len(pictures) == 1:
        return {cameras[0]: pictures[0]}
    found = {}
    for camera in cameras:
        own = (f"observation.images.{name}" for name in (camera, recorded.get(camera)) if name)
        if key := next((key for key in own if key in pictures), None):
            found[camera] = key
        elif camera not in robot.sometimes_absent:
            raise InputError(
                f"The model needs the camera {camera!r}, and gets {', '.join(pictures) or 'none'}. Give the "
                "robot's camera that name, or use --policy.path with --rename_map."
            )
    return found


def introduce_robots() -> None:
    """Have `lerobot-rollout` call a policy's `meet_robot` with the robot's names and rate, before any action.

    LeRobot gives a policy only bare vectors. The names pass through the function that makes its engine.
    """
    rollout: Any = sys.modules.get(_ROLLOUT)
    if rollout is not None and not isinstance(rollout.create_inference_engine, partial):
        rollout.create_inference_engine = partial(_engine_after_meeting, rollout.create_inference_engine)


def _engine_after_meeting(create_engine: Callable[..., Any], config: Any, **parts: Any) -> Any:
    if parts["policy"].name == "egopipe":
        features = parts["dataset_features"]
        state_names = features.get("observation.state", {}).get("names", ())
        parts["policy"].meet_robot(
            state_names, features["action"]["names"], parts["fps"], parts["shutdown_event"]
        )
    return create_engine(config, **parts)
