"""The HDF5 formats. They share their suffixes, so each has a `recognize` that looks inside the files."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.listing import FileTree, episode_filter, stem
from egopipe.data.sources.registry import Format

SUFFIXES = (".hdf5", ".h5", ".hdf")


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


def _format(description: str, module: str) -> Format:
    reader = f"{__name__}.{module}"
    return Format(
        description, files, f"{reader}:read", f"{reader}:recognize", f"{__name__}:download", suffixes=SUFFIXES
    )


ALOHA = _format("ALOHA HDF5 files", "aloha")
ROBOMIMIC = _format("robomimic HDF5 files", "robomimic")
MANISKILL = replace(
    _format("ManiSkill HDF5 files", "maniskill"),
    files=_with_descriptions,
    download=f"{__name__}:_download_with_descriptions",
    secondary=True,
)
ANY_HDF5 = replace(_format("other HDF5 files", "named"), recognize=None, secondary=True, catch_all=True)
