"""The HDF5 formats. They share their suffixes, so each has a `recognize` that looks inside the files."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.formats.video import VIDEO_SUFFIXES, lacks_tables
from egopipe.data.sources.listing import FileTree, episode_filter, stem
from egopipe.data.sources.registry import Format

SUFFIXES = (".hdf5", ".h5", ".hdf")
VIDEO_CAMERA = "video"
_EGODEX_ARRAY = re.compile(r"transforms|confidences|camera|hip|spine|neck|(left|right)[A-Z]")


def files(tree: FileTree, settings: ReadSettings) -> Iterable[str]:
    """Returns all HDF5 files. Excluded episodes count too, since they affect which arrays are detected."""
    return tree.by_id(SUFFIXES).values()


def download(tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]) -> None:
    """Downloads the files that may hold a chosen episode."""
    # A group's id starts with its file's id, as in `lift/demo_0`.
    entries = settings.episodes.include or ()
    is_chosen = episode_filter(settings, tree.by_id(SUFFIXES))
    get(
        name
        for episode, name in tree.by_id(SUFFIXES).items()
        if is_chosen(episode) or tree.path != tree.folder or any(e.startswith(f"{episode}/") for e in entries)
    )


def _with_descriptions(tree: FileTree, settings: ReadSettings) -> list[str]:
    """Returns the HDF5 files, and the JSON file that ManiSkill writes beside each."""
    names = list(files(tree, settings))
    described = (f"{stem(name)}.json" for name in names)
    is_listed = set(tree.names).__contains__ if tree.path == tree.folder else lambda n: tree.file(n).exists()
    return [*names, *filter(is_listed, described)]


def _download_with_descriptions(
    tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]
) -> None:
    download(tree, settings, lambda names: get(e for name in names for e in (name, f"{stem(name)}.json")))


def videos_beside(tree: FileTree, names: Iterable[str]) -> dict[str, str]:
    """Returns the video of the same stem, for those of the named files that have one."""
    if tree.path == tree.folder:
        videos = list(tree.by_id(VIDEO_SUFFIXES).values())
    else:
        possible = (stem(tree.path.name) + suffix for suffix in VIDEO_SUFFIXES)
        videos = [name for name in possible if tree.file(name).is_file()]
    by_stem = {stem(name): name for name in videos}
    return {name: by_stem[stem(name)] for name in names if stem(name) in by_stem}


def _may_read_videos(settings: ReadSettings) -> bool:
    return settings.cameras is None or VIDEO_CAMERA in settings.cameras


def _with_videos(tree: FileTree, settings: ReadSettings) -> list[str]:
    """Returns the HDF5 files, and the videos that may be their cameras."""
    names = list(files(tree, settings))
    return [*names, *videos_beside(tree, names).values()] if names and _may_read_videos(settings) else names


def _download_with_videos(
    tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]
) -> None:
    if tree.path != tree.folder and _may_read_videos(settings):  # a single file's lies outside the tree
        get(stem(tree.path.name) + suffix for suffix in VIDEO_SUFFIXES)
    chosen: list[str] = []
    download(tree, settings, chosen.extend)
    videos = set(_with_videos(tree, settings)).intersection(videos_beside(tree, chosen).values())
    get([*chosen, *sorted(videos)])


def _egodex_files(tree: FileTree, settings: ReadSettings) -> list[str]:
    """Returns the HDF5 files and their videos, unless the poses are not wanted.

    That is so if the settings name the files' own arrays or choose none, or if the videos have tables.
    """
    names_arrays = any(map(_EGODEX_ARRAY.search, (*(settings.state or ()), *(settings.action or ()))))
    if names_arrays or settings.state == settings.action == ():
        return []
    names = _with_videos(tree, settings)
    return names if names and lacks_tables(tree, settings) else []


def _format(description: str, module: str) -> Format:
    reader = f"{__name__}.{module}"
    return Format(
        description, files, f"{reader}:read", f"{reader}:recognize", f"{__name__}:download", suffixes=SUFFIXES
    )


def _with_a_camera_beside(plain: Format) -> Format:
    return replace(plain, files=_with_videos, download=f"{__name__}:_download_with_videos")


ALOHA = _with_a_camera_beside(_format("ALOHA HDF5 files", "aloha"))
EGODEX = replace(
    _with_a_camera_beside(_format("EgoDex files", "egodex")), files=_egodex_files, secondary=True
)
ROBOMIMIC = _format("robomimic HDF5 files", "robomimic")
MANISKILL = replace(
    _format("ManiSkill HDF5 files", "maniskill"),
    files=_with_descriptions,
    download=f"{__name__}:_download_with_descriptions",
    secondary=True,
)
ANY_HDF5 = replace(
    _with_a_camera_beside(_format("other HDF5 files", "named")),
    recognize=None,
    secondary=True,
    catch_all=True,
)
