"""Compare WindowLoader and LeRobotView with LeRobot and lerobot-lancedb, on a LeRobot v3 dataset.

Every reader returns uint8 batches, with a thread or a persistent worker on each core. Only the native store
gives the same images as the peers; the others were shrunk once, at conversion, which is not timed.
"""

import os
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
import zarr

from benchmarks.feeding import (
    Loop,
    WorkerLoop,
    argument_parser,
    built_once,
    converted,
    files_of,
    megabytes,
    steady_rates,
    warm,
)
from benchmarks.timing import hardware, print_table, seconds
from egopipe import LeRobotView, WindowLoader
from egopipe.base.hashes import fingerprint
from egopipe.base.machine import usable_cores
from egopipe.data.sources.formats.sample import ensure_sample
from egopipe.data.store import Store

BATCH = 32
ONE_FRAME = {"action": range(50)}  # ACT, SmolVLA, pi0.5
TWO_FRAMES = {"images": [-1, 0], "state": [-1, 0], "action": range(-1, 15)}  # Diffusion Policy
SAMPLES = {"one frame": ONE_FRAME, "two frames": TWO_FRAMES}
STORES = {"native": ["size=null", "codec=jpeg"], "default": [], "raw": ["codec=raw"]}
LEROBOT, LANCE, DECODING = "LeRobot, torchcodec", "lerobot-lancedb", "A loop that only decodes"


def lerobot_source(given: Path | None, results: Path) -> Path:
    return (given or ensure_sample("aloha_pen", results / "sources")).resolve()


def window_loop(store: Store, offsets: dict) -> Loop:
    """Return a loop over a WindowLoader.

    Each loop continues the stream, so that none finds its frames in the processor's cache.
    """
    done = 0

    def loop(batches: int) -> WindowLoader:
        nonlocal done
        done += batches
        return WindowLoader(store, BATCH, offsets, start_step=done - batches, steps=done)

    return loop


def decoding_loop(store: Store) -> Loop:
    """Return the upper bound: a loop whose threads only decode JPEGs that are already in memory."""
    jpegs = [
        jpeg
        for episode in store.manifest.episodes[:20]
        for camera in episode.cameras.values()
        for jpeg in zarr.open_array((store.path / episode.path / camera.shard).parent, mode="r")[:]
    ]
    largest = max(np.prod(simplejpeg.decode_jpeg_header(jpeg)[:2]) for jpeg in jpegs)
    out = np.empty((BATCH * len(store.cameras), largest * 3), np.uint8)
    threads, rng = usable_cores(), np.random.default_rng(0)

    def decode(chosen: list[int], first: int) -> None:
        for slot in range(first, len(out), threads):
            simplejpeg.decode_jpeg(jpegs[chosen[slot]], buffer=out[slot])

    def loop(batches: int) -> Iterator[list[None]]:
        with ThreadPoolExecutor(threads) as pool:
            draws = rng.integers(len(jpegs), size=(batches, len(out))).tolist()
            for parts in [pool.map(partial(decode, chosen), range(threads)) for chosen in draws]:
                yield list(parts)

    return loop


def in_seconds(offsets: dict, camera_keys: list[str], fps: float) -> dict[str, list[float]]:
    keys = {"images": camera_keys, "state": ["observation.state"], "action": ["action"]}
    return {key: [step / fps for step in steps] for name, steps in offsets.items() for key in keys[name]}


def peer_loops(source: Path, lance: Path, offsets: dict) -> dict[str, Loop]:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot_lancedb import LanceDBDataset, lance_mp_context

    meta = LeRobotDataset("local/data", source).meta
    settings = {"delta_timestamps": in_seconds(offsets, meta.camera_keys, meta.fps), "return_uint8": True}
    return {
        LEROBOT: WorkerLoop(
            LeRobotDataset("local/data", source, video_backend="torchcodec", **settings), BATCH
        ),
        LANCE: WorkerLoop(LanceDBDataset(root=lance, **settings), BATCH, lance_mp_context()),
    }


def view_loop(store: Store, offsets: dict) -> Loop:
    meta = LeRobotView(store).meta
    return WorkerLoop(
        LeRobotView(store, in_seconds(offsets, meta.camera_keys, meta.fps), return_uint8=True), BATCH
    )


def frame_size(store: Store) -> str:
    cameras = store.manifest.episodes[0].cameras.values()
    return ", ".join(sorted({f"{camera.height}x{camera.width}" for camera in cameras}))


def compare(source: Path, stores: dict[str, Store], results: Path, repeats: int) -> dict:
    from lerobot_lancedb.convert import convert

    lance = built_once(results / f"lance-{fingerprint(str(source))}", partial(convert, root=source))
    native, default = stores["native"], stores["default"]
    readers = {LEROBOT: (native, source), LANCE: (native, lance)}  # the size of its frames, and its data
    loops = {}
    for sample, offsets in SAMPLES.items():
        loops |= {(name, sample): loop for name, loop in peer_loops(source, lance, offsets).items()}
        for name, store in stores.items():
            loops[f"WindowLoader, {name} store", sample] = window_loop(store, offsets)
            readers[f"WindowLoader, {name} store"] = store, store
        for name in ("native", "default"):
            loops[f"LeRobotView, {name} store", sample] = view_loop(stores[name], offsets)
            readers[f"LeRobotView, {name} store"] = stores[name], stores[name]
    if all(camera.codec == "jpeg" for camera in default.manifest.episodes[0].cameras.values()):
        loops[DECODING, "one frame"] = decoding_loop(default)
        readers[DECODING] = default, default
    rates = steady_rates({key: (loop, readers[key[0]][1]) for key, loop in loops.items()}, 1.0, repeats)

    def both(reader: str, over: str | None, style: str) -> str:
        values = [rates[reader, each] / (rates[over, each] if over else 1 / BATCH) for each in SAMPLES]
        return " / ".join(style.format(value) for value in values)

    print_table(
        [
            "Reader",
            "Frames",
            "Disk",
            "Samples/s, one / two frames",
            "Against LeRobot",
            "Against lerobot-lancedb",
        ],
        [
            [
                name,
                frame_size(frames),
                megabytes(data),
                both(name, None, "{:,.0f}"),
                *(both(name, peer, "{:.1f}x") for peer in (LEROBOT, LANCE)),
            ]
            for name, (frames, data) in readers.items()
            if name != DECODING
        ],
    )
    if ceiling := rates.get((DECODING, "one frame")):
        fraction = rates["WindowLoader, default store", "one frame"] / ceiling
        print(f"\n{DECODING} gives {ceiling * BATCH:,.0f} samples/s; WindowLoader reaches {fraction:.0%}.")
    return rates


def waits_ms(store: Store, period: float, batches: int) -> np.ndarray:
    """Time each `next` of a consumer that sleeps between batches, as it does while a GPU works."""
    warm(store)
    loop, waits = iter(WindowLoader(store, BATCH, ONE_FRAME, steps=batches + 10)), []
    for _ in range(batches + 1):
        waits.append(seconds(partial(next, loop)))
        time.sleep(period)
    return 1000 * np.array(waits[1:])  # the first batch cannot be ready before it is asked for


def cold_rate(store: Store) -> float:
    """Return samples a second with a cold page cache. It reads at most an epoch, so no frame is cached."""
    loader = WindowLoader(
        store, BATCH, ONE_FRAME, steps=min(200, max(1, sum(map(len, store.episodes)) // BATCH))
    )
    for path in files_of(store):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return len(loader) * BATCH / seconds(lambda: sum(1 for _ in loader))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="by default the generated sample")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "lancedb fork support")  # only the other readers' workers are forked
    source = lerobot_source(options.source, options.results)
    stores = {name: converted(source, options.results, name, *images) for name, images in STORES.items()}
    print(f"{source.name}: batches of {BATCH}, uint8, a thread or worker on each of {hardware()}")
    rates = compare(source, stores, options.results, options.repeats)

    rows = []
    for name, store in stores.items():
        period = 2 / rates[f"WindowLoader, {name} store", "one frame"]
        waits = waits_ms(store, period, max(200, round(4 / period)))
        rows.append([name, len(waits), *(f"{wait:.2f}" for wait in np.percentile(waits, [50, 99, 100]))])
    print_table(["Store, at half its rate", "Batches", "Median wait, ms", "99th percentile", "Longest"], rows)
    if hasattr(os, "posix_fadvise"):
        print(
            f"\nWith a cold page cache the default store gives {cold_rate(stores['default']):,.0f} samples/s."
        )


if __name__ == "__main__":
    main()
