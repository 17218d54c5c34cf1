"""Copy observations, and downscale their images before they are sent."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from egopipe_client.errors import ClientError

_KEYS = frozenset({"state", "images", "prompt"})
_BILINEAR = 0x2
_EXACT_BILINEAR = _BILINEAR | 0x40000 | 0x2000 | 0x4000  # FFmpeg's accurate rounding and full chroma
_ONE_THREAD: dict[str, Any] = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
_SAME_SHAPE = 0.02


def copy_observation(observation: Mapping[str, Any], copy_frames: bool) -> dict[str, Any]:
    """Validate an observation and return a copy of it.

    A camera driver may write its next frame into the same array while this one is still being sent.
    """
    images = observation.get("images", {}) if isinstance(observation, Mapping) else None
    if not isinstance(images, Mapping) or not _KEYS.issuperset(observation):
        raise ClientError(
            "An observation is a dict with `state`, `images` and perhaps `prompt`, as in "
            "{'state': joints, 'images': {'top': frame}}, and with nothing else. Give a person's action as "
            "step(observation, takeover=action)."
        )
    copied = dict(observation)
    copied["images"] = {
        name: _as_numeric(f"The camera {name!r}", each, copy_frames) for name, each in images.items()
    }
    if copied.get("state") is not None:
        copied["state"] = _as_numeric("The state", copied["state"], copy=True)
    return copied


def _as_numeric(what: str, given: Any, copy: bool) -> np.ndarray:
    with suppress(TypeError, ValueError):
        if (array := np.array(given) if copy else np.asarray(given)).dtype.kind in "biuf":
            return array
    raise ClientError(f"{what} gave {given!r:.60}, which is not an array of numbers. Check what reads it.")


def as_rgb(image: np.ndarray) -> np.ndarray | None:
    """Return the image as uint8 (H, W, 3), or None if the server would refuse it."""
    if image.ndim != 3 or 3 not in (image.shape[0], image.shape[2]) or image.dtype.kind not in "fiu":
        return None
    if image.dtype != np.uint8:
        image = np.rint(image * np.float32(255 if image.dtype.kind == "f" else 1))
        if not 0 <= image.min() <= image.max() <= 255:
            return None
    return np.ascontiguousarray(image if image.shape[2] == 3 else image.transpose(1, 2, 0), np.uint8)


class Scaler:
    """Scale uint8 RGB (H, W, 3) to exactly the pixels that the server would compute."""

    def __init__(self) -> None:
        self._scaler, self._interleaver = VideoReformatter(), VideoReformatter()

    def __call__(self, rgb: np.ndarray, height: int, width: int) -> np.ndarray:
        if rgb.shape[:2] == (height, width):
            return rgb
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
        for step, layout, flags in (
            (self._scaler, "gbrp", _EXACT_BILINEAR),
            (self._interleaver, "rgb24", _BILINEAR),
        ):
            frame = step.reformat(frame, width, height, layout, interpolation=flags, **_ONE_THREAD)
        return frame.to_ndarray()


class Shrinker:
    """Downscale images to the model's sizes, as the server would."""

    def __init__(self, sizes: Mapping[str, Sequence[int]]) -> None:
        self._sizes, self._scale = sizes, Scaler()

    def __call__(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        images = {name: self._shrunk(name, image) for name, image in observation["images"].items()}
        return {**observation, "images": images}

    def _shrunk(self, camera: str, image: np.ndarray) -> np.ndarray:
        """Downscale one image. An unknown camera or another aspect ratio is left for the server to check."""
        if camera not in self._sizes or not image.size:
            return image
        rgb = as_rgb(image)
        if rgb is None:
            return image
        height, width = self._sizes[camera]
        stretch = rgb.shape[1] / rgb.shape[0] * height / width
        if rgb.shape[0] <= height or abs(stretch - 1) > max(_SAME_SHAPE, 1 / min(height, width)):
            return rgb
        return self._scale(rgb, height, width)
