"""Finds the recordings in a `source`: a path, a list, a glob or a parent folder. Does not import NumPy."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name

from egopipe.base.addresses import bucket_address
from egopipe.base.errors import InputError, suggest
from egopipe.base.files import natural_key
from egopipe.base.hashes import is_visible
from egopipe.base.text import file_name_text
from egopipe.config.datasets import ReadSettings
from egopipe.data.episode_ids import matcher
from egopipe.data.sources import limits, registry
from egopipe.data.sources.bucket import BucketCopy
from egopipe.data.sources.listing import FileTree
from egopipe.data.sources.registry import Format
from egopipe.layout import Layout, listed_sources, local_source

_NAMES_ONLY = ReadSettings(cameras=())
_Confirm = Callable[[FileTree, Format | None], Format | None]


@dataclass(frozen=True)
class Recording:
    """A file or folder that one reader opens."""

    name: str  # the prefix of its episode ids; empty if it is the whole source
    source: str
    tree: FileTree | None = None  # None for a sample or an address
    copy: BucketCopy | None = None  # if it is in object storage

    def id_of(self, episode: str) -> str:
        """Returns an episode's id in the merged source, which is normally `recording/episode`."""
        if not self.name:
            return episode
        return self.name if self._is_the_episode(episode) else f"{self.name}/{episode}"

    def _is_the_episode(self, episode: str) -> bool:
        """Returns whether the recording is this one episode, whose id would otherwise repeat its name."""
        tree = self.copy.by_names() if self.copy else self.tree
        if tree is None:
            return False
        if tree.path != tree.folder:
            return tree.path.stem == episode
        return tree.path.name == episode and any(
            each.is_episode and each.is_episode(tree) for each in registry.formats()
        )


@dataclass
class FoundRecordings:
    """The result of searching a source for recordings."""

    recordings: list[Recording] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)  # folders and matches that hold no recording
    is_opening: bool = False  # whether to look inside files; a fingerprint goes by their names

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
    """Returns the local entries of a source that match nothing on disk."""
    paths = ((each, local_source(each)) for each in listed_sources(source))
    return [path for each, path in paths if path and not matches_of(each)]


def find_recordings(source: str | Sequence[str], layout: Layout, is_opening: bool = False) -> FoundRecordings:
    """Lists the recordings in the source's order. Adding one renames no other, unless their names clash."""
    found, formats = FoundRecordings(is_opening=is_opening), registry.formats()
    for entry in listed_sources(source):
        if address := bucket_address(entry):
            copy = BucketCopy.listed(address, layout, is_opening)
            name = "" if isinstance(source, str) else copy.by_names().path.name
            found.recordings += _in_bucket(copy, name, formats, found)
            continue
        path = local_source(entry)
        if path is None:
            name = re.split("[/:]", re.split("[@?]", entry)[0].rstrip("/"))[-1]
            found.recordings.append(Recording("" if isinstance(source, str) else name, entry))
            continue
        with limits.reading(path):
            if not (matches := matches_of(entry)):
                raise InputError(f"The source {why_missing(path)} Check the path.")
            if not is_glob(entry):
                name = "" if isinstance(source, str) else Path(os.path.abspath(path)).name  # noqa: PTH100
                found.recordings += _within(FileTree.on_disk(path, layout), name, formats, found)
                continue
            found.recordings += _matched(path, matches, layout, formats, found)
    return _named_apart(found) if found.is_merged else found


def why_missing(path: Path) -> str:
    """Says that a source's path names nothing, and how to write it if it looks like a name on the hub."""
    if is_glob(str(path)):
        return f"{path} matches nothing."
    if re.fullmatch(r"\w[\w-]*/[\w.-]+", str(path)) and not path.parent.exists():
        return f"{path} does not exist. A dataset on the hub is written hf://datasets/{path}."
    return f"{path} does not exist."


def _matched(
    pattern: Path, matches: Sequence[Path], layout: Layout, formats: Sequence[Format], found: FoundRecordings
) -> list[Recording]:
    """Returns the recordings among a glob's matches, named by their paths below its fixed part."""
    fixed = next(folder for folder in pattern.parents if folder.is_dir())
    trees = {path: FileTree.on_disk(path, layout) for path in matches if not _holds_results(path, layout)}
    kinds = {path: _kind(tree, formats) for path, tree in trees.items()}
    if not any(kinds.values()):  # previews count only if there is nothing else
        kinds = {path: _kind(tree, formats, allow_previews=True) for path, tree in trees.items()}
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


def _in_bucket(
    copy: BucketCopy, name: str, formats: Sequence[Format], found: FoundRecordings
) -> Iterator[Recording]:
    """Yields the recordings in object storage. They are told apart by names, since no file is here yet."""
    for each in _within(copy.by_names(), name, formats, found, confirmed=lambda _, kind: kind):
        assert each.tree
        yield Recording(each.name, each.source.replace(":/", "://", 1), copy=copy.part(each.tree))


def _holds_results(path: Path, layout: Layout) -> bool:
    real = path.resolve()
    return real == layout.root.resolve() or real.is_relative_to(layout.datasets.resolve())


def _within(
    tree: FileTree,
    name: str,
    formats: Sequence[Format],
    found: FoundRecordings,
    confirmed: _Confirm | None = None,
) -> Iterator[Recording]:
    """Yields the tree as one recording if a single reader covers it, and otherwise those in it."""
    children = _children_if_parent(tree, formats, found.is_opening, confirmed or _confirmed)
    if children is None:
        yield Recording(file_name_text(_without_suffixes(name, formats)), str(tree.path), tree)
        return
    for child, kind in children:
        if kind:
            yield from _within(child, f"{name}/{child.path.name}".lstrip("/"), formats, found, confirmed)
        elif child.path == child.folder:
            found.passed_over.append(child.path)


def _without_suffixes(name: str, formats: Sequence[Format]) -> str:
    suffixes = "|".join(re.escape(suffix) for each in formats for suffix in each.suffixes)
    return re.sub(f"(?i)({suffixes})+$", "", name) or name


def _children_if_parent(
    tree: FileTree, formats: Sequence[Format], is_opening: bool, confirmed: _Confirm
) -> list[tuple[FileTree, Format | None]] | None:
    """Returns a parent folder's entries with their formats, or None if the tree is one recording."""
    if _is_one_recording(tree, formats):
        return None
    loose, folders = _entries(tree)
    own, kinds = _kind(loose, formats), [_kind(folder, formats) for folder in folders]
    by_names = {each for each in (own, *kinds) if each}
    if is_opening or len(by_names) > 1:
        own = confirmed(loose, own)
        kinds = [confirmed(folder, kind) for folder, kind in zip(folders, kinds, strict=True)]
    present = {each for each in (own, *kinds) if each}

    ignored = set()
    if any(not each.secondary for each in present):
        ignored = {each for each in formats if each.secondary}
    present -= ignored
    if len(by_names) == 1 and any(each.is_preview for each in present - by_names):
        return None  # the fingerprint, which goes by names, treats the folder as one recording
    must_split = any(each.must_split(tree) for each in formats if each.must_split and each not in ignored)
    if len(present) < 2 and not must_split:
        return None

    children = [(each, None if kind in ignored else kind) for each, kind in zip(folders, kinds, strict=True)]
    for name in loose.names:
        file = FileTree(tree.path / name, tree.path, [name])
        kind = confirmed(file, _kind(file, formats, allow_previews=True))
        if kind is None or kind in ignored or (kind.is_preview and kind is not own):
            continue
        # A format may accept a file that is given by name, such as any zip file, but not search for it.
        if any(kind.files(replace(tree, names=[name]), _NAMES_ONLY)):
            children.append((file, kind))
    return sorted(children, key=lambda pair: natural_key(pair[0].path.name))


def _is_one_recording(tree: FileTree, formats: Sequence[Format]) -> bool:
    """Returns whether the tree is a file, a dataset's root, or a folder that a plug-in reads whole."""
    if tree.path != tree.folder or any(each.is_root and each.is_root(tree) for each in formats):
        return True
    return any(any(each.files(tree, _NAMES_ONLY)) for each in registry.plug_ins() if not each.must_split)


def _entries(tree: FileTree) -> tuple[FileTree, list[FileTree]]:
    """Splits a folder into its own files and its subfolders. A zip beside its unpacked copy is dropped."""
    inner: dict[str, list[str]] = defaultdict(list)
    for name in tree.names:
        folder, slash, rest = name.partition("/")
        inner[folder if slash else ""].append(rest if slash else name)
    loose = inner.pop("", [])
    loose = [name for name in loose if not (name.lower().endswith(".zip") and name[:-4] in inner)]
    folders = [FileTree(tree.path / name, tree.path / name, names) for name, names in inner.items()]
    return replace(tree, names=loose), folders


def _kind(tree: FileTree, formats: Sequence[Format], allow_previews: bool = False) -> Format | None:
    """Returns the first format that fits the file names, or None if there is none or they are previews."""
    for each in formats:
        if any(each.files(tree, _NAMES_ONLY)) or (each.must_split and each.must_split(tree)):
            is_preview = each.is_preview and each.is_preview(tree, _NAMES_ONLY)
            return None if is_preview and not allow_previews else each
    return None


def _confirmed(tree: FileTree, kind: Format | None) -> Format | None:
    """Returns the format that the files' content shows, where their names leave it in doubt."""
    if kind is None or kind.recognize is None:
        return kind
    possible = (each for each, _ in registry.candidates(tree, _NAMES_ONLY))
    found = next(
        (each for each in possible if not each.recognize or resolve_name(each.recognize)(tree)), None
    )
    return _kind(tree, [found]) if found and not found.catch_all else None


def _named_apart(found: FoundRecordings) -> FoundRecordings:
    """Refuses a recording that is listed twice, and prefixes clashing names with their parent folders."""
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
    if not (recording.tree or recording.copy):
        return replace(recording, name=recording.source.removeprefix("hf://datasets/"))
    above = Path(os.path.abspath(recording.source)).parts[1 : -1 - recording.name.count("/")]  # noqa: PTH100
    return replace(recording, name=f"{file_name_text(above[-1])}/{recording.name}") if above else recording


def settings_of(recording: Recording, settings: ReadSettings) -> ReadSettings | None:
    """Returns the settings for one recording, with episode ids made local, or None if it is excluded.

    Where a pattern is ambiguous they choose more episodes, so that no needed file is missed.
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


def check_names(found: FoundRecordings, settings: ReadSettings) -> None:
    """Refuses an entry of `recordings` that names no recording of the source."""
    names = [each.name for each in found.recordings if each.name]
    for name in settings.recordings or ():
        if name not in names:
            hint = suggest(name, names) if names else "It is read as one, so list its folders in `source`."
            raise InputError(f"recordings: the source has no recording {name!r}. {hint}")
