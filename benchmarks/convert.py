"""Measure conversion: its speed against decoding alone, its memory, and its growth with the episodes.

"The stage" is all of the work, from hashing the source to writing the report. "The command" adds Python's
start and imports. Decoding alone is the limit that neither can pass.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path

import av
import h5py
import numpy as np

from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.base.machine import usable_cores
from tests.support.coded import write_video
from tests.support.converting import convert
from tests.support.lerobot import write_lerobot

PARTS = ("speed", "memory", "growth")


def scenery(frames: int, seed: int) -> list[np.ndarray]:
    """Return 480x640 frames of a drifting texture."""
    coarse = np.random.default_rng(seed).integers(0, 256, (90, 160, 3), np.uint8)
    wide = av.VideoFrame.from_ndarray(coarse).reformat(1280, 720, interpolation="BICUBIC").to_ndarray()
    return [
        np.ascontiguousarray(wide[n % 240 : n % 240 + 480, n % 640 : n % 640 + 640]) for n in range(frames)
    ]


def generated_source(root: Path) -> Path:
    """Write twelve episodes with LeRobot's default encoding: AV1 with a keyframe every second frame."""
    write_lerobot(root, [200] * 12, cameras=["top"])
    first, *others = sorted(root.rglob("*.mp4"))
    write_video(first, scenery(200, 0), codec="libsvtav1")
    for other in others:
        shutil.copyfile(first, other)
    return root


def decode_alone(source: Path, files_at_once: int, threads_each: int) -> int:
    def decode(path: Path) -> int:
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads_each
            return sum(1 for _ in container.decode(stream))

    with ThreadPoolExecutor(files_at_once) as pool:
        return sum(pool.map(decode, sorted(source.rglob("*.mp4"))))


@contextmanager
def _on_cores(count: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def stage_seconds(source: Path, cores: int) -> float:
    """Time the whole stage, from hashing the source to writing the report."""
    with tempfile.TemporaryDirectory() as results, _on_cores(cores), redirect_stderr(StringIO()):
        return seconds(lambda: convert(source, results=Path(results), threads=cores))


def run_command(source: Path, cores: int) -> tuple[float, float]:
    """Return the seconds and peak megabytes of `egopipe convert`, with Python's start and imports."""
    script = "import sys; from egopipe.cli import main; main(sys.argv[1:])"
    with tempfile.TemporaryDirectory() as results, _on_cores(cores):
        arguments = ["convert", "--dataset", "d", "--source", str(source), "--results", results]
        usage = []

        def run() -> None:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen([sys.executable, "-c", script, *arguments], **quiet)
            _, status, used = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, arguments)
            usage.append(used)

        return seconds(run), usage[0].ru_maxrss * 1024 / 1e6


def compare_speed(source: Path, repeats: int) -> None:
    cores, files = usable_cores(), len(list(source.rglob("*.mp4")))
    counts = []

    def decoding(files_at_once: int, threads_each: int) -> Callable[[], float]:
        return lambda: seconds(lambda: counts.append(decode_alone(source, files_at_once, threads_each)))

    baselines = {
        "Decoding alone, a thread for each file": decoding(min(files, 4 * cores), 1),
        "Decoding alone, the decoder's threads": decoding(1, cores),
    }
    contenders = {
        "The stage": lambda: stage_seconds(source, cores),
        "The stage, one core": lambda: stage_seconds(source, 1),
        "The command": lambda: run_command(source, cores)[0],
        "The command, one core": lambda: run_command(source, 1)[0],
    }
    times = alternating_medians(baselines | contenders, repeats)
    ceiling = min(times[name] for name in baselines)
    rows = []
    for name, taken in times.items():
        on_one_core = times.get(f"{name}, one core")
        fraction = "" if name.endswith("one core") else f"{ceiling / taken:.0%}"
        speed_up = f"{on_one_core / taken:.2f}x" if on_one_core else ""
        rows.append([name, f"{taken:.1f}", f"{counts[0] / taken:,.0f}", fraction, speed_up])
    print_table(
        [source.name, "Seconds", "Frames a second", "Of the faster decoding", "Against one core"], rows
    )


def show_memory(scratch: Path, frames: int) -> None:
    """Print the peak memory of converting one raw ALOHA episode.

    Its four cameras are links to one array, to spare the disk.
    """
    path = scratch / "aloha/episode_0.hdf5"
    path.parent.mkdir()
    images = scenery(20, 0)
    with h5py.File(path, "w") as file:
        joints = np.random.default_rng(0).normal(size=(frames, 14)).astype(np.float32)
        file["observations/qpos"], file["action"] = joints, joints + 1
        cameras = file.create_group("observations/images")
        pixels = cameras.create_dataset("cam_high", (frames, 480, 640, 3), np.uint8, chunks=(1, 480, 640, 3))
        for number in range(frames):
            pixels[number] = images[number % len(images)]
        for name in ("cam_low", "cam_left_wrist", "cam_right_wrist"):
            cameras[name] = pixels
    taken, peak = run_command(path.parent, usable_cores())
    path.unlink()
    row = [
        f"{frames:,} frames, four cameras, 480x640",
        f"{frames * 4 * 480 * 640 * 3 / 1e9:.1f}",
        f"{taken:.0f}",
        f"{peak:.0f}",
    ]
    print_table(["HDF5 episode", "Pixels, GB", "Seconds", "Peak memory, MB"], [row])


def show_growth(scratch: Path) -> None:
    """Print the time per episode at two dataset sizes.

    All episodes share one table and one video, which is where quadratic time would hide.
    """
    rows = []
    for episodes in (300, 3000):
        shared = {"per_data_file": episodes, "per_video_file": [episodes]}
        source = write_lerobot(scratch / str(episodes), [20] * episodes, "v3.0", ["top"], **shared)
        taken = stage_seconds(source, usable_cores())
        rows.append([f"{episodes:,}", f"{taken:.1f}", f"{1000 * taken / episodes:.1f}"])
    print_table(["Episodes of 20 small frames", "Seconds", "Milliseconds each"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", nargs="?", type=Path, help="a LeRobot dataset with videos; default: generated"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--hdf5-frames", type=int, default=5000)
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        convert(write_lerobot(scratch / "warm-up"))  # so that the stage's timings hold no imports
        if "memory" in arguments.parts:
            show_memory(scratch, arguments.hdf5_frames)
        if "speed" in arguments.parts:
            compare_speed(arguments.source or generated_source(scratch / "generated"), arguments.repeats)
        if "growth" in arguments.parts:
            show_growth(scratch)


if __name__ == "__main__":
    main()
