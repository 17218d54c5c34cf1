"""A loader of labelled clips, from video files or from a store."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from egopipe.base.console import warn
from egopipe.base.devices import usable_device
from egopipe.base.errors import InputError, suggest
from egopipe.data.loaders.ahead import BatchJob, run_ahead, thread_count
from egopipe.data.loaders.buffers import BufferPool
from egopipe.data.loaders.catalog import StoreOrPath, as_store
from egopipe.data.loaders.clip_crops import DRAWS_PER_CLIP, Cropper
from egopipe.data.loaders.clip_sources import ClipSource, LabelledVideo, StoredClips, is_store
from egopipe.data.loaders.order import Runs, shuffled, stream_key, uniform
from egopipe.data.loaders.prefetch import DevicePrefetcher
from egopipe.data.loaders.schedule import Schedule, ScheduledLoader, whole_number
from egopipe.data.store import Store

_SHORT_VIDEOS_NAMED = 5


class ClipLoader(ScheduledLoader):
    """Yield dicts with "clips", normalized float32 (B, clip_len, 3, H, W), and "label".

    A batch also has "video" (ids), "start" (first frames), "flip" and "crop" (top, left, height and width in
    the scaled frame). Every clip that fits in a video is equally likely, and an epoch has as many clips as
    the videos hold end to end. The attribute `classes` lists the labels' names, and `short_videos` the videos
    that are too short for a clip.

    Args:
        source: A folder laid out as `root/class/*.mp4`, or the store that `convert` made of one. Video files
            are each read once at the start, since headers can be wrong about frame counts. A store starts at
            once, and gives the same clips but for JPEG's loss if its `images.size` equals `decode_size`.
        batch_size: The clips in a batch, over all ranks together.
        clip_len: The frames in a clip.
        image_size: The output's side, or its height and width.
        seed: Decides the order and the crops.
        threads: The number of decoding threads. The default is one for each core, up to 16.
        frame_step: The distance between a clip's frames.
        augment: Whether to crop and flip at random. Otherwise the centre is cropped.
        scale: The range of a random crop's area, as a fraction of the frame's.
        ratio: The range of its aspect ratio, relative to the output's.
        mean: Subtracted from each channel, after scaling to [0, 1].
        std: Divides each channel.
        decode_size: The longer side to which video files are downscaled before cropping. The default is twice
            the output's.
        classes: The class names in the order of their labels. The default is sorted.
        device: Where the batches go.
        start_step: The first batch, for resuming.
        steps: The batch at which a loop ends. Without it, each loop is one epoch.
        rank: This process's rank.
        world_size: The number of ranks.
    """

    def __init__(
        self,
        source: StoreOrPath,
        batch_size: int = 8,
        clip_len: int = 8,
        image_size: int | tuple[int, int] = 112,
        seed: int = 0,
        threads: int | None = None,
        *,
        frame_step: int = 1,
        augment: bool = True,
        scale: tuple[float, float] = (0.25, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        mean: tuple[float, float, float] = (0.485, 0.456, 0.406),
        std: tuple[float, float, float] = (0.229, 0.224, 0.225),
        decode_size: int | None = None,
        classes: Sequence[str] | None = None,
        device: str | int | torch.device = "cpu",
        start_step: int = 0,
        steps: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        sides = image_size if isinstance(image_size, Sequence) else (image_size, image_size)
        height, width = (whole_number("image_size", side, 1) for side in sides)
        self._cropper = Cropper((height, width), augment, scale, ratio, mean, std)
        self._offsets = np.arange(whole_number("clip_len", clip_len, 1)) * whole_number(
            "frame_step", frame_step, 1
        )
        self._threads, self._device = thread_count(threads), usable_device(device)
        self._crop_key = stream_key(seed, "crops")
        self._buffers = BufferPool()

        longest_side = 2 * max(height, width) if decode_size is None else decode_size
        self._source = _open_source(source, whole_number("decode_size", longest_side, 1), self._threads)
        videos, span = self._source.videos, int(self._offsets[-1]) + 1
        self.classes, self._labels = _number_labels(videos, classes)
        self.short_videos = _report_short(videos, span)
        clips = Runs([max(0, video.length - span + 1) for video in videos])
        draw = partial(_draw_clips, clips=clips, key=stream_key(seed, "order"))
        epoch_size = sum(video.length // span for video in videos)
        self._schedule = Schedule(draw, epoch_size, batch_size, start_step, steps, rank, world_size)

    def __iter__(self) -> Generator[dict[str, Any], None, None]:
        batches = run_ahead(self._plan, self._schedule.next_loop(), self._threads)
        with closing(self._source), closing(DevicePrefetcher(batches, self._device)) as on_device:
            for batch in on_device:
                if "frames" in batch:
                    batch["clips"] = self._cropper.apply_batched(
                        batch.pop("frames"), batch["crop"], batch["flip"]
                    )
                yield batch

    def _plan(self, step: int) -> BatchJob:
        videos, starts = self._schedule.samples(step).T
        count = len(videos)
        draw_numbers = self._schedule.positions(step)[:, None] * DRAWS_PER_CLIP + np.arange(DRAWS_PER_CLIP)
        draws = uniform(draw_numbers, self._crop_key).tolist()
        batch: dict[str, Any] = {
            "label": self._labels[videos],
            "video": [self._source.videos[video].id for video in videos],
            "start": starts.copy(),
            "crop": np.empty((count, 4), np.int64),
            "flip": np.empty(count, bool),
        }

        def read(clip: int) -> np.ndarray:
            frames = self._source.read(videos[clip], starts[clip] + self._offsets)
            height, width = frames.shape[1:3]
            batch["crop"][clip], batch["flip"][clip] = self._cropper.choose(height, width, draws[clip])
            return frames

        if self._device.type == "cpu":
            return self._host_job(batch, read)
        return self._device_job(batch, read)

    def _host_job(self, batch: dict[str, Any], read: Callable[[int], np.ndarray]) -> BatchJob:
        """Return a job that crops each clip as it is decoded, which on a CPU is several times cheaper."""
        count = len(batch["label"])
        batch["clips"] = self._buffers.empty((count, len(self._offsets), 3, *self._cropper.size), np.float32)

        def fill(clip: int) -> None:
            frames = read(clip)
            self._cropper.apply_on_host(
                frames, batch["crop"][clip], batch["flip"][clip], batch["clips"][clip]
            )

        return BatchJob([partial(fill, clip) for clip in range(count)], lambda: batch)

    def _device_job(self, batch: dict[str, Any], read: Callable[[int], np.ndarray]) -> BatchJob:
        """Return a job that only decodes and stacks the clips. The device crops them."""
        decoded: dict[int, np.ndarray] = {}

        def decode(clip: int) -> None:
            decoded[clip] = read(clip)

        def stack() -> dict[str, Any]:
            # The padding around a smaller clip is never inside its crop, so it needs no clearing.
            largest = np.max([frames.shape for frames in decoded.values()], axis=0)
            stacked = self._buffers.empty((len(decoded), *largest))
            for clip, frames in decoded.items():
                stacked[clip, :, : frames.shape[1], : frames.shape[2]] = frames
            return batch | {"frames": stacked}

        return BatchJob([partial(decode, clip) for clip in range(len(batch["label"]))], stack)


def _open_source(source: StoreOrPath, decode_size: int, threads: int) -> ClipSource:
    if isinstance(source, Store) or is_store(Path(source)):
        return StoredClips(as_store(source))
    from egopipe.data.loaders.clip_videos import VideoClips  # imports PyAV, which a store does not need

    return VideoClips(Path(source), decode_size, threads)


def _draw_clips(positions: np.ndarray, clips: Runs, key: np.uint64) -> np.ndarray:
    """Return the video and the first frame at each position of the stream, as (n, 2)."""
    return np.stack(clips.locate(shuffled(positions, clips.total, key)), axis=1)


def _number_labels(
    videos: Sequence[LabelledVideo], classes: Sequence[str] | None
) -> tuple[list[str], np.ndarray]:
    """Return the class names, and each video's label as an index into them."""
    names = sorted({video.label for video in videos}) if classes is None else list(classes)
    number_of = {name: number for number, name in enumerate(names)}
    for video in videos:
        if video.label not in number_of:
            raise InputError(
                f"`classes` lacks {video.label!r}, the class of {video.id}. {suggest(video.label, names)}"
            )
    return names, np.array([number_of[video.label] for video in videos], np.int64)


def _report_short(videos: Sequence[LabelledVideo], span: int) -> list[str]:
    """Warn of the videos that are shorter than a clip, and return their ids. Raise if all are."""
    short = [video for video in videos if video.length < span]
    if len(short) == len(videos):
        longest = max(videos, key=lambda video: video.length)
        raise InputError(
            f"A clip spans {span} frames, and the longest video, {longest.id}, has {longest.length}. "
            "Lower clip_len or frame_step."
        )
    if short:
        named = ", ".join(f"{video.id} ({video.length})" for video in short[:_SHORT_VIDEOS_NAMED])
        more = ", and more in the loader's short_videos" if len(short) > _SHORT_VIDEOS_NAMED else ""
        warn(f"Left out {len(short)} of {len(videos)} videos with fewer than {span} frames: {named}{more}.")
    return [video.id for video in short]
