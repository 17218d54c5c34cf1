"""Decodes messages by the definitions that a bag holds.

`rosbags` only parses the definitions. Its own decoders are Python code that it writes from them and runs, so
they serve only for the standard types that it ships.
"""

import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import TypesysError, get_types_from_idl, get_types_from_msg

from egopipe.data.sources import limits
from egopipe.data.sources.formats.bags.container import TopicType

_MAX_CHARACTERS, _MAX_FIELDS, _MAX_DEPTH = 2**18, 10_000, 16
_PLACEHOLDER = "structure_needs_at_least_one_member"
_NUMBERS = {
    "bool": "?",
    **dict.fromkeys(("byte", "char", "octet"), "u1"),
    **{f"float{8 * size}": f"f{size}" for size in (4, 8)},
    **{f"int{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
}

Types = Mapping[str, tuple[Any, Any]]  # the constants and the fields of each type, as `rosbags` parses them


class CustomType:
    """A message type that a bag defines. Raises ValueError if its definition cannot be used."""

    def __init__(self, topic: TopicType, name: str, standard: Types) -> None:
        self._name, self._is_cdr = name, topic.encoding == "cdr"
        self._types = {**standard, **_parsed(topic, name)}
        self._fields_left = _MAX_FIELDS
        # The type of each field of numbers, by its path. Those in lists of messages are left out.
        self.numbers = dict(self._numbers_in((Nodetype.NAME, name), "", 0))

    def _numbers_in(self, field: Any, path: str, depth: int) -> Iterator[tuple[str, np.dtype]]:
        """Yields a field's numbers, and checks that all types in it are known and end."""
        self._fields_left -= 1
        if depth > _MAX_DEPTH or self._fields_left < 0:
            raise ValueError("its definition is too large, or contains itself")
        kind, detail = field
        if kind == Nodetype.NAME:
            if detail not in self._types:
                raise ValueError(f"the bag does not define {detail}")
            for name, inner in self._types[detail][1]:
                yield from self._numbers_in(inner, f"{path}.{name}".lstrip("."), depth + 1)
        elif kind != Nodetype.BASE:
            inner = list(self._numbers_in(detail[0], path, depth + 1))
            yield from inner if detail[0][0] == Nodetype.BASE else ()
        elif detail[0] in _NUMBERS:
            if not path.endswith(_PLACEHOLDER):
                yield path, np.dtype(_NUMBERS[detail[0]])
        elif detail[0] != "string":
            raise ValueError(f"it has a field of the type {detail[0]}")

    def decode(self, data: bytes) -> Any:
        """Returns the message, with its fields as attributes."""
        reader = _Reader(data, self._is_cdr)
        message = self._value((Nodetype.NAME, self._name), reader)
        reader.check_the_end()
        return message

    def _value(self, field: Any, reader: "_Reader") -> Any:
        kind, detail = field
        if kind == Nodetype.BASE:
            return reader.text() if detail[0] == "string" else reader.numbers(detail[0], 1).item()
        if kind == Nodetype.NAME:
            fields = [each for each in self._types[detail][1] if each[0] != _PLACEHOLDER]
            reader.count_a_message()
            if not fields and self._is_cdr:  # an empty message takes a byte in ROS 2
                reader.numbers("uint8", 1)
            values = {name: self._value(inner, reader) for name, inner in fields}
            return SimpleNamespace(**values, __msgtype__=detail)
        inner, length = detail
        if kind == Nodetype.SEQUENCE:
            length = reader.numbers("uint32", 1).item()
        if inner[0] == Nodetype.BASE and inner[1][0] != "string":
            return reader.numbers(inner[1][0], length)
        return [self._value(inner, reader) for _ in range(length)]


def _parsed(topic: TopicType, name: str) -> Types:
    text = topic.definition
    if topic.language not in ("ros1msg", "ros2msg", "ros2idl", "omgidl") or not text.strip():
        raise ValueError("the bag does not define it")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError("its definition is too large")
    try:
        if topic.language.endswith("msg"):
            return get_types_from_msg(text, name)
        files = filter(str.strip, re.split(r"={80}\nIDL: .*\n", text))
        return {key: each for file in files for key, each in get_types_from_idl(file).items()}
    except (TypesysError, AssertionError, LookupError, RecursionError) as error:
        raise ValueError("its definition cannot be parsed") from error


class _Reader:
    """Reads values in turn, from ROS 2's CDR or from ROS 1's serialization."""

    def __init__(self, data: bytes, is_cdr: bool) -> None:
        if is_cdr and data[:2] not in (b"\0\0", b"\0\1"):
            raise ValueError("a message is not plain CDR")
        self._order = ">" if is_cdr and not data[1] else "<"
        self._data, self._is_cdr, self._place = memoryview(data)[4 if is_cdr else 0 :], is_cdr, 0
        # An empty message takes no bytes in ROS 1, so the data's end alone does not bound a list of them.
        self._messages_left = min(_MAX_DEPTH * len(data) + _MAX_FIELDS, limits.MAX_ROWS)

    def numbers(self, kind: str, count: int) -> np.ndarray:
        # ROS 1's byte is signed.
        dtype = np.dtype(self._order + ("i1" if kind == "byte" and not self._is_cdr else _NUMBERS[kind]))
        if self._is_cdr and count:
            self._place += -self._place % dtype.itemsize
        values = np.frombuffer(self._data, dtype, count, self._place)
        self._place += values.nbytes
        return values

    def text(self) -> str:
        data = self.numbers("uint8", self.numbers("uint32", 1).item()).tobytes()
        return data.removesuffix(b"\0").decode(errors="replace")

    def count_a_message(self) -> None:
        self._messages_left -= 1
        if self._messages_left < 0:
            raise ValueError("a message lists more parts than it holds")

    def check_the_end(self) -> None:
        """Raises ValueError if more is left than CDR's padding."""
        if len(self._data) - self._place > (3 if self._is_cdr else 0):
            raise ValueError("a message is longer than its definition")
