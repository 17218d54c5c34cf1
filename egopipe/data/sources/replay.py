"""The replay buffers of Diffusion Policy and UMI: zarr arrays in which all episodes are joined."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.base.hashes import FileDigests
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import timeline
from egopipe.data.sources.array_episode import ArrayEpisode, Arrays, Survey, is_color_camera
from egopipe.data.sources.arrays import read_numbers
from egopipe.data.sources.choosing import choose, refuse_color_order
from egopipe.data.sources.episode import Camera, Footage, Frame, Source
from egopipe.data.sources.video_file import VideoFile
from egopipe.data.sources.zarr_arrays import Archive, Folder, arrays_in

_ENDS = "meta/episode_ends"
_USUAL_FPS, _UMI_FPS = 10.0, 59.94
_UMI_PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_STATES = ("state", "robot_eef_pose", "agent_pos", "obs")
_TIMESTAMPS_SAMPLED = 1000


def detect(path: Path) -> bool:
    return bool(_find(path))


def read(path: Path, settings: ReadSettings) -> Source:
    refuse_color_order(settings, "a replay buffer", path)
    files = _open(path)
    arrays = arrays_in(files, "data")
    bounds = _episode_bounds(files)
    survey = Survey([arrays], files.path)
    umi_keys = survey.usual(f"robot{robot}_{part}" for robot in range(8) for part in _UMI_PARTS)

    in_arrays = [key for key, info in survey.arrays.items() if is_color_camera(info)]
    video_folder = files.path.absolute().parent / "videos"
    videos = _find_videos(video_folder) if files.path.name.startswith("replay_buffer.") else {}
    cameras = choose(settings.cameras, [*in_arrays, *(n for n in videos if n not in arrays)], "camera", path)
    choice = survey.choose(
        settings.model_copy(update={"cameras": [name for name in cameras if name in arrays]}),
        state=survey.usual(_STATES)[:1] or umi_keys,
        action=survey.usual(["action"]) or umi_keys,
        cameras=in_arrays,
    )
    stamped_fps = _stamped_fps(arrays)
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
                name: video_folder / str(number) / videos[name] for name in cameras if name not in arrays
            },
        )
        for number, (start, end) in enumerate(pairwise(bounds))
    ]

    source = choice.source(f"{'UMI' if umi_keys else 'Diffusion Policy'} replay buffer", episodes, [])
    source.left_out += [f"{name} (camera)" for name in videos if name not in cameras]
    if stamped_fps is None and settings.fps is None:
        source.notes.append(
            f"The buffer records no frame rate, so {fps:g} is assumed. Set `fps` if it is not that."
        )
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


def _find(path: Path) -> list[Path]:
    """The buffers at `path`, or at most two folders below it."""
    if path.is_file():
        return [path] if path.suffix.lower() == ".zip" else []
    if (path / _ENDS).is_dir() or (path / "data/.zgroup").is_file():
        return [path]
    folders = [ends.parents[1] for depth in ("*", "*/*") for ends in path.glob(f"{depth}/{_ENDS}")]
    archives = [file for depth in ("", "*/") for file in path.glob(f"{depth}*.zarr.zip")]
    # A buffer that was unpacked beside its archive is one buffer.
    packed = [file for file in archives if file.with_suffix("") not in folders]
    return sorted(each for each in folders + packed if "/." not in f"/{each.relative_to(path).as_posix()}")


def _open(path: Path) -> Folder | Archive:
    buffers = _find(path)
    if len(buffers) > 1:
        raise InputError(
            f"{path} holds {len(buffers)} replay buffers, such as {buffers[0]} and {buffers[1]}. "
            "Make each the source of a dataset of its own."
        )
    if buffers[0].is_dir():
        return Folder(buffers[0])
    archive = Archive(buffers[0], landmark=_ENDS)
    if len(archive.roots) != 1:
        raise InputError(
            f"{archive.path} holds {len(archive.roots)} replay buffers (folders with {_ENDS}), and a zip "
            "file is read only if it holds one. Unpack it, and give the folder as the source."
        )
    return archive


def _episode_bounds(files: Folder | Archive) -> list[int]:
    array = arrays_in(files, "meta").get("episode_ends")
    if array is None or array.info.dtype.kind not in "iu" or len(array.info.shape) != 1:
        raise InputError(f"{files.path} has no list of whole numbers at {_ENDS}. Copy the buffer again.")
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


def _stamped_fps(arrays: Arrays) -> float | None:
    stamps = arrays.get("timestamp")
    if stamps is None or stamps.info.dtype != np.float64 or stamps.info.width != 1:
        return None  # float32 cannot resolve the wall clock
    seconds = read_numbers(stamps, range(min(stamps.info.shape[0], _TIMESTAMPS_SAMPLED))).ravel()
    rate = timeline.frame_rate(seconds, None)
    return rate if 1 < rate <= 1000 else None  # or they are not seconds


def _find_videos(folder: Path) -> dict[str, str]:
    """The name of each camera's file in `videos/<episode>/`, which a real robot records beside its buffer."""
    stems = {file.stem for file in folder.glob("[0-9]*/[!.]*.mp4")}
    return {f"camera_{stem}": f"{stem}.mp4" for stem in sorted(stems, key=natural_key)}


@dataclass(frozen=True)
class _BufferEpisode(ArrayEpisode):
    videos: Mapping[str, Path] = field(default_factory=dict)

    def cameras(self) -> Mapping[str, Camera]:
        length = len(self.rows or ())
        filmed = {name: _VideoCamera(VideoFile(file), length, self.fps) for name, file in self.videos.items()}
        return {**super().cameras(), **filmed}


@dataclass(frozen=True)
class _VideoCamera:
    """A video that starts with the episode and may run faster than it."""

    video: VideoFile
    length: int
    fps: float

    def probe(self, digests: FileDigests) -> Footage:
        index = self.video.index
        frames, moments = self._pairs()
        skew = timeline.skew(index.times, frames, moments)
        return Footage(
            index.height, index.width, index.codec, index.lossless, self.video.digest(frames), skew
        )

    def frames(self) -> Iterator[Frame]:
        return self.video.decode(self._pairs()[0])

    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        times = self.video.index.times
        if not timeline.reaches(times, (self.length - 1) / self.fps):
            raise InputError(
                f"{self.video.path} has {len(times)} frames ({timeline.duration(times):.2f} s), too few "
                f"for the episode's {self.length} rows ({self.length / self.fps:.2f} s). "
                "Copy it again, or leave the episode out."
            )
        moments = np.arange(self.length) / self.fps
        return timeline.frames_at(times, moments), moments
