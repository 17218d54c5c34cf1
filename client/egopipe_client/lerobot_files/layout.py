"""The names of a dataset's files and keys, which readers share with the writer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

CAMERA = "observation.images."
ABOUT = "meta/egopipe.json"  # not in info.json, where LeRobot warns of any key that it does not know
WORK = ".lerobot-writer"
INFO, STATS, TASKS = "meta/info.json", "meta/stats.json", "meta/tasks.parquet"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_IN_A_CHUNK = 1000
# A decoder cannot tell that H.264 is lossless, so such a file says it in its comment, for `convert`.
LOSSLESS_COMMENT = "egopipe: lossless"


def is_writable(root: Path) -> bool:
    """Return whether a folder is missing or empty, or holds only a dataset that `DatasetWriter` wrote."""
    if not root.exists():
        return True
    names = [path.name for path in root.iterdir()]
    if (root / INFO).exists():
        others = [path for path in root.glob("meta/episodes/*/*.parquet") if path != root / EPISODES]
        return (root / ABOUT).exists() and not others
    return WORK in names or all(name.startswith(".") for name in names)


def has_episodes(root: Path) -> bool:
    """Return whether a call of `DatasetWriter.add` has finished in this folder."""
    return (root / EPISODES).exists()


def file_columns(place: str, number: int) -> dict[str, int]:
    chunk, file = divmod(number, FILES_IN_A_CHUNK)
    return {f"{place}/chunk_index": chunk, f"{place}/file_index": file}


def file_name(row: Mapping[str, Any], place: str) -> str:
    """Return the name of an episode's file, where `place` is `data` or `videos/KEY`."""
    return (DATA if place == "data" else VIDEO).format(
        video_key=place.removeprefix("videos/"),
        chunk_index=row[f"{place}/chunk_index"],
        file_index=row[f"{place}/file_index"],
    )
