"""Applies the settings' edits to episodes of any format. The source's files are never changed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.config import dimensions
from egopipe.config.datasets import ReadSettings, Rescaling
from egopipe.data.intrinsics import Intrinsics
from egopipe.data.sources.edits.idling import idle_frames
from egopipe.data.sources.edits.marking import marked
from egopipe.data.sources.edits.resampling import kept_rows, resampled
from egopipe.data.sources.episode import (
    Camera,
    Episode,
    Footage,
    Frame,
    Table,
    Turned,
    VideoExcerpt,
    frames_at,
    video_excerpt,
)
from egopipe.data.sources.io import timeline
from egopipe.images import rotated_size

Edit = Callable[[Table, Episode], Table]


@dataclass(frozen=True)
class EditedEpisode:
    """A view of an episode with its edits, trimming, resampling and camera changes applied."""

    id: str
    whole: Episode
    settings: ReadSettings
    edits: Sequence[Edit] = ()  # they keep every row, and come before trimming and resampling
    reader_code: str = ""  # as in its `Source`

    @property
    def file(self) -> Path:
        return self.whole.file

    def table(self) -> Table:
        return resampled(self.before_resampling(), self.settings, self.file)

    def before_resampling(self) -> Table:
        """Returns the edited table before resampling."""
        settings = self.settings
        table = marked(self.whole.table(), settings.attempts, self.file)
        if settings.task is not None:
            table = with_task(table, settings.task)
        if settings.true_fps is not None:
            others = tuple(text for text in table.warnings if timeline.CORRECT_THE_RATE not in text)
            table = replace(table, fps=settings.true_fps, warnings=others)
        if table.intrinsics or settings.intrinsics:
            table = replace(table, intrinsics=self._intrinsics(table.intrinsics))
        for edit in self.edits:
            table = edit(table, self)
        return _from_row(table, idle_frames(table)) if settings.trim_idle else table

    def _intrinsics(self, recorded: Mapping[str, Intrinsics]) -> dict[str, Intrinsics]:
        """Returns the cameras' intrinsics under their new names. The setting wins over the source."""
        given, edited = self.settings.intrinsics or {}, {}
        for camera in self.whole.cameras():
            name, degrees, flip = self.settings.camera_view(camera)
            matrix = given.get(name) or given.get(camera)
            if own := Intrinsics(matrix) if matrix else recorded.get(camera):
                edited[name] = replace(own, degrees=degrees, flip=flip)
        return edited

    def cameras(self) -> Mapping[str, Camera]:
        cameras, settings = dict(self.whole.cameras()), self.settings
        upright = {name for name, camera in cameras.items() if getattr(camera, "is_turned", False)}
        if self.reader_code:
            cameras = {name: _PluggedInCamera(camera, self.reader_code) for name, camera in cameras.items()}
        if cameras and (settings.trim_idle or settings.resample):
            table = self.before_resampling()
            if table.trimmed:
                cameras = {name: _TrimmedCamera(camera, table.trimmed) for name, camera in cameras.items()}
            if len(rows := kept_rows(table, settings, self.file)) < table.length:
                cameras = {name: _ThinnedCamera(camera, rows) for name, camera in cameras.items()}
        edited: dict[str, Camera] = {}
        for recorded, camera in cameras.items():
            name, degrees, flip = settings.camera_view(recorded)
            if name in edited:
                raise InputError(
                    f"rename_cameras gives two cameras of {self.file} the name {name!r}. Rename the other "
                    "too, or leave it out with `cameras`."
                )
            turns = (degrees or flip) and recorded not in upright
            edited[name] = _TurnedCamera(camera, degrees, flip) if turns else camera
        return edited


def with_task(table: Table, task: str) -> Table:
    return replace(table, tasks=(task,), task_index=None, listed_task=None)


def rescaled(table: Table, rescaling: Rescaling) -> Table:
    """Returns the table with the chosen dimensions multiplied by the factor, plus the offset."""
    for what in ("state", "action"):
        values, names = getattr(table, what), getattr(table, f"{what}_names")
        if values is not None:
            entries, is_chosen = getattr(rescaling, what), np.zeros(values.shape[1], bool)
            for entry in [":"] if entries is None else entries:
                where = f"rescale.{what}: {entry!r}"
                is_chosen[dimensions.chosen(entry, names, len(is_chosen), what, where)] = True
            with np.errstate(over="ignore"):  # a value beyond float32 is reported as infinite
                corrected = values * np.where(is_chosen, rescaling.factor, 1.0)
                if rescaling.offset:  # adding 0 would turn -0 into 0, and so change the table's hash
                    corrected[:, is_chosen] += rescaling.offset
                table = replace(table, **{what: corrected.astype(np.float32)})
    return table


def _from_row(table: Table, start: int) -> Table:
    state, action, task_index = (
        None if rows is None else rows[start:] for rows in (table.state, table.action, table.task_index)
    )
    marks = {name: values[start:] for name, values in table.marks.items()}
    table = replace(table, state=state, action=action, task_index=task_index, marks=marks)
    return replace(table, length=table.length - start, trimmed=start)


@dataclass(frozen=True)
class _EditedCamera:
    whole: Camera

    def files(self) -> Iterable[Path]:
        return self.whole.files()


@dataclass(frozen=True)
class _PluggedInCamera(_EditedCamera):
    """Keeps the frames that other code decoded from being reused."""

    code: str

    def probe(self, digests: FileDigests) -> Footage:
        footage = self.whole.probe(digests)
        return replace(footage, digest=footage.digest and fingerprint([footage.digest, self.code]))

    def frames(self) -> Iterator[Frame]:
        return self.whole.frames()

    def frames_at(self, rows: Sequence[int]) -> Iterator[Frame]:
        return frames_at(self.whole, rows)

    def video_excerpt(self) -> VideoExcerpt | None:
        return video_excerpt(self.whole)


@dataclass(frozen=True)
class _TrimmedCamera(_EditedCamera):
    start: int

    def probe(self, digests: FileDigests) -> Footage:
        footage = self.whole.probe(digests)
        return replace(footage, digest=footage.digest and f"{footage.digest}[{self.start}:]")

    def frames(self) -> Iterator[Frame]:
        return islice(self.whole.frames(), self.start, None)

    def frames_at(self, rows: Sequence[int]) -> Iterator[Frame]:
        return frames_at(self.whole, [self.start + row for row in rows])

    def video_excerpt(self) -> VideoExcerpt | None:
        excerpt = video_excerpt(self.whole)
        return excerpt and replace(excerpt, trimmed=excerpt.trimmed + self.start)


@dataclass(frozen=True)
class _ThinnedCamera(_EditedCamera):
    rows: np.ndarray

    def probe(self, digests: FileDigests) -> Footage:
        footage = self.whole.probe(digests)
        return replace(footage, digest=footage.digest and fingerprint([footage.digest, self.rows.tolist()]))

    def frames(self) -> Iterator[Frame]:
        kept = set(self.rows.tolist())
        return (frame for row, frame in enumerate(self.whole.frames()) if row in kept)

    def frames_at(self, rows: Sequence[int]) -> Iterator[Frame]:
        return frames_at(self.whole, self.rows[list(rows)].tolist())


@dataclass(frozen=True)
class _TurnedCamera(_EditedCamera):
    degrees: int
    flip: str | None

    def probe(self, digests: FileDigests) -> Footage:
        footage = self.whole.probe(digests)
        height, width = rotated_size(footage.height, footage.width, self.degrees)
        digest = footage.digest and f"{footage.digest} {self.degrees} {self.flip}"
        return replace(footage, height=height, width=width, digest=digest)

    def frames(self) -> Iterator[Frame]:
        return (Turned(frame, self.degrees, self.flip) for frame in self.whole.frames())

    def frames_at(self, rows: Sequence[int]) -> Iterator[Frame]:
        return (Turned(frame, self.degrees, self.flip) for frame in frames_at(self.whole, rows))
