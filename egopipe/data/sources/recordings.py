"""The recordings that a `source` names: a list, a glob or a parent folder. It imports no NumPy."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name

from egopipe.base.errors import InputError, suggest
from egopipe.base.files import natural_key
from egopipe.base.hashes import is_visible
from egopipe.base.text import file_name_text
from egopipe.config.datasets import ReadSettings
from egopipe.data.episode_ids import matcher
from egopipe.data.sources import limits, registry
from egopipe.data.sources.formats import bags, hdf5, replay, rlds
from egopipe.data.sources.formats.lerobot import INFO, LEROBOT
from egopipe.data.sources.formats.video import PLAIN_VIDEO, TABLE_SUFFIXES
from egopipe.data.sources.listing import FileTree
from egopipe.data.sources.registry import Format
from egopipe.layout import Layout, listed_sources, local_source

_ENDINGS = re.compile(r"(?i)(\.(zarr|zip|hdf5|h5|hdf|bag|mcap|db3|mp4|m4v|mov|mkv|webm|avi))+$")
_NAMES_ONLY = ReadSettings(cameras=())


@dataclass(frozen=True)
class Recording:
    name: str  # begins the ids of its episodes; empty for a source that is one recording
    source: str
    tree: FileTree | None = None  # None for a sample or a hub dataset

    def id_of(self, episode: str) -> str:
        """A file that is one episode, such as ALOHA's, or a bag's folder does not say its name twice."""
        tree = self.tree
        is_its_file = tree and (
            tree.path.stem == episode
            if tree.path != tree.folder
            else tree.path.name == episode and bags.is_one_bag(tree)
        )
        return episode if not self.name else self.name if is_its_file else f"{self.name}/{episode}"


@dataclass
class Found:
    recordings: list[Recording] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)  # folders and matches that hold no recording
    is_opening: bool = False  # HDF5 files are then told apart, although a fingerprint covers them all alike

    @property
    def is_merged(self) -> bool:
        return bool(self.recordings[0].name)


def is_glob(source: str) -> bool:
    path = local_source(source)
    return path is not None and glob.has_magic(source) and not os.path.lexists(path)


def matches_of(source: str) -> list[Path]:
    """Returns what a path or a glob names on this disk."""
    path = local_source(source)
    if path is None or not is_glob(source):
        return [path] if path and path.exists() else []
    # Brackets may as well be part of a folder's name.
    patterns = (str(path), str(path).replace("[", "[[]"))
    found = next(filter(None, (glob.glob(each, recursive=True) for each in patterns)), [])  # noqa: PTH207
    return [Path(each) for each in sorted(set(found), key=natural_key) if is_visible(Path(each).name)]


def missing_entries(source: str | Sequence[str]) -> list[Path]:
    paths = ((each, local_source(each)) for each in listed_sources(source))
    return [path for each, path in paths if path and not matches_of(each)]


def find_recordings(source: str | Sequence[str], layout: Layout, is_opening: bool = False) -> Found:
    """Lists the recordings in the source's order. A name does not depend on which others there are."""
    found, formats = Found(is_opening=is_opening), registry.formats()
    for entry in listed_sources(source):
        path = local_source(entry)
        if path is None:
            name = re.split("[/:]", entry.partition("@")[0].rstrip("/"))[-1]
            found.recordings.append(Recording("" if isinstance(source, str) else name, entry))
            continue
        with limits.reading(path):
            if not (matches := matches_of(entry)):
                cause = "matches nothing" if is_glob(entry) else "does not exist"
                raise InputError(f"The source {path} {cause}. Check the path.")
            if not is_glob(entry):
                name = "" if isinstance(source, str) else Path(os.path.abspath(path)).name  # noqa: PTH100
                found.recordings += _within(FileTree.on_disk(path, layout), name, formats, found)
                continue
            found.recordings += _matched(path, matches, layout, formats, found)
    return _named_apart(found) if found.is_merged else found


def _matched(
    pattern: Path, matches: Sequence[Path], layout: Layout, formats: Sequence[Format], found: Found
) -> list[Recording]:
    fixed = next(folder for folder in pattern.parents if folder.is_dir())
    trees = {path: FileTree.on_disk(path, layout) for path in matches if not _holds_results(path, layout)}
    kinds = {path: _kind(tree, formats) for path, tree in trees.items()}
    if not any(kinds.values()):  # videos without tables count only where there is nothing else
        kinds = {path: _kind(tree, formats, needs_tables=False) for path, tree in trees.items()}
    taken = {path for path, kind in kinds.items() if kind}
    if not taken:
        raise InputError(f"Nothing that {pattern} matches is a recording. `egopipe inspect` on one says why.")
    found.passed_over += [path for path in trees if path.is_dir() and taken.isdisjoint([path, *path.parents])]
    return [
        recording
        for path, tree in trees.items()
        if path in taken and taken.isdisjoint(path.parents)
        for recording in _within(tree, os.path.relpath(path, fixed).lstrip("./"), formats, found)
    ]


def _holds_results(path: Path, layout: Layout) -> bool:
    real = path.resolve()
    return real == layout.root.resolve() or real.is_relative_to(layout.datasets.resolve())


def _within(tree: FileTree, name: str, formats: Sequence[Format], found: Found) -> Iterator[Recording]:
    """Yields the tree as one recording if a single reader covers it, and otherwise those in it."""
    children = _children_if_parent(tree, formats, found.is_opening)
    if children is None:
        yield Recording(file_name_text(_ENDINGS.sub("", name) or name), str(tree.path), tree)
        return
    for child, kind in children:
        if kind:
            yield from _within(child, f"{name}/{child.path.name}".lstrip("/"), formats, found)
        elif child.path == child.folder:
            found.passed_over.append(child.path)


def _children_if_parent(
    tree: FileTree, formats: Sequence[Format], is_opening: bool
) -> list[tuple[FileTree, Format | None]] | None:
    if tree.path != tree.folder or INFO in tree.names or replay.find(tree) == [""]:
        return None
    if any(any(each.files(tree, _NAMES_ONLY)) for each in formats[: formats.index(LEROBOT)]):
        return None  # another package's format claims it
    inner: dict[str, list[str]] = defaultdict(list)
    for name in tree.names:
        folder, slash, rest = name.partition("/")
        inner[folder if slash else ""].append(rest if slash else name)
    loose = inner.pop("", [])
    loose = [name for name in loose if not (name.lower().endswith(".zip") and name[:-4] in inner)]
    folders = [FileTree(tree.path / name, tree.path / name, inner[name]) for name in inner]
    kinds = [(each, _kind(each, formats)) for each in folders]
    own = _kind(replace(tree, names=loose), formats)
    by_names = {own, *(kind for _, kind in kinds)} - {None}
    if is_opening or len(by_names) > 1:
        # An HDF5 file may be in either of two formats, or be a calibration.
        kinds = [(each, _confirmed(each, kind)) for each, kind in kinds]
        own = _confirmed(replace(tree, names=loose), own)
    # Bags beside a dataset are most likely what it was made from, so the later formats count only alone.
    later = formats[formats.index(PLAIN_VIDEO) + 1 :]
    ignored = later if {own, *(kind for _, kind in kinds)} - {None, *later} else ()
    own, kinds = None if own in ignored else own, [(e, None if k in ignored else k) for e, k in kinds]
    if len(by_names) == 1 and PLAIN_VIDEO in {own, *(kind for _, kind in kinds)} - by_names:
        return None  # the fingerprint, which went by names, takes the folder as one recording
    several = len({own, *(kind for _, kind in kinds)} - {None}) > 1 or len(replay.find(tree)) > 1
    several |= not ignored and len(rlds.find(tree)) > 1
    if not (several or tree.matching(f".+/{re.escape(INFO)}")):
        return None
    for name in loose:
        file = FileTree(tree.path / name, tree.path, [name])
        kind = _confirmed(file, _kind(file, formats, needs_tables=False))
        if kind is replay.REPLAY_BUFFER:
            kinds += [(file, kind)] if name.lower().endswith(".zarr.zip") else []
        elif kind and kind not in ignored and (kind is own or kind is not PLAIN_VIDEO):
            kinds.append((file, kind))
    return sorted(kinds, key=lambda pair: natural_key(pair[0].path.name))


def _kind(tree: FileTree, formats: Sequence[Format], needs_tables: bool = True) -> Format | None:
    """Returns the first format that the names allow. A video without a table is most likely a preview."""
    if tree.matching(f"(.+/)?{re.escape(INFO)}"):
        return LEROBOT
    for each in formats:
        if names := list(each.files(tree, _NAMES_ONLY)):
            has_tables = any(name.lower().endswith(TABLE_SUFFIXES) for name in names)
            return None if each is PLAIN_VIDEO and needs_tables and not has_tables else each
    return None


def _confirmed(tree: FileTree, kind: Format | None) -> Format | None:
    if kind is None or kind.recognize is None:
        return kind
    possible = (each for each, _ in registry.candidates(tree, _NAMES_ONLY))
    found = next(
        (each for each in possible if not each.recognize or resolve_name(each.recognize)(tree)), None
    )
    return _kind(tree, [found]) if found and found is not hdf5.ANY_HDF5 else None


def _named_apart(found: Found) -> Found:
    """Refuses a recording that is named twice, and puts their folders before names that clash."""
    recordings = found.recordings
    places = [each.tree.path.resolve() if each.tree else Path(each.source) for each in recordings]
    counts = Counter(places)
    for each, place in zip(recordings, places, strict=True):
        if counts[place] > 1 or not counts.keys().isdisjoint(place.parents):
            raise InputError(f"The source covers {each.source} twice. Name each recording once.")
    while clashing := {name for name, uses in Counter(e.name for e in recordings).items() if uses > 1}:
        longer = [_with_its_folder(each) if each.name in clashing else each for each in recordings]
        if longer == recordings:
            raise InputError(f"Two recordings of the source would be named {min(clashing)!r}. Rename one.")
        recordings = longer
    return replace(found, recordings=recordings)


def _with_its_folder(recording: Recording) -> Recording:
    if recording.tree is None:
        return replace(recording, name=recording.source.removeprefix("hf://datasets/"))
    above = Path(os.path.abspath(recording.source)).parts[1 : -1 - recording.name.count("/")]  # noqa: PTH100
    return replace(recording, name=f"{file_name_text(above[-1])}/{recording.name}") if above else recording


def settings_of(recording: Recording, settings: ReadSettings) -> ReadSettings | None:
    """Returns the settings with the ids that this recording's reader knows, or None if it is left out.

    They choose at least the episodes that the dataset's own do, so that no needed file is overlooked.
    """
    if not recording.name:
        return settings
    prefix = f"{recording.name}/"

    def own(entries: Sequence[str], unsure: Sequence[str]) -> tuple[str, ...]:
        kept: list[str] = []
        for entry in entries:
            if prefix.startswith(f"{entry.removesuffix('/*').rstrip('/')}/"):
                kept.append("*")
            elif entry.startswith(prefix):
                kept.append(entry.removeprefix(prefix).replace(f"-{prefix}", "-"))
            elif prefix.startswith(entry.partition("*")[0]) if "*" in entry else matcher([entry])(prefix):
                kept += unsure
        return tuple(kept)

    chosen = settings.episodes
    include = None if chosen.include is None else own(chosen.include, ["*"])
    exclude = own(chosen.exclude, [])
    if include == () or "*" in exclude:
        return None
    episodes = chosen.model_copy(update={"include": include, "exclude": exclude})
    return settings.of_recording(recording.name).model_copy(update={"episodes": episodes})


def check_names(found: Found, settings: ReadSettings) -> None:
    names = [each.name for each in found.recordings if each.name]
    for name in settings.recordings or ():
        if name not in names:
            hint = suggest(name, names) if names else "It is read as one, so list its folders in `source`."
            raise InputError(f"recordings: the source has no recording {name!r}. {hint}")
