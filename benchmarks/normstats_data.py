"""A generated LeRobot v3.0 set of any length. All its episodes share one short video."""

from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from egopipe.base.files import write_json

WIDTH, FPS, EPISODE_LENGTH = 14, 50, 250
_EPISODES_PER_FILE = 2000  # about 100 MB, where LeRobot starts a new file
_CAMERA, _FRAME_SHAPE = "observation.images.top", (480, 640, 3)
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


def generate(root: Path, frames: int, *, with_video: bool) -> Path:
    episodes = np.arange(frames // EPISODE_LENGTH)
    for first in range(0, len(episodes), _EPISODES_PER_FILE):
        path = root / _DATA_PATH.format(chunk_index=0, file_index=first // _EPISODES_PER_FILE)
        _save(path, _rows(episodes[first : first + _EPISODES_PER_FILE]))
    _save(root / "meta/episodes/chunk-000/file-000.parquet", _listing(episodes))
    _save(root / "meta/tasks.parquet", {"task_index": [0], "task": ["wave"]})
    write_json(root / "meta/info.json", _info(len(episodes)))
    if with_video:
        _write_video(root / _VIDEO_PATH.format(video_key=_CAMERA, chunk_index=0, file_index=0))
    return root


def _rows(episodes: np.ndarray) -> dict[str, Any]:
    """Return table columns in which each joint swings at its own pace. The action leads by two frames."""
    rng = np.random.default_rng(episodes[0])
    centre, reach, pace, phase = rng.uniform(size=(4, len(episodes), 1, WIDTH))
    seconds = np.arange(EPISODE_LENGTH + 2)[:, None] / FPS
    path = centre + reach * np.sin(2 * np.pi * (pace * seconds / 2 + phase))
    state = path[:, :-2] + rng.normal(scale=1e-3, size=path[:, :-2].shape)
    frame_index = np.tile(np.arange(EPISODE_LENGTH), len(episodes))
    return {
        "observation.state": pa.FixedSizeListArray.from_arrays(state.astype(np.float32).ravel(), WIDTH),
        "action": pa.FixedSizeListArray.from_arrays(path[:, 2:].astype(np.float32).ravel(), WIDTH),
        "timestamp": (frame_index / FPS).astype(np.float32),
        "frame_index": frame_index,
        "episode_index": episodes.repeat(EPISODE_LENGTH),
        "index": episodes[0] * EPISODE_LENGTH + np.arange(len(frame_index)),
        "task_index": np.zeros_like(frame_index),
    }


def _listing(episodes: np.ndarray) -> dict[str, Any]:
    same_for_all = {
        "tasks": ["wave"],
        "length": EPISODE_LENGTH,
        "data/chunk_index": 0,
        f"videos/{_CAMERA}/chunk_index": 0,
        f"videos/{_CAMERA}/file_index": 0,
        f"videos/{_CAMERA}/from_timestamp": 0.0,
        f"videos/{_CAMERA}/to_timestamp": EPISODE_LENGTH / FPS,
    }
    return {
        "episode_index": episodes,
        "data/file_index": episodes // _EPISODES_PER_FILE,
        "dataset_from_index": episodes * EPISODE_LENGTH,
        "dataset_to_index": (episodes + 1) * EPISODE_LENGTH,
        **{name: [value] * len(episodes) for name, value in same_for_all.items()},
    }


def _info(episodes: int) -> dict[str, Any]:
    def feature(dtype: str, *shape: int) -> dict[str, Any]:
        return {"dtype": dtype, "shape": shape, "names": None}

    features = {name: feature("int64", 1) for name in ("frame_index", "episode_index", "index", "task_index")}
    features |= {name: feature("float32", WIDTH) for name in ("observation.state", "action")}
    features["timestamp"] = feature("float32", 1)
    features[_CAMERA] = feature("video", *_FRAME_SHAPE) | {"names": ["height", "width", "channels"]}
    totals = {"total_episodes": episodes, "total_frames": episodes * EPISODE_LENGTH, "total_tasks": 1}
    paths = {"data_path": _DATA_PATH, "video_path": _VIDEO_PATH}
    return {"codebase_version": "v3.0", "fps": FPS, **totals, **paths, "features": features}


def _write_video(path: Path) -> None:
    """Write a slow pan over a texture with detail at several scales, encoded with LeRobot's defaults."""
    height, width, _ = _FRAME_SHAPE
    rng = np.random.default_rng(0)
    scene = np.zeros((height, width, 3))
    for grain, contrast in (80, 170), (16, 50), (8, 12):
        layer = rng.uniform(0, contrast, (height // grain, width // grain, 3))
        scene += layer.repeat(grain, axis=0).repeat(grain, axis=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        options = {"g": "2", "crf": "30", "preset": "12"}
        stream = container.add_stream(
            "libsvtav1", FPS, options, width=width, height=height, pix_fmt="yuv420p"
        )
        for frame in range(EPISODE_LENGTH):
            image = np.roll(scene.astype(np.uint8), frame, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode(None))


def _save(path: Path, columns: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
