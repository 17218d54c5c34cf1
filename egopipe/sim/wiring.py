"""Whether a policy fits an environment, and which part of an observation feeds which of its inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from egopipe.base.errors import InputError, suggest
from egopipe.config.actions import ActionSettings
from egopipe.config.rollout import RolloutSettings, chunking_fault

WHOLE = "observation"  # the key of an observation that is a single array
RENDER = "render"  # the key of what `env.render()` shows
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
    max_delay: int | None = None  # as `PolicyModel` has it
    intake: Mapping[str, Any] = field(default_factory=dict)  # the edits that the policy repeats

    def own_names(self, camera: str) -> list[str]:
        """What the robot calls a camera, which may have been renamed."""
        return [old for old, new in self.intake.get("names", {}).items() if new == camera] or [camera]


@dataclass(frozen=True)
class Wiring:
    state: Sequence[str]
    cameras: Mapping[str, str]
    max_steps: int
    fps: float


def wire(demand: PolicySpec, offer: EnvSpec, settings: RolloutSettings) -> Wiring:
    """Refuse a policy that does not fit, and name all that is wrong."""
    state, cameras = _state_keys(demand, offer, settings), _camera_keys(demand, offer, settings)
    faults = [
        _state_fault(state, demand, offer),
        *(_camera_fault(name, cameras.get(name), demand, offer) for name in demand.cameras),
        *(
            f"rollout.cameras names {name!r}, which the policy does not read. {suggest(name, demand.cameras)}"
            for name in settings.cameras
            if name not in demand.cameras
        ),
        _action_fault(demand, offer, settings),
        chunking_fault(settings.chunking, settings.delay, demand.max_delay, demand.actions),
        _rate_fault(demand, offer),
        None if offer.max_steps else "The environment registers no step limit. Set rollout.max_steps.",
        "The policy knows several tasks. Name one in rollout.prompt."
        if demand.needs_prompt and settings.prompt is None
        else None,
    ]
    if any(faults):
        listed = "".join(f"\n- {fault}" for fault in faults if fault)
        raise InputError(f"A policy for {demand.dataset} cannot act in {settings.env}:{listed}")
    assert offer.max_steps
    sent = {demand.own_names(camera)[0]: key for camera, key in cameras.items()}
    return Wiring(state, sent, offer.max_steps, offer.fps or demand.fps)


def _state_keys(demand: PolicySpec, offer: EnvSpec, settings: RolloutSettings) -> Sequence[str]:
    if settings.state is not None:
        return settings.state
    vectors = _vectors(offer)
    return vectors if demand.state_dim and len(vectors) == 1 else ()


def _camera_keys(demand: PolicySpec, offer: EnvSpec, settings: RolloutSettings) -> dict[str, str]:
    pictures, keys = _pictures(offer), {}
    for camera in demand.cameras:
        alike, newly = (
            [key for key in pictures if not {key, key.rpartition("/")[2]}.isdisjoint(names)]
            for names in (demand.own_names(camera), [camera])
        )
        candidates = alike or newly or (pictures if len(demand.cameras) == 1 else [])
        if camera in settings.cameras or len(candidates) == 1:
            keys[camera] = settings.cameras.get(camera) or candidates[0]
    return keys


def _state_fault(keys: Sequence[str], demand: PolicySpec, offer: EnvSpec) -> str | None:
    vectors = _vectors(offer)
    if unknown := [key for key in keys if key not in offer.shapes]:
        return (
            f"rollout.state names {unknown[0]!r}, which the observation lacks. {suggest(unknown[0], vectors)}"
        )
    width = sum(math.prod(offer.shapes[key]) for key in keys)
    if width in (demand.state_dim, demand.intake.get("state_width")):
        return None
    sizes = ", ".join(f"{key} ({math.prod(offer.shapes[key])})" for key in vectors) or "none"
    if not keys:
        return (
            f"The policy reads a state of {demand.state_dim}. Name its keys in rollout.state, from: {sizes}."
        )
    return (
        f"The policy reads a state of {demand.state_dim}, and {' + '.join(keys)} has {width}. Train on what "
        f"the environment shows, with datasets.{demand.dataset}.state (a slice such as 'state[0:{width}]' "
        f"will do), or name other keys in rollout.state, from: {sizes}."
    )


def _camera_fault(camera: str, key: str | None, demand: PolicySpec, offer: EnvSpec) -> str | None:
    if key is None or key not in _pictures(offer):
        given = "" if key is None else f", since {key!r} is no RGB picture of the observation"
        return (
            f"Nothing feeds the camera {camera!r}{given}. Give its key in rollout.cameras, from: "
            f"{', '.join(dict.fromkeys([*_pictures(offer), *[RENDER] * offer.renders])) or 'none'}. Or "
            f"train without it, with datasets.{demand.dataset}.cameras."
        )
    shape, (stored_height, stored_width) = offer.shapes[key], demand.cameras[camera]
    if demand.intake.get("views", {}).get(camera, [0])[0] % 180:  # the policy turns it
        stored_height, stored_width = stored_width, stored_height
    height, width = shape[:2] if shape[2] == 3 else shape[1:]
    stretch = width / height * stored_height / stored_width
    if abs(stretch - 1) <= max(_SAME_SHAPE, 1 / min(stored_height, stored_width)):
        return None
    return (
        f"{key} is {height} pixels high and {width} wide, and the camera {camera!r} has another shape, "
        f"{stored_height} by {stored_width}. Set the picture's size in rollout.options."
    )


def _action_fault(demand: PolicySpec, offer: EnvSpec, settings: RolloutSettings) -> str | None:
    if stretching := demand.actions.stretching:
        return f"{stretching}, so they have no action for each step of a simulator."
    if demand.action_dim != offer.action_dim:
        return (
            f"The policy gives actions of {demand.action_dim}, and the environment takes {offer.action_dim}. "
            f"Check datasets.{demand.dataset}.action."
        )
    if settings.execute + settings.delay > demand.actions.horizon:
        return (
            f"rollout.execute ({settings.execute}) and rollout.delay ({settings.delay}) add up to more than "
            f"the {demand.actions.horizon} actions of a chunk. Lower them, or raise "
            f"datasets.{demand.dataset}.actions.horizon, or the model's own chunk length."
        )
    return None


def _rate_fault(demand: PolicySpec, offer: EnvSpec) -> str | None:
    if offer.fps is not None and math.isclose(offer.fps, demand.fps, rel_tol=_SAME_RATE):
        return None
    # An environment usually steps once for each recorded frame, which would play a strided chunk too fast.
    if (stride := demand.actions.frames_per_tick) > 1:
        takes = "states no rate" if offer.fps is None else f"takes {offer.fps:g} steps"
        return (
            f"With actions.stride: {stride}, the policy gives {demand.fps:g} actions a second for the "
            f"recordings' {stride * demand.fps:g} frames, and the environment {takes}. If it steps once for "
            "each frame, train without a stride. Otherwise state its rate in rollout.fps."
        )
    if offer.fps is None:
        return None
    return (
        f"The recordings have {demand.fps:g} frames a second, and the environment takes {offer.fps:g} steps. "
        f"If one of them is mislabelled, correct datasets.{demand.dataset}.fps or rollout.fps."
    )


def _vectors(offer: EnvSpec) -> list[str]:
    return [key for key, shape in offer.shapes.items() if len(shape) < 2]


def _pictures(offer: EnvSpec) -> list[str]:
    return [key for key, shape in offer.shapes.items() if len(shape) == 3 and 3 in (shape[0], shape[2])]
