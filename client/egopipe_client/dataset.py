"""The client's folders, in LeRobot's v2.1 layout: a table and videos for each episode, and JSON lists."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from egopipe_client.lerobot_files.layout import WORK
from egopipe_client.lerobot_files.writer import DatasetWriter, Episode, without_codecs

_RECORDER = "egopipe-client"
_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_EPISODES_IN_A_CHUNK = 1000
_OWN_FILES = {WORK, ".egopipe-client.lock"}


class TrialWriter(DatasetWriter):
    """A `DatasetWriter` with v2.1's paths and lists, which openpi reads."""

    def keeps(self, column: str) -> bool:
        """Return whether the folder has a place for a column. One that release 0.2 began has no marks."""
        return column in self._info().get("features", [column])

    def add(self, episodes: Sequence[Episode]) -> int:
        with self._lock:
            return min(self._add(episode) for episode in episodes)

    def _add(self, episode: Episode) -> int:
        columns = {key: rows for key, rows in episode.columns.items() if self.keeps(key)}
        episode = Episode(columns, episode.tasks, episode.videos, episode.listed)
        features = self._features(episode)
        if without_codecs(self._info().get("features", features)) != without_codecs(features):
            raise self._other_features()
        listed = self._lines("episodes")
        texts = dict.fromkeys([*(line["task"] for line in self._lines("tasks")), *episode.tasks])
        tasks = {task: number for number, task in enumerate(texts)}
        # Look at the files too: a crash may have left some that the metadata does not list.
        used = [int(file.stem[8:]) for file in self.root.glob(f"*/chunk-*/**/episode_{'[0-9]' * 6}.*")]
        number = 1 + max([*used, *(each["episode_index"] for each in listed)], default=-1)
        before = sum(each["length"] for each in listed)
        row, table = self._row_and_table(episode, [{"dataset_to_index": before}] * number, tasks)
        self._parquet([table]).rename(self._file_path(_DATA, number))
        for key, video in episode.videos.items():
            video.path.rename(self._file_path(_VIDEO, number, key))

        listed.append({key: row[key] for key in ("episode_index", "tasks", "length", *episode.listed)})
        info = {
            "codebase_version": "v2.1",
            "recorder": _RECORDER,
            "fps": self._fps,
            "total_episodes": len(listed),
            "total_frames": before + row["length"],
            "total_tasks": len(tasks),
            "total_videos": len(listed) * len(episode.videos),
            "chunks_size": _EPISODES_IN_A_CHUNK,
            "data_path": _DATA,
            "video_path": _VIDEO,
            "features": features,
        }
        self._write("info.json", [info])
        self._write("tasks.jsonl", ({"task_index": n, "task": task} for task, n in tasks.items()))
        self._write("episodes.jsonl", listed)
        return number

    def _info(self) -> dict[str, Any]:
        """Read `info.json`, or return {} for an empty folder. Refuse a folder with other contents."""
        names = [path.name for path in self.root.iterdir()] if self.root.exists() else []
        is_ours = not _OWN_FILES.isdisjoint(names) or all(name.startswith(".") for name in names)
        if is_ours and not (self.root / "meta/info.json").exists():  # or its first episode is being added
            return {}
        try:
            info = json.loads((self.root / "meta/info.json").read_bytes())
        except (FileNotFoundError, ValueError):
            info = None
        if not isinstance(info, dict) or info.get("recorder") != _RECORDER:
            raise self._error(f"{self.root} holds files that this client did not record. Name a new folder.")
        if info.get("fps") != self._fps:
            raise self._error(f"{self.root} was recorded at {info.get('fps')} Hz. Record to a new folder.")
        return info

    def _lines(self, name: str) -> list[dict[str, Any]]:
        path = self.root / f"meta/{name}.jsonl"
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except FileNotFoundError:
            return []
        except ValueError as error:
            raise self._error(f"{path} is damaged ({error}). Record to a new folder.") from None

    def _file_path(self, pattern: str, episode: int, key: str = "") -> Path:
        """Return the path of an episode's file, and create its folder."""
        chunk = episode // _EPISODES_IN_A_CHUNK
        path = self.root / pattern.format(episode_chunk=chunk, episode_index=episode, video_key=key)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write(self, name: str, lines: Iterable[Any]) -> None:
        """Replace a metadata file atomically, with one JSON value on each line."""
        (self.root / "meta").mkdir(exist_ok=True)
        scratch = self.new_file(".json")
        scratch.write_text("".join(json.dumps(line) + "\n" for line in lines))
        scratch.replace(self.root / "meta" / name)
