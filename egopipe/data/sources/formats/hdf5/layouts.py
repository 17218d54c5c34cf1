"""Finds the episodes, and their rate and task, in HDF5 files with a custom layout."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import h5py

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.data.sources import limits
from egopipe.data.sources.formats.array_episode import Arrays, ChosenArrays, UnreadableEpisode
from egopipe.data.sources.formats.hdf5 import datasets as hdf5
from egopipe.data.sources.formats.hdf5 import stated
from egopipe.data.sources.listing import FileTree

_NUMBERED = re.compile(r"(?i)((traj|trajectory|demo|episode|ep|rollout|trial|run|seq|sequence)[ _-]?)?[0-9]+")
_ACTION = re.compile(r"(?i)act|actions?")
LAST_DROPPED = "There is one more observation than actions. The last, which has no action, is dropped."


@dataclass(frozen=True)
class EpisodeGroup:
    """One episode, which is a file or a group."""

    id: str
    file: Path
    arrays: Arrays
    fps: float | None
    task: str | None
    succeeded: bool | None

    def rows(self, choice: ChosenArrays) -> range | None:
        return rows_with_actions(self.arrays, choice)


def rows_with_actions(arrays: Arrays, choice: ChosenArrays) -> range | None:
    """Returns the rows that have an action if there is exactly one more observation, and otherwise None."""
    observations, actions = (
        {arrays[key].info.shape[0] for key in keys if key in arrays}
        for keys in ((*choice.state, *choice.cameras.values()), choice.action)
    )
    return range(*actions) if len(actions) == 1 and observations == {min(actions) + 1} else None


def episodes_in(tree: FileTree, named: Collection[str]) -> list[EpisodeGroup | UnreadableEpisode]:
    """Lists the episodes of all files. `named` are paths of arrays, which show where an episode begins."""
    found: list[EpisodeGroup | UnreadableEpisode] = []
    for name, file in hdf5.find(tree).items():
        try:
            with hdf5.opened(file) as root:
                groups = _episode_groups(root, named)
                limits.check_episodes(len(found) + len(groups), tree.path)
                shared = len(groups[0].rpartition("/")[0]) if len({*map(_parent, groups)}) == 1 else 0
                for path in groups:
                    own = path[shared:].lstrip("/")
                    id_ = f"{name}/{own}" if own and tree.path == tree.folder else own or name
                    found.append(_recorded(id_, file, root, path))
        except InputError as error:
            found.append(UnreadableEpisode(name, file, str(error)))
    return found


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _episode_groups(root: h5py.Group, named: Collection[str]) -> list[str]:
    """Returns the paths of the groups that are episodes, or `[""]` if the whole file is one."""
    top = _members(root)
    if any(key.strip("/").partition("/")[0] in top for key in named):
        return [""]
    groups = {name: each for name, each in top.items() if isinstance(each, h5py.Group)}
    numbered = [name for name in groups if _NUMBERED.fullmatch(name)] or [
        f"{parent}/{name}"
        for parent, group in groups.items()
        for name, each in _members(group).items()
        if isinstance(each, h5py.Group)
        and (match := _NUMBERED.fullmatch(name))
        and (match[1] or len(top) == 1)
    ]
    episodes = {*numbered, *_siblings(root, numbered, named)} or _holders(root, named)
    return sorted(episodes, key=natural_key) or [""]


def _siblings(root: h5py.Group, numbered: Collection[str], named: Collection[str]) -> Iterator[str]:
    """Yields the groups beside numbered ones, such as `episode_3_retry`, that hold the same arrays."""
    for parent in set(map(_parent, numbered)):
        for name, each in _members(root[parent or "/"]).items():
            if isinstance(each, h5py.Group) and not _NUMBERED.fullmatch(name):
                arrays = hdf5.arrays_in(each, Path(root.file.filename))
                if any(key in named if named else _ACTION.fullmatch(key) for key in arrays):
                    yield f"{parent}/{name}".lstrip("/")


def _members(group: h5py.Group) -> Mapping[str, object]:
    return {name: hdf5.member(group, name) for name in group}


def _holders(root: h5py.Group, named: Collection[str]) -> list[str]:
    """Returns the shallowest groups that hold a named array.

    Without names it looks for several groups that hold actions.
    """
    paths: list[str] = []
    root.visit(paths.append)
    if named:
        holders = {
            path.removesuffix(f"/{key}") for key in named for path in paths if path.endswith(f"/{key}")
        }
    else:
        holders = {_parent(path) for path in paths if _ACTION.fullmatch(path.rpartition("/")[2])}
    depth = min((path.count("/") for path in holders), default=0)
    shallowest = [path for path in holders if path.count("/") == depth]
    return shallowest if named or len(shallowest) > 1 else []


def _recorded(id_: str, file: Path, root: h5py.Group, path: str) -> EpisodeGroup | UnreadableEpisode:
    parts = path.split("/") if path else []
    groups = [root["/".join(parts[:depth]) or "/"] for depth in range(len(parts), -1, -1)]
    try:
        arrays = hdf5.arrays_in(groups[0], file)
    except InputError as error:
        return UnreadableEpisode(id_, file, str(error))
    fps, task = stated.rate_in(groups), stated.task_in(groups)
    return EpisodeGroup(id_, file, arrays, fps, task, hdf5.marked_success(groups[0]))
