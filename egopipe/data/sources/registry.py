"""The formats that egopipe reads, and which of them a source is in. It imports no reader and no NumPy."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pkgutil import resolve_name

from egopipe.base import plugins
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.base.machine import usable_cores
from egopipe.base.threads import in_parallel
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.edits.slices import may_use_detected_columns, with_sliced_columns
from egopipe.data.sources.listing import FileTree

_WORTH_A_THREAD = 2**22  # bytes
_GROUP = "egopipe.sources"
# They are tried in this order. Plain video takes any folder with videos in it, so a format that is added
# after it changes how no source is read.
_BUILT_IN = (
    "egopipe.data.sources.formats.lerobot:LEROBOT",
    "egopipe.data.sources.formats.egoverse:EGOVERSE",
    "egopipe.data.sources.formats.replay:REPLAY_BUFFER",
    "egopipe.data.sources.formats.hdf5:ROBOMIMIC",
    "egopipe.data.sources.formats.hdf5:ALOHA",
    "egopipe.data.sources.formats.video:PLAIN_VIDEO",
    "egopipe.data.sources.formats.rlds:RLDS",
    "egopipe.data.sources.formats.bags:BAGS",
    "egopipe.data.sources.formats.hdf5:MANISKILL",
    "egopipe.data.sources.formats.hdf5:ANY_HDF5",
)


@dataclass(frozen=True)
class Format:
    """A format of recordings. Functions that need NumPy are named as "module:function", and imported late."""

    description: str
    """What a source in this format is, such as "ALOHA HDF5 files"."""
    files: Callable[[FileTree, ReadSettings], Iterable[str]]
    """Returns the names of the files that `read` opens, or none if the source is in another format.

    They are what the source's fingerprint covers, and what is downloaded from the hub.
    """
    read: str
    """`read(tree, settings)` returns the `Source`."""
    recognize: str | None = None
    """`recognize(tree)` looks into the files, if their names leave the format in doubt."""
    download: str | None = None
    """`download(tree, settings, get)` passes names to `get`, if metadata can spare some downloads."""
    corrected: Callable[[FileTree, ReadSettings], bool] | None = None
    """Tells whether release 0.1 may have misread the source, so that its store is compared with it again."""
    yields: Callable[[FileTree, ReadSettings], bool] | None = None
    """Tells whether the settings ask for what the files cannot have, so that a later format is preferred."""


@dataclass(frozen=True)
class Declaration:
    """A source's format, and the names of the files that reading it opens."""

    format: Format | None
    names: list[str]


def formats() -> list[Format]:
    """Returns other packages' formats first, since they may be special cases of egopipe's own."""
    added = [plugins.load(_GROUP, name, (), _fault_of) for name in plugins.offered(_GROUP)]
    return [*added, *map(resolve_name, _BUILT_IN)]


def _fault_of(offer: object) -> str | None:
    return None if isinstance(offer, Format) else "that is not an egopipe.Format"


def candidates(tree: FileTree, settings: ReadSettings) -> Iterator[tuple[Format, list[str]]]:
    """Yields the formats that the names allow, with their files, up to the first that is certain."""
    every = formats()
    for position, each in enumerate(every):
        if names := list(each.files(tree, settings)):
            later = (name for other in every[position + 1 :] for name in other.files(tree, settings))
            if each.yields and each.yields(tree, settings) and any(later):
                continue
            yield each, names
            if each.recognize is None:
                return


def declare(tree: FileTree, settings: ReadSettings, digests: FileDigests) -> Declaration:
    """Returns what reading a source on this disk would open.

    Files are looked into only where that changes the answer, as for HDF5 files beside videos, and
    `digests` remembers what was found.
    """
    if settings.cameras and settings.rename_cameras:
        settings = settings.model_copy(update={"cameras": (*settings.cameras, *settings.rename_cameras)})
    possible = list(candidates(tree, with_sliced_columns(settings)))
    if (detected := may_use_detected_columns(settings)) != settings:
        possible = [(each, [*names, *each.files(tree, detected)]) for each, names in possible]
    opened: set[str] = set()
    for position, (each, names) in enumerate(possible):
        opened.update(names)
        same_files = all(opened.issuperset(later) for _, later in possible[position + 1 :])
        if same_files or _is_recognized(each, tree, names, digests):
            return Declaration(each, sorted(opened))
    return Declaration(None, list(tree.names) if tree.path.is_file() else [])


def digest_of(tree: FileTree, names: Iterable[str], digests: FileDigests) -> str:
    """Returns a hash of the names and content of these files. One that is missing counts by its absence."""
    files = {name: tree.file(name) for name in names}
    with limits.reading(tree.path):
        files = {name: file for name, file in files.items() if file.is_file()}
        large = [file for file in files.values() if file.stat().st_size > _WORTH_A_THREAD]
        known = dict(zip(large, in_parallel(digests.of_file, large, usable_cores()), strict=True))
        return fingerprint({name: known.get(file) or digests.of_file(file) for name, file in files.items()})


def _is_recognized(each: Format, tree: FileTree, names: list[str], digests: FileDigests) -> bool:
    def look() -> str:
        return str(each.recognize is None or resolve_name(each.recognize)(tree))

    part = f"{each.recognize} {digest_of(tree, names, digests)}"
    anchor = next((file for file in map(tree.file, names) if file.is_file()), None)
    return (digests.of_part(anchor, part, look) if anchor else look()) == "True"
