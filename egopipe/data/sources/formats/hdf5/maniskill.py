"""ManiSkill: a group `traj_N` for each episode, with one more observation than actions."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import h5py

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Source
from egopipe.data.sources.formats import vocabulary
from egopipe.data.sources.formats.array_episode import Inventory
from egopipe.data.sources.formats.choosing import plain_camera_names, positive_number
from egopipe.data.sources.formats.hdf5 import datasets as hdf5
from egopipe.data.sources.formats.hdf5.layouts import EpisodeGroup, episodes_in
from egopipe.data.sources.formats.hdf5.named import source_of
from egopipe.data.sources.io.arrays import read_numbers
from egopipe.data.sources.listing import FileTree, stem

_USUAL_FPS = 20.0
_ROBOT_STATE = ("obs/agent/qpos", "obs/agent/qvel", "obs/extra/tcp_pose")


def recognize(tree: FileTree) -> bool:
    for file in hdf5.find(tree).values():
        with suppress(InputError), hdf5.opened(file) as root:
            first = next((name for name in root if re.fullmatch("traj_[0-9]+", name)), None)
            group = hdf5.member(root, first) if first else None
            if isinstance(group, h5py.Group) and "actions" in group:
                return not {"env_states", "env_init_state", "terminated", "success"}.isdisjoint(group)
    return False


def read(tree: FileTree, settings: ReadSettings) -> Source:
    @cache
    def environment_of(file: Path) -> dict[str, object]:
        return _inner(tree.peek(f"{stem(file.relative_to(tree.folder).as_posix())}.json"), "env_info")

    def rate_of(file: Path) -> float | None:
        options = _inner(environment_of(file), "env_kwargs")
        return positive_number((options | _inner(options, "sim_config")).get("control_freq"))

    found = [
        replace(each, fps=rate_of(each.file) or each.fps, succeeded=_succeeded(each))
        if isinstance(each, EpisodeGroup)
        else each
        for each in episodes_in(tree, ())
    ]
    inventory = Inventory([each.arrays for each in found if isinstance(each, EpisodeGroup)], tree.path)
    cameras = hdf5.color_cameras(inventory)
    colour = [key for key in cameras if not vocabulary.LABEL_IMAGE.search(key) and "position" not in key]
    actions = [key for key in inventory.arrays if key.partition("/")[0] == "actions"]
    state = _state_keys(inventory, bool(colour))
    choice = inventory.choose(
        settings, state, actions, colour if settings.cameras is None else cameras, plain_camera_names
    )
    # A description lists the settings that differ from ManiSkill's defaults.
    is_described = all(environment_of(each.file) for each in found)
    source = source_of("ManiSkill HDF5", found, choice, settings, _USUAL_FPS, is_fixed=is_described)
    if inventory.arrays and not any(key.startswith("obs") for key in inventory.arrays):
        source.warnings.append(f"{tree.path} has no observations. ManiSkill's replay_trajectory adds them.")
    return source


def _inner(entries: dict[str, object], key: str) -> dict[str, object]:
    value = entries.get(key)
    return value if isinstance(value, dict) else {}


def _succeeded(episode: EpisodeGroup) -> bool | None:
    """Returns the flag of the last step."""
    flags = episode.arrays.get("success")
    with suppress(InputError):  # the episode's other arrays show the damage
        if flags and flags.info.is_numeric and (steps := flags.info.shape[0]):
            return bool(read_numbers(flags, range(steps - 1, steps)).all())
    return None


def _state_keys(inventory: Inventory, has_cameras: bool) -> list[str]:
    """Returns the default state: the robot's own sensors, and without cameras all observations."""
    vectors = [key for key, info in inventory.arrays.items() if info.is_numeric and len(info.shape) <= 2]
    if flat := [key for key in vectors if key in ("obs", "obs/state")]:
        return flat
    own = [key for key in _ROBOT_STATE if key in vectors]
    observed = [key for key in vectors if key.startswith(("obs/agent/", "obs/extra/"))]
    if has_cameras:  # the goal is often not visible in the images
        return [*(own or (k for k in observed if "/agent/" in k)), *(k for k in observed if "/goal_" in k)]
    return list(dict.fromkeys([*own, *observed]))
