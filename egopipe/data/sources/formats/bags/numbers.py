"""Extracts named numbers from standard ROS messages."""

import dataclasses
from collections.abc import Iterator, Sequence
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
_NOT_MEASUREMENTS = ("header", "layout", "covariance", "__msgtype__")


class Column(NamedTuple):
    """A topic, or one field of a topic of joints."""

    topic: str
    field: str = ""  # of joints: empty for their positions, else `velocity` or `effort`

    def __str__(self) -> str:
        return f"{self.topic}.{self.field}" if self.field else self.topic


def columns_of(topic: str, message_type: str) -> list[Column]:
    if message_type in (JOINT_STATE, TRAJECTORY):
        return [Column(topic, field) for field in _JOINT_FIELDS]
    return [Column(topic)] if message_type in _PLAIN else []


def numbers_in(message: Any, column: Column, where: object) -> tuple[Sequence[str], Sequence[float]]:
    """Returns a message's dimension names and values. Both are empty if it leaves the field empty."""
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
        pairs = list(_flattened(message, column.topic.strip("/")))
        return [name for name, _ in pairs], [value for _, value in pairs]
    if not len(values):
        return (), ()
    if not names:
        names = [f"{column.topic.strip('/')}.{number}" for number in range(len(values))]
    if len(set(names)) != len(values) or len(names) != len(values):
        raise InputError(
            f"A message on {column} in {where} has {len(values)} values for the joints {', '.join(names)}. "
            "Leave the episode out, or choose another topic."
        )
    return names, values.tolist()


def _flattened(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, np.ndarray):
        yield from ((f"{name}.{number}", each) for number, each in enumerate(value.tolist()))
    elif isinstance(value, int | float):
        yield name, value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if not field.name.endswith(_NOT_MEASUREMENTS):
                inner = name if field.name == "data" else f"{name}.{field.name}"
                yield from _flattened(getattr(value, field.name), inner)
