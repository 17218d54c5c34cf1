"""Opens a bag's files, and decodes their messages."""

import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import yaml

from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.text import some
from egopipe.data.sources import limits
from egopipe.data.sources.formats.bags import METADATA
from egopipe.data.sources.formats.bags.container import Container, RawMessage, TopicType
from egopipe.data.sources.formats.bags.database import DatabaseFile, refuse_a_pending_log
from egopipe.data.sources.formats.bags.mcap import McapFile
from egopipe.data.sources.io import unpacking

try:
    from rosbags import rosbag1
    from rosbags.rosbag1.reader import decompressors
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore
    from rosbags.typesys.store import Typestore

    from egopipe.data.sources.formats.bags.definitions import CustomType
except ImportError as error:
    raise limits.NotInstalled(
        "The source holds ROS bags, which need the package rosbags. "
        "Install it with `pip install 'egopipe[ros]'`."
    ) from error

ROS_VERSIONS = {"ros1": 1, "cdr": 2}  # by the encoding of messages
_MAX_EXPANSION = 1000  # of a file that is compressed as a whole


@dataclass(frozen=True)
class Bag:
    path: Path  # a file or a folder
    files: tuple[Path, ...]

    @contextmanager
    def opened(self) -> Iterator["OpenBag"]:
        for file in self.files:
            (limits.check_metadata_file if file.name == METADATA else limits.check_file)(file)
            refuse_a_pending_log(file)
        with ExitStack() as stack:
            with self.explaining():
                parts, compression = self._parts
                containers = [_container(part, stack) for part in parts]
            yield OpenBag(self, containers, compression == "message")

    @cached_property
    def _parts(self) -> tuple[list[Path], str]:
        """The bag's files in order, and what its metadata says is compressed."""
        if not self.path.is_dir():
            return [self.path], "none"
        facts = yaml.safe_load((self.path / METADATA).read_bytes())["rosbag2_bagfile_information"]
        parts = [self.path / PurePosixPath(name).name for name in facts["relative_file_paths"]]
        listed = {METADATA, *(part.name.removesuffix(".zstd") for part in parts)}
        if others := [file.name for file in self.files if file.name.removesuffix(".zstd") not in listed]:
            raise InputError(
                f"{self.path} holds {some(others)}, which its {METADATA} does not list. Move other files "
                "out of its folder, or run `ros2 bag reindex`."
            )
        if missing := [part.name for part in parts if part not in self.files]:
            raise InputError(f"Some of {self.path}'s files are missing: {some(missing)}. Copy it again.")
        return parts, str(facts.get("compression_mode")).lower()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (EgopipeError, PermissionError):
            raise
        except Exception as error:  # the parsers and decompressors raise errors of many kinds
            limits.raise_if_machine_fault(error, self.path)
            if isinstance(error, sqlite3.Error) and any(
                word in getattr(error, "sqlite_errorname", "") for word in ("IOERR", "FULL", "CANTOPEN")
            ):
                raise limits.machine_fault(self.path, error) from error
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise InputError(
                f"{self.path} is truncated, damaged or not a ROS bag: {cause}. Copy it again. If its "
                "recorder was killed, `mcap recover`, `ros2 bag reindex` or `rosbag reindex` may repair it."
            ) from error


def _container(path: Path, stack: ExitStack) -> Container:
    """Opens one file of a bag until `stack` closes."""
    file = _unpacked_copy(path, stack) if path.suffix == ".zstd" else path
    if file.suffix == ".bag":
        return _Ros1File(stack.enter_context(rosbag1.Reader(file)), path)
    if file.suffix == ".db3":
        return stack.enter_context(closing(DatabaseFile(file)))
    return McapFile(stack.enter_context(file.open("rb")), path)


def _unpacked_copy(path: Path, stack: ExitStack) -> Path:
    """Unpacks a file that is compressed as a whole into the temporary folder."""
    limit = max(limits.MAX_READ_BYTES, _MAX_EXPANSION * path.stat().st_size)
    with _writing_a_copy_of(path):
        copy = Path(stack.enter_context(TemporaryDirectory()), path.stem)
        copy.touch()
    with path.open("rb") as packed:
        for piece in unpacking.pieces(packed, "zstd", path, limit):
            with _writing_a_copy_of(path), copy.open("ab") as file:
                file.write(piece)
    return copy


@contextmanager
def _writing_a_copy_of(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise limits.MachineFault(
            f"Cannot unpack {path} into the temporary folder {gettempdir()}: {error.strerror}. Make room "
            "there, or set TMPDIR to a folder on a larger disk."
        ) from error


class _Ros1File:
    def __init__(self, reader: rosbag1.Reader, path: Path) -> None:
        self._reader = reader
        # The library's own decompressors have no limit.
        bounded = {
            decompressors[method]: partial(unpacking.unpacked, method=method, where=f"A chunk of {path}")
            for method in ("bz2", "lz4")
        }
        for place, chunk in reader.chunks.items():
            limits.check_unpacked(chunk.datasize, f"A chunk of {path}")
            if chunk.decompressor in bounded:
                reader.chunks[place] = chunk._replace(decompressor=bounded[chunk.decompressor])
        self.topics = {
            each.topic: TopicType(each.msgtype, "ros1", "ros1msg", each.msgdef.data)
            for each in reader.connections
            if each.msgcount
        }

    def messages(self, topics: Collection[str]) -> Iterator[RawMessage]:
        if connections := [each for each in self._reader.connections if each.topic in topics]:
            for connection, received, data in self._reader.messages(connections):
                yield connection.topic, received, data


class OpenBag:
    def __init__(self, bag: Bag, containers: Sequence[Container], are_messages_packed: bool) -> None:
        self._bag, self._containers, self._are_messages_packed = bag, containers, are_messages_packed
        self._types = {topic: kind for each in containers for topic, kind in each.topics.items()}
        self.versions = {ROS_VERSIONS[t.encoding] for t in self._types.values() if t.encoding in ROS_VERSIONS}
        self.topics = {topic: _type_name(kind) for topic, kind in self._types.items()}

    def custom_type(self, topic: str) -> "CustomType | str":
        """Returns a topic's type as the bag defines it, or the reason why it cannot be read."""
        return _custom_type(self._types[topic])

    def messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        """Yields the topic, the nanosecond of receipt and the content, in the order of receipt."""
        decoders = {topic: self._decoder(topic) for topic in topics if topic in self._types}
        with self._bag.explaining():
            for container in self._containers:
                for topic, received, data in container.messages(decoders):
                    if self._are_messages_packed:
                        where = f"A message on {topic} in {self._bag.path}"
                        yield topic, received, decoders[topic](unpacking.unpacked(data, "zstd", where))
                    else:
                        yield topic, received, decoders[topic](data)

    def _decoder(self, topic: str) -> Callable[[bytes], Any]:
        name, is_ros1 = self.topics[topic], self._types[topic].encoding == "ros1"
        if name in (standard := _standard_types(is_ros1)).types:
            decode = standard.deserialize_ros1 if is_ros1 else standard.deserialize_cdr
            return lambda data: decode(memoryview(data), name)
        if isinstance(custom := self.custom_type(topic), str):
            raise InputError(f"{topic} in {self._bag.path} cannot be read: {custom}. Leave the episode out.")
        return custom.decode


def _type_name(kind: TopicType) -> str:
    """Returns a type's name as ROS 2 spells it. One that ROS did not serialize matches no type of ROS."""
    if kind.encoding not in ROS_VERSIONS:
        return f"{kind.name} as {kind.encoding}".strip()
    return kind.name.replace("/", "/msg/") if kind.name.count("/") == 1 else kind.name


@lru_cache(256)
def _custom_type(kind: TopicType) -> "CustomType | str":
    if kind.encoding not in ROS_VERSIONS:
        return "ROS did not write it"
    try:
        return CustomType(kind, _type_name(kind), _standard_types(kind.encoding == "ros1").fielddefs)
    except ValueError as error:
        return str(error)


@cache
def _standard_types(is_ros1: bool) -> Typestore:
    types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)
    types.register(
        get_types_from_msg("float64 position\nfloat64 max_effort", "control_msgs/msg/GripperCommand")
    )
    return types


def is_standard(type_name: str) -> bool:
    return any(type_name in _standard_types(is_ros1).types for is_ros1 in (False, True))
