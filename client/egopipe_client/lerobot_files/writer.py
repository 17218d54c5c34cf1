"""Append episodes to a dataset folder, so that it is whole at every moment."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from . import layout
from .layout import ABOUT, CAMERA, EPISODES, INFO, WORK, file_columns, file_name, has_episodes, is_writable
from .stats import column_stats, dataset_stats
from .videos import Encoding, Video, VideoEncoder

_DATA_MB, _VIDEO_MB = 100, 200
# LeRobot reads the tasks with pandas, and expects their texts as the index.
_TASKS_AS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": numpy, "metadata": None}
        for name, kind, numpy in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


@dataclass(frozen=True)
class Episode:
    columns: Mapping[str, np.ndarray]  # a row for each frame, by LeRobot's key
    tasks: Sequence[str]  # for each frame
    videos: Mapping[str, Video] = field(default_factory=dict)  # by LeRobot's key
    listed: Mapping[str, Any] = field(default_factory=dict)  # more columns for the list of episodes


def listed_episodes(root: Path) -> list[dict[str, Any]]:
    """Return the rows of the list of episodes."""
    return _read(root / EPISODES).to_pylist() if has_episodes(root) else []


class DatasetWriter:
    """Append episodes to a dataset folder. Threads may share a writer, and processes a folder.

    Files grow in a hidden folder, and `add` moves them into place. The next writer removes what a killed one
    left there.

    Args:
        names: The names of a column's dimensions, by its key.
        about: What to keep in `meta/egopipe.json`.
        error: The class of the errors that refuse a folder or an episode.
    """

    def __init__(
        self,
        root: Path,
        fps: float,
        names: Mapping[str, Sequence[str] | None] | None = None,
        about: Mapping[str, Any] | None = None,
        robot_type: str | None = None,
        error: type[Exception] = ValueError,
    ) -> None:
        self.root, self._fps = root, int(fps) if fps == int(fps) else float(fps)
        self._names, self._about, self._robot_type, self._error = names or {}, about or {}, robot_type, error
        try:
            self._info()
            (root / WORK).mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(root / WORK / "lock")
            with self._lock:
                for lock in root.glob(f"{WORK}/partial-*/lock"):
                    with suppress(Timeout), FileLock(lock, timeout=0):
                        shutil.rmtree(lock.parent, ignore_errors=True)
                self._scratch = Path(tempfile.mkdtemp(prefix="partial-", dir=root / WORK))
                self._alive = FileLock(self._scratch / "lock", thread_local=False)
                self._alive.acquire()
        except OSError as cause:
            raise error(f"Cannot record to {root}: {cause.strerror}. Name another folder.") from cause

    def __enter__(self) -> "DatasetWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Discard the videos that were not added."""
        with self._lock:
            self._alive.release()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def encoder(self, height: int, width: int, encoding: Encoding) -> VideoEncoder:
        return VideoEncoder(self.new_file(".mp4"), height, width, self._fps, encoding)

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuse to go on if the folder's episodes lack one of these features, or have other cameras."""
        for key in shapes:
            self._check_camera(key)
        if not (features := self._info().get("features")):
            return
        theirs = {
            key: (each["shape"], each["names"] if key in self._names else None)
            for key, each in features.items()
            if key in shapes or key in self._names or each["dtype"] == "video"
        }
        if theirs != {key: (list(shape), self._names_of(key, shape)) for key, shape in shapes.items()}:
            raise self._other_features()

    def add(self, episodes: Sequence[Episode]) -> int:
        """Append episodes in this order, and return the first one's index."""
        with self._lock:
            rows = listed_episodes(self.root)
            first = len(rows)
            features = self._info()["features"] if rows else self._features(episodes[0])
            for episode in episodes:
                if without_codecs(self._features(episode)) != without_codecs(features):
                    raise self._other_features()
            known = _read(self.root / layout.TASKS)["task"].to_pylist() if rows else []
            texts = dict.fromkeys([*known, *(task for episode in episodes for task in episode.tasks)])
            tasks = {task: number for number, task in enumerate(texts)}

            self._set_aside_unlisted(rows, ["data", *(f"videos/{key}" for key in episodes[0].videos)])
            earlier = dict.fromkeys(file_name(row, "data") for row in rows)
            tables = [_read(self.root / name) for name in earlier]
            moves: dict[str, Path] = {}
            in_file: dict[str, list[pa.Table]] = {}
            video_numbers: dict[tuple[str, Path], int] = {}
            number, data_bytes = first, 0  # no earlier file has a number from here on
            for episode in episodes:
                row, table = self._row_and_table(episode, rows, tasks)
                if data_bytes > _DATA_MB * 2**20:
                    number, data_bytes = number + 1, 0
                data_bytes += table.nbytes
                row |= file_columns("data", number)
                in_file.setdefault(file_name(row, "data"), []).append(table)
                for key, video in episode.videos.items():
                    place = f"videos/{key}"
                    row |= file_columns(place, video_numbers.setdefault((key, video.path), len(rows)))
                    row[f"{place}/from_timestamp"] = float(video.start)
                    row[f"{place}/to_timestamp"] = video.start + row["length"] / self._fps
                    moves[file_name(row, place)] = video.path
                rows.append(row)
                tables.append(table)

            about = self._json(self._about)
            moves = {ABOUT: about} | moves | {name: self._parquet(own) for name, own in in_file.items()}
            task_table = pa.table({"task_index": list(tasks.values()), "task": list(tasks)})
            task_table = task_table.replace_schema_metadata({"pandas": json.dumps(_TASKS_AS_INDEX)})
            moves[layout.TASKS] = self._parquet([task_table])
            moves[layout.STATS] = self._json(dataset_stats(features, tables, rows))
            moves[INFO] = self._json(self._new_info(features, rows, len(tasks)))
            keys = dict.fromkeys(key for row in rows for key in row)
            # The list of episodes comes last, so whatever it lists is whole.
            moves[EPISODES] = self._parquet([pa.table({key: [row.get(key) for row in rows] for key in keys})])
            for name, path in moves.items():
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self.root / name)
            return first

    def _row_and_table(
        self, episode: Episode, earlier: Sequence[Mapping[str, Any]], tasks: Mapping[str, int]
    ) -> tuple[dict[str, Any], pa.Table]:
        """Return an episode's row in the list of episodes, without its files, and its table of frames."""
        length, start = len(episode.tasks), earlier[-1]["dataset_to_index"] if earlier else 0
        frames = np.arange(length, dtype=np.int64)
        columns = {
            **episode.columns,
            "timestamp": (frames / self._fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full_like(frames, len(earlier)),
            "index": start + frames,
            "task_index": np.array([tasks[task] for task in episode.tasks], np.int64),
        }
        row = {
            "episode_index": len(earlier),
            "tasks": list(dict.fromkeys(episode.tasks)),
            "length": length,
            "dataset_from_index": start,
            "dataset_to_index": start + length,
            **file_columns("meta/episodes", 0),
            **episode.listed,
        }
        stats = {key: column_stats(rows) for key, rows in columns.items()}
        stats |= {key: video.stats for key, video in episode.videos.items()}
        row |= {f"stats/{key}/{name}": value for key, own in stats.items() for name, value in own.items()}
        return row, pa.table({key: _arrow(rows) for key, rows in columns.items()})

    def _features(self, episode: Episode) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for key, rows in episode.columns.items():
            shape = list(rows.shape[1:]) or [1]
            features[key] = {"dtype": rows.dtype.name, "shape": shape, "names": self._names_of(key, shape)}
        for key, video in episode.videos.items():
            shape = [video.height, video.width, 3]
            self._check_camera(key)
            info: dict[str, Any] = {"height": video.height, "width": video.width, "channels": 3}
            info |= {"fps": self._fps, "codec": video.codec, "pix_fmt": video.pix_fmt}
            features[key] = {
                "dtype": "video",
                "shape": shape,
                "names": ["height", "width", "channels"],
                "info": {f"video.{name}": value for name, value in info.items()}
                | {"has_audio": False, "is_depth_map": False},
            }
        for key in "timestamp", "frame_index", "episode_index", "index", "task_index":
            dtype = "float32" if key == "timestamp" else "int64"
            features[key] = {"dtype": dtype, "shape": [1], "names": None}
        return features

    def _names_of(self, key: str, shape: Sequence[int]) -> list[str] | None:
        names = self._names.get(key)
        return list(names) if names and len(names) == shape[0] else None

    def _check_camera(self, key: str) -> None:
        if Path(key).name != key:  # it becomes a folder's name
            raise self._error(
                f"The camera {key.removeprefix(CAMERA)!r} cannot be recorded. Give it a name without a slash."
            )

    def _other_features(self) -> Exception:
        return self._error(
            f"The episodes in {self.root} have other cameras, sizes, joints or columns. Name a new folder."
        )

    def _info(self) -> dict[str, Any]:
        """Read `info.json`, or return {} if there is no episode yet. Refuse a folder of other contents."""
        if not is_writable(self.root):
            raise self._error(
                f"{self.root} holds files that this version of egopipe did not record. Name a new folder."
            )
        if not has_episodes(self.root):
            return {}
        try:
            info = json.loads((self.root / INFO).read_bytes())
            fps, _ = info["fps"], info["features"]
            about = json.loads((self.root / ABOUT).read_bytes())
            pq.read_metadata(self.root / EPISODES)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as cause:
            raise self._error(f"{self.root / 'meta'} is damaged ({cause}). Record to a new folder.") from None
        if about != json.loads(json.dumps(self._about)):  # `add` would replace it, or refuse too late
            raise self._error(f"{self.root} holds a dataset of another command. Record to a new folder.")
        if fps != self._fps:
            raise self._error(f"{self.root} was recorded at {fps} Hz. Record to a new folder.")
        return info

    def _new_info(self, features: Any, rows: Sequence[Mapping[str, Any]], tasks: int) -> dict[str, Any]:
        return {
            "codebase_version": "v3.0",
            "robot_type": self._robot_type,
            "fps": self._fps,
            "total_episodes": len(rows),
            "total_frames": rows[-1]["dataset_to_index"],
            "total_tasks": tasks,
            "chunks_size": layout.FILES_IN_A_CHUNK,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "splits": {"train": f"0:{len(rows)}"},
            "data_path": layout.DATA,
            "video_path": layout.VIDEO,
            "features": features,
        }

    def _set_aside_unlisted(self, rows: Sequence[Mapping[str, Any]], places: Sequence[str]) -> None:
        """Hide the files of an `add` that was cut short, which LeRobot would read and new ones replace."""
        listed = {file_name(row, place) for row in rows for place in places}
        aside = self.root / WORK / f"unlisted-{uuid.uuid4().hex[:8]}"
        for pattern in "data/chunk-*/file-*.parquet", "videos/*/chunk-*/file-*.mp4":
            for path in sorted(self.root.glob(pattern)):
                if (name := path.relative_to(self.root).as_posix()) not in listed:
                    (aside / name).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(aside / name)

    def new_file(self, suffix: str) -> Path:
        """Return a path for a file that `add` may move into place."""
        return self._scratch / f"{uuid.uuid4().hex}{suffix}"

    def _json(self, value: Any) -> Path:
        with (path := self.new_file(".json")).open("w") as file:
            json.dump(value, file, indent=2)
            _flush(file)
        return path

    def _parquet(self, tables: Sequence[pa.Table]) -> Path:
        """Write each table as a row group."""
        with (path := self.new_file(".parquet")).open("wb") as file:
            with pq.ParquetWriter(file, tables[0].schema) as writer:
                for table in tables:
                    writer.write_table(table)
            _flush(file)
        return path


def _flush(file: Any) -> None:
    """Put a file on the disk, so that a power cut cannot keep its name and lose its content."""
    file.flush()
    os.fsync(file.fileno())


def _read(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read()


def without_codecs(features: Mapping[str, Any]) -> dict[str, Any]:
    return {key: (each["dtype"], each["shape"], each["names"]) for key, each in features.items()}


def _arrow(rows: np.ndarray) -> pa.Array:
    """Return a column as LeRobot types it: a single number is no list."""
    array = pa.array(rows.ravel())
    for width in reversed(rows.shape[1:]) if rows.shape[1:] != (1,) else ():
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array
