"""Opening a bag with the library `rosbags`.

The message definitions in a bag are never used, since the library turns them into Python code and runs that.
Only the standard messages that it ships are decoded.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from egopipe.base.errors import InputError
from egopipe.data.sources import limits
from egopipe.data.sources.bags import METADATA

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
        is_ros1 = self.path.suffix == ".bag" and self.path.is_file()
        with ExitStack() as stack:
            with self.explaining():
                path = self.path.absolute()
                if re.search("[?#%]", str(path)):  # the library puts the path into SQLite's address as it is
                    link = Path(
                        stack.enter_context(TemporaryDirectory()),
                        f"bag{'' if path.is_dir() else path.suffix}",
                    )
                    link.symlink_to(path)
                    path = link
                reader = stack.enter_context(rosbag1.Reader(path) if is_ros1 else rosbag2.Reader(path))
            yield OpenBag(self, reader, is_ros1)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (InputError, PermissionError):
            raise
        except Exception as error:  # the library also lets through the errors of SQLite and the decompressors
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise InputError(
                f"{self.path} is truncated, damaged or no ROS bag: {cause}. Copy it again. If its recorder "
                "was killed, `mcap recover`, `ros2 bag reindex` or `rosbag reindex` may repair it."
            ) from error


class OpenBag:
    def __init__(self, bag: Bag, reader: Any, is_ros1: bool) -> None:
        self._bag, self._reader = bag, reader
        self._types = _standard_types(is_ros1)
        self._decode = self._types.deserialize_ros1 if is_ros1 else self._types.deserialize_cdr
        self.version = 1 if is_ros1 else 2
        self.topics: dict[str, str] = {c.topic: c.msgtype for c in reader.connections if c.msgcount}

    def messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        """Yields the topic, the nanosecond of receipt and the content, in the order of receipt."""
        connections = [each for each in self._reader.connections if each.topic in topics]
        with self._bag.explaining():
            for connection, received, data in self._reader.messages(connections) if connections else ():
                yield connection.topic, received, self._decode(memoryview(data), connection.msgtype)


@cache
def _standard_types(is_ros1: bool) -> Typestore:
    types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)
    types.register(
        get_types_from_msg("float64 position\nfloat64 max_effort", "control_msgs/msg/GripperCommand")
    )
    return types
