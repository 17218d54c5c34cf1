"""Writes episodes into the store in parallel. Each is committed as soon as its last camera is done."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.hashes import fingerprint
from egopipe.base.threads import in_parallel, streamed
from egopipe.config.datasets import ImageSettings
from egopipe.data.checks.motion import SIDE, ChangesOutside
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Frame
from egopipe.data.sources.io.images import refuse_rare_leftovers, with_leftovers
from egopipe.data.sources.io.video_file import decoder_threads
from egopipe.data.sources.opening import checked_table
from egopipe.data.store.manifest import FULL_SIZE_KEY, CameraRecord, EpisodeRecord, FileRecord
from egopipe.data.store.writing import EpisodeWriter, episode_path
from egopipe.stages.convert.cropped_out import moved_outside, proposed_crop
from egopipe.stages.convert.encoding import Encoded, Target, choose_target, encode, encode_with_whole
from egopipe.stages.convert.health import CameraWatch
from egopipe.stages.convert.recipe import VERSION
from egopipe.stages.convert.survey import Fault, Surveyed, marks_digest, table_digest

# The key, among a camera's findings, of the hash of what its shard was made from.
IMAGES_KEY = "pictures"
_PSNR_EVERY = 50  # frames


@dataclass(frozen=True)
class StoredImages:
    """A camera's shard that some store already holds, and that can be reused."""

    shard: Path
    camera: CameraRecord
    written: FileRecord
    findings: Mapping[str, Any]


@dataclass(frozen=True)
class PlannedEpisode:
    """An episode to be stored, with the format of each of its cameras."""

    surveyed: Surveyed
    settings: ImageSettings
    generation: int = 0  # raised by --force
    stored: Mapping[str, StoredImages] = field(default_factory=dict)  # the cameras that need no decoding
    checked_crops: Collection[str] = ()  # the cameras that are watched outside their crop

    @property
    def id(self) -> str:
        return self.surveyed.episode.id

    @cached_property
    def targets(self) -> Mapping[str, Target]:
        footage = self.surveyed.footage
        return {name: choose_target(found, self.settings, name) for name, found in footage.items()}

    @cached_property
    def path(self) -> str:
        """The episode's path in the store.

        It hashes this episode alone, so changes to others leave it valid.
        """
        footage = self.surveyed.footage
        cameras = {name: [footage[name].digest, target.for_recipe()] for name, target in self.targets.items()}
        content = [VERSION, self.id, self.surveyed.table_digest, cameras]
        content += [self.surveyed.marks_digest] if self.surveyed.marks_digest else []
        return episode_path(self.id, fingerprint([*content, self.generation] if self.generation else content))

    @property
    def to_decode(self) -> dict[str, Target]:
        return {name: target for name, target in self.targets.items() if name not in self.stored}

    def images_digest(self, camera: str) -> str:
        """Returns a hash of all that decides a camera's shard.

        Its name and the table's values do not count.
        """
        source, target = self.surveyed.footage[camera].digest, self.targets[camera].for_recipe()
        return fingerprint([VERSION, source, self.surveyed.length, target, self.generation])

    def encoded(self, camera: str, threads: int = 1) -> Iterator[Encoded]:
        """Yields a camera's encoded frames in order."""
        episode, target = self.surveyed.episode, self.targets[camera]
        leftovers: set[str] = set()

        def encode_one(numbered: tuple[int, Frame]) -> Encoded:
            with_leftovers.set(leftovers)
            number, frame = numbered
            where = f"Frame {number} of camera {camera} in {episode.file}"
            measure = number % _PSNR_EVERY == 0
            if camera in self.checked_crops:
                return encode_with_whole(frame, target, where, measure, SIDE)
            return encode(frame, target, where, measure)

        decoder_threads.set(threads)
        with_leftovers.set(leftovers)  # a reader decodes the JPEGs whose colours it swaps
        with limits.reading(episode.file):
            yield from streamed(encode_one, enumerate(episode.cameras()[camera].frames()), threads)
        refuse_rare_leftovers(leftovers, self.surveyed.length)


class _Stopped(Exception):
    """Another thread failed, or the user interrupted."""


class _EpisodeInProgress:
    """An episode whose cameras are being written, each on its own thread."""

    def __init__(
        self, folder: Path, job: PlannedEpisode, stop: threading.Event, advance: console.Advance
    ) -> None:
        self.job, self._stop, self._advance = job, stop, advance
        self.writer = EpisodeWriter(folder, job.path, job.surveyed.length)
        self.record: EpisodeRecord | None = None
        self.faults: list[Fault] = []
        self._findings: dict[str, Any] = {}
        self.cameras: list[str | None] = [*job.targets] or [None]
        self._waiting = len(self.cameras)
        self._lock = threading.Lock()

    def write(self, camera: str | None, threads: int) -> None:
        """Writes one camera, and commits the episode after its last. An episode without any passes None."""
        try:
            if camera is not None and (stored := self.job.stored.get(camera)):
                self.writer.link_camera(camera, stored.shard, stored.camera, stored.written)
                self._findings[camera] = {**stored.findings, **self._origin(camera)}
            elif camera is not None:
                target = self.job.targets[camera]
                frames = self._watched(camera, threads)
                self.writer.add_camera(camera, frames, target.height, target.width, target.codec)
        except InputError as error:
            self.faults.append(Fault(self.job.id, str(error)))
        with self._lock:
            self._waiting -= 1
            if self._waiting:
                return
        with self.writer:
            if not self.faults:
                self.record = self._commit()

    def _watched(self, camera: str, threads: int) -> Iterator[bytes]:
        """Yields a camera's encoded frames, and records its health findings at the end."""
        watch, crop = CameraWatch(), self.job.targets[camera].crop
        outside: ChangesOutside | None = None
        for frame in self.job.encoded(camera, threads):
            if self._stop.is_set():
                raise _Stopped
            watch.see(frame)
            if crop and frame.whole is not None:
                outside = outside or ChangesOutside(frame.whole, crop)
                outside.see(frame.whole)
            self._advance()
            yield frame.data
        self._findings[camera] = {**watch.findings(), **self._origin(camera)}
        if proposed_crop(self.job.settings, camera):
            self._findings[camera] |= moved_outside(outside)

    def _origin(self, camera: str) -> dict[str, Any]:
        """Returns the findings that say how a camera's frames relate to the recording."""
        footage, target = self.job.surveyed.footage[camera], self.job.targets[camera]
        is_full_size = (target.height, target.width) == (footage.height, footage.width)
        return {IMAGES_KEY: self.job.images_digest(camera), FULL_SIZE_KEY: is_full_size}

    def _commit(self) -> EpisodeRecord:
        """Checks that the source has not changed since the survey, and commits the episode."""
        surveyed = self.job.surveyed
        table = checked_table(episode := surveyed.episode)
        if (table_digest(table), marks_digest(table)) != (surveyed.table_digest, surveyed.marks_digest):
            raise InputError(f"{episode.file} changed during conversion. Run the command again.")
        # The episode's path hashes the content that the survey saw, so the files must not have changed.
        files = (file for camera in episode.cameras().values() for file in camera.files())
        surveyed.file_times.check([episode.file, *files])
        return self.writer.commit(
            episode.id,
            table.fps,
            table.state,
            table.action,
            table.tasks,
            table.task_index,
            table.label,
            findings=dict(sorted(self._findings.items())),
            marks=table.marks,
        )


def write_episodes(
    folder: Path, jobs: Sequence[PlannedEpisode], threads: int
) -> tuple[list[EpisodeRecord], list[Fault]]:
    """Writes the episodes. Returns the committed ones' records, and the faults found in decoding."""
    stop = threading.Event()
    frames = sum(job.surveyed.length * len(job.to_decode) for job in jobs)
    with console.progress("Converting", frames, "frames") as advance, ExitStack() as unfinished:
        episodes = [_EpisodeInProgress(folder, job, stop, advance) for job in _shortest_last(jobs, threads)]
        for episode in episodes:
            unfinished.enter_context(episode.writer)
        tasks = [(each, camera) for each in episodes for camera in each.cameras]
        # With few cameras, a last round would leave cores idle, so all run at once and share the cores.
        workers = threads if len(tasks) >= 2 * threads else len(tasks)
        threads_each = -(-threads // workers)
        in_parallel(lambda task: task[0].write(task[1], threads_each), tasks, workers, stop)
    records = [episode.record for episode in episodes if episode.record]
    return records, [fault for episode in episodes for fault in episode.faults]


def _shortest_last(jobs: Sequence[PlannedEpisode], threads: int) -> list[PlannedEpisode]:
    """Keeps the source's order, which suits caches, but ends on short jobs so that no thread idles."""
    tail = 8 * threads
    return [*jobs[:-tail], *sorted(jobs[-tail:], key=lambda job: -job.surveyed.length)]
