"""Opens bags with the `rosbags` library.

Only the standard messages that it ships are decoded. A bag's own message definitions are never used, since
the library would turn them into Python code and run it.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.data.sources import limits
from egopipe.data.sources.formats.bags import METADATA

try:
    from rosbags import rosbag1, rosbag2
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore
    from rosbags.typesys.store import Typestore
except ImportError as error:
    raise InputError(
        "The source holds ROS bags, which need the package rosbags. "
        "Install it with `pip install 'egopipe[ros]'`."
    ) from error


@dataclass(frozen=True)
class Bag:
    path: Path  # a file or a folder
    files: tuple[Path, ...]

    @contextmanager
    def opened(self) -> Iterator["OpenBag"]:
        for file in self.files:
            (limits.check_metadata_file if file.name == METADATA else limits.check_file)(file)
            _refuse_a_pending_log(file)
        is_ros1 = self.path.suffix == ".bag" and self.path.is_file()
        with ExitStack() as stack:
            with self.explaining():
                reader = rosbag1.Reader if is_ros1 else rosbag2.Reader
                readers = [stack.enter_context(reader(_plain_path(part, stack))) for part in self._parts]
            yield OpenBag(self, readers, is_ros1)

    @cached_property
    def _parts(self) -> list[Path]:
        """The bag's files in order, or its folder if the library has to decompress them.

        Files are preferred. Given a folder, the library parses its metadata each time, and skips the messages
        of a file whose QoS differs from the listed one.
        """
        if not self.path.is_dir():
            return [self.path]
        facts = yaml.safe_load((self.path / METADATA).read_bytes())["rosbag2_bagfile_information"]
        parts = [self.path / PurePosixPath(name).name for name in facts["relative_file_paths"]]
        listed = {METADATA, *(part.name.removesuffix(".zstd") for part in parts)}
        if others := [file.name for file in self.files if file.name.removesuffix(".zstd") not in listed]:
            raise InputError(
                f"{self.path} holds {some(others)}, which its {METADATA} does not list. Move other files "
                "out of its folder, or run `ros2 bag reindex`."
            )
        is_packed = str(facts.get("compression_mode") or "none").lower() != "none"
        return [self.path] if is_packed or not set(parts) <= set(self.files) else parts

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (InputError, PermissionError):
            raise
        except Exception as error:  # the library also lets through the errors of SQLite and the decompressors
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise InputError(
                f"{self.path} is truncated, damaged or not a ROS bag: {cause}. Copy it again. If its "
                "recorder was killed, `mcap recover`, `ros2 bag reindex` or `rosbag reindex` may repair it."
            ) from error


def _refuse_a_pending_log(file: Path) -> None:
    """Refuses a database with a write-ahead log.

    The library would ignore the log and lose the last messages.
    """
    log = file.with_name(f"{file.name}-wal")
    if file.suffix == ".db3" and log.is_file() and log.stat().st_size:
        raise InputError(
            f"{file} was not closed, and its last messages may be in {log.name}. When its recorder has "
            f"ended, run `sqlite3 {file.name} 'PRAGMA wal_checkpoint'` in its folder."
        )


def _plain_path(path: Path, stack: ExitStack) -> Path:
    """Returns the path, or a temporary link to it if it has characters that the library's SQLite URI
    misreads.
    """
    if not re.search("[?#%]", str(path.absolute())):
        return path.absolute()
    link = Path(stack.enter_context(TemporaryDirectory()), f"bag{'' if path.is_dir() else path.suffix}")
    link.symlink_to(path.absolute())
    return link


class OpenBag:
    def __init__(self, bag: Bag, readers: Sequence[Any], is_ros1: bool) -> None:
        self._bag, self._readers = bag, readers
        self._types = _standard_types(is_ros1)
        self._decode = self._types.deserialize_ros1 if is_ros1 else self._types.deserialize_cdr
        self.version = 1 if is_ros1 else 2
        self.topics: dict[str, str] = {
            each.topic: each.msgtype for reader in readers for each in reader.connections if each.msgcount
        }

    def messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        """Yields the topic, the nanosecond of receipt and the content, in the order of receipt."""
        with self._bag.explaining():
            for reader in self._readers:
                connections = [each for each in reader.connections if each.topic in topics]
                for connection, received, data in reader.messages(connections) if connections else ():
                    yield connection.topic, received, self._decode(memoryview(data), connection.msgtype)


@cache
def _standard_types(is_ros1: bool) -> Typestore:
    types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)
    types.register(
        get_types_from_msg("float64 position\nfloat64 max_effort", "control_msgs/msg/GripperCommand")
    )
    return types
