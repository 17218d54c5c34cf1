"""Extracts named numbers from ROS messages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from egopipe.base.errors import InputError

JOINT_STATE, TRAJECTORY = "sensor_msgs/msg/JointState", "trajectory_msgs/msg/JointTrajectory"
_JOINT_FIELDS = {"": "positions", "velocity": "velocities", "effort": "effort"}
_PLAIN = (
    *(f"std_msgs/msg/Float{bits}{array}" for bits in (32, 64) for array in ("", "MultiArray")),
    *(f"std_msgs/msg/{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    *(
        f"geometry_msgs/msg/{name}{stamped}"
        for name in ("Point", "Pose", "Quaternion", "Transform", "Twist", "Vector3", "Wrench")
        for stamped in ("", "Stamped")
    ),
    *("std_msgs/msg/Bool", "std_msgs/msg/Int32MultiArray", "nav_msgs/msg/Odometry", "sensor_msgs/msg/Imu"),
    *("sensor_msgs/msg/Joy", "control_msgs/msg/GripperCommand"),
)
_NOT_MEASUREMENTS = ("header", "layout", "covariance", "stamp", "__msgtype__")
_NAME_LISTS = ("joint_names", "joint_name", "names", "name")
_POSITIONS = re.compile(r"(?i)(.*[._])?(pos|positions?|q|angles?)")


class Column(NamedTuple):
    """A topic, or one field of a topic of joints or of a custom type."""

    topic: str
    field: str = ""  # of joints: empty for their positions, else `velocity` or `effort`

    def __str__(self) -> str:
        return f"{self.topic}.{self.field}" if self.field else self.topic

    @property
    def is_plain(self) -> bool:
        """Whether it is a whole topic or positions, whose joints' names need no suffix."""
        return not self.field or bool(_POSITIONS.fullmatch(self.field))


def custom_columns(topic: str, paths: Iterable[str]) -> list[Column]:
    """Returns the columns of a custom type: the whole topic, and each field that holds numbers."""
    fields = {
        ".".join(parts[:end]): None for parts in measurements(paths) for end in range(1, len(parts) + 1)
    }
    return [Column(topic, field) for field in ("", *fields)] if fields else []


def measurements(paths: Iterable[str]) -> list[list[str]]:
    """Returns the parts of those paths that are not in a header or the like."""
    split = (path.split(".") for path in paths)
    return [parts for parts in split if not any(part.endswith(_NOT_MEASUREMENTS) for part in parts)]


def columns_of(topic: str, message_type: str) -> list[Column]:
    if message_type in (JOINT_STATE, TRAJECTORY):
        return [Column(topic, field) for field in _JOINT_FIELDS]
    return [Column(topic)] if message_type in _PLAIN else []


class Numbers(NamedTuple):
    """The dimensions of one message. It has none if it leaves the field empty."""

    names: Sequence[str]
    values: Sequence[float]
    are_joints: bool


def numbers_in(message: Any, column: Column, where: object) -> Numbers:
    if message.__msgtype__ == JOINT_STATE:
        names, values = message.name, getattr(message, column.field or "position")
    elif message.__msgtype__ == TRAJECTORY:
        if len(message.points) > 1:
            raise InputError(
                f"{column} in {where} holds trajectories of {len(message.points)} points, and a row takes "
                "one target. Choose another topic with `action`."
            )
        names = message.joint_names
        values = getattr(message.points[0], _JOINT_FIELDS[column.field]) if message.points else ()
    else:
        try:
            values = attrgetter(column.field)(message) if column.field else message
        except AttributeError as error:
            raise InputError(
                f"{where} defines no {column}, as other bags do. Leave the episode out."
            ) from error
        names = _joint_names(message)
        if not (isinstance(values, np.ndarray) and len(names) == len(values)):
            pairs = list(_flattened(values, str(column).strip("/")))
            return Numbers([name for name, _ in pairs], [value for _, value in pairs], False)
    if not len(values):
        return Numbers((), (), True)
    if not any(map(str.strip, names)):  # `rostopic pub` fills in one blank name
        names = [f"{column.topic.strip('/')}.{number}" for number in range(len(values))]
    if len(set(names)) != len(values) or len(names) != len(values):
        raise InputError(
            f"A message on {column} in {where} has {len(values)} values for the joints {', '.join(names)}. "
            "Leave the episode out, or choose another topic."
        )
    return Numbers(names, values.tolist(), True)


def _joint_names(message: Any) -> Sequence[str]:
    """Returns the list of joints that a custom message has beside its arrays, if any."""
    lists = (getattr(message, name, None) for name in _NAME_LISTS)
    return next((each for each in lists if isinstance(each, list) and each and isinstance(each[0], str)), ())


def _flattened(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, np.ndarray):
        yield from ((f"{name}.{number}", each) for number, each in enumerate(value.tolist()))
    elif isinstance(value, int | float):
        yield name, value
    elif hasattr(value, "__msgtype__"):
        for field, inner in vars(value).items():
            if not field.endswith(_NOT_MEASUREMENTS):
                yield from _flattened(inner, name if field == "data" else f"{name}.{field}")
