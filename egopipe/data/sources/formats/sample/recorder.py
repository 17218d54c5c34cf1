"""Saves the generated demonstrations in LeRobot's v3.0 layout."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from egopipe.base.files import sync, write_json
from egopipe.data.sources.formats.sample.motion import JOINTS, ScriptedMotion, demonstrate
from egopipe.data.sources.formats.sample.scene import CAMERAS, HEIGHT, WIDTH, draw

EPISODES = 48
FPS = 50
TASK = "uncap the pen"

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES_PER_VIDEO = 16


def record(root: Path) -> None:
    """Generates the sample's videos, table and metadata in `root`."""
    episodes = [demonstrate(seed) for seed in range(EPISODES)]
    with ThreadPoolExecutor(len(CAMERAS)) as pool:
        places = list(pool.map(lambda camera: _write_videos(root, camera, episodes), CAMERAS))
    lengths = np.array([len(episode.state) for episode in episodes])
    listing = {
        "episode_index": range(len(episodes)),
        "tasks": [[TASK]] * len(episodes),
        "length": lengths,
        "data/chunk_index": np.zeros_like(lengths),
        "data/file_index": np.zeros_like(lengths),
        "dataset_from_index": lengths.cumsum() - lengths,
        "dataset_to_index": lengths.cumsum(),
        **{name: values for columns in places for name, values in columns.items()},
    }
    _save(root / "meta/episodes/chunk-000/file-000.parquet", listing)
    # LeRobot takes the text from the pandas index.
    pd.DataFrame({"task_index": [0]}, pd.Index([TASK], name="task")).to_parquet(root / "meta/tasks.parquet")
    _save(root / _DATA_PATH.format(chunk_index=0, file_index=0), _rows(episodes, lengths))
    write_json(root / "meta/info.json", _info(lengths))


def _write_videos(root: Path, camera: str, episodes: Sequence[ScriptedMotion]) -> dict[str, list[float]]:
    """Writes a camera's videos, and returns the columns that say where each episode is in them."""
    key = f"observation.images.{camera}"
    places = []
    for file_index, first in enumerate(range(0, len(episodes), _EPISODES_PER_VIDEO)):
        batch = episodes[first : first + _EPISODES_PER_VIDEO]
        _encode(root / _VIDEO_PATH.format(video_key=key, chunk_index=0, file_index=file_index), camera, batch)
        ends = np.cumsum([0, *(len(episode.state) for episode in batch)]) / FPS
        places += [(0, file_index, start, end) for start, end in pairwise(ends)]
    fields = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
    return {f"videos/{key}/{field}": [place[n] for place in places] for n, field in enumerate(fields)}


def _encode(path: Path, camera: str, episodes: Sequence[ScriptedMotion]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        # One thread, since x264's output depends on their number.
        options = {"preset": "ultrafast", "crf": "16", "g": "10", "threads": "1"}
        stream = container.add_stream("libx264", FPS, options, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        for episode in episodes:
            for frame in range(len(episode.state)):
                image = av.VideoFrame.from_ndarray(draw(episode, frame, camera), format="rgb24")
                container.mux(stream.encode(image))
        container.mux(stream.encode(None))
    sync(path)


def _rows(episodes: Sequence[ScriptedMotion], lengths: np.ndarray) -> dict[str, Any]:
    frame_index = np.concatenate([np.arange(length) for length in lengths])
    return {
        "observation.state": [row for episode in episodes for row in episode.state],
        "action": [row for episode in episodes for row in episode.action],
        "timestamp": (frame_index / FPS).astype(np.float32),
        "frame_index": frame_index,
        "episode_index": np.repeat(np.arange(len(episodes)), lengths),
        "index": np.arange(len(frame_index)),
        "task_index": np.zeros_like(frame_index),
    }


def _info(lengths: np.ndarray) -> dict[str, Any]:
    names = [f"{side}_{joint}" for side in ("left", "right") for joint in JOINTS]
    joints = {"dtype": "float32", "shape": [len(names)], "names": names}
    video = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3], "names": ["height", "width", "channels"]}
    counter = {"dtype": "int64", "shape": [1], "names": None}
    return {
        "codebase_version": "v3.0",
        "robot_type": "generated",
        "fps": FPS,
        "total_episodes": len(lengths),
        "total_frames": int(lengths.sum()),
        "total_tasks": 1,
        "chunks_size": 1000,
        "splits": {"train": f"0:{len(lengths)}"},
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH,
        "features": {
            "observation.state": joints,
            "action": joints,
            **{f"observation.images.{camera}": video for camera in CAMERAS},
            "timestamp": {**counter, "dtype": "float32"},
            **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), counter),
        },
    }


def _save(path: Path, columns: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    sync(path)
