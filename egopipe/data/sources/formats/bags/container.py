"""The interface that the three kinds of bag file share."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

# A topic, the nanosecond at which the recorder received the message, and its serialized content.
RawMessage = tuple[str, int, bytes]


class TopicType(NamedTuple):
    """The type of a topic's messages, and how the bag defines it."""

    name: str  # such as sensor_msgs/msg/JointState
    encoding: str  # cdr in ROS 2 and ros1 in ROS 1; other programs write json or protobuf
    language: str = ""  # of the definition: ros1msg, ros2msg, ros2idl, or another that is not read
    definition: str = ""


class Container(Protocol):
    """One open file of a bag."""

    @property
    def topics(self) -> Mapping[str, TopicType]:
        """The topics that have messages."""

    def messages(self, topics: Collection[str]) -> Iterator[RawMessage]:
        """Yields these topics' messages in the order of receipt."""
