"""Validate one observation from a robot against what a model expects."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import Refused, suggest

_KEYS = ("state", "images", "prompt")
_BLACK = 24  # the brightest that black padding gets after compression or resizing
_SAME_SHAPE = 0.02  # aspect ratios this close differ only by the rounding of a side
_MOST_ENLARGED = 1.25  # a crop that must be enlarged by more is blurrier than any in training


@dataclass(frozen=True)
class Camera:
    """One camera that a model reads. Sizes are a height and a width, before any rotation."""

    whole: Sequence[int]  # of a frame that loses no detail
    stored: Sequence[int]  # once it is cropped and scaled
    box: Sequence[int] | None  # the crop's left, top, right and bottom in `whole`
    is_required: bool
    sometimes_absent: bool
    often_black: bool


@dataclass(frozen=True)
class Expected:
    """What a model takes. It is plain data, since an ONNX export stores it."""

    cameras: Mapping[str, Camera]
    unread_cameras: Sequence[str]  # those that a robot may send all the same
    names: Mapping[str, str]  # each renamed camera's new name, keyed by the robot's name for it
    state_dim: int
    state_width: int | None  # of the whole state, if the model reads only `state_kept`
    state_kept: Sequence[int]
    history: Sequence[int] | None
    rate: float
    tasks: Sequence[str]


@dataclass(frozen=True)
class CheckedObservation:
    """An observation that fits the model.

    With an observation window, frames and state have a leading time axis.
    """

    frames: Mapping[str, np.ndarray]  # uint8 (H, W, 3)
    state: np.ndarray  # float32, as recorded
    prompt: str


Scale = Callable[[str, np.ndarray], np.ndarray]  # brings a camera's whole uint8 frame to one size
_Moment = tuple[dict[str, np.ndarray], np.ndarray]  # the frames and the state


def check(
    given: Any, expected: Expected, default_prompt: str | None, scale: Scale, other_keys: Sequence[str] = ()
) -> CheckedObservation:
    """Validate an observation and its past, and scale their frames. `other_keys` are passed over."""
    keys = (*_KEYS, *other_keys)
    frames, state = _moment(given, (*keys, "past"), expected, scale)
    prompt = _prompt(given.get("prompt"), default_prompt, expected.tasks)
    past = _past(given.get("past"), keys, expected, scale, frames.keys())
    if expected.history is None:
        return CheckedObservation(frames, state, prompt)
    all_frames, states = zip(*past, (frames, state), strict=True)
    stacked = {name: np.stack([each[name] for each in all_frames]) for name in frames}
    return CheckedObservation(stacked, np.stack(states), prompt)


def _moment(given: Any, keys: Collection[str], expected: Expected, scale: Scale) -> _Moment:
    if not isinstance(given, Mapping):
        raise Refused(f"An observation is a dict with {', '.join(_KEYS)}, not {type(given).__name__}.")
    for key in given:
        if key not in keys:
            raise Refused(f"The observation has the unknown key {key!r}. {suggest(str(key), keys)}")
    return _frames(given.get("images", {}), expected, scale), checked_state(given.get("state"), expected)


def _past(
    given: Any, keys: Collection[str], expected: Expected, scale: Scale, present: Collection[str]
) -> list[_Moment]:
    """Return the frames and state of each earlier observation.

    Each must have the cameras that are `present`.
    """
    ago = [-offset for offset in (expected.history or (0,))[:-1]]
    given = [] if given is None else given
    if not isinstance(given, list | tuple) or len(given) != len(ago):
        if not ago:
            raise Refused("The model reads only the present, so leave `past` out of the observation.")
        frames_ago = "1 frame" if ago == [1] else f"{', '.join(map(str, ago))} frames"
        wanted = f"{len(ago)} earlier observation{'s' if ago[1:] else ''}"
        raise Refused(
            f"The model also reads what was seen {frames_ago} ago, at {expected.rate:g} frames a second. "
            f"Give `past` as a list of {wanted}, oldest first. In place of one from before the episode "
            "began, give the episode's first."
        )
    past = []
    for number, earlier in enumerate(given):
        try:
            frames, state = _moment(earlier, keys, expected, scale)
        except Refused as error:
            raise Refused(f"past[{number}]: {error}") from None
        if differing := sorted(frames.keys() ^ present):
            raise Refused(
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
        raise Refused(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise Refused(f"{what} is not an array of numbers.")
    if array.dtype.kind == "f" and not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise Refused(f"{what} holds NaN or infinity. Check the sensor that it comes from.")
    return array


def checked_noise(noise: Any, count: int, shape: Sequence[int]) -> np.ndarray:
    """Return the noise of `count` observations as float32, if each has the model's `shape`."""
    given = finite_array(noise, "noise")
    if given.size and 0 in shape:
        raise Refused("This model samples nothing, so leave out noise.")
    if given.shape != (count, *shape):
        raise Refused(f"noise has the shape {given.shape[1:]}, and this model needs {tuple(shape)}.")
    return given.astype(np.float32)


def checked_state(given: Any, expected: Expected) -> np.ndarray:
    """Return the state as the model reads it.

    The robot may also send the whole state that it was selected from.
    """
    width, whole_width = expected.state_dim, expected.state_width
    if given is None and width:
        raise Refused(f"The observation has no state. Give the {width} values that were recorded.")
    state = finite_array([] if given is None else given, "state")
    if state.shape == (whole_width,):
        state = state[list(expected.state_kept)]
    elif state.shape != (width,):
        whole = "" if whole_width is None else f" It also takes the whole state, ({whole_width},)."
        raise Refused(f"state has the shape {state.shape}, and the model was trained on ({width},).{whole}")
    return state.astype(np.float32)


def _prompt(given: Any, default: str | None, tasks: Sequence[str]) -> str:
    if given is None and default is None:
        raise Refused(
            f"The observation has no prompt, and the model knows {len(tasks)} tasks. Give one, such as "
            f"{tasks[0]!r}."
        )
    prompt = default if given is None else given
    if isinstance(prompt, np.ndarray) and prompt.size == 1:
        prompt = prompt.item()
    if isinstance(prompt, bytes):
        try:
            prompt = prompt.decode()
        except UnicodeDecodeError:
            raise Refused("prompt is bytes that are not UTF-8. Send it as text.") from None
    if not isinstance(prompt, str):
        raise Refused(f"prompt should be text, not {type(prompt).__name__}.")
    return prompt


def _frames(given: Any, expected: Expected, scale: Scale) -> dict[str, np.ndarray]:
    cameras = expected.cameras
    if not isinstance(given, Mapping):
        raise Refused(f"images should map camera names to images. The model reads: {', '.join(cameras)}.")
    given = _renamed(given, expected.names)
    for name in given:
        if name not in cameras and name not in expected.unread_cameras:
            raise Refused(f"The model knows no camera {name!r}. {suggest(str(name), cameras)}")
    frames = {
        name: scale(name, _whole_frame(given[name], camera, f"The image of {name}"))
        for name, camera in cameras.items()
        if name in given
    }
    for name, camera in cameras.items():
        if name not in frames and (camera.is_required or not frames):
            raise Refused(f"The observation lacks the camera {name!r}, which the model needs.")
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
        raise Refused(f"The observation has the camera {names[old]!r} twice, also as {old!r}. Send it once.")
    return renamed


def _whole_frame(given: Any, camera: Camera, what: str) -> np.ndarray:
    """Return one image as uint8 (H, W, 3), without any black padding."""
    image = finite_array(given, what)
    if image.ndim != 3 or 3 not in (image.shape[0], image.shape[2]) or not image.size:
        raise Refused(f"{what} has the shape {image.shape}. Give RGB as (H, W, 3) or (3, H, W).")
    if image.shape[2] != 3:
        image = image.transpose(1, 2, 0)
    image = _as_uint8(image, what)
    _require_uncropped(image, camera, what)
    whole = _remove_letterbox(image, camera.whole[0], camera.whole[1], what)
    _require_uncropped(whole, camera, what)
    return whole


def _require_uncropped(image: np.ndarray, camera: Camera, what: str) -> None:
    """Refuse a frame whose size shows that it was cropped already, or shrunk too far to crop."""
    given, (height, width) = image.shape[:2], camera.whole
    if not camera.box or given == (height, width):
        return
    left, top, right, bottom = camera.box
    longer_side = round(max(given[0] * (bottom - top) / height, given[1] * (right - left) / width))
    if given in (tuple(camera.stored), (bottom - top, right - left)):
        cause = "has the size of the model's crop, so it seems to be cropped already"
    elif _MOST_ENLARGED * longer_side < max(camera.stored):
        cause = "is too small to take the model's crop from"
    else:
        return
    raise Refused(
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
        raise Refused(f"{what} runs from {darkest:g} to {brightest:g}. Give uint8, or floats from 0 to 1.")
    return np.rint(image * np.float32(255 / white)).astype(np.uint8)


def has_other_aspect(height: Any, width: Any, stored_height: int, stored_width: int) -> Any:
    """Return whether scaling a frame to the stored size would stretch it. Its sides may be traced tensors."""
    stretch = width / height / (stored_width / stored_height)
    return abs(stretch - 1) > max(_SAME_SHAPE, 1 / min(stored_height, stored_width))


def _remove_letterbox(image: np.ndarray, stored_height: int, stored_width: int, what: str) -> np.ndarray:
    """Crop a client's black letterbox bars.

    Any other aspect ratio is refused, since stretching would mislead the model.
    """
    height, width = image.shape[:2]
    aspect = stored_width / stored_height
    if not has_other_aspect(height, width, stored_height, stored_width):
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
        raise Refused(
            f"{what} is {height} pixels high and {width} wide, and the model was trained on frames of "
            f"another shape, {stored_height} high and {stored_width} wide. Send the camera's whole image, "
            "in any size, or that image letterboxed on black."
        )
    return image[top:bottom, left:right]
