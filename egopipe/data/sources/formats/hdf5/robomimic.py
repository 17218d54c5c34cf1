"""robomimic: one HDF5 file with a group for each demonstration."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.config.datasets import ReadSettings
from egopipe.config.findings import stopping
from egopipe.data.sources.episode import Episode, Source, Table
from egopipe.data.sources.formats import vocabulary
from egopipe.data.sources.formats.array_episode import (
    ArrayEpisode,
    Arrays,
    Inventory,
    UnreadableEpisode,
    is_color_camera,
)
from egopipe.data.sources.formats.choosing import choose_fps, positive_number, refuse_color_order
from egopipe.data.sources.formats.hdf5 import datasets as hdf5
from egopipe.data.sources.formats.hdf5 import stated
from egopipe.data.sources.io.arrays import read_numbers
from egopipe.data.sources.io.timeline import assumed_rate
from egopipe.data.sources.listing import FileTree

_USUAL_FPS = 20.0
_ROBOT_STATE = ("eef_pos", "eef_quat", "gripper_qpos")


@dataclass(frozen=True)
class _Demo:
    id: str
    file: Path
    arrays: Arrays
    fps: float | None
    task: str | None
    upside_down: bool
    succeeded: bool | None


@dataclass(frozen=True)
class _RobomimicEpisode(ArrayEpisode):
    def table(self) -> Table:
        """Returns the table. Published demonstrations have `interventions` too, but no policy acts there."""
        table, acting = super().table(), self.arrays.get("policy_acting")
        if acting is None or not acting.info.is_numeric:
            return table
        if read_numbers(acting, range(acting.info.shape[0])).any():
            return replace(table, is_attempt=True)
        return replace(
            table, marks={name: own for name, own in table.marks.items() if name != "intervention"}
        )


def recognize(tree: FileTree) -> bool:
    for file in hdf5.find(tree).values():
        with suppress(InputError), hdf5.opened(file) as root:
            is_link = isinstance(root.get("data", getlink=True), h5py.ExternalLink)  # which `read` refuses
            return is_link or bool(_demo_names(hdf5.member(root, "data")))
    return False


def read(tree: FileTree, settings: ReadSettings) -> Source:
    path = tree.path
    refuse_color_order(settings, "a robomimic file", path)
    found: list[_Demo | UnreadableEpisode] = []
    for name, file in hdf5.find(tree).items():
        try:
            found += _read_file(file, prefix=f"{name}/" if path.is_dir() else "")
        except InputError as error:
            found.append(UnreadableEpisode(name, file, str(error)))
    demos = [demo for demo in found if isinstance(demo, _Demo)]

    inventory = Inventory([demo.arrays for demo in demos], path)
    cameras = [
        key for key, info in inventory.arrays.items() if key.startswith("obs/") and is_color_camera(info)
    ]
    colour = [key for key in cameras if not vocabulary.LABEL_IMAGE.search(key)]
    state = _state_keys(inventory, bool(colour), demos) if settings.state is None else []
    choice = inventory.choose(settings, state, ["actions"], colour if settings.cameras is None else cameras)

    def episode(demo: _Demo) -> Episode:
        fps = choose_fps(settings, demo.fps, _USUAL_FPS, demo.file)
        tasks = (demo.task,) if demo.task else ()
        return _RobomimicEpisode(
            demo.id, demo.file, demo.arrays, choice, fps, tasks=tasks, succeeded=demo.succeeded
        )

    source = choice.source("robomimic HDF5", [episode(d) if isinstance(d, _Demo) else d for d in found], [])
    if settings.fps is None and settings.true_fps is None and any(demo.fps is None for demo in demos):
        source.notes.append(assumed_rate(_USUAL_FPS, is_fixed=False))
    if demos and not any(key.startswith("obs/") for key in inventory.arrays):
        source.warnings.append(f"{path} has no observations. robomimic's dataset_states_to_obs.py adds them.")
    views = map(settings.camera_view, choice.cameras)
    unturned = [name for name, degrees, flip in views if not degrees and not flip]
    if unturned and any(demo.upside_down for demo in demos):
        source.warnings.append(
            stopping(
                "turned_camera",
                f"{tree.path.name} marks its images as OpenGL's, upside down. `flip_cameras: "
                f"{{{', '.join(f'{name}: vertical' for name in unturned)}}}` sets them upright.",
            )
        )
    return source


def _demo_names(data: object) -> list[str]:
    names = data if isinstance(data, h5py.Group) else ()
    return sorted((name for name in names if re.fullmatch(r"demo_?[0-9]+", name)), key=natural_key)


def _read_file(file: Path, prefix: str) -> list[_Demo | UnreadableEpisode]:
    """Returns the demonstrations in one file, each with its rate, task and outcome."""
    with hdf5.opened(file) as root:
        data = hdf5.member(root, "data")
        names = _demo_names(data)
        if data is None or not names:
            raise InputError(
                f"{file} has no groups data/demo_N, so it is not robomimic's. Move it elsewhere."
            )
        fps = positive_number(_json_attribute(data, "env_args", "env_kwargs", "control_freq")) or _isaac_fps(
            data
        )
        fps = fps or stated.rate_in([data, root])
        file_task = _json_attribute(data, "problem_info", "language_instruction")
        upside_down = str(data.attrs.get("macros_image_convention")) == "opengl"
        demos: list[_Demo | UnreadableEpisode] = []
        for name in names:
            try:
                group = hdf5.member(data, name)
                if not isinstance(group, h5py.Group):
                    raise InputError(f"data/{name} in {file} is not a group. Leave the episode out.")
                arrays = hdf5.arrays_in(group, file, skip=("next_obs",))
            except InputError as error:
                demos.append(UnreadableEpisode(prefix + name, file, str(error)))
                continue
            task = _json_attribute(group, "ep_meta", "lang") or file_task
            text, succeeded = str(task) if task else None, hdf5.marked_success(group)
            demos.append(_Demo(prefix + name, file, arrays, fps, text, upside_down, succeeded))
        return demos


def _isaac_fps(data: h5py.Group) -> float | None:
    """Returns Isaac Lab's frame rate, from its physics step and the number of steps in a row."""
    step, count = (
        positive_number(_json_attribute(data, "env_args", "sim_args", key)) for key in ("dt", "decimation")
    )
    return positive_number(float(f"{1 / step / count:.5g}")) if step and count else None


def _json_attribute(group: h5py.Group, name: str, *keys: str) -> Any:
    """Returns a value inside an attribute that holds JSON, or None if it is not there."""
    try:
        value = json.loads(group.attrs[name])
        for key in keys:
            value = value[key]
    except (KeyError, TypeError, ValueError, RecursionError):
        return None
    return value


def _state_keys(inventory: Inventory, has_cameras: bool, demos: list[_Demo]) -> list[str]:
    """Returns the default state: robomimic's standard keys, or else those named like the robot's sensors."""
    keys = inventory.usual(f"obs/robot{robot}_{part}" for robot in range(4) for part in _ROBOT_STATE)
    if keys:
        return keys if has_cameras else [*keys, "obs/object"]
    vectors = [key for key, info in inventory.arrays.items() if info.is_numeric and len(info.shape) <= 2]
    keys = sorted(
        key for key in vectors if key.startswith("obs/") and not vocabulary.PREVIOUS_ACTION.search(key)
    )
    if has_cameras:
        keys = [key for key in keys if not vocabulary.OBJECT.search(key)] or keys
        keys = [
            key for key in keys if vocabulary.ROBOT.search(key) or vocabulary.UNOWNED_QUANTITY.fullmatch(key)
        ] or keys
    return _without_repeats(keys, demos[0].arrays) if demos else keys


def _without_repeats(keys: list[str], arrays: Arrays) -> list[str]:
    """Drops arrays that only repeat others' columns, as LIBERO's ee_states repeats ee_pos and ee_ori."""
    columns: dict[str, set[bytes]] = {}
    for key in keys:
        with suppress(InputError, KeyError):  # the episode reports it
            values = read_numbers(arrays[key], range(arrays[key].info.shape[0]))
            if (values != values[:1]).any():
                columns[key] = {
                    each.tobytes() for each in values.reshape(len(values), -1).T.astype(np.float64)
                }
    for key in sorted(columns, key=lambda key: (len(columns[key]), key), reverse=True):
        if columns[key] <= set().union(*(own for other, own in columns.items() if other != key)):
            del columns[key]
            keys = [each for each in keys if each != key]
    return keys
