"""Proposes a crop for each camera of a source or a store, and keeps a whole frame to show a crop on."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import simplejpeg

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.threads import in_parallel
from egopipe.config.datasets import DatasetConfig, Edges
from egopipe.data.checks.motion import SIDE, ChangedPixels, fixed_cameras, rows_to_see
from egopipe.data.sources import limits
from egopipe.data.sources.episode import frames_at
from egopipe.data.sources.opening import checked_table
from egopipe.data.store import Store
from egopipe.images import resize, stored_size
from egopipe.stages.convert.encoding import to_rgb
from egopipe.stages.convert.survey import Surveyed

QUICK_FRAMES = 5000  # a proposal looks at every frame, so beyond this many rows only `init` makes one
_SHOWN_SIDE, _DECODED_AT_ONCE = 320, 16

# Takes an episode's number, a camera, and rows or None for all. Yields their frames, at most `SIDE` long.
_Reader = Callable[[int, str, Sequence[int] | None], Iterable[np.ndarray]]


def propose_for_source(
    episodes: Sequence[Surveyed], settings: DatasetConfig, threads: int
) -> dict[str, Edges]:
    """Returns a crop for each fixed camera that would gain by one."""
    cropped = {name for each in episodes for name, found in each.footage.items() if found.crop}
    whole = dict.fromkeys(name for each in episodes for name in each.footage if name not in cropped)
    cameras = fixed_cameras(whole, settings)
    states = ((each.length, checked_table(each.episode).state) for each in episodes)

    def read(number: int, camera: str, rows: Sequence[int] | None) -> Iterator[np.ndarray]:
        return source_frames(episodes[number], camera, rows, SIDE)

    episodes_of = {name: [n for n, each in enumerate(episodes) if name in each.footage] for name in cameras}
    try:
        return _propose(episodes_of, states, read, threads)
    except InputError as error:
        console.warn(f"No crop is proposed, since a frame cannot be read: {error}")
        return {}


def _propose_for_store(store: Store, settings: DatasetConfig, threads: int) -> dict[str, Edges]:
    episodes = store.episodes
    whole = [name for name in store.cameras if name not in store.manifest.about.get("crops", {})]

    def read(number: int, camera: str, rows: Sequence[int] | None) -> Iterator[np.ndarray]:
        wanted = rows or range(len(episodes[number]))
        for start in range(0, len(wanted), _DECODED_AT_ONCE):
            for frame in episodes[number].frames(camera, wanted[start : start + _DECODED_AT_ONCE]):
                yield _shrunk(frame, SIDE)

    episodes_of = {
        name: [n for n, each in enumerate(episodes) if name in each.cameras]
        for name in fixed_cameras(whole, settings)
    }
    return _propose(episodes_of, ((len(each), each.state) for each in episodes), read, threads)


def _propose(
    episodes_of: Mapping[str, Sequence[int]],
    states: Iterable[tuple[int, np.ndarray | None]],
    read: _Reader,
    threads: int,
) -> dict[str, Edges]:
    """Watches each camera in the episodes that `episodes_of` lists for it.

    A few frames rule most cameras out. The others are watched in full, since a brief event must not be cut.
    """
    # One episode cannot show where else things may lie.
    episodes_of = {camera: numbers for camera, numbers in episodes_of.items() if len(numbers) > 1}
    if not episodes_of:
        return {}
    rows = rows_to_see(states)
    motions = {
        camera: ChangedPixels(*read(numbers[0], camera, [0])) for camera, numbers in episodes_of.items()
    }
    tasks = [(camera, number) for camera, numbers in episodes_of.items() for number in numbers]
    with console.progress("Looking for a crop", 2 * len(tasks), "passes") as advance:

        def watch(task: tuple[str, int], in_full: bool) -> None:
            camera, number = task
            if not motions[camera].fills_the_frame:
                motions[camera].see_all(read(number, camera, None if in_full else rows[number]))
            advance()

        for in_full in False, True:
            in_parallel(partial(watch, in_full=in_full), tasks, threads)
    return {camera: edges for camera, motion in motions.items() if (edges := motion.crop())}


def source_frames(each: Surveyed, camera: str, rows: Sequence[int] | None, side: int) -> Iterator[np.ndarray]:
    """Yields a camera's whole frames in some rows, or in all, at most `side` long."""
    episode, footage = each.episode, each.footage[camera]
    size = stored_size(footage.height, footage.width, side)
    with limits.reading(episode.file):
        source = episode.cameras()[camera]
        frames = frames_at(source, rows) if rows else source.frames()
        for row, frame in zip(rows or range(each.length), frames, strict=False):
            yield to_rgb(frame, *size, f"Frame {row} of camera {camera} in {episode.file}")


def whole_frames(episodes: Sequence[Surveyed], cameras: Iterable[str]) -> dict[str, str]:
    """Returns each camera's first frame, as a small JPEG in base64. A cropped store has no whole ones."""
    shown = {}
    for camera in cameras:
        whole = (each for each in episodes if camera in each.footage and not each.footage[camera].crop)
        if first := next(whole, None):
            shown[camera] = whole_frame(first, camera, 0)
    return shown


def whole_frame(episode: Surveyed, camera: str, row: int) -> str:
    """Returns one frame before its crop, as a small JPEG in base64."""
    return _as_text(*source_frames(episode, camera, [row], _SHOWN_SIDE))


def _shrunk(frame: np.ndarray, side: int) -> np.ndarray:
    return resize(frame, *stored_size(frame.shape[0], frame.shape[1], side))


def _as_text(frame: np.ndarray) -> str:
    return base64.b64encode(simplejpeg.encode_jpeg(np.ascontiguousarray(frame), 85)).decode()


@dataclass(frozen=True)
class ShownCrop:
    """A crop on a whole frame, for the dataset's page."""

    camera: str
    edges: Edges
    frame: str  # a JPEG in base64
    is_stored: bool  # or else proposed


def shown_crops(store: Store, settings: DatasetConfig, threads: int) -> list[ShownCrop]:
    """Returns the crops that a store has, and those that its other cameras could have."""
    about = store.manifest.about
    shown = [
        ShownCrop(camera, about["crops"][camera]["edges"], frame, is_stored=True)
        for camera, frame in about.get("whole_frames", {}).items()
    ]
    if sum(map(len, store.episodes)) <= QUICK_FRAMES:
        for camera, edges in _propose_for_store(store, settings, threads).items():
            (frame,) = next(each for each in store.episodes if camera in each.cameras).frames(camera, [0])
            shown.append(ShownCrop(camera, edges, _as_text(_shrunk(frame, _SHOWN_SIDE)), is_stored=False))
    return shown
