"""Match a robot's joints and cameras to a model's inputs and outputs, by name."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, Self

from egopipe.base.errors import InputError
from egopipe.policy.robot import Robot

_ROLLOUT = "lerobot.rollout.context"
_TESTED_LEROBOT = "0.7"


@dataclass(frozen=True)
class JointOrder:
    """The index mappings between a robot's joint order and a model's."""

    state: Sequence[int]  # for each dimension of the model's state, its index in the robot's
    actions: Sequence[int]  # for each dimension of the robot's action, its index in the model's

    @classmethod
    def by_name(
        cls,
        robot: Robot,
        given: dict[str, Sequence[str] | None],
        state_names: Sequence[str],
        action_names: Sequence[str],
    ) -> Self:
        """Match joints by name.

        `given` may override the model's `state` and `action` names. The robot may measure more joints than
        the model reads.
        """
        state = _indices("state", given["state"] or robot.state_names, robot.state_dim, state_names)
        actions = _indices("action", given["action"] or robot.action_names, robot.action_dim, action_names)
        if idle := [name for index, name in enumerate(action_names) if index not in actions]:
            raise InputError(
                f"The robot needs actions for {', '.join(idle)}, which the model does not give. Train on all "
                "of its joints, or drive it with egopipe's client."
            )
        return cls(state, [actions.index(index) for index in range(len(action_names))])


def _indices(what: str, names: Sequence[str] | None, width: int, offered: Sequence[str]) -> list[int]:
    """Return the index in `offered` of each of the model's joints, named as it is or with `.pos`."""
    remedy = (
        f"Give the robot's name for each of the model's {width}, in the order of the recordings, as in "
        f"--policy.{what}_names='[a, b]'. The robot has: {', '.join(offered) or 'none'}."
    )
    if not width:
        return []
    if names is None or len(set(names)) != width or len(names) != width:
        raise InputError(f"The model has no name of its own for each dimension of its {what}. {remedy}")
    indices = []
    for name in names:
        found = next((each for each in (name, f"{name}.pos") if each in offered), None)
        if found is None or offered.index(found) in indices:
            raise InputError(f"The model's {what} has the joint {name!r}, which the robot lacks. {remedy}")
        indices.append(offered.index(found))
    return indices


def camera_keys(
    robot: Robot, cameras: Sequence[str], keys: Collection[str], is_simulated: bool
) -> dict[str, str]:
    """Return each camera's key in a batch, by its name in the store or in the recordings."""
    image_keys = [key for key in keys if key.startswith("observation.image") and not key.endswith("_is_pad")]
    recorded = {new: old for old, new in (robot.intake or {}).get("names", {}).items()}
    if is_simulated and len(cameras) == len(image_keys) == 1:
        return {cameras[0]: image_keys[0]}
    found = {}
    for camera in cameras:
        own = (f"observation.images.{name}" for name in (camera, recorded.get(camera)) if name)
        if key := next((key for key in own if key in image_keys), None):
            found[camera] = key
        elif camera not in robot.sometimes_absent:
            raise InputError(
                f"The model needs the camera {camera!r}, and gets {', '.join(image_keys) or 'none'}. Give "
                "the robot's camera that name, or use --policy.path with --rename_map."
            )
    return found


def introduce_robots() -> None:
    """Patch `lerobot-rollout` to call the policy's `meet_robot` before any action.

    LeRobot gives a policy only bare vectors. The joints' names pass through the function that creates its
    inference engine, so that function is wrapped. Another release could move it, and the robot would then
    run unchecked, so such a release is refused.
    """
    if not (installed := version("lerobot")).startswith(f"{_TESTED_LEROBOT}."):
        raise InputError(
            f"This plug-in can check a robot's joints only in LeRobot {_TESTED_LEROBOT}, and {installed} is "
            f"installed. Upgrade egopipe and the plug-in, or install 'lerobot=={_TESTED_LEROBOT}.*'."
        )
    rollout: Any = sys.modules.get(_ROLLOUT)
    if rollout is not None and not isinstance(rollout.create_inference_engine, partial):
        rollout.create_inference_engine = partial(
            _introduce_and_create_engine, rollout.create_inference_engine
        )


def _introduce_and_create_engine(create_engine: Callable[..., Any], config: Any, **parts: Any) -> Any:
    policy, features = parts["policy"], parts["dataset_features"]
    if policy.name != "egopipe":
        return create_engine(config, **parts)
    state_names = features.get("observation.state", {}).get("names", ())
    policy.meet_robot(state_names, features["action"]["names"], parts["fps"], parts["shutdown_event"])
    engine = create_engine(config, **parts)
    if config.type != "sync":  # it splices whole chunks, so only its output shows the steps that are played
        engine.get_action = partial(_limited_action, engine.get_action, policy)
    return engine


def _limited_action(get_action: Callable[[Any], Any], policy: Any, frame: Any) -> Any:
    action = get_action(frame)
    return None if action is None else policy.limit(action, (frame or {}).get("observation.state"))
