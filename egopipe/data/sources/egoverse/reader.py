"""Reading EgoVerse episodes: their poses, pictures and annotations."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.actions.egocentric import lost_tracking
from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.array_episode import (
    ArrayEpisode,
    Arrays,
    Choice,
    Inventory,
    UnreadableEpisode,
    is_color_camera,
)
from egopipe.data.sources.arrays import StoredArray, check_rows, read_numbers
from egopipe.data.sources.choosing import choose_fps, positive_number, refuse_color_order, with_frame_tasks
from egopipe.data.sources.egoverse import files, find
from egopipe.data.sources.episode import Episode, Source, Table
from egopipe.data.sources.listing import FileTree, episode_filter, zarr_metadata
from egopipe.data.sources.zarr_arrays import Folder, arrays_in, read_metadata

_USUAL_FPS = 30.0
_SIDES = ("left", "right")
_POSE_PARTS = ("x", "y", "z", "qw", "qx", "qy", "qz")
_POSES = {"obs_head_pose": "head"} | {f"{s}.{kind}_ee_pose": s for s in _SIDES for kind in ("obs", "cmd")}
_NAMES = {key: [f"{owner}.{part}" for part in _POSE_PARTS] for key, owner in _POSES.items()} | {
    f"{side}.{kind}_gripper": [f"{side}.gripper"] for side in _SIDES for kind in ("obs", "cmd")
}


@dataclass(frozen=True)
class _Group:
    id: str
    folder: Path
    attributes: Mapping[str, Any]
    arrays: Arrays


def download(tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]) -> None:
    """Gets the chosen episodes' metadata first, since it tells which arrays are cameras."""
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
    is_robot = bool(inventory.usual(f"{side}.cmd_ee_pose" for side in _SIDES))
    state, action = _robot_columns(inventory) if is_robot else _human_columns()
    choice = inventory.choose(settings, state, action, cameras)

    episodes = [_episode(group, choice, settings) if isinstance(group, _Group) else group for group in found]
    notes = []
    if not is_robot and choice.action and settings.action is None:
        notes.append(
            "Poses are kept in the world frame. `actions.convention: egocentric` relates them to the head."
        )
    if settings.fps is None and not all(positive_number(group.attributes.get("fps")) for group in groups):
        notes.append(f"Where no frame rate is recorded, {_USUAL_FPS:g} is assumed. `fps` changes it.")
    return choice.source(f"EgoVerse ({'robot' if is_robot else 'human'})", episodes, notes)


def _open(name: str, folder: Path) -> _Group | UnreadableEpisode:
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


def _per_frame(arrays: Arrays) -> Arrays:
    return {key: array for key, array in arrays.items() if key != "annotations"}


def _human_columns() -> tuple[list[str], list[str]]:
    hands = [f"{side}.obs_ee_pose" for side in _SIDES]
    return ["obs_head_pose", *hands], hands


def _robot_columns(inventory: Inventory) -> tuple[list[str], list[str]]:
    def columns(kind: str) -> list[str]:
        keys = []
        for side in _SIDES:
            # Early recordings have one gripper value, both observed and commanded.
            gripper = inventory.usual([f"{side}.{kind}_gripper"]) or [f"{side}.gripper"]
            keys += [f"{side}.{kind}_ee_pose", *gripper]
        return keys

    return columns("obs"), columns("cmd")


def _episode(group: _Group, choice: Choice, settings: ReadSettings) -> Episode:
    fps = choose_fps(settings, positive_number(group.attributes.get("fps")), _USUAL_FPS, group.folder)
    task = group.attributes.get("task_description") or group.attributes.get("task_name")
    rows = range(group.attributes["total_frames"])  # the arrays are padded beyond it
    tasks = (str(task),) if task else ()
    return _AnnotatedEpisode(group.id, group.folder, group.arrays, choice, fps, rows, tasks, _NAMES)


class _AnnotatedEpisode(ArrayEpisode):
    def table(self) -> Table:
        table = super().table()
        table = replace(table, warnings=(*table.warnings, *self._tracking_warnings(table.length)))
        annotations = self.arrays.get("annotations")
        spans = _read_spans(annotations) if annotations else []
        return _with_tasks(table, spans) if spans else table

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
            "They are kept as recorded, and `actions.convention: egocentric` leaves them out of training."
        ]


def _read_spans(annotations: StoredArray) -> list[tuple[str, int, int]]:
    """Returns the text, the first frame and the end of each annotation."""
    rows = range(annotations.info.shape[0])
    if not rows:  # which zarr cannot always open
        return []
    check_rows(annotations.info, rows)
    entries = [entry for block in annotations.read(rows) for entry in block.tolist() if entry]
    try:
        spans = [json.loads(entry) for entry in entries]
        return [(str(span["text"]), max(0, int(span["start_idx"])), int(span["end_idx"])) for span in spans]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{annotations.info} is not JSON with text, start_idx and end_idx: {error!r}. "
            "Correct or remove the annotations."
        ) from error


def _with_tasks(table: Table, spans: list[tuple[str, int, int]]) -> Table:
    """The first span that covers a frame gives its task; where none does, the episode's task holds."""
    texts = np.full(table.length, table.tasks[0] if table.tasks else "", object)
    for text, start, end in reversed(spans):
        texts[start : max(start, end)] = text
    return with_frame_tasks(table, texts.tolist())
