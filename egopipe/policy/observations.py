"""Validate one observation from a robot, and bring it into the form that training saw."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.base.text import plain_task
from egopipe.images import Crop, crop_and_resize, cropped_size, resize, rotate_and_flip, rotated_size
from egopipe.policy.input_transform import InputTransform
from egopipe.policy.robot import Robot

_KEYS = ("state", "images", "prompt")
AS_STORED = "as_stored"  # marks an observation that comes from a store, and so is already transformed
_BLACK = 24  # the brightest that black padding gets after compression or resizing
_SAME_SHAPE = 0.02  # aspect ratios this close differ only by the rounding of a side
_MOST_ENLARGED = 1.25  # a crop that must be enlarged by more is blurrier than any in training


@dataclass(frozen=True)
class CheckedObservation:
    """An observation that fits the model.

    With an observation window, frames and state have a leading time axis.
    """

    frames: Mapping[str, np.ndarray]  # uint8 (H, W, 3) at the stored size
    state: np.ndarray  # float32, as recorded
    prompt: str


def check_observation(
    given: Any, robot: Robot, cameras: Collection[str], default_prompt: str | None
) -> CheckedObservation:
    """Validate and transform an observation and its past. `cameras` are those that the model reads."""
    is_stored = isinstance(given, Mapping) and given.get(AS_STORED) is True
    intake = InputTransform() if is_stored else robot.intake or InputTransform()
    frames, state = _frames_and_state(given, (*_KEYS, "past", AS_STORED), robot, cameras, intake)
    prompt = _prompt(given.get("prompt"), default_prompt, robot)
    past = _past(given.get("past"), robot, cameras, frames.keys(), intake)
    if robot.history is None:
        return CheckedObservation(frames, state, prompt)
    all_frames, states = zip(*past, (frames, state), strict=True)
    stacked = {name: np.stack([each[name] for each in all_frames]) for name in frames}
    return CheckedObservation(stacked, np.stack(states), prompt)


def _frames_and_state(
    given: Any, keys: Collection[str], robot: Robot, cameras: Collection[str], intake: InputTransform
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    if not isinstance(given, Mapping):
        raise InputError(f"An observation is a dict with {', '.join(_KEYS)}, not {type(given).__name__}.")
    for key in given:
        if key not in keys:
            raise InputError(f"The observation has the unknown key {key!r}. {suggest(str(key), keys)}")
    return _frames(given.get("images", {}), robot, cameras, intake), _state(given.get("state"), robot, intake)


def _past(
    given: Any, robot: Robot, cameras: Collection[str], present: Collection[str], intake: InputTransform
) -> list[tuple[dict[str, np.ndarray], np.ndarray]]:
    """Return the frames and state of each earlier observation.

    Each must have the cameras that are `present`.
    """
    ago = [-offset for offset in (robot.history or (0,))[:-1]]
    given = [] if given is None else given
    if not isinstance(given, list | tuple) or len(given) != len(ago):
        if not ago:
            raise InputError("The model reads only the present, so leave `past` out of the observation.")
        raise InputError(
            f"The model also reads what was seen {', '.join(map(str, ago))} frame(s) ago, at {robot.rate:g} "
            f"frames a second. Give `past` as a list of {len(ago)} earlier observation(s), oldest first. In "
            "place of one from before the episode began, give the episode's first."
        )
    past = []
    for number, earlier in enumerate(given):
        try:
            frames, state = _frames_and_state(earlier, (*_KEYS, AS_STORED), robot, cameras, intake)
        except InputError as error:
            raise InputError(f"past[{number}]: {error}") from None
        if differing := sorted(frames.keys() ^ present):
            raise InputError(
                f"Only one of past[{number}] and the present has the camera {differing[0]!r}. Give it in "
                "all frames or in none."
            )
        past.append((frames, state))
    return past


def finite_array(value: Any, what: str) -> np.ndarray:
    """Return `value` as an array of finite numbers, or raise an error that calls it `what`."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{what} is not an array of numbers.")
    if array.dtype.kind == "f" and not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise InputError(f"{what} holds NaN or infinity. Check the sensor that it comes from.")
    return array


def _state(given: Any, robot: Robot, intake: InputTransform) -> np.ndarray:
    """Return the state as the model reads it.

    The robot may also send the whole state that it was selected from.
    """
    if given is None and robot.state_dim:
        raise InputError(
            f"The observation has no state. Give the {robot.state_dim} values that were recorded."
        )
    state = finite_array([] if given is None else given, "state")
    if state.shape == (intake.get("state_width"),):
        state = state[list(intake["state_kept"])]
    elif state.shape != (robot.state_dim,):
        whole = (
            f" It also takes the whole state, ({intake['state_width']},)." if "state_width" in intake else ""
        )
        raise InputError(
            f"state has the shape {state.shape}, and the model was trained on ({robot.state_dim},).{whole}"
        )
    return state.astype(np.float32)


def _prompt(given: Any, default: str | None, robot: Robot) -> str:
    if given is None and default is None:
        raise InputError(
            f"The observation has no prompt, and the model knows {len(robot.tasks)} tasks. Give one, such as "
            f"{robot.tasks[0]!r}."
        )
    prompt = default if given is None else given
    if isinstance(prompt, np.ndarray) and prompt.size == 1:
        prompt = prompt.item()
    if isinstance(prompt, bytes):
        try:
            prompt = prompt.decode()
        except UnicodeDecodeError:
            raise InputError("prompt is bytes that are not UTF-8. Send it as text.") from None
    if not isinstance(prompt, str):
        raise InputError(f"prompt should be text, not {type(prompt).__name__}.")
    return plain if (plain := plain_task(prompt)) in robot.tasks else prompt


def _frames(
    given: Any, robot: Robot, cameras: Collection[str], intake: InputTransform
) -> dict[str, np.ndarray]:
    """Return each camera's image at the stored size. Only the first scene camera is required."""
    if not isinstance(given, Mapping):
        raise InputError(f"images should map camera names to images. The model reads: {', '.join(cameras)}.")
    given = _renamed(given, intake.get("names", {}))
    views, crops = intake.get("views", {}), intake.get("crops", {})
    for name in given:
        if name not in robot.cameras and name not in robot.space.convention.ignored_cameras:
            raise InputError(f"The model knows no camera {name!r}. {suggest(str(name), cameras)}")
    frames = {
        name: _frame(given[name], name, robot.cameras[name], crops.get(name), *views.get(name, ()))
        for name in cameras
        if name in given
    }
    main = next((name for name in cameras if robot.role(name) == "scene"), None)
    for name in cameras:
        may_lack = name != main or name in robot.sometimes_absent
        if name not in frames and not (may_lack and frames):
            raise InputError(f"The observation lacks the camera {name!r}, which the model needs.")
    return frames


def _renamed(images: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Rename the cameras, and refuse one that is given under both of its names."""
    renamed = {names.get(name, name): image for name, image in images.items()}
    if len(renamed) < len(images):
        old = next(
            name
            for name in images
            if name in names and [*map(names.get, images, images)].count(names[name]) > 1
        )
        raise InputError(
            f"The observation has the camera {names[old]!r} twice, also as {old!r}. Send it once."
        )
    return renamed


def _frame(
    given: Any,
    camera: str,
    size: tuple[int, int],
    crop: Crop | None,
    degrees: int = 0,
    flip: str | None = None,
) -> np.ndarray:
    """Return one image as uint8 (H, W, 3), rotated, flipped, cropped and resized as `convert` did."""
    what = f"The image of {camera}"
    image = finite_array(given, what)
    if image.ndim != 3 or 3 not in (image.shape[0], image.shape[2]) or not image.size:
        raise InputError(f"{what} has the shape {image.shape}. Give RGB as (H, W, 3) or (3, H, W).")
    if image.shape[2] != 3:
        image = image.transpose(1, 2, 0)
    image = _as_uint8(image, what)
    if crop:
        upright = rotate_and_flip(image, degrees, flip)
        _require_whole(upright.shape[:2], size, crop, degrees, what)
        whole = _remove_letterbox(upright, crop["whole"][0], crop["whole"][1], what)
        _require_whole(whole.shape[:2], size, crop, degrees, what)
        return crop_and_resize(whole, crop["edges"], *size)
    height, width = rotated_size(*size, degrees)
    scaled = resize(np.ascontiguousarray(_remove_letterbox(image, height, width, what)), height, width)
    return rotate_and_flip(scaled, degrees, flip) if degrees or flip else scaled


def _require_whole(
    given: tuple[int, ...], stored: tuple[int, int], crop: Crop, degrees: int, what: str
) -> None:
    """Refuse an upright frame whose size shows that it was cropped already, or shrunk too far to crop."""
    edges, (height, width) = crop["edges"], crop["whole"]
    if given == (height, width):
        return
    if given in (tuple(stored), cropped_size(edges, height, width)):
        cause = "has the size of the model's crop, so it seems to be cropped already"
    elif _MOST_ENLARGED * max(cropped_size(edges, *given)) < max(stored):
        cause = "is too small to take the model's crop from"
    else:
        return
    height, width = rotated_size(height, width, degrees)
    raise InputError(
        f"{what} {cause}. The policy crops by itself: send the camera's whole image, as it was recorded, "
        f"{height} pixels high and {width} wide."
    )


def _as_uint8(image: np.ndarray, what: str) -> np.ndarray:
    if image.dtype == np.uint8:
        return image
    white = 1 if image.dtype.kind == "f" else 255
    darkest, brightest = float(image.min()), float(image.max())
    # Interpolation leaves floats a rounding error outside their range.
    if round(darkest * 255 / white) < 0 or round(brightest * 255 / white) > 255:
        raise InputError(f"{what} runs from {darkest:g} to {brightest:g}. Give uint8, or floats from 0 to 1.")
    return np.rint(image * np.float32(255 / white)).astype(np.uint8)


def _remove_letterbox(image: np.ndarray, stored_height: int, stored_width: int, what: str) -> np.ndarray:
    """Crop a client's black letterbox bars.

    Any other aspect ratio is refused, since stretching would mislead the model.
    """
    height, width = image.shape[:2]
    aspect = stored_width / stored_height
    if abs(width / height / aspect - 1) <= max(_SAME_SHAPE, 1 / min(stored_height, stored_width)):
        return image
    kept_height, kept_width = min(height, round(width / aspect)), min(width, round(height * aspect))
    top, left = (height - kept_height) // 2, (width - kept_width) // 2
    bottom, right = top + kept_height, left + kept_width
    # One stored pixel beside the image is left unchecked, since both sizes were rounded.
    margin = math.ceil(kept_width / stored_width)
    bars = (
        image[: max(0, top - margin)],
        image[bottom + margin :],
        image[:, : max(0, left - margin)],
        image[:, right + margin :],
    )
    if min(kept_height, kept_width) < 1 or any(bar.max(initial=0) > _BLACK for bar in bars):
        raise InputError(
            f"{what} is {height} pixels high and {width} wide, and the model was trained on frames of "
            f"another shape, {stored_height} high and {stored_width} wide. Send the camera's whole image, "
            "in any size, or that image letterboxed on black."
        )
    return image[top:bottom, left:right]
