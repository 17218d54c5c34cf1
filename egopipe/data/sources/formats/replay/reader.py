"""Reads a replay buffer, and the videos that a real robot records beside it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.base.hashes import FileDigests
from egopipe.config.datasets import ReadSettings
from egopipe.config.findings import stopping
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Camera, Footage, Frame, Source, Table, VideoExcerpt
from egopipe.data.sources.formats.array_episode import ArrayEpisode, Arrays, Inventory, is_color_camera
from egopipe.data.sources.formats.choosing import choose, refuse_color_order
from egopipe.data.sources.formats.replay import ENDS, STATES, UMI_COLUMNS, chosen_videos, find, find_videos
from egopipe.data.sources.formats.replay import files as declared_files
from egopipe.data.sources.formats.vocabulary import PUSHT_ARRAYS
from egopipe.data.sources.io import timeline
from egopipe.data.sources.io.arrays import read_numbers
from egopipe.data.sources.io.video_file import VideoFile
from egopipe.data.sources.io.zarr_arrays import Archive, Folder, arrays_in
from egopipe.data.sources.listing import FileTree, episode_filter, zarr_metadata

_USUAL_FPS, _UMI_FPS = 10.0, 59.94
_TIMESTAMPS_SAMPLED = 1000


def download(tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]) -> None:
    """Downloads the chosen episodes. The metadata comes first, since it says which chunks hold them."""
    buffer, declared = _only_buffer(tree), list(declared_files(tree, settings))
    get(declared if buffer.endswith(".zip") else zarr_metadata(declared))
    get(name for name in declared if name.startswith((f"{buffer}{ENDS}/", f"{buffer}data/timestamp/")))
    is_chosen = episode_filter(settings)
    episodes = [each for each in read(tree, settings).episodes if is_chosen(each.id)]
    chunks = {file for each in episodes if isinstance(each, ArrayEpisode) for file in each.chosen_files()}
    get([*chosen_videos(tree, buffer, settings), *(name for name in declared if tree.file(name) in chunks)])


def read(tree: FileTree, settings: ReadSettings) -> Source:
    path, buffer = tree.path, _only_buffer(tree)
    refuse_color_order(settings, "a replay buffer", path)
    files = _open(tree.file(buffer))
    arrays = arrays_in(files, "data")
    bounds = _episode_bounds(files)
    inventory = Inventory([arrays], files.path)
    umi_keys = inventory.usual(UMI_COLUMNS)

    in_arrays = [key for key, info in inventory.arrays.items() if is_color_camera(info)]
    video_folder, found = find_videos(tree, buffer)
    videos = {
        f"camera_{stem}": f"{stem}.mp4" for stem in sorted({stem for _, stem in found}, key=natural_key)
    }
    cameras = choose(settings.cameras, [*in_arrays, *(n for n in videos if n not in arrays)], "camera", path)
    choice = inventory.choose(
        settings.model_copy(update={"cameras": [name for name in cameras if name in arrays]}),
        state=inventory.usual(STATES)[:1] or umi_keys,
        action=inventory.usual(["action"]) or umi_keys,
        cameras=in_arrays,
    )
    stamps = _timestamps(arrays)
    stamped_fps = _rate_of(stamps[:_TIMESTAMPS_SAMPLED])
    fps = settings.fps or stamped_fps or (_UMI_FPS if umi_keys else _USUAL_FPS)
    episodes = [
        _BufferEpisode(
            str(number),
            files.path,
            arrays,
            choice,
            fps,
            range(start, end),
            videos={
                name: tree.file(f"{video_folder}{number}/{videos[name]}")
                for name in cameras
                if name not in arrays
            },
            stamps=stamps[start:end] if end <= len(stamps) else None,
            in_seconds=stamped_fps is not None,
            fps_is_set=settings.fps is not None,
        )
        for number, (start, end) in enumerate(pairwise(bounds))
    ]

    source = choice.source(f"{'UMI' if umi_keys else 'Diffusion Policy'} replay buffer", episodes, [])
    source.left_out += [f"{name} (camera)" for name in videos if name not in cameras]
    if not (stamped_fps or settings.fps or settings.true_fps):
        is_fixed = bool(umi_keys) or arrays.keys() >= PUSHT_ARRAYS
        source.notes.append(timeline.assumed_rate(fps, is_fixed))
    if settings.action is None and umi_keys and "action" not in arrays:
        source.notes.append("UMI records no action, so each frame's pose and gripper width serve as one.")
    used = (*choice.state, *choice.action, *choice.cameras.values())
    source.warnings += [
        f"{arrays[key].info} has {arrays[key].info.shape[0]} rows, and those after the last episode's end at "
        f"{bounds[-1]} are not used."
        for key in dict.fromkeys(used)
        if arrays[key].info.shape[0] > bounds[-1]
    ]
    return source


def _only_buffer(tree: FileTree) -> str:
    first, *others = find(tree)
    if others:
        raise InputError(
            f"{tree.path} holds {1 + len(others)} replay buffers, such as {tree.file(first)} and "
            f"{tree.file(others[0])}. Make each the source of a dataset of its own. From the hub, fetch it "
            "with `hf download` first."
        )
    return first


def _open(path: Path) -> Folder | Archive:
    if path.is_dir():
        return Folder(path)
    archive = Archive(path, landmark=ENDS)
    if len(archive.roots) != 1:
        raise InputError(
            f"{archive.path} holds {len(archive.roots)} replay buffers (folders with {ENDS}), and a zip "
            "file is read only if it holds one. Unpack it, and give the folder as the source."
        )
    return archive


def _episode_bounds(files: Folder | Archive) -> list[int]:
    """Returns the row at which each episode starts, followed by the end of the last."""
    array = arrays_in(files, "meta").get("episode_ends")
    if array is None or array.info.dtype.kind not in "iu" or len(array.info.shape) != 1:
        raise InputError(f"{files.path} has no list of whole numbers at {ENDS}. Copy the buffer again.")
    limits.check_episodes(array.info.shape[0], array.info)
    bounds = [0, *read_numbers(array, range(array.info.shape[0])).tolist()]
    if not bounds[-1]:
        raise InputError(f"{array.info} lists no frames. Copy the buffer again, or record into it.")
    for number, (start, end) in enumerate(pairwise(bounds)):
        if end < start:
            raise InputError(
                f"{array.info} has episode {number} end at row {end}, before its start at {start}. "
                "It must hold the running total of the lengths."
            )
    return bounds


def _timestamps(arrays: Arrays) -> np.ndarray:
    stamps = arrays.get("timestamp")
    if stamps is None or not stamps.info.is_numeric or stamps.info.width != 1:
        return np.empty(0)
    return read_numbers(stamps, range(min(stamps.info.shape[0], limits.MAX_ROWS))).ravel()


def _rate_of(stamps: np.ndarray) -> float | None:
    """Returns the rate if the timestamps are float64 seconds, else None.

    Wall-clock times need more precision than float32 has.
    """
    rate = timeline.frame_rate(stamps[np.isfinite(stamps)], None) if stamps.dtype == np.float64 else 0
    return rate if 1 < rate <= 1000 else None


@dataclass(frozen=True)
class _BufferEpisode(ArrayEpisode):
    videos: Mapping[str, Path] = field(default_factory=dict)
    stamps: np.ndarray | None = None
    in_seconds: bool = False  # other timestamps still show the rows' order and gaps
    fps_is_set: bool = False

    def table(self) -> Table:
        table = super().table()
        fps, _, warnings = self._timing()
        return replace(table, fps=fps, warnings=(*table.warnings, *warnings))

    def cameras(self) -> Mapping[str, Camera]:
        if not self.videos:
            return super().cameras()
        fps, moments, _ = self._timing()
        from_videos = {
            name: _VideoCamera(VideoFile(file), moments, fps) for name, file in self.videos.items()
        }
        return {**super().cameras(), **from_videos}

    def _timing(self) -> tuple[float, np.ndarray, list[str]]:
        """Returns the episode's rate, each row's seconds after the first, and warnings."""
        fps, stamps, rows = self.fps, self.stamps, np.arange(len(self._rows()))
        if stamps is None:
            return fps, rows / fps, []
        if (row := timeline.first_step_back(stamps)) is not None:
            fault = f"'timestamp' does not rise at row {row + 1} of the episode"
            if self.videos:
                raise InputError(
                    f"{self.file}: {fault} {self.id}, so its rows cannot be paired with the videos. "
                    "Leave the episode out."
                )
            return (
                fps,
                rows / fps,
                [stopping("uneven_rows", f"The array {fault}. Check that the rows are in order.")],
            )
        gaps = timeline.gap_warnings(stamps)
        if not self.in_seconds:
            if self.videos and (gap := timeline.unevenness(stamps)):
                consequence = (
                    "They are not float64 seconds, so the rows from there on get the wrong video frames."
                )
                gaps = [stopping("out_of_sync", f"{gap} {consequence}")]
            return fps, rows / fps, gaps
        own = timeline.measured_rate(stamps)
        if own and not timeline.same_rate(own, fps):
            if self.fps_is_set:
                raise timeline.relabelling(fps, own, f"episode {self.id} of {self.file}")
            fps = own
        moments = stamps - stamps[0]
        is_steady = np.abs(moments * fps - rows).max() < 0.5
        return fps, rows / fps if is_steady else moments, gaps


@dataclass(frozen=True)
class _VideoCamera:
    """A camera in a video that starts with the episode and may have a higher frame rate."""

    video: VideoFile
    moments: np.ndarray  # of the rows, in seconds
    fps: float

    def probe(self, digests: FileDigests) -> Footage:
        index, frames = self.video.index, self._frame_numbers()
        skew = timeline.skew(index.times, frames, self.moments)
        return Footage(
            index.height, index.width, index.codec, index.lossless, self.video.digest(frames), skew
        )

    def frames(self) -> Iterator[Frame]:
        return self.video.decode(self._frame_numbers())

    def video_excerpt(self) -> VideoExcerpt:
        return VideoExcerpt(self.video, self._frame_numbers())

    def files(self) -> list[Path]:
        return [self.video.path]

    def _frame_numbers(self) -> np.ndarray:
        times = self.video.index.times
        if not timeline.reaches(times, self.moments[-1]):
            raise InputError(
                f"{self.video.path} has {len(times)} frames ({timeline.duration(times):.2f} s), too few "
                f"for the episode's {len(self.moments)} rows ({self.moments[-1] + 1 / self.fps:.2f} s). "
                "Copy it again, or leave the episode out."
            )
        return timeline.frames_at(times, self.moments)
