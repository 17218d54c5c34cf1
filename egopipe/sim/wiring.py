"""Whether a policy fits an environment, and which part of an observation feeds which of its inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from egopipe.base.errors import InputError, suggest
from egopipe.config.actions import ActionSettings
from egopipe.config.rollout import RolloutSettings, chunking_fault
from egopipe.sim.suite import RENDER, View

_SAME_RATE, _SAME_SHAPE = 0.01, 0.02


@dataclass(frozen=True)
class EnvSpec:
    """What an environment gives and takes."""

    shapes: Mapping[str, tuple[int, ...]]  # by key of the observation
    action_dim: int
    fps: float | None
    max_steps: int | None
    score: str
    renders: bool
    packages: Mapping[str, str]
    score_range: tuple[float, float] | None = None  # of a preset's own score
    main_camera: str | None = None
    renders_views: bool = False  # whether a part of an image costs less than the whole
    has_instruction: bool = False
    dimension_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    first_vectors: Mapping[str, Sequence[float]] = field(default_factory=dict)  # by key, after one reset

    @property
    def vectors(self) -> list[str]:
        return [key for key, shape in self.shapes.items() if len(shape) < 2]

    @property
    def images(self) -> list[str]:
        return [key for key, shape in self.shapes.items() if len(shape) == 3 and 3 in (shape[0], shape[2])]

    def image_size(self, key: str) -> tuple[int, int]:
        """Return the height and width of an image, whose channels may come first or last."""
        first, second, third = self.shapes[key]
        return (first, second) if third == 3 else (second, third)


@dataclass(frozen=True)
class PolicySpec:
    """What a policy reads and gives. A store and a config tell this before there is a model."""

    dataset: str
    cameras: Mapping[str, tuple[int, int]]  # those that the model reads, with their height and width
    state_dim: int
    action_dim: int
    fps: float
    actions: ActionSettings
    needs_prompt: bool
    max_delay: int | None = None  # as `Policy` has it
    intake: Mapping[str, Any] = field(default_factory=dict)  # the edits that the policy repeats
    state_names: Sequence[str] | None = None
    action_names: Sequence[str] | None = None

    def own_names(self, camera: str) -> list[str]:
        """Return the robot's own names for a camera that may have been renamed."""
        return [old for old, new in self.intake.get("names", {}).items() if new == camera] or [camera]


@dataclass(frozen=True)
class Wiring:
    """The keys of the observation that feed a policy."""

    state: Sequence[str]
    cameras: Mapping[str, str]
    max_steps: int
    fps: float
    views: Mapping[str, View] = field(default_factory=dict)  # for all cameras, as stored, or for none


def wire(policy: PolicySpec, env: EnvSpec, settings: RolloutSettings) -> Wiring:
    """Connect a policy to an environment, or raise an error that lists all that does not fit."""
    state, cameras = _state_keys(policy, env, settings), _camera_keys(policy, env, settings)
    faults = [
        _state_fault(state, policy, env),
        *(_camera_fault(name, cameras.get(name), policy, env) for name in policy.cameras),
        *(
            f"rollout.cameras names {name!r}, which the policy does not read. {suggest(name, policy.cameras)}"
            for name in settings.cameras
            if name not in policy.cameras
        ),
        _action_fault(policy, env, settings),
        chunking_fault(settings.chunking, settings.delay, policy.max_delay),
        _rate_fault(policy, env),
        None if env.max_steps else "The environment registers no step limit. Set rollout.max_steps.",
        "The policy knows several tasks. Name one in rollout.prompt."
        if policy.needs_prompt
        and settings.prompt is None
        and not settings.prompts
        and not env.has_instruction
        else None,
    ]
    if any(faults):
        listed = "".join(f"\n- {fault}" for fault in faults if fault)
        raise InputError(f"A policy for {policy.dataset} cannot act in {settings.env}:{listed}")
    assert env.max_steps
    sent = {policy.own_names(camera)[0]: key for camera, key in cameras.items()}
    return Wiring(state, sent, env.max_steps, env.fps or policy.fps, _views(cameras, policy, env))


def _views(cameras: Mapping[str, str], policy: PolicySpec, env: EnvSpec) -> dict[str, View]:
    """Return what to render so that frames arrive as they were stored, if the policy at most crops."""
    from egopipe.images import crop_box  # it loads NumPy, and the Snakefile imports this module

    if not env.renders_views or policy.intake.keys() - {"crops"}:
        return {}
    views = {}
    for camera, key in cameras.items():
        height, width = env.image_size(key)
        crop = policy.intake.get("crops", {}).get(camera)
        box = crop_box(crop["edges"], height, width) if crop else (0, 0, width, height)
        views[camera] = View(*box, *policy.cameras[camera])
    return views


def _state_keys(policy: PolicySpec, env: EnvSpec, settings: RolloutSettings) -> Sequence[str]:
    if settings.state is not None:
        return settings.state
    vectors = env.vectors
    return vectors if policy.state_dim and len(vectors) == 1 else ()


def _camera_keys(policy: PolicySpec, env: EnvSpec, settings: RolloutSettings) -> dict[str, str]:
    images, keys = env.images, {}
    for camera in policy.cameras:
        alike, newly = (
            [key for key in images if not {key, key.rpartition("/")[2]}.isdisjoint(names)]
            for names in (policy.own_names(camera), [camera])
        )
        candidates = alike or newly
        if not candidates and len(policy.cameras) == 1:
            candidates = [env.main_camera] if env.main_camera else images
        if camera in settings.cameras or len(candidates) == 1:
            keys[camera] = settings.cameras.get(camera) or candidates[0]
    return keys


def _state_fault(keys: Sequence[str], policy: PolicySpec, env: EnvSpec) -> str | None:
    vectors = env.vectors
    if unknown := [key for key in keys if key not in env.shapes]:
        return (
            f"rollout.state names {unknown[0]!r}, which the observation lacks. {suggest(unknown[0], vectors)}"
        )
    width = sum(math.prod(env.shapes[key]) for key in keys)
    if width in (policy.state_dim, policy.intake.get("state_width")):
        return None
    sizes = ", ".join(f"{key} ({math.prod(env.shapes[key])})" for key in vectors) or "none"
    if not keys:
        return (
            f"The policy reads a state of {policy.state_dim}. Name its keys in rollout.state, from: {sizes}."
        )
    return (
        f"The policy reads a state of {policy.state_dim}, and {' + '.join(keys)} has {width}. Train on what "
        f"the environment shows, with datasets.{policy.dataset}.state (a slice such as 'state[0:{width}]' "
        f"will do), or name other keys in rollout.state, from: {sizes}."
    )


def _camera_fault(camera: str, key: str | None, policy: PolicySpec, env: EnvSpec) -> str | None:
    if key is None or key not in env.images:
        given = "" if key is None else f", since {key!r} is no RGB image of the observation"
        choices = dict.fromkeys([*env.images, RENDER] if env.renders else env.images)
        return (
            f"Nothing feeds the camera {camera!r}{given}. Give its key in rollout.cameras, from: "
            f"{', '.join(choices) or 'none'}. Or "
            f"train without it, with datasets.{policy.dataset}.cameras."
        )
    crop = policy.intake.get("crops", {}).get(camera)
    stored_height, stored_width = crop["whole"] if crop else policy.cameras[camera]
    if policy.intake.get("views", {}).get(camera, [0])[0] % 180:  # the policy turns it
        stored_height, stored_width = stored_width, stored_height
    height, width = env.image_size(key)
    stretch = width / height * stored_height / stored_width
    if abs(stretch - 1) <= max(_SAME_SHAPE, 1 / min(stored_height, stored_width)):
        return None
    return (
        f"{key} is {height} pixels high and {width} wide, and the camera {camera!r} has another shape, "
        f"{stored_height} by {stored_width}. Set the image's size in rollout.options."
    )


def _action_fault(policy: PolicySpec, env: EnvSpec, settings: RolloutSettings) -> str | None:
    if policy.action_dim != env.action_dim:
        return (
            f"The policy gives actions of {policy.action_dim}, and the environment takes {env.action_dim}. "
            f"Check datasets.{policy.dataset}.action."
        )
    execute = settings.interval(policy.actions.ticks)
    if execute + settings.delay > policy.actions.ticks:
        return (
            f"rollout.execute ({execute}) and rollout.delay ({settings.delay}) add up to more than "
            f"the {policy.actions.ticks} actions of a chunk. Lower them, or raise "
            f"datasets.{policy.dataset}.actions.horizon, or the model's own chunk length."
        )
    return None


def _rate_fault(policy: PolicySpec, env: EnvSpec) -> str | None:
    if env.fps is not None and math.isclose(env.fps, policy.fps, rel_tol=_SAME_RATE):
        return None
    # An environment usually steps once for each recorded frame, which would play a strided chunk too fast.
    if (stride := policy.actions.frames_per_tick) > 1:
        takes = "states no rate" if env.fps is None else f"takes {env.fps:g} steps"
        return (
            f"With actions.stride: {stride}, the policy gives {policy.fps:g} actions a second for the "
            f"recordings' {stride * policy.fps:g} frames, and the environment {takes}. If it steps once for "
            "each frame, train without a stride. Otherwise state its rate in rollout.fps."
        )
    if env.fps is None:
        return None
    return (
        f"The recordings have {policy.fps:g} frames a second, and the environment takes {env.fps:g} steps. "
        f"If one of them is mislabelled, correct datasets.{policy.dataset}.fps or rollout.fps."
    )
