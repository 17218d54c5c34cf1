"""Refuse a model file that states sizes which no training could have had, before they are allocated."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from egopipe.base.errors import InputError
from egopipe.data.sources.limits import MAX_DIMENSIONS, MAX_FRAME_SIDE

_MOST_CAMERAS, _MOST_PIXELS = 64, 2**28  # the latter in one observation, with its earlier frames
_MOST_EARLIER_FRAMES, _MOST_TICKS_AGO = 256, 100_000
# Release 0.1 had no limit on these settings, so its files may exceed a config's limits somewhat.
_MOST_STEPS, _MOST_SAMPLING_STEPS, _MOST_IMAGE_SIZE = 10_000, 100_000, 4096
_MOST_RANK = _MOST_SLOT = 16_384
_MOST_FPS = 1e6

Size = tuple[str, Any, float, float]  # what it is, its value, and the least and most that it may be


def check_sizes(stored: Mapping[str, Any], path: Path, remedy: str) -> None:
    """Check the header and the tensors of a loaded model file."""
    for what, size, least, most in _stated_sizes(stored):
        if size is not None and not least <= size <= most:
            raise InputError(
                f"{path} states {size:,} for {what}, which must be from {least:,} to {most:,}. {remedy}"
            )


def _stated_sizes(stored: Mapping[str, Any]) -> Iterator[Size]:
    model = stored["settings"]["model"]
    yield "model.sampling_steps", model.get("sampling_steps"), 1, _MOST_SAMPLING_STEPS
    yield "model.image_size", model.get("image_size"), 1, _MOST_IMAGE_SIZE
    yield "model.lora_rank", model.get("lora_rank"), 0, _MOST_RANK
    for slots in (model.get("action_slots") or {}).values():
        yield "model.action_slots", max(slots, default=0), 0, _MOST_SLOT
    for robot in stored["robots"]:
        yield from _sizes_of_robot(robot)
    for group in ("state_dict", "ema", "assets"):
        for name, tensor in stored[group].items():
            if isinstance(tensor, Tensor):  # a view can repeat one stored number any number of times
                yield f"the bytes of {name}", tensor.nbytes, 0, tensor.untyped_storage().nbytes()


def _sizes_of_robot(robot: Mapping[str, Any]) -> Iterator[Size]:
    intake, history = robot.get("intake") or {}, robot.get("history") or (0,)
    yield "the state's width", robot["state_dim"], 0, MAX_DIMENSIONS
    yield "the whole state's width", intake.get("state_width"), 0, MAX_DIMENSIONS
    yield "the action's width", robot["action_dim"], 1, MAX_DIMENSIONS
    for what, order in (robot.get("joint_order") or {}).items():
        width = robot[f"{what}_dim"]
        for count in len(order), len(set(order) & set(range(width))):
            yield f"the dimensions in the order of the {what}", count, width, width
    yield "the frame rate", robot["fps"], 1 / _MOST_FPS, _MOST_FPS
    for key in ("horizon", "window", "stride"):
        yield f"actions.{key}", robot["actions"].get(key), 1, _MOST_STEPS
    yield "the frames in an observation", len(history), 1, _MOST_EARLIER_FRAMES
    yield from (("an earlier frame's offset", offset, -_MOST_TICKS_AGO, 0) for offset in history)
    yield "the number of cameras", len(robot["cameras"]), 0, _MOST_CAMERAS
    uncropped = [(camera, crop["whole"]) for camera, crop in intake.get("crops", {}).items()]
    for camera, sides in (*robot["cameras"].items(), *uncropped):
        yield from ((f"a side of the frames of {camera}", side, 1, MAX_FRAME_SIDE) for side in sides)
    pixels = len(history) * sum(height * width for height, width in robot["cameras"].values())
    yield "the pixels in an observation", pixels, 0, _MOST_PIXELS
