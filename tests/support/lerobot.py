"""Coded LeRobot datasets in every layout, and ways to alter them."""

import io
import json
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support.coded import coded_frames, coded_state, write_video
from tests.support.files import edit_json

TASKS = ("pick the cube", "ouvre la boîte")
V2_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V2_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
V3_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
V3_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
V3_LISTING = "meta/episodes/chunk-000/file-000.parquet"


def write_lerobot(
    root,
    lengths=(5, 7, 6),
    version="v2.1",
    cameras=("top", "wrist"),
    *,
    fps=30,
    per_data_file=2,
    per_video_file=(3, 2),
    image_format=None,
    data_path=None,
    video_path=None,
    **encoding,
):
    """Write a coded LeRobot dataset.

    `lengths` may map ids to lengths. `image_format`, "PNG" or "JPEG", puts the frames inside the tables.
    """
    lengths = lengths if isinstance(lengths, dict) else dict(enumerate(lengths))
    shared = version == "v3.0"
    data_path = data_path or (V3_DATA if shared else V2_DATA)
    video_path = video_path or (V3_VIDEO if shared else V2_VIDEO)
    keys = [f"observation.images.{camera}" for camera in cameras]
    tables, videos, listings, index = defaultdict(list), defaultdict(list), [], 0
    for position, (episode, length) in enumerate(lengths.items()):
        fields = {"episode_index": episode, "episode_chunk": episode // 1000, "chunk_index": 0}
        listing = {"episode_index": episode, "tasks": [TASKS[episode % 2]], "length": length}
        rows = _rows(episode, length, index, fps)
        for camera, key in enumerate(keys):
            frames = coded_frames(camera, episode, range(length))
            if image_format:
                rows[key] = [{"bytes": encoded(frame, image_format), "path": None} for frame in frames]
                continue
            file = position // per_video_file[camera]
            video = videos[video_path.format(video_key=key, file_index=file, **fields)]
            place = (0, file, len(video) / fps, (len(video) + length) / fps)
            if shared:
                names = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
                listing |= {f"videos/{key}/{name}": value for name, value in zip(names, place, strict=True)}
            video += frames
        file = position // per_data_file
        tables[data_path.format(file_index=file, **fields)].append(pa.table(rows))
        if shared:
            listing |= {"data/chunk_index": 0, "data/file_index": file}
            listing |= {"dataset_from_index": index, "dataset_to_index": index + length}
        listings.append(listing)
        index += length

    for name, parts in tables.items():
        _save(root / name, pa.concat_tables(parts))
    for name, frames in videos.items():
        write_video(root / name, frames, fps, **encoding)
    _write_lists(root, listings, shared)
    vector = {"dtype": "float32", "shape": [3], "names": ["episode", "frame", "wave"]}
    camera = {"dtype": "image" if image_format else "video", "shape": [32, 64, 3]}
    info = {
        "codebase_version": version,
        "fps": fps,
        "total_episodes": len(lengths),
        "total_frames": index,
        "chunks_size": 1000,
        "data_path": data_path,
        "video_path": None if image_format else video_path,
        "features": {"observation.state": vector, "action": vector, **dict.fromkeys(keys, camera)},
    }
    (root / "meta/info.json").write_text(json.dumps(info, indent=2))
    return root


def _rows(episode, length, index, fps):
    state = coded_state(episode, range(length))
    return {
        "observation.state": list(state),
        "action": list(state + 0.5),
        "timestamp": (np.arange(length) / fps).astype(np.float32),
        "frame_index": np.arange(length),
        "episode_index": np.full(length, episode),
        "index": index + np.arange(length),
        "task_index": np.full(length, episode % 2),
    }


def _write_lists(root, listings, shared):
    if shared:
        _save(root / V3_LISTING, pa.Table.from_pylist(listings))
        _save(root / "meta/tasks.parquet", pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}))
        return
    (root / "meta").mkdir(exist_ok=True)
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    for name, rows in (("episodes", listings), ("tasks", tasks)):
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (root / f"meta/{name}.jsonl").write_text(lines, encoding="utf-8")


def _save(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def encoded(frame, kind):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, kind, **({"quality": 95} if kind == "JPEG" else {}))
    return file.getvalue()


def table_file(root, episode):
    return root / V2_DATA.format(episode_chunk=0, episode_index=episode)


def video_file(root, episode, camera="top"):
    key = f"observation.images.{camera}"
    return root / V2_VIDEO.format(episode_chunk=0, episode_index=episode, video_key=key)


def edit_info(root, **fields):
    edit_json(root / "meta/info.json", **fields)


def edit_features(root, features):
    edit_info(root, features=json.loads((root / "meta/info.json").read_bytes())["features"] | features)


def edit_table(path, change):
    """Rewrite a Parquet file after `change` has altered its columns, a dict of lists, in place."""
    columns = pq.read_table(path).to_pydict()
    change(columns)
    pq.write_table(pa.table(columns), path)


def edit_tables(root, change):
    for path in root.glob("data/*/*.parquet"):
        edit_table(path, change)
