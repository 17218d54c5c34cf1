"""Reads one record of an RLDS dataset as an episode."""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

import google_crc32c
import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.base.text import decode
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Camera, Footage, Frame, Jpeg, Table
from egopipe.data.sources.formats.choosing import (
    check_same_length,
    dimension_names,
    join_columns,
    with_frame_tasks,
)
from egopipe.data.sources.formats.rlds.features import StepFeature
from egopipe.data.sources.formats.rlds.records import AGAIN, Record, RecordFile
from egopipe.data.sources.io.images import (
    decode_jpeg,
    footage_of,
    frame_from_array,
    frame_from_bytes,
    image_size,
)
from egopipe.data.sources.io.recent import RecentCache


@dataclass(frozen=True)
class ReadPlan:
    """The chosen features and settings that all episodes of a dataset share."""

    state: Sequence[StepFeature]
    action: Sequence[StepFeature]
    cameras: Mapping[str, StepFeature]
    instructions: Sequence[StepFeature]  # the first that is not empty counts
    marks: Mapping[str, StepFeature]
    fps: float
    bgr: bool
    records: RecentCache[Record]


@dataclass(frozen=True)
class RldsEpisode:
    id: str
    shard: RecordFile
    position: int
    plan: ReadPlan

    @property
    def file(self) -> Path:
        return self.shard.path

    @property
    def where(self) -> str:
        return f"record {self.position} of {self.file}"

    def record(self) -> Record:
        return self.plan.records.get(self.id, lambda: self.shard.read(self.position))

    def table(self) -> Table:
        record, steps = self.record(), self.length
        state, action = (
            {each.key: each.numbers(record, self.where)[:steps] for each in features}
            for features in (self.plan.state, self.plan.action)
        )
        table = Table(
            steps,
            self.plan.fps,
            join_columns(state, self.file),
            join_columns(action, self.file),
            state_names=dimension_names(state),
            action_names=dimension_names(action),
            outcome=_outcome(record),
            marks=self._marks(record),
        )
        texts = self._instructions(record)[:steps]
        return with_frame_tasks(table, texts) if texts else table

    def _marks(self, record: Record) -> dict[str, np.ndarray]:
        """Returns the steps' marks. A dropped last step often has the reward, so the one before takes it."""
        marks = {}
        for mark, feature in self.plan.marks.items():
            if f"steps/{feature.key}" in record.lists:
                values = feature.numbers(record, self.where).ravel()
                if len(values) == self.steps > self.length:
                    values, last = values[:-1].copy(), values[-1]
                    if mark != "intervention":
                        values[-1] += last
                marks[mark] = values
        return marks

    def cameras(self) -> Mapping[str, Camera]:
        chosen = self.plan.cameras.items()
        return {name: _RldsCamera(self, each) for name, each in chosen if name not in self.filler}

    @cached_property
    def steps(self) -> int:
        plan, record = self.plan, self.record()
        features = (*plan.state, *plan.action) or plan.cameras.values()
        lengths = {each.key: each.steps(record, self.where) for each in features}
        check_same_length(lengths, self.file)
        if features and not any(lengths.values()):
            raise InputError(f"There are no steps in {self.where}. Leave the episode out.")
        return max(lengths.values(), default=0)

    @cached_property
    def length(self) -> int:
        """The number of steps, without a last one whose action is a placeholder.

        RLDS calls the action of an `is_last` step invalid, but many datasets have a real one there.
        """
        record = self.record()
        flags = record.lists.get("steps/is_last")
        if self.steps < 2 or not self.plan.action or not flags or flags[-1] != 1:
            return self.steps
        last = np.concatenate([each.numbers(record, self.where)[-1].ravel() for each in self.plan.action])
        return self.steps if last.any() and np.isfinite(last).all() else self.steps - 1

    @cached_property
    def filler(self) -> frozenset[str]:
        """The cameras that hold only placeholder images.

        RLDS needs an image in every step, even for a camera that an episode lacks.
        """
        return frozenset(name for name, each in self.plan.cameras.items() if self._is_filler(each))

    def _is_filler(self, camera: StepFeature) -> bool:
        """Returns whether a camera holds only a placeholder: zeros, or one blank or flagged image."""
        record = self.record()
        if camera.kind != "image":
            return not any(row.any() for row in camera.rows(record, self.where))
        images = camera.pieces(record, self.where)
        first = images[0] if images else b""
        if any(each != first for each in images):
            return False  # ignore the flag, since BridgeData flags some real cameras as absent
        if flag := record.lists.get(f"episode_metadata/has_{camera.key.rpartition('/')[2]}"):
            return not flag[0]
        if not first:
            return True
        where = f"Frame 0 of {camera.key} in {self.where}"
        frame = frame_from_bytes(first, where)
        pixels = np.asarray(decode_jpeg(frame.data, where) if isinstance(frame, Jpeg) else frame)
        return bool((pixels == pixels[0, 0]).all())

    def _instructions(self, record: Record) -> list[str]:
        """Returns each step's first non-empty instruction."""
        given = [each.texts(record, self.where) for each in self.plan.instructions]
        given += [
            [own[0]] * self.steps
            for key in ("language_instruction", "episode_metadata/language_instruction")
            if (own := record.lists.get(key)) and isinstance(own[0], bytes)
        ]
        if any(len(texts) != self.steps for texts in given):
            raise InputError(f"The instructions in {self.where} are not one for each step. {AGAIN}")
        decoded = cache(decode)  # most steps repeat one text
        return [decoded(next(filter(bytes.strip, texts), b"")) for texts in zip(*given, strict=True)]


def _summary(image: bytes) -> bytes:
    """Returns an image's length and CRC, which detect a change much faster than a hash of all its bytes."""
    return struct.pack("<QI", len(image), google_crc32c.value(image))


def _outcome(record: Record) -> Literal["succeeded", "failed"] | None:
    for key in ("success", "episode_metadata/success"):
        if (flag := record.lists.get(key)) and flag[0] in (0, 1):
            return "succeeded" if flag[0] else "failed"
    # DROID sorts its recordings into these two folders.
    path = next(iter(record.lists.get("episode_metadata/file_path", ())), None)
    folders = path.split(b"/") if isinstance(path, bytes) else []
    return "failed" if b"failure" in folders else "succeeded" if b"success" in folders else None


@dataclass(frozen=True)
class _RldsCamera:
    episode: RldsEpisode
    feature: StepFeature

    def probe(self, digests: FileDigests) -> Footage:
        record, where = self.episode.record(), self.episode.where
        if (frames := self.feature.steps(record, where)) != self.episode.steps:
            raise InputError(
                f"{self.feature.key} of {where} has {frames} frames for {self.episode.steps} steps. "
                "Leave the episode out."
            )
        if self.feature.kind == "image":
            footage = footage_of(self._images(), _summary)
        else:
            height, width = image_size(self.feature.shape) or (0, 0)
            limits.check_frame_size(height, width, where)
            digest = hashlib.sha256()
            for row in self._rows():
                digest.update(row.data)
            footage = Footage(height, width, "raw", True, digest.hexdigest())
        return replace(footage, digest=fingerprint([footage.digest, self.episode.plan.bgr]))

    def frames(self) -> Iterator[Frame]:
        bgr, where = self.episode.plan.bgr, self.episode.where
        if self.feature.kind == "image":
            return (frame_from_bytes(data, place, bgr=bgr, may_shrink=True) for place, data in self._images())
        return (frame_from_array(row, where, bgr=bgr) for row in self._rows())

    def files(self) -> list[Path]:
        return [self.episode.file]

    def _rows(self) -> Iterator[np.ndarray]:
        return islice(self.feature.rows(self.episode.record(), self.episode.where), self.episode.length)

    def _images(self) -> Iterator[tuple[str, bytes]]:
        where = self.episode.where
        for number, data in enumerate(
            self.feature.pieces(self.episode.record(), where)[: self.episode.length]
        ):
            yield f"Frame {number} of {self.feature.key} in {where}", data
