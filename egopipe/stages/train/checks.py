"""Checks of a run's datasets before its training: joints in other places, empty prompts, and mixtures."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from egopipe.actions.naming import Vector, counterparts, places_in
from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.config.datasets import DatasetConfig
from egopipe.config.models import ModelSettings
from egopipe.config.runs import RunConfig
from egopipe.data.checks.finding import Finding, unaccepted
from egopipe.data.pairing import space_for
from egopipe.data.store import Store, StoredEpisode
from egopipe.policy.model_file import read_model_file
from egopipe.policy.robot import Robot

_SAME_DURATION = 1.1
_PLACEHOLDERS = {"": "an empty task", "debug": "the task 'debug', which is EgoVerse's placeholder"}


def warn_before_training(run: RunConfig, datasets: Mapping[str, tuple[DatasetConfig, Store]]) -> None:
    """Print the model's warnings, and notes on the run's datasets. The model's own check may also raise."""
    warn_of_empty_prompts(run.model, {name: store.episodes for name, (_, store) in datasets.items()})
    for warning in run.model.check(run, _action_names(datasets)):
        console.warn(warning)
    for note in mixture_warnings(datasets):
        console.notice(note)


def refuse_moved_joints(start: Path, datasets: Mapping[str, tuple[DatasetConfig, Store]]) -> None:
    """Raise if a dataset has the joints of the model in `init_from`, but in other places.

    Weights go by position, so each would serve another joint than it was trained for.
    """
    robots = read_model_file(start).robots
    for name, (settings, store) in datasets.items():
        candidates = [robot for robot in robots if robot.name == name] or robots
        moves = [list(_moved_joints(robot, store)) for robot in candidates]
        # Of several robots, it may start from any that has its joints in their places.
        is_fine = any(
            not own and _has_joints_of(robot, store) for robot, own in zip(candidates, moves, strict=True)
        )
        if is_fine or not (found := next(filter(None, moves), None)):
            continue
        findings = [Finding(text, kind="joint_order", subject=text) for text in found]
        if stops := unaccepted(findings, settings.accept):
            raise InputError(
                f"{start} (init_from) has the joints of {name} in another order, so its weights would serve "
                f"the wrong joints. Under datasets.{name}, put {' and '.join(found)}. To train all the same, "
                f"put `accept: [{', '.join([*settings.accept, *stops])}]` there."
            )


def _vectors(robot: Robot, store: Store, what: str) -> tuple[Vector, Vector]:
    """Return the state or the action of a model's robot, and that of a store."""
    return (
        Vector(getattr(robot, f"{what}_dim"), getattr(robot, f"{what}_names")),
        Vector(getattr(store, f"{what}_dim") or 0, getattr(store.manifest, f"{what}_names")),
    )


def _has_joints_of(robot: Robot, store: Store) -> bool:
    return None not in places_in(*_vectors(robot, store, "action"))


def _moved_joints(robot: Robot, store: Store) -> Iterator[str]:
    """Yield the settings that would put a store's joints in a robot's order, where they are not."""
    for what in ("state", "action"):
        before, now = _vectors(robot, store, what)
        places = places_in(before, now)
        shared = [place for place in places if place is not None]
        # Two robots may share a name or two, such as `gripper`.
        is_one_robot = 2 * len(shared) > min(before.width, now.width)
        if now.names and is_one_robot and any(place not in (None, old) for old, place in enumerate(places)):
            others = iter(place for place in range(now.width) if place not in shared)
            order = [next(others, None) if place is None else place for place in places] + list(others)
            names = [now.names[place] for place in order if place is not None]
            yield f"`{what}: {json.dumps(names, ensure_ascii=False)}`"


def warn_of_empty_prompts(model: ModelSettings, datasets: Mapping[str, Sequence[StoredEpisode]]) -> None:
    tasks = {task for episodes in datasets.values() for each in episodes for task in each.tasks or [""]}
    # To a model that only tells its tasks apart, the words of a single one mean nothing.
    if not model.capabilities.reads_prompt or (model.capabilities.prompt_is_label and len(tasks) == 1):
        return
    for name, episodes in datasets.items():
        for text, description in _PLACEHOLDERS.items():
            if found := [each.id for each in episodes if text in map(str.strip, each.tasks or [""])]:
                console.notice(
                    f"{len(found):,} of {len(episodes):,} episodes of {name}, such as {found[0]}, have "
                    f"{description}. {model.label} takes that as its prompt. Describe the task in the "
                    f"recordings, or for all episodes in datasets.{name}.task."
                )


def _action_names(datasets: Mapping[str, tuple[DatasetConfig, Store]]) -> dict[str, tuple[str, ...]]:
    """Name each dataset's action dimensions as the model sees them."""
    return {
        name: space_for(settings, store).names(None, store.manifest.action_names)[1]
        for name, (settings, store) in datasets.items()
    }


def mixture_warnings(datasets: Mapping[str, tuple[DatasetConfig, Store]]) -> Iterator[str]:
    # People move faster than robots, which is why EgoVerse gives them a shorter window.
    has_robots = any(settings.actions.convention == "camera_frame" for settings, _ in datasets.values())
    timed = {
        name: (settings.actions.frames, store.episodes[0].fps)
        for name, (settings, store) in datasets.items()
        if not (has_robots and settings.actions.convention == "egocentric")
    }
    seconds = {name: frames / fps for name, (frames, fps) in timed.items()}
    if max(seconds.values()) > _SAME_DURATION * min(seconds.values()):
        each = "; ".join(
            f"{seconds[name]:.2f} s in {name} ({frames} frames at {fps:.4g} fps)"
            for name, (frames, fps) in timed.items()
        )
        yield (
            f"A chunk of actions lasts different times in these datasets: {each}. Bring them to one rate "
            "with `resample`, or to one duration with `actions.horizon`."
        )
    groups: list[list[str]] = []
    for name, (_, store) in datasets.items():
        alike = next((group for group in groups if _is_one_robot(datasets[group[0]][1], store)), None)
        if alike is None:
            groups.append([name])
        else:
            alike.append(name)
    for group in (group for group in groups if len(group) > 1):
        yield (
            f"{' and '.join(group)} look like one robot, with the same joints and cameras. As datasets of "
            "their own they get separate statistics, and the model must be told which to act as. To train "
            "one robot, list their recordings in one dataset's `source`."
        )


def _is_one_robot(one: Store, other: Store) -> bool:
    for what in ("state", "action"):
        ours, theirs = (
            Vector(getattr(store, f"{what}_dim") or 0, getattr(store.manifest, f"{what}_names"))
            for store in (one, other)
        )
        are_named = all(ours.keys()) and all(theirs.keys())
        if ours.width != theirs.width or (are_named and None in counterparts(ours, theirs)):
            return False
    return one.cameras == other.cameras or not set(one.cameras).isdisjoint(other.cameras)
