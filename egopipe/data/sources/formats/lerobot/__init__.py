"""LeRobot datasets, v2.0 to v3.0 and GR00T's variant. They are read without the lerobot package."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.listing import FileTree, episode_filter
from egopipe.data.sources.registry import Format

INFO = "meta/info.json"
_LISTS = r"meta/((modality|egopipe)\.json|tasks\.(jsonl|parquet)|episodes\.jsonl|episodes/.*\.parquet)"
_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


def files(tree: FileTree, settings: ReadSettings) -> Iterator[str]:
    """Yields the metadata, and the tables and videos whose names the settings do not rule out.

    A near miss, such as a v1 dataset, matches too. The reader then explains it, where plain video would
    misread it.
    """
    if INFO not in tree.names:
        if signs := tree.matching(r"meta_data/info\.json|[^/]+/meta/info\.json|data/chunk-000/.*"):
            yield from (INFO, signs[0])
        return
    yield from (INFO, *tree.matching(_LISTS))
    info = tree.peek(INFO)
    features = _entries(info.get("features"))
    cameras = {key: each for key, each in features.items() if each.get("dtype") in ("video", "image")}
    unused = _unused_cameras(tree, settings, cameras)
    tables = {".parquet", PurePosixPath(str(info.get("data_path") or "a.parquet")).suffix}
    videos = {".mp4", PurePosixPath(str(info.get("video_path") or "a.mp4")).suffix}
    if not cameras or any(each["dtype"] == "image" for each in cameras.values()):
        videos.update(_IMAGES)  # a table may name images in place of holding them
    is_chosen = episode_filter(settings)
    # The first readable table gives the columns' types, whether or not its episode is chosen.
    is_early = True
    for name in tree.names:
        path = PurePosixPath(name)
        number = re.fullmatch(r"episode_0*([0-9]+)", path.stem)
        is_wanted = not number or is_chosen(number[1])
        if path.suffix in tables and path.parts[0] != "meta":
            if is_wanted or is_early:
                yield name
            is_early &= not is_wanted
        elif path.suffix in videos and is_wanted and settings.cameras != () and unused.isdisjoint(path.parts):
            yield name


def _unused_cameras(tree: FileTree, settings: ReadSettings, cameras: dict[str, dict[str, Any]]) -> set[str]:
    """Returns the keys of the cameras that the settings leave out. By default those are the depth cameras."""
    if settings.cameras is None:
        return {key for key, feature in cameras.items() if named_like_depth(key) or flags_depth(feature)}
    aliases = _entries(tree.peek("meta/modality.json").get("video"))
    originals = (str(aliases.get(name, {}).get("original_key") or name) for name in settings.cameras)
    named = {*settings.cameras, *originals}
    return {
        key
        for key in cameras
        if not any(key == name or key.endswith((f".{name}", f"/{name}")) for name in named)
    }


def is_of_a_policy(info: dict[str, Any]) -> bool:
    """Returns whether an info.json is one that egopipe's client or `lerobot-eval` writes.

    Published demonstrations have the latter's columns too, but in another order, and name their robot.
    """
    features = _entries(info.get("features"))
    results = [key for key in features if key.startswith("next.")]
    is_unnamed = not info.get("robot_type") and not features.get("action", {}).get("names")
    is_evaluation = is_unnamed and results == ["next.reward", "next.success", "next.done"]
    return is_evaluation or info.get("recorder") == "egopipe-client"


def named_like_depth(key: str) -> bool:
    return "depth" in key.lower() and not re.search("rgb|colou?r", key.lower())


def flags_depth(feature: dict[str, Any]) -> bool:
    """Returns whether a feature's metadata marks it as a depth map."""
    groups = _entries(feature)
    facts = {**groups.get("video_info", {}), **groups.get("info", {})}
    return any(facts.get(key) is True for key in ("is_depth_map", "video.is_depth_map"))


def _entries(value: object) -> dict[str, dict[str, Any]]:
    """Returns the members of a JSON object that are objects themselves. The reader reports anything else."""
    items = value.items() if isinstance(value, dict) else ()
    return {key: each for key, each in items if isinstance(each, dict)}


LEROBOT = Format(
    "the folder of a LeRobot dataset (it holds meta/info.json)",
    files,
    read=f"{__name__}.dataset:read",
    download=f"{__name__}.dataset:download",
    hints={r".*\.parquet": f"A LeRobot dataset has {INFO}, and any other table needs its video beside it."},
    is_root=lambda tree: INFO in tree.names,
    must_split=lambda tree: bool(tree.matching(f".+/{re.escape(INFO)}")),
)
