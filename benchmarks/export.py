"""Time `export --dataset` against LeRobot's own writer, on the same episodes.

The source's frames become two HDF5 recordings with JPEG frames: many short episodes of small frames, and a
few long ones at full size. Both writers get them from egopipe's reader, and encode with the same codec and
options. LeRobot gets the fastest of its settings. The third row is the source itself, whose videos egopipe
copies and LeRobot's writer must encode. Imports are not timed.
"""

import argparse
import logging
import resource
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

import av
import h5py
import numpy as np
import simplejpeg
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from benchmarks.feeding import megabytes
from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.base.machine import usable_cores
from egopipe.commands.export.dataset import export_dataset
from egopipe.commands.export.dataset_videos import lossy_encoding
from egopipe.config.loading import load_config
from egopipe.data.lerobot_files.layout import CAMERA
from egopipe.data.sources.episode import Camera, Episode
from egopipe.data.sources.formats.sample import ensure_sample
from egopipe.data.sources.opening import open_source
from egopipe.images import stored_size
from egopipe.plan.dag import Dag
from egopipe.stages.convert.encoding import frame_size, to_rgb
from egopipe.stages.table import open_dag

SMALL_SIDE, SHORT_EPISODE = 128, 40
STREAMING = {"streaming_encoding": True, "encoder_drop_on_full": False}


def dag_of(source: Path, episodes: Sequence[str] | None, scratch: Path) -> Dag:
    chosen = [f"datasets.d.episodes.include={list(episodes)}"] if episodes else []
    # JPEGs in ALOHA's layout could be BGR, which makes no difference to the time.
    settings = [f"datasets.d.source={source}", "datasets.d.accept=[swapped_colors]", *chosen]
    return open_dag(load_config([], [f"results={scratch}", *settings]))


def episodes_of(dag: Dag) -> Sequence[Episode]:
    config = dag.config.dataset("d")
    return open_source(config.source, config, dag.layout).episodes


def pixels(camera: Camera, side: int | None = None) -> Iterator[np.ndarray]:
    for frame in camera.frames():
        yield to_rgb(frame, *stored_size(*frame_size(frame, "A frame"), side), "A frame")


def write_hdf5(folder: Path, episodes: Sequence[Episode], side: int | None, length: int | None) -> Path:
    """Write the episodes in ALOHA's layout, cut into pieces of `length` frames."""
    folder.mkdir()
    for number, episode in enumerate(episodes):
        table = episode.table()
        jpegs = {
            name: [
                simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420") for frame in pixels(camera, side)
            ]
            for name, camera in episode.cameras().items()
        }
        step = length or table.length
        for start in range(0, table.length - step + 1, step):
            rows = slice(start, start + step)
            with h5py.File(folder / f"episode_{number}{start:05}.hdf5", "w") as file:
                file.attrs["fps"] = table.fps
                file["observations/qpos"], file["action"] = table.state[rows], table.action[rows]
                for name, own in jpegs.items():
                    images = file.create_dataset(
                        f"observations/images/{name}", (step,), h5py.vlen_dtype("u1")
                    )
                    for row, data in enumerate(own[rows]):
                        images[row] = np.frombuffer(data, np.uint8)
    return folder


def with_lerobot(dag: Dag, out: Path, settings: Mapping[str, Any], most_frames: int | None = None) -> None:
    episodes = episodes_of(dag)[: 1 if most_frames else None]
    first = episodes[0].table()
    features = {
        key: {"dtype": "float32", "shape": rows.shape[1:], "names": None}
        for key, rows in (("observation.state", first.state), ("action", first.action))
    }
    for name, camera in episodes[0].cameras().items():
        shape = next(pixels(camera)).shape
        features[CAMERA + name] = {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}
    ours = lossy_encoding(shape[:2])
    g, crf, preset = (ours.options[key] for key in ("g", "crf", "preset"))
    encoder = RGBEncoderConfig(vcodec="h264", pix_fmt=ours.pix_fmt, g=int(g), crf=int(crf), preset=preset)
    dataset = LeRobotDataset.create(
        "local/out", round(first.fps), features, out, rgb_encoder=encoder, **settings
    )
    for episode in episodes:
        table, cameras = episode.table(), episode.cameras()
        for row, frames in enumerate(islice(zip(*map(pixels, cameras.values()), strict=True), most_frames)):
            values = {"observation.state": table.state[row], "action": table.action[row], "task": "pick"}
            dataset.add_frame(
                values | {CAMERA + name: each for name, each in zip(cameras, frames, strict=True)}
            )
        dataset.save_episode()
    dataset.finalize()


def psnr(episode: Episode, out: Path) -> str:
    """Compare the first episode's first camera with what a dataset holds of it."""
    name, camera = next(iter(episode.cameras().items()))
    with av.open(str(min((out / "videos" / f"{CAMERA}{name}").rglob("*.mp4")))) as video:
        pairs = islice(zip(pixels(camera), video.decode(video=0), strict=False), 0, 100, 7)
        error = np.mean([np.square(a - b.to_ndarray(format="rgb24").astype(float)).mean() for a, b in pairs])
    return f"{10 * np.log10(255**2 / error):.1f} dB" if error else "exact"


def cpu_seconds(work: Callable[[], object]) -> float:
    def used() -> float:
        return sum(
            sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    before = used()
    work()
    return used() - before


def compare(label: str, dag: Dag, scratch: Path, clock: Callable[..., float], repeats: int) -> list[object]:
    def timed(out: Path, write: Callable[[Path], None]) -> float:
        shutil.rmtree(out, ignore_errors=True)
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            return clock(lambda: write(out))

    theirs, ours, cores = scratch / "theirs", scratch / "ours", usable_cores()
    candidates = [STREAMING | {"encoder_threads": n} for n in {1, cores}] + [
        {"image_writer_threads": 2 * cores}
    ]
    trials = [partial(with_lerobot, dag, settings=each, most_frames=SHORT_EPISODE) for each in candidates]
    timed(theirs, trials[0])  # it imports more on its first use
    best = candidates[np.argmin([timed(theirs, trial) for trial in trials])]
    contenders = {
        "LeRobot": partial(timed, theirs, partial(with_lerobot, dag, settings=best)),
        "egopipe": partial(timed, ours, partial(export_dataset, dag, "d", public=False)),
    }
    times = alternating_medians(contenders, repeats)
    episodes = episodes_of(dag)
    frames = sum(episode.table().length * len(episode.cameras()) for episode in episodes)
    print(f"{label}: LeRobot is fastest with {best}", flush=True)
    return [
        f"{label}: {frames:,} frames in {len(episodes)}",
        *(
            f"{taken:.2f} s, {megabytes(out)}, {psnr(episodes[0], out)}"
            for taken, out in zip(times.values(), (theirs, ours), strict=True)
        ),
        f"{times['LeRobot'] / times['egopipe']:.1f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", nargs="?", type=Path, help="a LeRobot dataset with videos; default: generated"
    )
    parser.add_argument("--episodes", type=int, default=4, help="how many of its episodes to take")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that does other work too")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = (arguments.source or ensure_sample("aloha_pen", scratch / "sources")).resolve()
        episodes = episodes_of(dag_of(source, None, scratch))[: arguments.episodes]
        inputs = {
            "HDF5, small": (write_hdf5(scratch / "small", episodes, SMALL_SIDE, SHORT_EPISODE), None),
            "HDF5, full size": (write_hdf5(scratch / "large", episodes, None, None), None),
            "LeRobot videos": (source, [episode.id for episode in episodes]),
        }
        clock = cpu_seconds if arguments.cpu_time else seconds
        rows = [
            compare(label, dag_of(*chosen, scratch / "results"), scratch, clock, arguments.repeats)
            for label, chosen in inputs.items()
        ]
    print(hardware())
    print_table(["Input, and its episodes", "LeRobot's writer", "egopipe", "Speed"], rows)


if __name__ == "__main__":
    main()
