"""Lists a source's files, from which each format picks those that it reads. Does not import NumPy."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.base.hashes import visible_files
from egopipe.base.text import file_name_text
from egopipe.config.datasets import ReadSettings
from egopipe.data.episode_ids import matcher
from egopipe.data.sources import limits
from egopipe.layout import HISTORY, Layout

ZARR_METADATA = ("zarr.json", ".zarray")
NEVER_CAMERAS = ("depth", "point", "xyz")
_STORED_EPISODE = re.compile(r".*-[0-9a-f]{20}\.zarr")


@dataclass(frozen=True)
class FileTree:
    """The names of a source's files. A hub dataset's files exist on disk only once they are downloaded."""

    path: Path  # the source, which is a file or a folder
    folder: Path  # the source itself, or the folder that holds it if it is a file
    names: Sequence[str]  # paths from `folder`, with forward slashes; hidden files are left out

    @classmethod
    def on_disk(cls, path: Path, results: Layout | None = None) -> Self:
        """Lists a file or a folder. It leaves out egopipe's own results, if they lie inside the folder."""
        if not path.is_dir():
            return cls(path, path.parent, [path.name])
        root = results.root.resolve() if results else None
        if root == path.resolve():
            raise InputError(
                f"The results folder is the source {path} itself, and egopipe never writes among "
                f"recordings. Choose another with `results` or --results, such as {path / 'results'}."
            )
        real = path.resolve()
        downloads = results.sources.resolve() if results else None

        def is_result(folder: Path) -> bool:
            is_step = root in folder.parents and root not in real.parents and (folder / HISTORY).is_dir()
            is_stored = folder.parent.name == "episodes" and _STORED_EPISODE.fullmatch(folder.name)
            return folder != real and bool(is_step or is_stored or folder == downloads)

        files = visible_files(path, is_result)
        return cls(path, path, [file.relative_to(path).as_posix() for file in files])

    def file(self, name: str) -> Path:
        """Returns the path of a name, which starts with `../` for a file beside the source's folder."""
        return self.folder.absolute().parent / name[3:] if name.startswith("../") else self.folder / name

    def matching(self, pattern: str) -> list[str]:
        """Returns the names that a regular expression matches in full."""
        return list(filter(re.compile(pattern, re.S).fullmatch, self.names))

    def by_id(self, suffixes: Collection[str]) -> dict[str, str]:
        """Returns the files with these suffixes by episode id, in natural order.

        An id is the name without its suffix. Files that differ only in their suffix keep it.
        """
        stems = {name: stem(name) for name in self.names if os.path.splitext(name)[1].lower() in suffixes}  # noqa: PTH122
        uses = Counter(stems.values())
        named = [(file_name_text(short if uses[short] == 1 else name), name) for name, short in stems.items()]
        ids = dict(sorted(named, key=lambda pair: natural_key(pair[0])))
        if len(ids) < len(named):
            repeated = Counter(each for each, _ in named).most_common(1)[0][0]
            raise InputError(f"Two files in {self.path} would both be the episode {repeated!r}. Rename one.")
        return ids

    def peek(self, name: str) -> dict[str, Any]:
        """Returns the object in a JSON file, or an empty one if it is invalid.

        The reader reports that later.
        """
        try:
            limits.check_metadata_file(self.file(name))
            return dict(json.loads(self.file(name).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}


def episode_filter(settings: ReadSettings, known: Collection[str] = ()) -> Callable[[str], bool]:
    """Returns a predicate for the ids that the settings choose. Ids in `known` are never read as ranges."""
    include, is_excluded = settings.episodes.include, matcher(settings.episodes.exclude, known)
    is_included = matcher(("*",) if include is None else include, known)
    return lambda episode: is_included(episode) and not is_excluded(episode)


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def inside(root: Path, relative: str) -> Path:
    """Returns a path from a dataset's metadata, and refuses one that leaves `root`.

    Links are allowed, since download caches are made of them.
    """
    path = PureWindowsPath(relative)  # reads both kinds of slash
    if path.anchor or ".." in path.parts or not path.parts or "\0" in relative:
        raise InputError(
            f"The dataset {root} names the file {relative!r}, which is outside its folder. "
            "Correct the path or the camera's name in its metadata."
        )
    return root.joinpath(*path.parts)


def zarr_arrays(group: str, names: Iterable[str]) -> dict[str, list[str]]:
    """Returns the files of each array in a zarr group, whose path is empty or ends with a slash."""
    arrays: dict[str, list[str]] = {}
    for name in names:
        key, slash, _ = name.removeprefix(group).partition("/")
        if slash and name.startswith(group) and not name.endswith(("/.zattrs", "/.zgroup")):
            arrays.setdefault(key, []).append(name)
    return arrays


def zarr_metadata(files: Iterable[str]) -> list[str]:
    return [name for name in files if name.rpartition("/")[2] in ZARR_METADATA]


def is_chosen_array(
    tree: FileTree, key: str, files: Sequence[str], settings: ReadSettings, holds_images: bool = False
) -> bool:
    """Returns whether the settings name a zarr array, or leave it to be detected as a camera."""
    if key.endswith((*(settings.state or ()), *(settings.action or ()), *(settings.cameras or ()))):
        return True
    if settings.cameras is not None or any(word in key.lower() for word in NEVER_CAMERAS):
        return False
    shapes = (tree.peek(name).get("shape") for name in zarr_metadata(files))
    return holds_images or any(not isinstance(shape, list) or len(shape) == 4 for shape in shapes)
