"""Reads MCAP files, with or without chunks, indexes and a summary.

The readers of `rosbags` and `mcap` unpack a chunk of any size, and the first also refuses sound files.
"""

import heapq
import io
import struct
import zlib
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from egopipe.base.errors import InputError
from egopipe.data.sources import limits
from egopipe.data.sources.formats.bags.container import RawMessage, TopicType
from egopipe.data.sources.io.unpacking import unpacked

_MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _CHUNK_INDEX, _STATISTICS = 2, 3, 4, 5, 6, 8, 11
_RECORD = struct.Struct("<BQ")  # its kind and length
_END = struct.Struct("<BQQQI8s")  # the footer's kind and length, the summary's start, two more, the magic
_MESSAGE_HEAD = struct.Struct("<HIQQ")  # the channel, a number, and the times of receipt and publication


class _Segment(NamedTuple):
    """A chunk, or a message outside any chunk."""

    first_time: int
    start: int
    end: int
    channels: Collection[int]  # empty if they are not known


class _Fields(io.BytesIO):
    """The content of one record."""

    def take(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.read(struct.calcsize(f"<{layout}")))

    def blob(self, length: str = "I") -> bytes:
        (size,) = self.take(length)
        if len(data := self.read(min(size, limits.MAX_READ_BYTES))) != size:
            raise ValueError("a field is longer than its record")
        return data

    def text(self) -> str:
        return self.blob().decode(errors="replace")

    def by_channel(self) -> dict[int, int]:
        return dict(struct.iter_unpack("<HQ", self.blob()))


class McapFile:
    """An open MCAP file. It raises ValueError or struct.error if the file is damaged."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._where = file, f"A chunk of {path}"
        self._schemas: dict[int, tuple[str, str, str]] = {}
        self._channels: dict[int, tuple[str, int, str]] = {}
        self._spans: list[_Segment] = []
        self._used: set[int] = set()

        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError("it does not start as MCAP does")
        footer = file.seek(max(0, file.seek(0, io.SEEK_END) - _END.size))
        kind, _, summary, _, _, magic = _END.unpack(file.read())
        if (kind, magic) != (_FOOTER, _MAGIC) or summary > footer:
            raise ValueError("its footer is missing")
        if not (summary and self._read_summary(summary, footer)):
            self._scan(len(_MAGIC), summary or footer)
        self.topics: dict[str, TopicType] = {}
        for channel, (topic, schema, encoding) in self._channels.items():
            if channel in self._used:
                name, language, definition = self._schemas.get(schema, ("", "", ""))
                self.topics[topic] = TopicType(name, encoding, language, definition)

    def messages(self, topics: Collection[str]) -> Iterator[RawMessage]:
        """Yields these topics' messages by their time. Only chunks that overlap in time are held together."""
        wanted = {number: topic for number, (topic, _, _) in self._channels.items() if topic in topics}
        waiting: list[tuple[int, int, str, bytes]] = []
        held, arrivals = 0, count()
        for span in sorted(self._spans, key=lambda span: span.first_time):
            if span.channels and wanted.keys().isdisjoint(span.channels):
                continue
            while waiting and waiting[0][0] <= span.first_time:
                time, _, topic, data = heapq.heappop(waiting)
                held -= len(data)
                yield topic, time, data
            for source, kind, size in self._contents(span.start, span.end):
                if kind == _MESSAGE:
                    channel, time = _message_head(source, size)
                    if channel in wanted:
                        held += size - _MESSAGE_HEAD.size
                        limits.check_unpacked(held, f"{self._where}, with those that it overlaps in time,")
                        data = source.read(size - _MESSAGE_HEAD.size)
                        heapq.heappush(waiting, (time, next(arrivals), wanted[channel], data))
        for time, _, topic, data in sorted(waiting):
            yield topic, time, data

    def _read_summary(self, start: int, end: int) -> bool:
        """Reads the summary, and returns whether it tells of all channels and chunks."""
        for kind, size in _records(self._file, start, end):
            if kind in (_SCHEMA, _CHANNEL):
                self._declare(kind, self._fields(self._file, size))
            elif kind == _STATISTICS:
                fields = self._fields(self._file, size)
                fields.take("QHIIIIQQ")
                self._used = {channel for channel, messages in fields.by_channel().items() if messages}
            elif kind == _CHUNK_INDEX:
                fields = self._fields(self._file, size)
                first_time, _, offset, length = fields.take("QQQQ")
                self._spans.append(_Segment(first_time, offset, offset + length, fields.by_channel()))
                fields.take("Q")
                fields.text()
                limits.check_unpacked(fields.take("QQ")[1], self._where)
        schemas = {schema for _, schema, _ in self._channels.values()} - {0}
        is_declared = self._used <= self._channels.keys() and schemas <= self._schemas.keys()
        return bool(self._spans and self._used and is_declared)

    def _scan(self, start: int, end: int) -> None:
        """Finds the channels and chunks by reading the whole file."""
        self._spans, self._used = [], set()
        for _, outer_size in _records(self._file, start, end):
            place, channels, times = self._file.tell() - _RECORD.size, set(), []
            following = self._file.tell() + outer_size
            for source, kind, size in self._contents(place, following):
                if kind in (_SCHEMA, _CHANNEL):
                    self._declare(kind, self._fields(source, size))
                elif kind == _MESSAGE:
                    channel, time = _message_head(source, size)
                    channels.add(channel)
                    times.append(time)
            if times:
                self._spans.append(_Segment(min(times), place, following, tuple(channels)))
                self._used |= channels

    def _declare(self, kind: int, fields: _Fields) -> None:
        (number,) = fields.take("H")
        if kind == _SCHEMA:
            self._schemas[number] = fields.text(), fields.text(), fields.text()
        else:
            (schema,) = fields.take("H")
            self._channels[number] = fields.text(), schema, fields.text()

    def _contents(self, start: int, end: int) -> Iterator[tuple[BinaryIO, int, int]]:
        """Yields each record's kind and size, with a file that is at its content. Chunks are opened."""
        for kind, size in _records(self._file, start, end):
            if kind == _CHUNK:
                data = self._chunk(size)
                inner = io.BytesIO(data)
                yield from ((inner, *record) for record in _records(inner, 0, len(data)))
            else:
                yield self._file, kind, size

    def _chunk(self, record_size: int) -> bytes:
        fields = self._fields(self._file, record_size)
        _, _, size, checksum = fields.take("QQQI")
        limits.check_unpacked(size, self._where)
        method, data = fields.text(), fields.blob("Q")
        if method not in ("", "zstd", "lz4"):
            raise InputError(
                f"{self._where} is compressed with {method!r}, and egopipe reads zstd and lz4. "
                "Rewrite the file with `mcap compress`."
            )
        if method:
            data = unpacked(data, method, self._where)
        if len(data) != size or (checksum and zlib.crc32(data) != checksum):
            raise ValueError("a chunk has the wrong size or checksum")
        return data

    def _fields(self, source: BinaryIO, size: int) -> _Fields:
        limits.check_unpacked(size, self._where)
        return _Fields(source.read(size))


def _records(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields the kind and size of each record between two offsets, and leaves the file at its content."""
    while start < end:
        file.seek(start)
        kind, size = _RECORD.unpack(file.read(_RECORD.size))
        start += _RECORD.size + size
        if not kind or start > end:
            raise ValueError("a record is cut short")
        yield kind, size


def _message_head(source: BinaryIO, size: int) -> tuple[int, int]:
    """Reads a message's channel and its time of receipt."""
    channel, _, time, _ = _MESSAGE_HEAD.unpack(source.read(min(size, _MESSAGE_HEAD.size)))
    return channel, time
