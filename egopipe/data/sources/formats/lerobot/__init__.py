"""LeRobot datasets, v2.0 to v3.0 and GR00T's variant, read without LeRobot."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.listing import FileTree, episode_filter
from egopipe.data.sources.registry import Format

INFO = "meta/info.json"
_LISTS = r"meta/(modality\.json|tasks\.(jsonl|parquet)|episodes\.jsonl|episodes/.*\.parquet)"
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


def files(tree: FileTree, settings: ReadSettings) -> Iterator[str]:
    """Yields the metadata, and the tables and videos that their names do not rule out.

    What is nearly a dataset counts too, since the reader explains it and plain video would misread it.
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
        videos.update(_PICTURES)  # a table may name pictures in place of holding them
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


def named_like_depth(key: str) -> bool:
    return "depth" in key.lower() and not re.search("rgb|colou?r", key.lower())


def flags_depth(feature: dict[str, Any]) -> bool:
    groups = _entries(feature)
    facts = {**groups.get("video_info", {}), **groups.get("info", {})}
    return any(facts.get(key) is True for key in ("is_depth_map", "video.is_depth_map"))


def _entries(value: object) -> dict[str, dict[str, Any]]:
    """Returns the objects in a JSON object. Anything else is for the reader to report."""
    items = value.items() if isinstance(value, dict) else ()
    return {key: each for key, each in items if isinstance(each, dict)}


def _may_have_been_misread(tree: FileTree, settings: ReadSettings) -> bool:
    """Rows without numbers were taken as they came, and skipping hid a list that names the wrong file."""
    info = tree.peek(INFO)
    skips_in_v3 = settings.on_bad_episode == "skip" and str(info.get("codebase_version")).endswith("3.0")
    return skips_in_v3 or "frame_index" not in _entries(info.get("features"))


LEROBOT = Format(
    "the folder of a LeRobot dataset (it holds meta/info.json)",
    files,
    read=f"{__name__}.dataset:read",
    download=f"{__name__}.dataset:download",
    corrected=_may_have_been_misread,
)
