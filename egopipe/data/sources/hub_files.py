"""Which files of a remote dataset the settings need, judged by their names and by the metadata."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Protocol

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import egoverse, hdf5, replay, sidecar
from egopipe.data.sources.array_episode import ArrayEpisode
from egopipe.data.sources.choosing import choose_cameras
from egopipe.data.sources.display import VIDEO_SUFFIXES
from egopipe.data.sources.episode import Source
from egopipe.data.sources.lerobot.columns import read_modality
from egopipe.data.sources.lerobot.metadata import Feature, read_info, read_listings
from egopipe.data.sources.lerobot.paths import Paths
from egopipe.data.sources.zarr_arrays import ZarrArray

_EGOVERSE_ARRAY = r"(.*/)?([^/]*_ee_pose|images\.[^/]*)/zarr\.json"
_REPLAY_METADATA = r"(.*/)?(zarr\.json|\.zarray|\.zgroup|meta/episode_ends/.*|data/timestamp/.*)"


class Remote(Protocol):
    root: Path
    names: list[str]

    def download(self, names: Iterable[str]) -> None: ...

    def stand_in(self, names: Iterable[str]) -> None:
        """Leave empty files, so that the reader knows of episodes and cameras that the settings name."""


def fetch_needed(remote: Remote, settings: ReadSettings, tables_only: bool) -> None:
    names = remote.names
    if "meta/info.json" in names:
        _fetch_lerobot(remote, settings, tables_only)
    elif signs := _matching(names, r"meta_data/info\.json|[^/]+/meta/info\.json"):
        remote.download(signs[:1])  # enough for the LeRobot reader to say what is wrong
    elif _matching(names, _EGOVERSE_ARRAY):
        _fetch_egoverse(remote, settings, tables_only)
    elif _matching(names, r"(.*/)?meta/episode_ends/.*"):
        _fetch_replay_folder(remote, settings, tables_only)
    elif archives := _matching(names, r".*\.zarr\.zip"):
        _fetch_replay_archive(remote, archives)
    elif files := _with_suffix(names, hdf5.SUFFIXES):
        _fetch_by_stem(remote, files, settings)
    elif videos := _with_suffix(names, VIDEO_SUFFIXES):  # also for the tables, whose frame rate they give
        stems = set(map(_stem, videos))
        tables = [name for name in _with_suffix(names, sidecar.SUFFIXES) if _stem(name) in stems]
        _fetch_by_stem(remote, videos + tables, settings)
    remote.root.mkdir(parents=True, exist_ok=True)


def _is_chosen(episode: str, settings: ReadSettings) -> bool:
    include, exclude = settings.episodes.include, settings.episodes.exclude
    return (include is None or episode in include) and episode not in exclude


def _fetch_lerobot(remote: Remote, settings: ReadSettings, tables_only: bool) -> None:
    remote.download(name for name in _matching(remote.names, r"meta/.*") if "stats" not in name)
    info = read_info(remote.root)
    paths = Paths(remote.root, info)
    pictures = [key for key, feature in info.features.items() if feature.dtype in ("video", "image")]
    aliases = {name: entry.original_key or name for name, entry in read_modality(remote.root).video.items()}
    if settings.cameras is None:
        cameras = [key for key in pictures if not _holds_depth(key, info.features[key])]
    else:
        requested = [aliases.get(name, name) for name in settings.cameras]
        cameras = list(choose_cameras(requested, pictures, remote.root).values())

    needed: set[Path] = set()
    unneeded: set[Path] = set()
    for listing in read_listings(remote.root, info, warn=lambda _: None):
        chosen = _is_chosen(str(listing.episode_index), settings)
        (needed if chosen else unneeded).add(paths.data(listing))
        for key in pictures:
            wanted = chosen and key in cameras and not tables_only
            (needed if wanted else unneeded).add(paths.video(listing, key))
    name_of = {remote.root / name: name for name in remote.names}
    # Where a template is wrong, the reader finds the files in other places.
    misplaced = {path.suffix for path in needed - name_of.keys()}
    unused_cameras = set(pictures) - set(() if tables_only else cameras)
    candidates = {path for path in name_of.keys() - unneeded if unused_cameras.isdisjoint(path.parts)}
    needed |= {path for path in candidates if path.suffix in misplaced}
    remote.download(name for path, name in name_of.items() if path in needed)


def _holds_depth(key: str, feature: Feature) -> bool:
    """Only where it is certain: a camera in doubt is fetched."""
    return feature.flag("is_depth_map", "video.is_depth_map") or (
        key.endswith("depth") and not re.search("rgb|colou?r", key.lower())
    )


def _fetch_egoverse(remote: Remote, settings: ReadSettings, tables_only: bool) -> None:
    arrays = _matching(remote.names, _EGOVERSE_ARRAY)
    groups = {PurePosixPath(name).parents[1] for name in arrays}
    ids = {group: (str(group) if group.parts else remote.root.name).removesuffix(".zarr") for group in groups}
    chosen = {group for group in groups if _is_chosen(ids[group], settings)}
    remote.stand_in(str(group / "zarr.json") for group in groups - chosen)
    small = _matching(remote.names, r"(.*/)?(zarr\.json|annotations/.*)")
    remote.download(name for name in small if not chosen.isdisjoint(PurePosixPath(name).parents))
    _fetch_chunks(remote, egoverse.read, settings, tables_only)


def _fetch_replay_folder(remote: Remote, settings: ReadSettings, tables_only: bool) -> None:
    remote.download(_matching(remote.names, _REPLAY_METADATA))
    videos = _matching(remote.names, r"(.*/)?videos/[0-9]+/[^/]+\.mp4")
    remote.stand_in(videos)
    _fetch_chunks(remote, replay.read, settings, tables_only)
    if not tables_only:
        remote.download(
            str(video)
            for video in map(PurePosixPath, videos)
            if _is_chosen(video.parent.name, settings)
            and (settings.cameras is None or f"camera_{video.stem}" in settings.cameras)
        )


def _fetch_replay_archive(remote: Remote, archives: list[str]) -> None:
    if len(archives) > 1:
        raise InputError(
            f"The dataset holds {len(archives)} replay buffers, such as {archives[0]} and {archives[1]}. "
            "Fetch one with `hf download`, and give its path as the source."
        )
    remote.download(archives)


def _fetch_chunks(
    remote: Remote, read: Callable[[Path, ReadSettings], Source], settings: ReadSettings, tables_only: bool
) -> None:
    """With a zarr source's metadata at hand, its reader can tell which chunks it will want."""
    files: list[Path] = []
    for episode in read(remote.root, settings).episodes:
        if isinstance(episode, ArrayEpisode) and episode.rows and _is_chosen(episode.id, settings):
            choice = episode.choice
            for key in (*choice.state, *choice.action, *(() if tables_only else choice.cameras.values())):
                if isinstance(array := episode.arrays.get(key), ZarrArray):
                    with suppress(InputError):  # the episode will report it
                        files += array.chunk_files(episode.rows)
    remote.download(file.relative_to(remote.root).as_posix() for file in files)


def _fetch_by_stem(remote: Remote, files: list[str], settings: ReadSettings) -> None:
    include = settings.episodes.include or ()
    # robomimic's ids go on after the file's: `lift/demo_0`.
    holders = {name.rpartition("/")[0] for name in include}
    chosen = {name for name in files if _is_chosen(_stem(name), settings) or _stem(name) in holders}
    remote.stand_in(set(files) - chosen)
    remote.download(sorted(chosen))


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, name)]


def _with_suffix(names: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes) and "/." not in f"/{name}"]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
