"""Frame-numbered bags, made by the writers of the library `rosbags`."""

from contextlib import contextmanager
from functools import cache

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from tests.support.coded import code, coded_frame
from tests.support.formats import jpeg

START, MS = 1_700_000_000 * 10**9, 10**6
JOINTS = ("elbow", "joint_2", "joint_10")  # in the order in which they are stored
TOP, WRIST = "/top/color/image_raw/compressed", "/wrist/image_raw"


@cache
def types_of(is_ros1):
    return get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)


class Recorder:
    """Collects a bag's messages. Times are milliseconds, and a message arrives `late` after its stamp."""

    def __init__(self, is_ros1):
        self.is_ros1, self.store, self.messages = is_ros1, types_of(is_ros1), []

    def make(self, kind, *values, **named):
        return self.store.types[kind.replace("/", "/msg/")](*values, **named)

    def header(self, time):
        stamp = self.make(
            "builtin_interfaces/Time", *divmod(0 if time is None else START + round(time * MS), 10**9)
        )
        sequence_number = [0] if self.is_ros1 else []
        return self.make("std_msgs/Header", *sequence_number, stamp, "")

    def add(self, topic, time, message):
        self.messages.append((START + round(time * MS), topic, message))

    def joints(self, topic, time, names, values, late=0.5, stamped=True):
        values = np.array(values, np.float64)
        header = self.header(time if stamped else None)
        self.add(
            topic,
            time + late,
            self.make("sensor_msgs/JointState", header, [*names], values, -values, values[:0]),
        )

    def array(self, topic, time, values):
        layout = self.make("std_msgs/MultiArrayLayout", [], 0)
        self.add(topic, time, self.make("std_msgs/Float64MultiArray", layout, np.array(values, np.float64)))

    def compressed(self, topic, time, data, label="rgb8; jpeg compressed bgr8", late=25):
        data = np.frombuffer(data, np.uint8)
        self.add(topic, time + late, self.make("sensor_msgs/CompressedImage", self.header(time), label, data))

    def raw(self, topic, time, pixels, encoding="rgb8", late=10, padding=0):
        lines = np.pad(pixels.reshape(len(pixels), -1), [(0, 0), (0, padding)])
        size = (*pixels.shape[:2], encoding, 0, lines.shape[1])
        self.add(topic, time + late, self.make("sensor_msgs/Image", self.header(time), *size, lines.ravel()))


@contextmanager
def recording(path, storage="mcap", compression=None):
    """Yield a `Recorder`, and then write its messages as a bag. `storage` is mcap, sqlite3 or ros1."""
    recorder = Recorder(storage == "ros1")
    yield recorder
    path.parent.mkdir(parents=True, exist_ok=True)
    if recorder.is_ros1:
        writer, serialize = rosbag1.Writer(path), recorder.store.serialize_ros1
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
        serialize = recorder.store.serialize_cdr
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for time, topic, message in sorted(recorder.messages, key=lambda each: each[0]):
            if topic not in connections:
                connections[topic] = writer.add_connection(
                    topic, message.__msgtype__, typestore=recorder.store
                )
            writer.write(connections[topic], time, serialize(message, message.__msgtype__))


def frame(camera, episode, number):
    return coded_frame(code(camera, episode, number), height=16)


def joint_values(number):
    return [number + place / 4 for place in range(len(JOINTS))]


def write_steady(path, episode=0, frames=4, storage="mcap", compression=None):
    """Write a bag with a camera at 10 Hz, and joints and commands that come just before each frame."""
    with recording(path, storage, compression) as bag:
        for number in range(frames):
            bag.compressed(TOP, 100 * number + 5, jpeg(frame(0, episode, number)))
            bag.joints("/joint_states", 100 * number, JOINTS, joint_values(number))
            bag.joints("/joint_commands", 100 * number, JOINTS, joint_values(number + 0.5))
    return path
