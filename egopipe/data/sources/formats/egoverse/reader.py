"""Reads EgoVerse episodes: their poses, images and annotations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.actions.egocentric import lost_tracking
from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.config.extrinsics import SIDES, Extrinsics, checked_extrinsics, matrices_of
from egopipe.config.findings import stopping
from egopipe.config.intrinsics import pinhole_matrix
from egopipe.data.intrinsics import Intrinsics
from egopipe.data.sources.episode import Episode, Source, Table
from egopipe.data.sources.formats.array_episode import (
    ArrayEpisode,
    ChosenArrays,
    Inventory,
    UnreadableEpisode,
    is_color_camera,
)
from egopipe.data.sources.formats.choosing import choose_fps, positive_number, refuse_color_order
from egopipe.data.sources.formats.egoverse import files, find
from egopipe.data.sources.formats.egoverse.metadata import (
    follows_the_specification,
    is_robot_episode,
    read_spans,
    sides_of,
    with_spans,
)
from egopipe.data.sources.io.arrays import read_numbers
from egopipe.data.sources.io.zarr_arrays import Folder, ZarrArray, arrays_in, read_metadata
from egopipe.data.sources.listing import FileTree, episode_filter, zarr_metadata

_USUAL_FPS = 30.0
_POSE_PARTS = ("x", "y", "z", "qw", "qx", "qy", "qz")
_POSES = {"obs_head_pose": "head"} | {f"{s}.{kind}_ee_pose": s for s in SIDES for kind in ("obs", "cmd")}
_NAMES = {key: [f"{owner}.{part}" for part in _POSE_PARTS] for key, owner in _POSES.items()} | {
    f"{side}.{kind}_gripper": [f"{side}.gripper"] for side in SIDES for kind in ("obs", "cmd")
}


@dataclass(frozen=True)
class _Group:
    id: str
    folder: Path
    attributes: Mapping[str, Any]
    arrays: Mapping[str, ZarrArray]


def download(tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]) -> None:
    """Downloads the chosen episodes. Their metadata comes first, since it says which arrays are cameras."""
    is_chosen = episode_filter(settings, find(tree))
    chosen = {name for episode, (_, names) in find(tree).items() if is_chosen(episode) for name in names}
    get(zarr_metadata(chosen))
    get(chosen.intersection(files(tree, settings)))


def read(tree: FileTree, settings: ReadSettings) -> Source:
    path = tree.path
    refuse_color_order(settings, "EgoVerse data", path)
    found = [_open(name, tree.file(folder)) for name, (folder, _) in find(tree).items()]
    groups = [group for group in found if isinstance(group, _Group)]
    inventory = Inventory([_per_frame(group.arrays) for group in groups], path)
    cameras = [
        key for key, info in inventory.arrays.items() if is_color_camera(info, key.startswith("images."))
    ]
    is_chosen = episode_filter(settings, [each.id for each in found])
    chosen = [group for group in groups if is_chosen(group.id)] or groups
    is_robot = _is_robot(chosen, inventory)
    sides = [side for side in SIDES if any(side in sides_of(group.attributes) for group in chosen)]
    state, action = _robot_columns(inventory, sides) if is_robot else _human_columns(sides)
    choice = inventory.choose(settings, state, action, cameras)

    episodes = [_episode(group, choice, settings) if isinstance(group, _Group) else group for group in found]
    notes = []
    if len(sides) == 1:
        notes.append(f"By their `embodiment`, the episodes use the {sides[0]} side alone.")
    if is_robot and settings.action is None and any(key.endswith(".obs_ee_pose") for key in choice.action):
        notes.append("The robot records no cmd_ee_pose, so the poses that it reached serve as its action.")
    if any(_has_older_spans(group) for group in chosen):
        notes.append(
            "Older writers count a span's end_idx as part of it. That is assumed where an episode's spans "
            "end one frame before the next begins, or at its last frame."
        )
    if settings.fps is None and not all(positive_number(group.attributes.get("fps")) for group in groups):
        notes.append(f"Where no frame rate is recorded, {_USUAL_FPS:g} is assumed. `fps` changes it.")
    return choice.source(f"EgoVerse ({'robot' if is_robot else 'human'})", episodes, notes)


def _open(name: str, folder: Path) -> _Group | UnreadableEpisode:
    """Reads an episode's metadata. An error is kept for when the episode is read."""
    try:
        attributes = read_metadata(Folder(folder), "zarr.json").get("attributes")
        if not isinstance(attributes, dict) or type(attributes.get("total_frames")) is not int:
            raise InputError(
                f"{folder / 'zarr.json'} gives no total_frames, without which frames cannot be told from "
                "padding. Convert the recording again."
            )
        if attributes.get("schema_version", 1) != 1:
            raise InputError(
                f"{folder} has schema_version {attributes['schema_version']!r}, and egopipe reads version 1. "
                "Upgrade egopipe."
            )
        return _Group(name, folder, attributes, arrays_in(Folder(folder)))
    except InputError as error:
        return UnreadableEpisode(name, folder, str(error))


def _per_frame(arrays: Mapping[str, ZarrArray]) -> dict[str, ZarrArray]:
    return {key: array for key, array in arrays.items() if key != "annotations"}


def _has_older_spans(group: _Group) -> bool:
    return "annotations" in group.arrays and not follows_the_specification(group.attributes)


def _is_robot(groups: Sequence[_Group], inventory: Inventory) -> bool:
    """Returns whether most episodes are a robot's. Without an `embodiment`, commanded poses mean a robot."""
    if stated := [kind for group in groups if (kind := is_robot_episode(group.attributes)) is not None]:
        return 2 * sum(stated) > len(stated)
    return bool(inventory.usual(f"{side}.cmd_ee_pose" for side in SIDES))


def _human_columns(sides: Sequence[str]) -> tuple[list[str], list[str]]:
    hands = [f"{side}.obs_ee_pose" for side in sides]
    return ["obs_head_pose", *hands], hands


def _robot_columns(inventory: Inventory, sides: Sequence[str]) -> tuple[list[str], list[str]]:
    def columns(*parts: Sequence[str]) -> list[str]:
        """Returns the first array of each part that most episodes have."""
        choices = ([f"{side}.{name}" for name in names] for side in sides for names in parts)
        return [(inventory.usual(keys) or keys)[0] for keys in choices]

    # Early recordings have one gripper value, both observed and commanded.
    state = columns(["obs_ee_pose"], ["obs_gripper", "gripper"])
    return state, columns(["cmd_ee_pose", "obs_ee_pose"], ["cmd_gripper", "gripper", "obs_gripper"])


def _episode(group: _Group, choice: ChosenArrays, settings: ReadSettings) -> Episode:
    fps = choose_fps(settings, positive_number(group.attributes.get("fps")), _USUAL_FPS, group.folder)
    task = group.attributes.get("task_description") or group.attributes.get("task_name")
    rows = range(group.attributes["total_frames"])  # the arrays are padded beyond it
    tasks = (str(task),) if task else ()
    for key in _of_the_idle_side(choice, group.attributes):
        if key in group.arrays:
            group.arrays[key].may_be_zeros = True
    return _AnnotatedEpisode(
        group.id, group.folder, group.arrays, choice, fps, rows, tasks, _NAMES, attributes=group.attributes
    )


def _of_the_idle_side(choice: ChosenArrays, attributes: Mapping[str, Any]) -> list[str]:
    """Returns the chosen arrays of the side that a one-armed episode does not use."""
    idle = tuple(f"{side}." for side in SIDES if side not in sides_of(attributes))
    return [key for key in (*choice.state, *choice.action) if key.startswith(idle)]


@dataclass(frozen=True)
class _AnnotatedEpisode(ArrayEpisode):
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def table(self) -> Table:
        table = super().table()
        warnings = [*table.warnings, *self._tracking_warnings(table.length)]
        if _of_the_idle_side(self.choice, self.attributes):
            warnings.append(
                stopping(
                    "missing_values",
                    f"The embodiment is {self.attributes['embodiment']}, and the other side is read too. "
                    "Give one-handed episodes a dataset of their own, with `episodes.include`.",
                )
            )
        table = replace(table, extrinsics=self._extrinsics(warnings), intrinsics=self._intrinsics(warnings))
        table = replace(table, warnings=tuple(warnings))
        annotations = self.arrays.get("annotations")
        spans = read_spans(annotations) if annotations else []
        return with_spans(table, spans, self.attributes) if spans else table

    def _extrinsics(self, warnings: list[str]) -> Extrinsics | None:
        given = self.attributes.get("extrinsics")
        of_arms = {side: given[side] for side in SIDES if side in given} if isinstance(given, dict) else {}
        try:
            return matrices_of(checked_extrinsics(of_arms or None)) or None
        except ValueError as error:
            warnings.append(f"The attribute extrinsics is not used, since {error}.")
            return None

    def _intrinsics(self, warnings: list[str]) -> dict[str, Intrinsics]:
        given, found = self.attributes.get("intrinsics"), {}
        for name, key in self.choice.cameras.items():
            if isinstance(given, dict) and (own := given.get(name) or given.get(key)):
                try:
                    found[name] = Intrinsics(pinhole_matrix(own))
                except ValueError as error:
                    warnings.append(f"The attribute intrinsics is not used for {name}, since {error}.")
        return found

    def _tracking_warnings(self, length: int) -> list[str]:
        used = [key for key in _POSES if key in (*self.choice.state, *self.choice.action)]
        poses = {key: read_numbers(self.arrays[key], range(length)) for key in used}
        lost = {
            key: lost_tracking(rows) for key, rows in poses.items() if rows.shape[1:] == (len(_POSE_PARTS),)
        }
        counts = ", ".join(f"{key} in {marks.sum()}" for key, marks in lost.items() if marks.any())
        if not counts:
            return []
        return [
            f"Tracking is lost in {np.any(list(lost.values()), axis=0).sum()} of {length} frames ({counts}). "
            "They are kept as recorded, and an `actions.convention` for poses leaves them out of training."
        ]
