"""Reads any other HDF5 layout. The settings must name its arrays, and the error suggests which."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Episode, Source
from egopipe.data.sources.formats import vocabulary
from egopipe.data.sources.formats.array_episode import (
    ArrayEpisode,
    ChosenArrays,
    Inventory,
    UnreadableEpisode,
)
from egopipe.data.sources.formats.choosing import choose_fps, plain_camera_names
from egopipe.data.sources.formats.hdf5 import VIDEO_CAMERA, beside, stated
from egopipe.data.sources.formats.hdf5 import datasets as hdf5
from egopipe.data.sources.formats.hdf5.layouts import LAST_DROPPED, EpisodeGroup, episodes_in
from egopipe.data.sources.io.timeline import assumed_rate, guessed_rate
from egopipe.data.sources.listing import FileTree

_GUESSED_FPS = 30.0
_ARRAYS_LISTED = 60
_STATE = re.compile(r"(?i)(?<![a-z])(states?|proprio|obs|observations?)$")
_NOT_POSITION = re.compile(r"(?i)vel|effort|torque|force|wrench|time")


def read(tree: FileTree, settings: ReadSettings) -> Source:
    found = episodes_in(tree, [*(settings.state or ()), *(settings.action or ()), *(settings.cameras or ())])
    recorded = [each for each in found if isinstance(each, EpisodeGroup)]
    inventory = Inventory([each.arrays for each in recorded], tree.path)
    cameras = hdf5.color_cameras(inventory)
    colour = [key for key in cameras if not vocabulary.LABEL_IMAGE.search(key)]
    if recorded and (settings.state is None or settings.action is None or not inventory.arrays):
        raise InputError(_proposal(tree, settings, recorded, inventory, colour))
    # A video can belong only to a file that is one episode.
    is_one_each = len({each.file for each in recorded}) == len(recorded)
    videos = beside.videos_to_read(tree, settings, bool(colour)) if is_one_each else {}
    choice = inventory.choose(
        beside.without_the_video(settings, videos),
        (),
        (),
        colour if settings.cameras is None else cameras,
        plain_camera_names,
    )
    source = source_of("HDF5", found, choice, settings, None, videos)
    if settings.color_order is None and choice.cameras:
        source.notes.append("Frames are read with `color_order: rgb`. Set bgr if red and blue look swapped.")
    return source


def source_of(
    format_name: str,
    found: Sequence[EpisodeGroup | UnreadableEpisode],
    choice: ChosenArrays,
    settings: ReadSettings,
    usual_fps: float | None,
    videos: Mapping[Path, Path] | None = None,
    is_fixed: bool = False,
    **details: Any,
) -> Source:
    """Builds the source from episodes and their chosen arrays.

    `usual_fps` applies where neither a file, its timestamps nor its video in `videos` gives a rate. It is
    None if the format has no rate of its own. Without `is_fixed`, it is only a guess for these files.
    `details` are fields of each `ArrayEpisode`.
    """
    recorded, notes = [each for each in found if isinstance(each, EpisodeGroup)], []
    unstated = [each.arrays for each in recorded if each.fps is None]
    assumed = usual_fps or _GUESSED_FPS
    timed = None if settings.fps else stated.timed_rate(unstated, assumed)

    def episode(each: EpisodeGroup) -> Episode:
        defaults: dict[str, Any] = {
            "rows": each.rows(choice),
            "is_bgr": lambda _: settings.color_order == "bgr",
        }
        arrays = ArrayEpisode(
            each.id,
            each.file,
            each.arrays,
            choice,
            choose_fps(settings, each.fps, timed or assumed, each.file),
            tasks=(each.task,) if each.task else (),
            succeeded=each.succeeded,
            **defaults | details,
        )
        if not videos:
            return arrays
        return beside.EpisodeWithVideo(arrays, videos.get(each.file), bool(each.fps or settings.fps or timed))

    lacks_rate = unstated and not (settings.fps or settings.true_fps or timed or videos)
    if lacks_rate and usual_fps:
        notes.append(assumed_rate(usual_fps, is_fixed))
    if "rows" not in details and any(each.rows(choice) for each in recorded):
        notes.append(LAST_DROPPED)
    episodes = [episode(each) if isinstance(each, EpisodeGroup) else each for each in found]
    source = choice.source(format_name, episodes, notes)
    if lacks_rate and not usual_fps:
        source.warnings.append(guessed_rate(assumed))
    return source


def _proposal(
    tree: FileTree,
    settings: ReadSettings,
    recorded: Sequence[EpisodeGroup],
    inventory: Inventory,
    cameras: list[str],
) -> str:
    """Returns the error message that lists the arrays and suggests settings for them."""
    if not inventory.arrays:
        return f"{tree.path} is HDF5, but holds no array with a row for each frame. Check the path."
    missing = " and ".join(f"`{key}`" for key in ("state", "action") if getattr(settings, key) is None)
    lines = [
        f"{tree.path} is HDF5 in a custom layout, so {missing} must be named. Its episodes are "
        f"{some((each.id for each in recorded), 3)}, with these arrays:"
    ]
    column = max(map(len, inventory.arrays))
    for key, info in list(inventory.arrays.items())[:_ARRAYS_LISTED]:
        kind = "images" if key in cameras else info.dtype.name if info.is_numeric else "not numbers"
        lines.append(f"  {key:<{column}}  {' x '.join(map(str, info.shape))} {kind}")
    if len(inventory.arrays) > _ARRAYS_LISTED:
        lines.append(f"  and {len(inventory.arrays) - _ARRAYS_LISTED:,} more")
    state, action = _likely_columns(inventory, cameras)
    video = [VIDEO_CAMERA] if beside.videos_to_read(tree, settings, bool(cameras)) else []
    proposed = {"state": settings.state or state, "action": settings.action or action}
    lines.append("These settings are guessed from the arrays' names. Check them; [] chooses none.")
    for key, arrays in (proposed | {"cameras": inventory.usual(cameras) or video}).items():
        quoted = (name if re.fullmatch(r"[A-Za-z][\w/.-]+", name) else repr(name) for name in arrays)
        lines.append(f"  {key}: [{', '.join(quoted)}]")
    return "\n".join(lines)


def _likely_columns(inventory: Inventory, cameras: Sequence[str]) -> tuple[list[str], list[str]]:
    """Guesses the state and action arrays from their names."""
    infos = inventory.arrays
    vectors = [
        key
        for key in inventory.usual(infos)
        if infos[key].is_numeric and len(infos[key].shape) <= 2 and key not in cameras
    ]
    vectors = [key for key in vectors if not vocabulary.PREVIOUS_ACTION.search(key)]
    action = [key for key in vectors if vocabulary.COMMAND.search(key)]
    others = [key for key in vectors if key not in action and not _NOT_POSITION.search(key)]
    others = [key for key in others if not vocabulary.OBJECT.search(key) and "next" not in key]
    state = list(filter(_STATE.search, others)) or list(filter(vocabulary.ROBOT.search, others))
    # An array that is as wide as all the others together most likely joins them.
    whole = [key for key in action if 2 * infos[key].width == sum(infos[each].width for each in action)]
    return state, whole if len(whole) == 1 else action
