"""Reads TFRecord files and the `tf.train.Example` in each record, without TensorFlow."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from egopipe.base.errors import InputError
from egopipe.data.sources import limits
from egopipe.data.sources.formats.rlds import INFO

AGAIN = "Copy or download it again."
_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that
_CHECKSUM_BYTES = 4
_EXAMPLE = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "integers" number: 3 type_name: "Integers" }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


@dataclass(frozen=True)
class Record:
    lists: Mapping[str, Any]  # by key: a sequence of byte strings, of floats or of integers
    size: int


@dataclass(frozen=True)
class RecordFile:
    path: Path
    count: int  # of the records that the metadata promises

    def read(self, position: int) -> Record:
        places, fault = self._index
        if position >= len(places):
            raise InputError(fault)
        start, size = places[position]
        where = f"Record {position} of {self.path}"
        limits.check_unpacked(size, where)
        with limits.reading(where, DecodeError), self.path.open("rb") as file:
            file.seek(start)
            data = file.read(size)
            if _checksum(data) != int.from_bytes(file.read(_CHECKSUM_BYTES), "little"):
                raise InputError(f"{where} is damaged: its checksum is wrong. {AGAIN}")
            entries = example_class().FromString(data).features.entries
        filled = ((entry.key, entry.feature.ListFields()) for entry in entries)
        return Record({key: kinds[0][1].value if kinds else () for key, kinds in filled}, size)

    @cached_property
    def _index(self) -> tuple[list[tuple[int, int]], str]:
        """Returns the start and size of each whole record, and what is wrong with any that follow."""
        limits.check_file(self.path)
        places: list[tuple[int, int]] = []
        with limits.reading(self.path), self.path.open("rb", buffering=0) as file:
            end, start = self.path.stat().st_size, 0
            while start + _HEADER.size <= end and len(places) <= self.count:
                file.seek(start)
                header = file.read(_HEADER.size)
                size, checksum = _HEADER.unpack(header)
                if checksum != _checksum(header[:8]):
                    return (
                        places,
                        f"{self.path} is damaged at byte {start:,}, or is not a TFRecord file. {AGAIN}",
                    )
                start += _HEADER.size + size + _CHECKSUM_BYTES
                if start <= end:
                    places.append((start - size - _CHECKSUM_BYTES, size))
        if len(places) > self.count:
            return [], f"{self.path} has more than the {self.count:,} episodes that {INFO} lists. {AGAIN}"
        return places, f"{self.path} is truncated after {len(places):,} of {self.count:,} episodes. {AGAIN}"


def _checksum(data: bytes) -> int:
    """Returns TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def example_class() -> Any:
    """Returns a protobuf class that parses `tf.train.Example`."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
