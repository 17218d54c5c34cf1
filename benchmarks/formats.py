"""Time the conversion of RLDS and ROS bags, against reading and decoding them alone.

JPEG decodes much faster than video, so scaling, encoding and hashing weigh more here than in
`benchmarks.convert`. A bag is read once for its table and once for each camera. On a busy machine, trust the
comparison by CPU time.
"""

import argparse
import json
import struct
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from io import BytesIO, StringIO
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image
from rosbags.highlevel import AnyReader

from benchmarks.convert import scenery
from benchmarks.timing import hardware, print_table
from egopipe.base.machine import usable_cores
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.formats import bags, rlds
from egopipe.data.sources.formats.rlds.records import example_class
from egopipe.data.sources.listing import FileTree
from tests.support import bags as bag_writer
from tests.support import rlds as rlds_writer
from tests.support.converting import convert

EPISODES, FRAMES = 6, 200


def _jpegs(height: int, width: int, seed: int, quality: int) -> list[bytes]:
    """Return JPEG frames of a drifting scene with sensor noise."""
    noise = np.random.default_rng(seed).integers(0, 6, (height + FRAMES, width, 3), np.uint8)
    frames = (
        np.minimum(each[:height, :width], 250) + noise[n : n + height]
        for n, each in enumerate(scenery(FRAMES, seed))
    )
    return [simplejpeg.encode_jpeg(each, quality, colorsubsampling="420") for each in frames]


def generated_rlds(folder: Path, height: int, width: int) -> Path:
    cameras = {
        f"steps/observation/{name}": _jpegs(height, width, seed, 95)
        for seed, name in enumerate(("image", "wrist_image"))
    }
    episodes = [rlds_writer.episode(number, FRAMES) | cameras for number in range(2 * EPISODES)]
    return rlds_writer.write_rlds(folder, {"train": [episodes[start::4] for start in range(4)]})


def generated_bags(folder: Path, storage: str) -> Path:
    """Write bags with two cameras at 30 Hz, and the states and commands of 14 joints at 100 Hz."""
    cameras, names = [_jpegs(480, 640, seed, 95) for seed in range(2)], [f"joint_{n}" for n in range(14)]
    suffix = ".bag" if storage == "ros1" else ""
    for episode in range(EPISODES):
        with bag_writer.recording(folder / f"run_{episode}{suffix}", storage) as bag:
            for camera, frames in enumerate(cameras):
                for number, data in enumerate(frames):
                    bag.compressed(f"/camera_{camera}/image_raw/compressed", number * 100 / 3, data)
            for number in range(FRAMES * 10 // 3):
                for shift, topic in enumerate(("/joint_states", "/joint_commands")):
                    bag.joints(
                        topic, 10 * number, names, np.sin(np.arange(14) + episode + (number + shift) / 50)
                    )
    return folder


def _decode(data: bytes) -> int:
    if data.startswith(b"\xff\xd8"):
        return simplejpeg.decode_jpeg(data).size > 0
    return data.startswith(b"\x89PNG") and np.asarray(Image.open(BytesIO(data))).size > 0


def decode_shard(path: Path, cameras: Collection[str]) -> int:
    frames = 0
    with path.open("rb") as file:
        while header := file.read(12):
            example = example_class().FromString(file.read(struct.unpack("<QI", header)[0]))
            file.read(4)
            for entry in example.features.entries:
                if entry.key.rpartition("/")[2] in cameras:
                    frames += sum(map(_decode, entry.feature.bytes.value))
    return frames


def decode_bag(path: Path) -> int:
    frames = 0
    with AnyReader([path], default_typestore=bag_writer.types_of(False)) as reader:
        for connection, _, data in reader.messages():
            message: Any = reader.deserialize(data, connection.msgtype)
            if connection.msgtype.endswith("Image"):
                frames += _decode(message.data.tobytes()) if hasattr(message, "format") else 1
    return frames


def decode_alone(source: Path, cameras: Collection[str]) -> int:
    """Parses every message and decodes every image, with a thread for each file, and keeps nothing."""
    tree = FileTree.on_disk(source)
    with ThreadPoolExecutor(usable_cores()) as pool:
        if shards := [
            tree.file(name) for name in rlds.files(tree, ReadSettings()) if not name.endswith(".json")
        ]:
            return sum(pool.map(lambda shard: decode_shard(shard, cameras), shards))
        return sum(pool.map(decode_bag, [tree.file(place.name) for place in bags.find(tree).values()]))


def _timed(work: Callable[[], object]) -> tuple[float, float]:
    wall, processor = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - processor


def compare(label: str, source: Path, size: int | None, repeats: int) -> list[object]:
    cameras: set[str] = set()
    counts = []

    def stage() -> None:
        with tempfile.TemporaryDirectory() as results, redirect_stderr(StringIO()):
            store = convert(source, {"images.size": size}, Path(results), usable_cores())
            cameras.update(camera for episode in store.episodes for camera in episode.cameras)

    def decoding() -> None:
        counts.append(decode_alone(source, cameras))

    runs = [(*_timed(stage), *_timed(decoding)) for _ in range(repeats)]
    staged, staged_cpu, alone, alone_cpu = map(median, zip(*runs, strict=True))
    rates = (f"{counts[0] / taken:,.0f}" for taken in (alone, staged))
    return [label, *rates, f"{alone / staged:.0%}", f"{alone_cpu / staged_cpu:.0%}"]


GENERATED: dict[str, tuple[str, Callable[[Path], Path]]] = {
    "rlds": ("RLDS, 224x224", lambda folder: generated_rlds(folder, 224, 224)),
    "droid": ("RLDS, 180x320", lambda folder: generated_rlds(folder, 180, 320)),
    "mcap": ("MCAP, 480x640", lambda folder: generated_bags(folder, "mcap")),
    "sqlite3": ("SQLite, 480x640", lambda folder: generated_bags(folder, "sqlite3")),
    "ros1": ("ROS 1, 480x640", lambda folder: generated_bags(folder, "ros1")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="an RLDS dataset or bags; default: generated")
    parser.add_argument("--generated", nargs="+", choices=GENERATED, default=list(GENERATED))
    parser.add_argument("--size", type=json.loads, default=224, help="images.size, which may be null")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    given = [(arguments.source.name, lambda _: arguments.source)] if arguments.source else []
    print(hardware())
    rows = []
    with tempfile.TemporaryDirectory() as scratch, redirect_stderr(StringIO()):  # imports are not timed
        convert(rlds_writer.write_numbered(Path(scratch, "warm-up")))
    for label, write in given or map(GENERATED.get, arguments.generated):
        with tempfile.TemporaryDirectory() as scratch:
            source = write(Path(scratch))
            time.sleep(2)  # a file that was written just now is hashed each time that it is asked for
            rows.append(compare(label, source, arguments.size, arguments.repeats))
    print_table(
        ["Source", "Decoding alone, frames a second", "The stage", "Fraction", "Fraction by CPU time"], rows
    )


if __name__ == "__main__":
    main()
