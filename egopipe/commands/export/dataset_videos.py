"""The videos of an exported dataset: copied where the recordings hold them as they are, else encoded."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TypeAlias

import av
import numpy as np

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.threads import in_parallel
from egopipe.commands.export.packing import Clip, Packets, pack
from egopipe.data.lerobot_files.layout import CAMERA
from egopipe.data.lerobot_files.stats import Pixels
from egopipe.data.lerobot_files.videos import COMPACT, LOSSLESS, Encoding, Video
from egopipe.data.lerobot_files.writer import DatasetWriter
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Frame, video_excerpt
from egopipe.data.sources.io.video_file import decoder_threads
from egopipe.stages.convert.encoding import FULL_CHROMA_UP_TO, RAW_UP_TO, to_rgb
from egopipe.stages.convert.survey import Fault, Surveyed

Size: TypeAlias = tuple[int, int]

# About the quality and the size of LeRobot's own AV1, at a sixth of its cost.
STANDARD = Encoding("libx264", "yuv420p", {"crf": "20", "g": "10", "preset": "ultrafast"})
# By their numbers in ITU-T H.273. A video without tags, as the export's, is decoded as limited-range BT.601.
_BT601_MATRICES, _FULL_RANGE = (2, 5, 6), 2


@dataclass(frozen=True)
class WrittenVideos:
    by_episode: Mapping[str, Mapping[str, Video]]  # by LeRobot's key. Faulty episodes are absent.
    notes: Sequence[str]


@dataclass(frozen=True)
class _Job:
    """One camera of one episode."""

    surveyed: Surveyed
    camera: str
    size: Size

    @property
    def is_absent(self) -> bool:
        return self.camera not in self.surveyed.footage


def write_videos(
    writer: DatasetWriter,
    valid: Sequence[Surveyed],
    sizes: Mapping[str, Size],
    fps: float,
    threads: int,
    on_faults: Callable[[Sequence[Fault]], None],
) -> WrittenVideos:
    """Write each camera's episodes into a few files.

    `on_faults` gets the faults found in decoding. If it returns, those episodes are left out.
    """
    jobs = [_Job(each, camera, size) for each in valid for camera, size in sizes.items()]
    results = _make_clips(writer, jobs, threads)
    faults = [result for result in results if isinstance(result, Fault)]
    on_faults(faults)
    faulty = {fault.episode for fault in faults}
    by_episode: dict[str, dict[str, Video]] = {e.episode.id: {} for e in valid if e.episode.id not in faulty}
    notes = []
    for camera in sizes:
        own = [
            (job, clip)
            for job, clip in zip(jobs, results, strict=True)
            if job.camera == camera and job.surveyed.episode.id not in faulty and isinstance(clip, Clip)
        ]
        for (job, _), video in zip(own, pack([clip for _, clip in own], fps, writer.new_file), strict=True):
            by_episode[job.surveyed.episode.id][CAMERA + camera] = video
        notes.append(_note(camera, own))
    return WrittenVideos(by_episode, notes)


def _note(camera: str, clips: Sequence[tuple[_Job, Clip]]) -> str:
    """Say what became of a camera's frames."""

    def fate(job: _Job, clip: Clip) -> str:
        if job.is_absent:
            return "black for lack of frames"
        if not clip.is_scratch:
            return "copied"
        return "encoded without loss" if clip.packets.is_lossless else "encoded"

    (height, width), counts = clips[0][0].size, Counter(fate(job, clip) for job, clip in clips)
    fates = " and ".join(f"{text} in {count:,}" for text, count in counts.items()) + " of the episodes"
    return f"Camera {camera}, {height}x{width}, is {fates if len(counts) > 1 else next(iter(counts))}."


def _make_clips(writer: DatasetWriter, jobs: Sequence[_Job], threads: int) -> list[Clip | Fault]:
    stop, threads_each = threading.Event(), -(-threads // max(1, len(jobs)))
    with console.progress("Exporting", sum(job.surveyed.length for job in jobs), "frames") as advance:

        def counted(job: _Job) -> Iterator[Frame]:
            for frame in _frames(job):
                if stop.is_set():
                    raise InterruptedError
                advance()
                yield frame

        def make(job: _Job) -> Clip | Fault:
            decoder_threads.set(threads_each)
            try:
                return _copied(job, counted(job)) or _encoded(job, counted(job), writer, threads_each)
            except InputError as error:
                return Fault(job.surveyed.episode.id, str(error))

        return in_parallel(make, jobs, threads, stop)


def _frames(job: _Job) -> Iterator[Frame]:
    """Yield a frame of the camera's size for each row. LeRobot needs one for an absent camera too."""
    episode = job.surveyed.episode
    if job.is_absent:
        yield from repeat(np.zeros((*job.size, 3), np.uint8), job.surveyed.length)
        return
    with limits.reading(episode.file):
        yield from episode.cameras()[job.camera].frames()


def _copied(job: _Job, frames: Iterator[Frame]) -> Clip | None:
    """Return the source's own packets if they can be copied.

    They are still decoded, so that damage shows now and not during someone's training.
    """
    episode = job.surveyed.episode
    with limits.reading(episode.file):
        excerpt = None if job.is_absent else video_excerpt(episode.cameras()[job.camera])
    if excerpt is None or (packets := Packets.of_excerpt(excerpt)) is None:
        return None
    pixels, pix_fmt = Pixels(), ""
    for frame in frames:
        if not isinstance(frame, av.VideoFrame) or (frame.height, frame.width) != job.size:
            return None
        pixels.see(frame)
        pix_fmt = frame.format.name
    video = Video(excerpt.file.path, *job.size, excerpt.file.index.codec, pix_fmt, pixels.stats())
    return Clip(packets, video, is_scratch=False)


def _encoded(job: _Job, frames: Iterator[Frame], writer: DatasetWriter, threads: int) -> Clip:
    encoding = _encoding_for(job)
    options = {**encoding.options, "bf": "0", "threads": str(threads)}  # so packets are in the frames' order
    encoder = writer.encoder(*job.size, replace(encoding, options=options))
    for number, frame in enumerate(frames):
        where = f"Frame {number} of camera {job.camera} in {job.surveyed.episode.file}"
        encoder.add(_as_input(frame, job.size, encoding, where))
    video, positions = encoder.close(), np.arange(job.surveyed.length)
    packets = Packets(video.path, 0, positions, repr(encoding), is_lossless=encoding is LOSSLESS)
    return Clip(packets, video, is_scratch=True)


def _as_input(frame: Frame, size: Size, encoding: Encoding, where: str) -> np.ndarray | av.VideoFrame:
    """Return a frame as RGB, unless it already has the encoder's colours. Each conversion costs a level."""
    if (
        isinstance(frame, av.VideoFrame)
        and (frame.height, frame.width, frame.format.name) == (*size, encoding.pix_fmt)
        and frame.colorspace in _BT601_MATRICES
        and frame.color_range != _FULL_RANGE
    ):
        return frame
    return to_rgb(frame, *size, where)


def _encoding_for(job: _Job) -> Encoding:
    """Choose as the store does: small frames keep their colours, and small exact ones stay exact."""
    exact = [each.lossless for name, each in job.surveyed.footage.items() if name == job.camera]
    return LOSSLESS if max(job.size) <= RAW_UP_TO and all(exact) else lossy_encoding(job.size)


def lossy_encoding(size: Size) -> Encoding:
    is_odd = any(side % 2 for side in size)  # which 4:2:0 cannot hold
    return COMPACT if is_odd or max(size) <= FULL_CHROMA_UP_TO else STANDARD
