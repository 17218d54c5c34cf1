"""The `Format` declaration, the list of formats, and format detection. Imports no reader and no NumPy."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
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
# Formats are tried in this order. One that is added at the end leaves existing sources as they were.
# It must come earlier only if plain video, or the catch-all for HDF5, would take its files.
_BUILT_IN = (
    "egopipe.data.sources.formats.lerobot:LEROBOT",
    "egopipe.data.sources.formats.egoverse:EGOVERSE",
    "egopipe.data.sources.formats.replay:REPLAY_BUFFER",
    "egopipe.data.sources.formats.hdf5:ROBOMIMIC",
    "egopipe.data.sources.formats.hdf5:ALOHA",
    "egopipe.data.sources.formats.hdf5:EGODEX",
    "egopipe.data.sources.formats.video:PLAIN_VIDEO",
    "egopipe.data.sources.formats.rlds:RLDS",
    "egopipe.data.sources.formats.bags:BAGS",
    "egopipe.data.sources.formats.hdf5:MANISKILL",
    "egopipe.data.sources.formats.hdf5:ANY_HDF5",
)


@dataclass(frozen=True, eq=False)
class Format:
    """Declares a format of recordings. Only `description`, `files` and `read` are required.

    Functions that need NumPy are given as "module:function" and imported on use, so that `status` is quick.
    """

    description: str
    """What a source in this format is, for messages, such as "ALOHA HDF5 files"."""
    files: Callable[[FileTree, ReadSettings], Iterable[str]]
    """Returns the names of the files that `read` opens, or none if the source is in another format.

    They are what the source's fingerprint covers, and what is downloaded from an address.
    """
    read: str
    """`read(tree, settings)` returns the `Source`."""
    recognize: str | None = None
    """`recognize(tree)` returns whether the files are in this format, if their names leave that in doubt."""
    download: str | None = None
    """`download(tree, settings, get)` fetches remote files by calling `get(names)`, in place of `files`."""
    _: KW_ONLY
    yields: Callable[[FileTree, ReadSettings], bool] | None = None
    """Returns whether the settings ask for what these files lack. A later format is then preferred."""
    suffixes: Collection[str] = ()
    """Endings such as ".hdf5", which are dropped from a recording's name."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """Advice for a source that no format reads, by a regular expression for a file name that suggests it."""
    needs_parent: Callable[[str, Container[str]], bool] | None = None
    """Given an address's last name and the folders beside it, returns whether those are needed too."""

    # The rest decides how a folder that holds several recordings is split.
    is_root: Callable[[FileTree], bool] | None = None
    """Returns whether a folder is one recording, whatever else it holds."""
    must_split: Callable[[FileTree], bool] | None = None
    """Returns whether a folder holds recordings that must be read one by one.

    A plug-in without it reads the whole of any folder in which `files` finds something.
    """
    is_episode: Callable[[FileTree], bool] | None = None
    """Returns whether a folder is a single episode, whose id is then the recording's name."""
    is_preview: Callable[[FileTree, ReadSettings], bool] | None = None
    """Returns whether the files may be mere previews, which are ignored beside real recordings."""
    secondary: bool = False
    """Whether to ignore these files beside a dataset in another format, which was probably made from them."""
    catch_all: bool = False
    """Whether it takes the files that `recognize` rejected in other formats. They never split a folder."""


@dataclass(frozen=True)
class DetectedFormat:
    """A source's format, and the names of the files that reading it opens."""

    format: Format | None
    names: list[str]


def formats() -> list[Format]:
    """Returns all formats. Plug-ins come first, since they may be special cases of built-in formats."""
    return [*plug_ins(), *map(resolve_name, _BUILT_IN)]


def plug_ins() -> list[Format]:
    return [plugins.load(_GROUP, name, (), _fault_of) for name in plugins.offered(_GROUP)]


def format_code(formats: Collection[Format], digests: FileDigests) -> dict[str, str]:
    """Returns the hashes of these formats' code, as inputs of a recipe. Built-in formats have none."""
    code: dict[str, str] = {}
    for name, each in zip(plugins.offered(_GROUP), plug_ins(), strict=True):
        if each in formats:
            code |= plugins.hashed("reader", plugins.files_of(_GROUP, name), digests)
    return code


def _fault_of(offer: object) -> str | None:
    return None if isinstance(offer, Format) else "that is not an egopipe.Format"


def candidates(tree: FileTree, settings: ReadSettings) -> Iterator[tuple[Format, list[str]]]:
    """Yields each format that fits the file names, with its files.

    It stops at one that needs no `recognize`.
    """
    every = formats()
    for position, each in enumerate(every):
        if names := list(each.files(tree, settings)):
            later = (name for other in every[position + 1 :] for name in other.files(tree, settings))
            if each.yields and each.yields(tree, settings) and any(later):
                continue
            yield each, names
            if each.recognize is None:
                return


def declare(tree: FileTree, settings: ReadSettings, digests: FileDigests) -> DetectedFormat:
    """Returns the format of a local source, and the files that reading it would open.

    It looks inside files only where that changes the answer, and caches the result in `digests`.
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
            return DetectedFormat(each, sorted(opened))
    return DetectedFormat(None, list(tree.names) if tree.path.is_file() else [])


def digest_of(tree: FileTree, names: Iterable[str], digests: FileDigests) -> str:
    """Returns a hash of these files' names and content. Missing files are left out."""
    files = {name: tree.file(name) for name in names}
    with limits.reading(tree.path):
        files = {name: file for name, file in files.items() if file.is_file()}
        large = [file for file in files.values() if file.stat().st_size > _WORTH_A_THREAD]
        known = dict(zip(large, in_parallel(digests.of_file, large, usable_cores()), strict=True))
        return fingerprint({name: known.get(file) or digests.of_file(file) for name, file in files.items()})


def _is_recognized(each: Format, tree: FileTree, names: list[str], digests: FileDigests) -> bool:
    """Runs the format's `recognize`, and caches the answer for as long as the files stay the same."""

    def look() -> str:
        return str(each.recognize is None or resolve_name(each.recognize)(tree))

    part = f"{each.recognize} {digest_of(tree, names, digests)}"
    anchor = next((file for file in map(tree.file, names) if file.is_file()), None)
    return (digests.of_part(anchor, part, look) if anchor else look()) == "True"
