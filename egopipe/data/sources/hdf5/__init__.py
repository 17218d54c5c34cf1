"""ALOHA and robomimic recordings. Both are HDF5 files, and only their content tells them apart."""

from collections.abc import Callable, Iterable

from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.listing import FileTree, episode_filter
from egopipe.data.sources.registry import Format

SUFFIXES = (".hdf5", ".h5", ".hdf")


def files(tree: FileTree, settings: ReadSettings) -> Iterable[str]:
    """Returns the files of excluded episodes too, since all have a say in which arrays are detected."""
    return tree.by_id(SUFFIXES).values()


def download(tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]) -> None:
    # robomimic's ids go on after the file's: `lift/demo_0`.
    holders = {episode.rpartition("/")[0] for episode in settings.episodes.include or ()}
    is_chosen = episode_filter(settings, tree.by_id(SUFFIXES))
    get(name for episode, name in tree.by_id(SUFFIXES).items() if is_chosen(episode) or episode in holders)


def _format(description: str, module: str) -> Format:
    reader = f"{__name__}.{module}"
    return Format(description, files, f"{reader}:read", f"{reader}:recognize", f"{__name__}:download")


ALOHA = _format("ALOHA HDF5 files", "aloha")
ROBOMIMIC = _format("robomimic HDF5 files", "robomimic")
