"""Assigns a dataset's cameras to pi0.5's three image slots."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from egopipe.base.errors import InputError, suggest
from egopipe.config.cameras import Cameras, Role

if TYPE_CHECKING:
    from egopipe.models.interface import Embodiment
    from egopipe.models.pi05.settings import CameraSlots

SLOTS = ("base", "left_wrist", "right_wrist")
SCENE_WORDS = ("high", "top", "overhead", "head", "base", "front", "main", "agentview", "exterior", "ego")


def assign_slots(named: "CameraSlots", embodiments: Sequence["Embodiment"]) -> dict[str, dict[str, str]]:
    """Map each embodiment's filled slots to their cameras, in slot order."""
    known = {camera for embodiment in embodiments for camera in embodiment.cameras}
    for slot, cameras in named:
        for camera in cameras:
            if camera not in known:
                raise InputError(
                    f"model.cameras.{slot} names {camera!r}, which no dataset of this run has. "
                    f"{suggest(camera, known)}"
                )
    return {each.name: slots_of(named, each.name, Cameras(each.cameras, each.roles)) for each in embodiments}


def slots_of(named: "CameraSlots", dataset: str, cameras: Cameras) -> dict[str, str]:
    """Fill one dataset's slots with the cameras that the settings name, or else by their roles."""
    roles = {camera: cameras.role(camera) for camera in cameras.names}
    return _named_slots(named, dataset, cameras.names) or _detected_slots(dataset, roles)


def _named_slots(named: "CameraSlots", dataset: str, cameras: Sequence[str]) -> dict[str, str]:
    pairs = [(slot, camera) for slot, listed in named for camera in listed if camera in cameras]
    slots = dict(pairs)
    if len(set(slots.values())) < len(pairs):
        listed = ", ".join(f"{camera!r} in {slot}" for slot, camera in pairs)
        raise InputError(
            f"For dataset {dataset!r}, model.cameras puts {listed}. "
            "Give each slot one camera, and each camera one slot."
        )
    return slots


def _detected_slots(dataset: str, roles: Mapping[str, Role]) -> dict[str, str]:
    """Assign the slots by the cameras' roles and names. Raises if over three cameras leave it unclear."""
    cameras = sorted(roles)
    wrists = [camera for camera in cameras if roles[camera] == "wrist"]
    scenes = sorted((camera for camera in cameras if camera not in wrists), key=_scene_rank)
    candidates = {
        "base": scenes,
        "left_wrist": [camera for camera in wrists if not _is_right(camera, wrists)],
        "right_wrist": [camera for camera in wrists if _is_right(camera, wrists)],
    }
    found = {slot: fitting[0] for slot, fitting in candidates.items() if fitting}
    others = [camera for camera in scenes + wrists if camera not in found.values()]
    if len(cameras) <= len(SLOTS):
        found |= zip((slot for slot in SLOTS if slot not in found), others, strict=False)
    elif len(found) < len(SLOTS) or len(wrists) > 2 or _scene_rank(scenes[0]) == _scene_rank(scenes[1]):
        raise InputError(
            f"pi0.5 reads up to three cameras, and the names of those in dataset {dataset!r} do not "
            f"say which: {', '.join(cameras)}. Choose with model.cameras.base, model.cameras.left_wrist and "
            "model.cameras.right_wrist."
        )
    return {slot: found[slot] for slot in SLOTS if slot in found}


def _scene_rank(camera: str) -> int:
    """Rank a camera as the base view by its name. Lower is more likely."""
    words = re.findall("[a-z]+", camera.lower())
    return next((rank for rank, word in enumerate(SCENE_WORDS) if word in words), len(SCENE_WORDS))


def _is_right(camera: str, wrists: Sequence[str]) -> bool:
    if camera == "camera0_rgb":  # UMI counts two grippers from the right
        return "camera1_rgb" in wrists
    return "right" in camera.lower() or "r" in re.findall("[a-z]+", camera.lower())
