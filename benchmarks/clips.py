"""Compare ClipLoader, reading videos or a store, with a dataset that seeks with PyAV."""

import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch.utils.data import Dataset
from torchvision.transforms import v2

from benchmarks.feeding import (
    Loop,
    WorkerLoop,
    argument_parser,
    built_once,
    converted,
    megabytes,
    steady_rates,
)
from benchmarks.timing import hardware, print_table
from egopipe import ClipLoader
from egopipe.data.loaders.order import Runs
from egopipe.data.sources.formats.video import VIDEO_SUFFIXES
from egopipe.data.store import Store
from egopipe.images import resize, stored_size

BATCH, CLIP_LEN, IMAGE_SIZE = 8, 8, 112


class SeekingDataset(Dataset):
    """Seeks to the keyframe before each clip, converts only the clip's frames, and augments them as uint8.

    With `longest_side` it also scales frames down as it converts their colours, as ClipLoader does.
    """

    def __init__(self, root: Path, longest_side: int | None = None) -> None:
        self._paths = sorted(path for path in root.glob("*/*") if path.suffix.lower() in VIDEO_SUFFIXES)
        self._classes = sorted({path.parent.name for path in self._paths})
        self._stamps = [_time_stamps(path) for path in self._paths]
        self._clips = Runs([max(0, len(stamps) - CLIP_LEN + 1) for stamps in self._stamps])
        self._longest_side = longest_side
        self._reformatter = VideoReformatter()
        self._transform = v2.Compose(
            [
                v2.RandomResizedCrop(IMAGE_SIZE, scale=(0.25, 1.0)),
                v2.RandomHorizontalFlip(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), inplace=True),
            ]
        )

    def __len__(self) -> int:
        return self._clips.total

    def __getitem__(self, index: int) -> dict:
        video, start = self._clips.locate(np.array(index))
        path, stamp = self._paths[video], self._stamps[video][start]
        with av.open(str(path)) as container:
            stream = container.streams.best("video")
            stream.codec_context.thread_count = 1  # there is a worker on every core already
            container.seek(stamp, stream=stream)
            wanted = islice((frame for frame in container.decode(stream) if frame.pts >= stamp), CLIP_LEN)
            pixels = np.stack([self._rgb(frame) for frame in wanted])
        clip = self._transform(torch.from_numpy(pixels).permute(0, 3, 1, 2))
        return {"clips": clip, "label": self._classes.index(path.parent.name)}

    def _rgb(self, frame: av.VideoFrame) -> np.ndarray:
        height, width = stored_size(frame.height, frame.width, self._longest_side)
        return self._reformatter.reformat(frame, width, height, "rgb24").to_ndarray()


def _time_stamps(path: Path) -> list[int]:
    with av.open(str(path)) as container:
        packets = container.demux(container.streams.best("video"))
        return sorted(packet.pts for packet in packets if packet.size and not packet.is_discard)


def _write_video(path: Path, seed: int) -> None:
    """Write three seconds of a pan over a textured scene: 720p H.264, B-frames, a keyframe each second."""
    rng = np.random.default_rng(seed)
    layers = [
        resize(rng.integers(256, size=(9 * k, 16 * k, 3), dtype=np.uint8), 900, 1600) for k in (1, 4, 24)
    ]
    scene = np.average(layers, axis=0, weights=[4, 2, 1]).astype(np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "g": "30", "b": "2500k"})
        stream.height, stream.width, stream.pix_fmt = 720, 1280, "yuv420p"
        for frame in range(90):
            view = scene[frame : frame + 720, 3 * frame : 3 * frame + 1280]
            noisy = np.clip(view, 0, 252) + rng.integers(4, size=(720, 1280, 1), dtype=np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noisy, "rgb24")))
        container.mux(stream.encode())


def generate_videos(root: Path) -> None:
    """Write four times as many videos as ClipLoader keeps open, so that most clips have to open theirs."""
    for label in range(2):
        folder = root / f"class{label}"
        folder.mkdir(parents=True)
        _write_video(folder / "0.mp4", label)
        for number in range(1, 32):
            shutil.copyfile(folder / "0.mp4", folder / f"{number}.mp4")


def clip_loop(source: Path | Store, batch_size: int) -> Loop:
    """Return a loop of full batches. All loops use one loader, so videos are indexed once, as the peer's."""
    loader = ClipLoader(source, batch_size, CLIP_LEN, IMAGE_SIZE)
    if len(loader) < 2:
        raise SystemExit(f"{source} holds too few clips to fill a batch of {batch_size}.")

    def full_batches() -> Iterator[dict]:
        while True:
            yield from (batch for batch in loader if len(batch["label"]) == batch_size)

    return lambda batches: islice(full_batches(), batches)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="root/class/*.mp4; by default generated videos")
    options = parser.parse_args()
    root = (options.source or built_once(options.results / "videos", generate_videos)).resolve()
    store = converted(root, options.results, "clips")
    plain, scaling = "PyAV dataset", "PyAV dataset that scales early"
    loops = {
        plain: WorkerLoop(SeekingDataset(root), BATCH),
        scaling: WorkerLoop(SeekingDataset(root, 2 * IMAGE_SIZE), BATCH),
        "ClipLoader, videos": clip_loop(root, BATCH),
        "ClipLoader, store": clip_loop(store, BATCH),
    }
    data = dict.fromkeys(loops, root) | {"ClipLoader, store": store}
    rates = steady_rates({name: (loop, data[name]) for name, loop in loops.items()}, 3.5, options.repeats)
    print(f"{root.name}: float32 batches of {BATCH}x{CLIP_LEN}x3x{IMAGE_SIZE}x{IMAGE_SIZE} on {hardware()}")
    print_table(
        ["Reader", "Disk", "Clips/s", "Against the first", "Against the second"],
        [
            [
                name,
                megabytes(data[name]),
                f"{rate * BATCH:,.0f}",
                *(f"{rate / rates[peer]:.2f}x" for peer in (plain, scaling)),
            ]
            for name, rate in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
