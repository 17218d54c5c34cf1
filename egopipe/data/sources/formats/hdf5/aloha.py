"""ALOHA and Mobile ALOHA: one HDF5 file for each episode."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.config.findings import stopping
from egopipe.data.sources.episode import Source
from egopipe.data.sources.formats import vocabulary
from egopipe.data.sources.formats.array_episode import (
    Inventory,
    UnreadableEpisode,
    is_color_camera,
)
from egopipe.data.sources.formats.hdf5 import beside, stated
from egopipe.data.sources.formats.hdf5 import datasets as hdf5
from egopipe.data.sources.formats.hdf5.layouts import EpisodeGroup
from egopipe.data.sources.formats.hdf5.named import source_of
from egopipe.data.sources.io.arrays import ArrayInfo
from egopipe.data.sources.listing import FileTree

_USUAL_FPS = 50.0
_JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
_ARMS = tuple(f"{side}.{joint}" for side in ("left", "right") for joint in _JOINTS)
_NAMES = {"observations/qpos": _ARMS, "action": _ARMS, "base_action": ("base.linear", "base.angular")}
_COLORS_IN_DOUBT = (
    "The files have ALOHA's keys but not its 14 joints, so their JPEGs may not be BGR, as ALOHA's are. Set "
    "`color_order: bgr` if the dataset's page shows the right colours, and otherwise `color_order: rgb`."
)


def recognize(tree: FileTree) -> bool:
    """Returns whether a file has ALOHA's top-level keys.

    It also accepts files of which none opens, so that their errors are reported.
    """
    are_foreign = False
    for file in hdf5.find(tree).values():
        with suppress(InputError), hdf5.opened(file) as root:
            # ALOHA's `action` is an array. A group of that name belongs to another layout.
            is_link = isinstance(root.get("action", getlink=True), h5py.ExternalLink | h5py.SoftLink)
            if "observations" in set(root) or is_link or isinstance(root.get("action"), h5py.Dataset):
                return True
            are_foreign = True
    return not are_foreign


def read(tree: FileTree, settings: ReadSettings) -> Source:
    found = [_episode(name, file) for name, file in hdf5.find(tree).items()]
    recorded = [each for each in found if isinstance(each, EpisodeGroup)]
    inventory = Inventory([each.arrays for each in recorded], tree.path)
    cameras = [key for key, info in inventory.arrays.items() if is_color_camera(info, "images/" in key)]
    if settings.cameras:
        cameras = list(dict.fromkeys([*cameras, *hdf5.color_cameras(inventory)]))
    elif not cameras:
        cameras = [key for key in hdf5.color_cameras(inventory) if not vocabulary.LABEL_IMAGE.search(key)]
    videos = beside.videos_to_read(tree, settings, bool(cameras))
    choice = inventory.choose(
        beside.without_the_video(settings, videos), ["observations/qpos"], ["action", "base_action"], cameras
    )
    details: dict[str, Any] = {"known_names": _NAMES, "is_bgr": partial(_is_bgr, settings)}
    # A custom layout with ALOHA's top-level keys may have one more observation than actions. That is accepted
    # only if the settings name the columns, since in a real ALOHA file it means damage.
    if not (settings.state and settings.action and all(each.rows(choice) for each in recorded)):
        details["rows"] = None
    name = "Mobile ALOHA HDF5" if inventory.usual(["base_action"]) else "ALOHA HDF5"
    # The rate belongs to the layout, for any robot. The swapped colours come from ALOHA's own recorder.
    has_the_layout = {"observations/qpos", "action"} <= inventory.arrays.keys()
    is_aloha = has_the_layout and inventory.arrays["observations/qpos"].width == len(_ARMS)
    source = source_of(name, found, choice, settings, _USUAL_FPS, videos, has_the_layout, **details)
    chosen = [inventory.arrays[key] for key in choice.cameras.values()]
    source.notes[:0] = _color_notes(settings, chosen)
    if not (is_aloha or settings.color_order) and any(camera.holds_bytes for camera in chosen):
        source.warnings.append(stopping("swapped_colors", _COLORS_IN_DOUBT))
    if settings.action is None and "base_action" in choice.action:
        source.notes.append(
            "The base's velocity follows the arms in the action. `action: [action]` leaves it out."
        )
    return source


def _episode(name: str, file: Path) -> EpisodeGroup | UnreadableEpisode:
    try:
        with hdf5.opened(file) as root:
            arrays = hdf5.arrays_in(root, file, skip=("compress_len",))
            fps, task = stated.rate_in([root]), stated.task_in([root])
            return EpisodeGroup(name, file, arrays, fps, task, hdf5.marked_success(root))
    except InputError as error:
        return UnreadableEpisode(name, file, str(error))


def _is_bgr(settings: ReadSettings, camera: ArrayInfo) -> bool:
    # ALOHA's recorders pass RGB to OpenCV, which encodes it as if it were BGR.
    return settings.color_order == "bgr" if settings.color_order else camera.holds_bytes


def _color_notes(settings: ReadSettings, cameras: list[ArrayInfo]) -> list[str]:
    if settings.color_order:
        return []
    kinds = {("JPEG", "bgr", "rgb") if camera.holds_bytes else ("Raw", "rgb", "bgr") for camera in cameras}
    return [
        f"{kind} frames are read with `color_order: {default}`. Set {other} if red and blue look swapped."
        for kind, default, other in sorted(kinds)
    ]
