"""RLDS datasets, written and read at the level of protobuf's wire format, with none of egopipe's code."""

import json
import struct

import google_crc32c
import numpy as np

from tests.support.formats import jpeg
from tests.support.numbered import numbered_frames, states


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def feature(values):
    if isinstance(values, list):
        return field(1, b"".join(field(1, each) for each in values))
    if values.dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, values.astype(np.int64).ravel().tolist()))))


def masked(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def framed(data, size=None):
    length = struct.pack("<Q", len(data) if size is None else size)
    return length + masked(length) + data + masked(data)


def record(entries):
    pairs = (field(1, field(1, key.encode()) + field(2, feature(each))) for key, each in entries.items())
    return framed(field(1, b"".join(pairs)))


def tensor(*shape, dtype="float32", encoding="none"):
    dimensions = {"dimensions": [str(size) for size in shape]} if shape else {}
    return {"tensor": {"shape": dimensions, "dtype": dtype, "encoding": encoding}}


def image(channels=3, dtype="uint8"):
    return {"image": {"shape": {"dimensions": ["-1", "-1", str(channels)]}, "dtype": dtype}}


STEPS = {
    "action": tensor(7),
    "observation/state": tensor(7),
    "observation/image": image(),
    "observation/wrist_image": image(),
    "language_instruction": {"text": {}},
}


def episode(number, length):
    return {
        "steps/action": states(number, length, 7) + 0.5,
        "steps/observation/state": states(number, length, 7),
        "steps/observation/image": [jpeg(each) for each in numbered_frames(0, number, length)],
        "steps/observation/wrist_image": [jpeg(each) for each in numbered_frames(1, number, length)],
        "steps/language_instruction": [f"tâche {number}".encode()] * length,
    }


def nested(flat):
    groups = {}
    for key, each in flat.items():
        head, _, rest = key.partition("/")
        groups.setdefault(head, {})[rest] = each
    return {"featuresDict": {"features": {key: own.get("") or nested(own) for key, own in groups.items()}}}


def write_rlds(folder, splits, steps=STEPS, name="lab"):
    """Write an RLDS dataset. `splits` gives each split's shards, and a shard is a list of episodes."""
    folder.mkdir(parents=True, exist_ok=True)
    listed = [{"name": key, "shardLengths": [str(len(s)) for s in own]} for key, own in splits.items()]
    (folder / "dataset_info.json").write_text(json.dumps({"name": name, "splits": listed}))
    features = nested({"steps": {"sequence": {"feature": nested(steps), "length": "-1"}}})
    (folder / "features.json").write_text(json.dumps(features))
    for split, shards in splits.items():
        for index, episodes in enumerate(shards):
            with (folder / f"{name}-{split}.tfrecord-{index:05}-of-{len(shards):05}").open("wb") as file:
                file.writelines(map(record, episodes))
    return folder


def write_numbered(folder, lengths=(3, 2, 4)):
    first, *others = (episode(number, length) for number, length in enumerate(lengths))
    return write_rlds(folder, {"train": [[first], others]})


def fields(data):
    """Yield the payloads of a message whose fields all state their length."""
    position = 0
    while position < len(data):
        size = shift = 0
        while True:
            position += 1
            size, shift = size | (data[position] & 127) << shift, shift + 7
            if data[position] < 128:
                break
        yield data[position + 1 : position + 1 + size]
        position += 1 + size


def read_plainly(shard):
    """Yields each record's byte strings by key. A list of numbers is one of them."""
    with shard.open("rb") as file:
        while header := file.read(12):
            (features,) = fields(file.read(struct.unpack("<QI", header)[0] + 4)[:-4])
            entries = map(fields, fields(features))
            yield {key.decode(): list(fields(next(fields(each)))) for key, each in entries}
