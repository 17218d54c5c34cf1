"""ALOHA and Mobile ALOHA: one HDF5 file for each episode."""

from contextlib import suppress
from functools import partial

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Episode, Source
from egopipe.data.sources.formats.array_episode import (
    ArrayEpisode,
    Arrays,
    Inventory,
    UnreadableEpisode,
    is_color_camera,
)
from egopipe.data.sources.formats.hdf5 import datasets as hdf5
from egopipe.data.sources.formats.hdf5.layouts import LAST_DROPPED, rows_with_actions
from egopipe.data.sources.io.arrays import ArrayInfo
from egopipe.data.sources.listing import FileTree

_USUAL_FPS = 50.0
_JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
_ARMS = tuple(f"{side}.{joint}" for side in ("left", "right") for joint in _JOINTS)
_NAMES = {"observations/qpos": _ARMS, "action": _ARMS, "base_action": ("base.linear", "base.angular")}


def recognize(tree: FileTree) -> bool:
    """Returns whether a file has ALOHA's top-level keys.

    It also accepts files of which none opens, so that their errors are reported.
    """
    are_foreign = False
    for file in hdf5.find(tree).values():
        with suppress(InputError), hdf5.opened(file) as root:
            if {"observations", "action"} & set(root):
                return True
            are_foreign = True
    return not are_foreign


def read(tree: FileTree, settings: ReadSettings) -> Source:
    files = hdf5.find(tree)
    contents: dict[str, Arrays] = {}
    faults, marks = {}, {}
    for name, file in files.items():
        try:
            with hdf5.opened(file) as root:
                contents[name] = hdf5.arrays_in(root, file, skip=("compress_len",))
                marks[name] = hdf5.marked_success(root)
        except InputError as error:
            faults[name] = str(error)

    inventory = Inventory(list(contents.values()), tree.path)
    cameras = [key for key, info in inventory.arrays.items() if is_color_camera(info, "images/" in key)]
    if settings.cameras:
        cameras = list(dict.fromkeys([*cameras, *hdf5.color_cameras(inventory)]))
    choice = inventory.choose(settings, ["observations/qpos"], ["action", "base_action"], cameras)
    fps = settings.fps or _USUAL_FPS
    is_bgr = partial(_is_bgr, settings)
    # A custom layout with ALOHA's top-level keys may have one more observation than actions. That is accepted
    # only if the settings name the columns, since in a real ALOHA file it means damage.
    ends = {name: rows_with_actions(arrays, choice) for name, arrays in contents.items()}
    rows = ends if settings.state and settings.action and all(ends.values()) else {}
    episodes: list[Episode] = [
        UnreadableEpisode(name, file, faults[name])
        if name in faults
        else ArrayEpisode(
            name,
            file,
            contents[name],
            choice,
            fps,
            rows.get(name),
            known_names=_NAMES,
            is_bgr=is_bgr,
            succeeded=marks[name],
        )
        for name, file in files.items()
    ]
    notes = _color_notes(settings, [inventory.arrays[key] for key in choice.cameras.values()])
    if rows:
        notes.append(LAST_DROPPED)
    if settings.fps is None and settings.true_fps is None:
        notes.append(f"ALOHA files record no frame rate, so {fps:g} is assumed. Set `fps` if that is wrong.")
    if settings.action is None and "base_action" in choice.action:
        notes.append("The base's velocity follows the arms in the action. `action: [action]` leaves it out.")
    return choice.source(
        "Mobile ALOHA HDF5" if inventory.usual(["base_action"]) else "ALOHA HDF5", episodes, notes
    )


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
