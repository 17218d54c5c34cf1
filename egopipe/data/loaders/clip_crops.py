"""Crop, flip, resize and normalize clips. All frames of a clip get the same crop and flip."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egopipe.base.errors import InputError
from egopipe.images import to_unit_float

DRAWS_PER_CLIP = 5


@dataclass(frozen=True)
class Cropper:
    """A random resized crop, or a centre crop without `augment`.

    The host and the batched implementation use the same antialiased bilinear filter, and agree up to
    rounding.
    """

    size: tuple[int, int]
    augment: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def __post_init__(self) -> None:
        if not (len(self.scale) == 2 and 0 < self.scale[0] <= self.scale[1] <= 1):
            raise InputError(f"scale is {self.scale}. Give the least and the most area, such as (0.25, 1).")
        if not (len(self.ratio) == 2 and 0 < self.ratio[0] <= self.ratio[1] < math.inf):
            raise InputError(f"ratio is {self.ratio}. Give the least and the most, such as (3 / 4, 4 / 3).")
        if not (len(self.mean) == len(self.std) == 3 and min(self.std) > 0):
            raise InputError(f"mean is {self.mean} and std {self.std}. Give three of each, with std above 0.")

    def choose(self, height: int, width: int, draws: list[float]) -> tuple[tuple[int, int, int, int], bool]:
        """Turn five uniform `draws` into a crop (top, left, height, width) and whether to flip."""
        for_area, for_ratio, down, across, for_flip = draws
        area, aspect = math.inf, self.size[1] / self.size[0]
        if self.augment:
            area = height * width * (self.scale[0] + for_area * (self.scale[1] - self.scale[0]))
            # The aspect ratio is log-uniform within `ratio`.
            aspect *= self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** for_ratio
        else:
            down = across = 0.5
        # Shrink a crop that does not fit, and keep its aspect ratio.
        exact_height = min(math.sqrt(area / aspect), height, width / aspect)
        rows, columns = max(1, round(exact_height)), max(1, round(exact_height * aspect))
        top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
        return (top, left, rows, columns), self.augment and for_flip < 0.5

    def apply_on_host(self, frames: np.ndarray, crop: np.ndarray, flip: bool, out: np.ndarray) -> None:
        """Crop one clip from uint8 (T, H, W, 3) into float32 `out` (T, 3, h, w), without torch's threads."""
        top, left, rows, columns = crop
        cropped = np.ascontiguousarray(frames[:, top : top + rows, left : left + columns])
        channels_last = torch.from_numpy(cropped).permute(0, 3, 1, 2)
        resized = functional.interpolate(channels_last, self.size, mode="bilinear", antialias=True).numpy()
        planes = np.ascontiguousarray(resized[..., ::-1] if flip else resized)
        np.subtract(to_unit_float(planes), np.array(self.mean, np.float32)[:, None, None], out=out)
        out /= np.array(self.std, np.float32)[:, None, None]

    def apply_batched(self, frames: Tensor, crops: Tensor, flips: Tensor) -> Tensor:
        """Crop all clips from uint8 (B, T, H, W, 3) to float32 (B, T, 3, h, w), by two matrix products."""
        top, left, rows, columns = crops.float().unbind(1)
        vertical = _filter_weights(top, rows, frames.shape[2], self.size[0])
        horizontal = _filter_weights(left, columns, frames.shape[3], self.size[1])
        horizontal = torch.where(flips[:, None, None], horizontal.flip(1), horizontal)
        with torch.autocast(frames.device.type, enabled=False):
            clips = torch.einsum("byh,bthwc->btcyw", vertical, to_unit_float(frames))
            clips = torch.einsum("btcyw,bxw->btcyx", clips, horizontal).contiguous()
        # Use Python numbers, since copying a tensor of them to the device would make the host wait.
        for channel, mean, std in zip(clips.unbind(2), self.mean, self.std, strict=True):
            channel.sub_(mean).div_(std)
        return clips


def _filter_weights(first: Tensor, length: Tensor, pixels_in: int, pixels_out: int) -> Tensor:
    """Return the weight of each input pixel in each output pixel along one axis, as (B, out, in)."""
    first, length = first[:, None, None], length[:, None, None]
    stride = length / pixels_out
    # Pixel centres, in input pixels from the crop's edge.
    inputs = torch.arange(pixels_in, device=first.device) + 0.5 - first
    outputs = (torch.arange(pixels_out, device=first.device)[:, None] + 0.5) * stride
    # A triangle filter, widened when downscaling so that it antialiases, and zero outside the crop.
    weights = (1 - (inputs - outputs).abs() / stride.clamp(min=1)).clamp(min=0)
    weights = weights * ((inputs > 0) & (inputs < length))
    return weights / weights.sum(2, keepdim=True)
