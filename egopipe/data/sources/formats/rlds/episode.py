"""One record of an RLDS dataset as an episode."""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import google_crc32c
import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Camera, Footage, Frame, Jpeg, Table
from egopipe.data.sources.formats.choosing import (
    check_same_length,
    dimension_names,
    join_columns,
    with_frame_tasks,
)
from egopipe.data.sources.formats.recent import Recent
from egopipe.data.sources.formats.rlds.features import Feature
from egopipe.data.sources.formats.rlds.records import AGAIN, Record, RecordFile
from egopipe.data.sources.io.images import (
    decode_jpeg,
    footage_of,
    frame_from_array,
    frame_from_bytes,
    picture_size,
)


@dataclass(frozen=True)
class Reading:
    """What all episodes of a dataset are read with."""

    state: Sequence[Feature]
    action: Sequence[Feature]
    cameras: Mapping[str, Feature]
    instructions: Sequence[Feature]  # the first that is not empty counts
    fps: float
    bgr: bool
    records: Recent[Record]


@dataclass(frozen=True)
class RldsEpisode:
    id: str
    shard: RecordFile
    position: int
    reading: Reading

    @property
    def file(self) -> Path:
        return self.shard.path

    @property
    def where(self) -> str:
        return f"record {self.position} of {self.file}"

    def record(self) -> Record:
        return self.reading.records.get(self.id, lambda: self.shard.read(self.position))

    def table(self) -> Table:
        record, steps = self.record(), self.steps
        state, action = (
            {each.key: each.numbers(record, self.where) for each in features}
            for features in (self.reading.state, self.reading.action)
        )
        table = Table(
            steps,
            self.reading.fps,
            join_columns(state, self.file),
            join_columns(action, self.file),
            state_names=dimension_names(state),
            action_names=dimension_names(action),
            outcome=_outcome(record),
        )
        texts = self._instructions(record)
        return with_frame_tasks(table, texts) if texts else table

    def cameras(self) -> Mapping[str, Camera]:
        chosen = self.reading.cameras.items()
        return {name: _RldsCamera(self, each) for name, each in chosen if name not in self.filler}

    @cached_property
    def steps(self) -> int:
        reading, record = self.reading, self.record()
        features = (*reading.state, *reading.action) or reading.cameras.values()
        lengths = {each.key: each.steps(record, self.where) for each in features}
        check_same_length(lengths, self.file)
        if features and not any(lengths.values()):
            raise InputError(f"There are no steps in {self.where}. Leave the episode out.")
        return max(lengths.values(), default=0)

    @cached_property
    def filler(self) -> frozenset[str]:
        """The cameras that this episode lacks. RLDS has to give them a picture in every step all the same."""
        return frozenset(name for name, each in self.reading.cameras.items() if self._is_filler(each))

    def _is_filler(self, camera: Feature) -> bool:
        record = self.record()
        if camera.kind != "image":
            return not any(row.any() for row in camera.rows(record, self.where))
        pictures = camera.pieces(record, self.where)
        first = pictures[0] if pictures else b""
        if any(each != first for each in pictures):
            return False  # whatever its flag says: BridgeData has real cameras that are flagged as absent
        if flag := record.lists.get(f"episode_metadata/has_{camera.key.rpartition('/')[2]}"):
            return not flag[0]
        if not first:
            return True
        where = f"Frame 0 of {camera.key} in {self.where}"
        frame = frame_from_bytes(first, where)
        pixels = np.asarray(decode_jpeg(frame.data, where) if isinstance(frame, Jpeg) else frame)
        return bool((pixels == pixels[0, 0]).all())

    def _instructions(self, record: Record) -> list[str]:
        given = [each.pieces(record, self.where) for each in self.reading.instructions]
        given += [
            [own[0]] * self.steps
            for key in ("language_instruction", "episode_metadata/language_instruction")
            if (own := record.lists.get(key)) and isinstance(own[0], bytes)
        ]
        if any(len(texts) != self.steps for texts in given):
            raise InputError(f"The instructions in {self.where} are not one for each step. {AGAIN}")
        steps = zip(*given, strict=True)
        return [next(filter(bytes.strip, texts), b"").decode(errors="replace") for texts in steps]


def _summary(picture: bytes) -> bytes:
    """Tells a changed picture in a fraction of the time that hashing all of it takes."""
    return struct.pack("<QI", len(picture), google_crc32c.value(picture))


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
    feature: Feature

    def probe(self, digests: FileDigests) -> Footage:
        record, where = self.episode.record(), self.episode.where
        if (frames := self.feature.steps(record, where)) != self.episode.steps:
            raise InputError(
                f"{self.feature.key} of {where} has {frames} frames for {self.episode.steps} steps. "
                "Leave the episode out."
            )
        if self.feature.kind == "image":
            footage = footage_of(self._pictures(), _summary)
        else:
            height, width = picture_size(self.feature.shape) or (0, 0)
            limits.check_frame_size(height, width, where)
            digest = hashlib.sha256()
            for row in self.feature.rows(record, where):
                digest.update(row.data)
            footage = Footage(height, width, "raw", True, digest.hexdigest())
        return replace(footage, digest=fingerprint([footage.digest, self.episode.reading.bgr]))

    def frames(self) -> Iterator[Frame]:
        bgr, where = self.episode.reading.bgr, self.episode.where
        if self.feature.kind == "image":
            return (
                frame_from_bytes(data, place, bgr=bgr, may_shrink=True) for place, data in self._pictures()
            )
        return (
            frame_from_array(row, where, bgr=bgr) for row in self.feature.rows(self.episode.record(), where)
        )

    def files(self) -> list[Path]:
        return [self.episode.file]

    def _pictures(self) -> Iterator[tuple[str, bytes]]:
        where = self.episode.where
        for number, data in enumerate(self.feature.pieces(self.episode.record(), where)):
            yield f"Frame {number} of {self.feature.key} in {where}", data
