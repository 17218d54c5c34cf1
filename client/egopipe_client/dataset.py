"""Write recorded episodes as a LeRobot v2.1 dataset, with their outcomes in `trials.csv`."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from egopipe_client.errors import ClientError
from egopipe_client.trials import TrialsFile

CAMERA = "observation.images."
_RECORDER = "egopipe-client"
_LOCK = ".egopipe-client.lock"
_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_EPISODES_IN_A_CHUNK = 1000


@dataclass
class PartialEpisode:
    """An episode that is being recorded. Its videos grow in a hidden folder."""

    folder: Path
    shapes: dict[str, Any]  # by LeRobot's key
    states: list[np.ndarray] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    is_truncated: bool = False

    def video(self, key: str) -> Path:
        return self.folder / f"{key}.mp4"


class DatasetWriter:
    """Append episodes to a dataset folder.

    Each episode is added under a lock, and the metadata is read again for it, so several clients can share
    one folder.
    """

    def __init__(self, root: Path, metadata: Mapping[str, Any], fps: float) -> None:
        self.root, self._fps = root, fps
        self._names = {"observation.state": metadata["state_names"], "action": metadata["action_names"]}
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._info()
            self._trials()
        except OSError as error:
            raise ClientError(f"Cannot record to {root}: {error.strerror}. Name another folder.") from error

    def check_shapes(self, shapes: Mapping[str, Any]) -> None:
        """Refuse cameras that cannot be recorded, or shapes that differ from the folder's episodes."""
        for key, shape in shapes.items():
            if shape is None or Path(key).name != key:
                raise ClientError(
                    f"The camera {key.removeprefix(CAMERA)!r} cannot be recorded. It needs RGB frames, and a "
                    "name without a slash."
                )
        self._trials()
        if self._info().get("features") not in (None, self._features(shapes)):
            raise ClientError(
                f"The episodes in {self.root} have other cameras, sizes or joints. Name a new folder."
            )

    def add(self, partial: PartialEpisode, arm: str, success: bool | None, held: int) -> None:
        """Move a finished episode into the dataset, and update the metadata and the trials."""
        with FileLock(self.root / _LOCK):
            self.check_shapes(partial.shapes)  # another client may have saved the folder's first episode
            self._add(partial, arm, success, held)

    def _add(self, partial: PartialEpisode, arm: str, success: bool | None, held: int) -> None:
        episodes, tasks = self._lines("episodes"), [line["task"] for line in self._lines("tasks")]
        # Look at the files too: a crash may have left some that the metadata does not list.
        used = [int(file.stem[8:]) for file in self.root.glob(f"*/chunk-*/**/episode_{'[0-9]' * 6}.*")]
        number = 1 + max([*used, *(each["episode_index"] for each in episodes)], default=-1)
        length, before = len(partial.actions), sum(each["length"] for each in episodes)
        own_tasks = list(dict.fromkeys(partial.tasks))
        tasks = list(dict.fromkeys([*tasks, *own_tasks]))
        vectors = {"observation.state": partial.states, "action": partial.actions}
        columns = {key: rows for key, rows in vectors.items() if key in partial.shapes} | {
            "timestamp": np.arange(length, dtype=np.float32) / np.float32(self._fps),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, number),
            "index": before + np.arange(length),
            "task_index": np.array([tasks.index(task) for task in partial.tasks]),
        }
        cameras = [key for key in partial.shapes if key.startswith(CAMERA)]
        pq.write_table(pa.table(columns), partial.folder / "table")
        (partial.folder / "table").rename(self._file_path(_DATA, number))
        for key in cameras:
            partial.video(key).rename(self._file_path(_VIDEO, number, key))
        partial.folder.rmdir()

        episodes.append({"episode_index": number, "tasks": own_tasks, "length": length, "success": success})
        info = {
            "codebase_version": "v2.1",
            "recorder": _RECORDER,
            "fps": self._fps,
            "total_episodes": len(episodes),
            "total_frames": before + length,
            "total_tasks": len(tasks),
            "total_videos": len(episodes) * len(cameras),
            "chunks_size": _EPISODES_IN_A_CHUNK,
            "data_path": _DATA,
            "video_path": _VIDEO,
            "features": self._features(partial.shapes),
        }
        self._write("info.json", [info])
        self._write("tasks.jsonl", ({"task_index": n, "task": task} for n, task in enumerate(tasks)))
        self._write("episodes.jsonl", episodes)
        if success is not None:
            trial = {
                "episode": number,
                "arm": arm,
                "success": int(success),
                "ticks": length,
                "held_ticks": held,
            }
            self._trials().add(trial)

    def _features(self, shapes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `features` entry of LeRobot's `info.json`."""
        features = {}
        for key, shape in shapes.items():
            names = self._names.get(key, ["height", "width", "channels"])
            features[key] = {
                "dtype": "float32" if key in self._names else "video",
                "shape": list(shape),
                "names": names if key not in self._names or len(names or ()) == shape[0] else None,
            }
        for key in "timestamp", "frame_index", "episode_index", "index", "task_index":
            features[key] = {
                "dtype": "float32" if key == "timestamp" else "int64",
                "shape": [1],
                "names": None,
            }
        return features

    def _info(self) -> dict[str, Any]:
        """Read `info.json`, or return {} for an empty folder. Refuse a folder with other contents."""
        names = [path.name for path in self.root.iterdir()]
        is_ours = _LOCK in names or all(name.startswith(".") for name in names)
        if is_ours and not (self.root / "meta/info.json").exists():  # or its first episode is being added
            return {}
        try:
            info = json.loads((self.root / "meta/info.json").read_bytes())
        except (FileNotFoundError, ValueError):
            info = None
        if not isinstance(info, dict) or info.get("recorder") != _RECORDER:
            raise ClientError(f"{self.root} holds files that this client did not record. Name a new folder.")
        if info.get("fps") != self._fps:
            raise ClientError(f"{self.root} was recorded at {info.get('fps')} Hz. Record to a new folder.")
        return info

    def _trials(self) -> TrialsFile:
        return TrialsFile(self.root / "trials.csv")

    def _lines(self, name: str) -> list[dict[str, Any]]:
        path = self.root / f"meta/{name}.jsonl"
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except FileNotFoundError:
            return []
        except ValueError as error:
            raise ClientError(f"{path} is damaged ({error}). Record to a new folder.") from None

    def _file_path(self, pattern: str, episode: int, key: str = "") -> Path:
        """Return the path of an episode's file, and create its folder."""
        chunk = episode // _EPISODES_IN_A_CHUNK
        path = self.root / pattern.format(episode_chunk=chunk, episode_index=episode, video_key=key)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write(self, name: str, lines: Iterable[Any]) -> None:
        """Replace a metadata file atomically, with one JSON value on each line."""
        (self.root / "meta").mkdir(exist_ok=True)
        scratch = self.root / f"meta/.{name}"
        scratch.write_text("".join(json.dumps(line) + "\n" for line in lines))
        scratch.replace(self.root / "meta" / name)
