"""ROS 2 bags, as MCAP or SQLite, and ROS 1 bags. Each is one episode."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.base.text import file_name_text
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.listing import FileTree, episode_filter
from egopipe.data.sources.registry import Format

METADATA = "metadata.yaml"
_SUFFIXES = (".bag", ".mcap", ".db3")


class BagFiles(NamedTuple):
    """The path of one bag, and its files."""

    name: str  # of a file, or of the folder that `ros2 bag record` made
    files: list[str]


def find(tree: FileTree) -> dict[str, BagFiles]:
    """Returns the bags by their ids."""
    described = set(map(posixpath.dirname, tree.matching(r"(.*/)?metadata\.yaml")))
    parts: dict[str, list[str]] = defaultdict(list)
    loose = []
    for name in tree.matching(r".*\.(bag|(mcap|db3)(\.zstd)?)"):
        if (folder := posixpath.dirname(name)) in described and not name.endswith(".bag"):
            parts[folder].append(name)
        else:
            loose.append(name)
    bags = {id_: BagFiles(name, [name]) for id_, name in replace(tree, names=loose).by_id(_SUFFIXES).items()}
    for folder, names in parts.items():
        id_ = file_name_text(folder or os.path.basename(os.path.abspath(tree.folder)))  # noqa: PTH100, PTH119
        if id_ in bags:
            raise InputError(f"Two bags in {tree.path} would both be the episode {id_!r}. Rename one.")
        bags[id_] = BagFiles(folder, [posixpath.join(folder, METADATA), *names])
    return dict(sorted(bags.items(), key=lambda pair: natural_key(pair[0])))


def is_one_bag(tree: FileTree) -> bool:
    """Returns whether the folder is one ROS 2 bag, and holds no other recording of the same name."""
    parts = tree.matching(r"[^/]*\.(mcap|db3)(\.zstd)?")
    stems = {posixpath.splitext(name)[0] for name in tree.names if name not in parts}
    return METADATA in tree.names and bool(parts) and tree.path.name not in stems


def chosen(bags: dict[str, BagFiles], settings: ReadSettings) -> list[str]:
    """Returns the chosen ids. If there are none it returns the first, so that the topics can be listed."""
    return list(filter(episode_filter(settings, bags), bags)) or list(bags)[:1]


def files(tree: FileTree, settings: ReadSettings) -> Iterator[str]:
    bags = find(tree)
    for id_ in chosen(bags, settings):
        yield from bags[id_].files


def download(tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]) -> None:
    """Downloads the chosen bags, and any write-ahead log, by which the reader knows an unclosed one."""
    get(name + ending for name in files(tree, settings) for ending in ("", "-wal"))


BAGS = Format(
    "ROS bags",
    files,
    read=f"{__name__}.reader:read",
    download=f"{__name__}:download",
    suffixes=_SUFFIXES,
    hints={
        r".*\.(bag\.active|db3-wal)": (
            "A recording was not closed. Reindex it with ROS, and end its name in .bag."
        ),
        r"(.*/)?metadata\.yaml": (
            f"A ROS 2 bag has a .mcap or .db3 file beside its {METADATA}. Copy it again."
        ),
    },
    is_episode=is_one_bag,
    secondary=True,
)
