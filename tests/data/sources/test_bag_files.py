"""The files of bags as other programs write them, and those that unpack to too much."""

import sqlite3
import struct
import tracemalloc
from contextlib import closing

import pyarrow as pa
import pytest

from egopipe.base.errors import InputError
from egopipe.data.sources import limits
from egopipe.data.sources.formats.bags import storage
from tests.support.bags import Recorder, recording, write_steady
from tests.support.numbered import assert_frames, read

MAGIC = b"\x89MCAP0\r\n"


def record(kind, *parts):
    """Text and dictionaries' bytes get their length, as the MCAP specification says."""
    body = b"".join(struct.pack("<I", len(p)) + p.encode() if isinstance(p, str) else p for p in parts)
    return struct.pack("<BQ", kind, len(body)) + body


def write_mcap(path, *, profile="", encoding="cdr", compression=None, has_summary=False, filler=0):
    """Six joint states in two chunks that overlap in time, beside topics that ROS cannot decode."""
    bag = Recorder(encoding == "ros1")
    for number in (0, 2, 4, 1, 3, 5):
        bag.joints("/joint_states", 100 * number, ["a"], [number])
    serialize = bag.store.serialize_ros1 if bag.is_ros1 else bag.store.serialize_cdr
    kinds = [
        (
            "/joint_states",
            "sensor_msgs/JointState" if bag.is_ros1 else "sensor_msgs/msg/JointState",
            "",
            encoding,
        ),
        ("/grasp/_action/feedback", "lab/action/Grasp_FeedbackMessage", "unknown", "cdr"),
        ("/notes", "Note", "jsonschema", "json"),
    ]
    declared = b"".join(
        record(3, struct.pack("<H", n), name, language, "")
        + record(4, struct.pack("<HH", n, n), topic, own, "")
        for n, (topic, name, language, own) in enumerate(kinds, 1)
    )
    data, indexes = MAGIC + record(1, profile, "test") + declared, b""
    for half in (bag.messages[:3], bag.messages[3:]):
        first, last = half[0][0], half[-1][0]
        messages = [(1, time, bytes(serialize(each, each.__msgtype__))) for time, _, each in half]
        messages += [(2, last, b"?"), (3, last, b"{}" + bytes(filler))]
        plain = b"".join(
            record(5, struct.pack("<HIQQ", n, 0, time, time), body) for n, time, body in messages
        )
        if compression is None:
            data += plain
            continue
        packed = pa.compress(plain, compression, asbytes=True) if compression else plain
        stated = len(plain) - filler
        chunk = record(
            6,
            struct.pack("<QQQI", first, last, stated, 0),
            compression,
            struct.pack("<Q", len(packed)),
            packed,
        )
        place, sizes = (
            struct.pack("<QQQQ", first, last, len(data), len(chunk)),
            struct.pack("<QQ", len(packed), stated),
        )
        indexes += record(8, place, "", bytes(8), compression, sizes)
        data += chunk
    data += record(15, bytes(4))
    counts = struct.pack("<QHIIIIQQI" + "HQ" * 3, 10, 3, 3, 0, 0, 2, 0, 0, 30, 1, 6, 2, 2, 3, 2)
    summary = declared + record(11, counts) + indexes if has_summary else b""
    path.write_bytes(data + summary + record(2, struct.pack("<QQI", len(data) * has_summary, 0, 0)) + MAGIC)
    return path


@pytest.mark.parametrize("has_summary", [False, True])
@pytest.mark.parametrize(
    ("compression", "encoding"), [(None, "cdr"), ("", "ros1"), ("zstd", "cdr"), ("lz4", "cdr")]
)
def test_mcap_without_a_profile_or_message_indexes(tmp_path, compression, encoding, has_summary):
    source = read(
        write_mcap(tmp_path / "a.mcap", encoding=encoding, compression=compression, has_summary=has_summary)
    )
    assert source.episodes[0].table().state[:, 0].tolist() == [*range(6)]
    assert [each.split()[0] for each in source.left_out] == ["/grasp/_action/feedback", "/notes"]


def test_mcap_that_ros_did_not_write_is_not_called_damaged(tmp_path):
    with pytest.raises(InputError, match="as protobuf") as raised:
        read(write_mcap(tmp_path / "a.mcap", encoding="protobuf"))
    assert "damaged" not in str(raised.value)


def test_a_database_with_a_definition_of_unknown_encoding(tmp_path):
    (file,) = write_steady(tmp_path / "run", storage="sqlite3").glob("*.db3")
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        assert database.execute("UPDATE message_definitions SET encoding = 'unknown'").rowcount
    assert_frames(read(tmp_path).episodes[0], 0, range(4))


def test_a_changed_byte_in_a_compressed_chunk_is_damage(tmp_path):
    (file,) = write_steady(tmp_path / "run", compression="STORAGE").glob("*.mcap")
    data = file.read_bytes()
    start = data.index(b"\x28\xb5\x2f\xfd")
    file.write_bytes(data[:start] + b"\0" + data[start + 1 :])
    with pytest.raises(InputError, match="damaged"):
        read(tmp_path).episodes[0].table()


def peak_of_refusal(path):
    read(write_steady(path.parent / "warm"))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"unpacks to .* the limit is 4 MiB"):
            read(path, cameras=[]).episodes[0].table()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "compression"),
    [("mcap", "STORAGE"), ("mcap", "FILE"), ("sqlite3", "MESSAGE"), ("ros1", "LZ4"), ("ros1", "BZ2")],
)
def test_unpacking_stops_at_the_limit(tmp_path, monkeypatch, kind, compression):
    path = tmp_path / ("run.bag" if kind == "ros1" else "run")
    with recording(path, kind, compression) as bag:
        bag.array("/cmd", 0, [0] * 2**22)
    monkeypatch.setattr(limits, "MAX_READ_BYTES", 2**22)
    monkeypatch.setattr(storage, "_MAX_EXPANSION", 1)
    assert peak_of_refusal(path) < 2**24


def test_a_chunk_that_understates_its_size(tmp_path, monkeypatch):
    path = write_mcap(tmp_path / "a.mcap", compression="zstd", has_summary=True, filler=2**25)
    monkeypatch.setattr(limits, "MAX_READ_BYTES", 2**22)
    assert peak_of_refusal(path) < 2**24
