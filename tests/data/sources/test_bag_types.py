"""Messages of custom types, which the serializers of `rosbags` write and egopipe's own decoder reads."""

import builtins

import numpy as np
import pytest
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

from egopipe.base.errors import InputError
from egopipe.data.sources.formats.bags.container import TopicType
from egopipe.data.sources.formats.bags.definitions import CustomType
from tests.support.bags import recording
from tests.support.numbered import read

TYPES = {
    "lab/msg/Part": "int16 code\nfloat32[2] limits\nstring label",
    "lab/msg/Arm": (
        "uint8 IDLE=0\nstd_msgs/Header header\nbool on\nstring[] joint_names\nfloat64[] position\n"
        "float64[] empty\nuint8 mode\nlab/Part hand\nlab/Part[] tools\nint64 count"
    ),
    "lab/msg/Group": "string name\nfloat32[] cmd",
}


def store_of(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, text in TYPES.items():
        store.register(get_types_from_msg(text, name))
    return store


@pytest.mark.parametrize("storage", ["mcap", "sqlite3", "ros1"])
def test_custom_types_are_read_by_their_definitions(tmp_path, storage):
    with recording(tmp_path / ("run.bag" if storage == "ros1" else "run"), storage) as bag:
        bag.store = store_of(bag.is_ros1)
        for n in range(5):
            part = bag.make("lab/Part", -n, np.float32([n, 0.5]), "x" * n)
            fields = (True, ["b", "a"], np.array([n, -n / 2]), np.zeros(0), 3, part, [part] * n, 2**20 + n)
            bag.add("/arm", 100 * n + 70 * (n == 2), bag.make("lab/Arm", bag.header(100 * n), *fields))
            bag.add("/commands/group", 100 * n, bag.make("lab/Group", "arm", np.float32([n + 1, 7])))
    source = read(tmp_path, state=["/arm.position", "/arm.hand", "/arm.count"])
    table = source.episodes[0].table()
    assert table.state_names == (
        "a",
        "b",
        "arm.hand.code",
        "arm.hand.limits.0",
        "arm.hand.limits.1",
        "arm.count",
    )
    assert table.state.tolist() == [[-n / 2, n, -n, n, 0.5, 2**20 + n] for n in range(5)]
    assert (table.fps, table.action.tolist()) == (10, [[n + 1, 7] for n in range(5)])
    assert "position" in read(tmp_path).left_out[0]


@pytest.mark.parametrize("little_endian", [True, False])
def test_idl_in_either_byte_order_is_decoded_without_running_code(monkeypatch, little_endian):
    idl = "module lab { module msg { struct Tip { octet a; double b; sequence<short> c; }; }; };"
    store = get_typestore(Stores.EMPTY)
    store.register(get_types_from_idl(idl))
    message = store.types["lab/msg/Tip"](7, 2.5, np.int16([-1, 300]))
    data = bytes(store.serialize_cdr(message, "lab/msg/Tip", little_endian=little_endian))
    kind = TopicType("lab/msg/Tip", "cdr", "ros2idl", f"{'=' * 80}\nIDL: lab/msg/Tip\n{idl}")
    with monkeypatch.context() as patch:
        for name in ("exec", "eval", "compile"):
            patch.setattr(builtins, name, None)
        found = CustomType(kind, kind.name, {}).decode(data)
    assert (found.a, found.b, found.c.tolist()) == (7, 2.5, [-1, 300])


@pytest.mark.parametrize(
    ("definition", "data", "cause"),
    [
        ("lab/Odd[] parts\nfloat64 x", b"", "contains itself"),
        ("float64 x\n" + "# " * 2**18, b"", "too large"),
        ("float64[] x", b"\xff\xff\xff\x7f", "damaged"),
        ("float32 x", bytes(16), "longer than its definition"),
    ],
    ids=["recursive", "long", "short message", "long message"],
)
def test_a_definition_that_does_not_fit_is_refused(tmp_path, definition, data, cause):
    with Writer(tmp_path / "run", version=8, storage_plugin=StoragePlugin.MCAP) as writer:
        connection = writer.add_connection("/arm", "lab/msg/Odd", msgdef=definition, rihs01="0")
        writer.write(connection, 1, b"\0\1\0\0" + data)
    with pytest.raises(InputError, match=cause):
        read(tmp_path, state=["/arm"], action=[]).episodes[0].table()


@pytest.mark.parametrize("names", [[], [""], [" ", ""]])
def test_blank_joint_names_count_as_none(tmp_path, names):
    with recording(tmp_path / "run") as bag:
        for n in range(3):
            bag.joints("/joint_command", 100 * n, names, [n, -n])
    assert read(tmp_path).episodes[0].table().action.tolist() == [[n, -n] for n in range(3)]
