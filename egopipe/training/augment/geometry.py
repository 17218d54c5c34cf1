"""Batched versions of torchvision's bilinear resized crop, rotation and shift, for (B, T, 3, H, W) frames."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from egopipe.training.augment.transfer import send


def resized_crop(frames: Tensor, boxes: np.ndarray) -> Tensor:
    """Stretch each sample's box, a row of (top, left, height, width) in pixels, over the whole frame."""
    height, width = frames.shape[-2:]
    top, left, box_height, box_width = boxes.T
    x = send(_span(left, box_width, width), frames)[:, None, :]
    y = send(_span(top, box_height, height), frames)[:, :, None]
    return _sample(frames, torch.stack(torch.broadcast_tensors(x, y), dim=1))


def rotate(frames: Tensor, degrees: np.ndarray) -> Tensor:
    """Rotate each sample anticlockwise about its centre, and leave the corners black."""
    height, width = frames.shape[-2:]
    angle = np.radians(degrees)[:, None]
    x, y = _pixel_centres(width), _pixel_centres(height)
    # The rotated grid is the sum of a term for each column and one for each row, corrected for the aspect
    # ratio since both axes run from -1 to 1.
    per_column = np.stack([np.cos(angle) * x, np.sin(angle) * x * width / height], axis=1)
    per_row = np.stack([-np.sin(angle) * y * height / width, np.cos(angle) * y], axis=1)
    return _sample(frames, send(per_column, frames)[:, :, None, :] + send(per_row, frames)[:, :, :, None])


def shift(frames: Tensor, offsets: np.ndarray) -> Tensor:
    """Shift each sample by whole (rows, columns), repeating the border pixels."""
    height, width = frames.shape[-2:]
    rows = send((np.arange(height) + offsets[:, :1]).clip(0, height - 1), frames).long()
    columns = send((np.arange(width) + offsets[:, 1:]).clip(0, width - 1), frames).long()
    places = (rows[:, :, None] * width + columns[:, None, :]).view(len(frames), 1, 1, -1)
    return frames.flatten(3).gather(3, places.expand(*frames.shape[:3], -1)).view(frames.shape)


def _pixel_centres(size: int) -> np.ndarray:
    """Return the pixels' centres in `grid_sample`'s coordinates, where the edges are -1 and 1."""
    return (2 * np.arange(size) + 1) / size - 1


def _span(start: np.ndarray, length: np.ndarray, size: int) -> np.ndarray:
    """Return the grid coordinate of each of `size` output pixels.

    They are clipped so that nothing outside the box bleeds in.
    """
    length = length[:, None]
    inside = np.clip((np.arange(size) + 0.5) * length / size, 0.5, length - 0.5)
    return 2 * (start[:, None] + inside) / size - 1


def _sample(frames: Tensor, grid: Tensor) -> Tensor:
    """Sample `frames` at the (B, 2, H, W) points in `grid`.

    A sample's T frames are treated as more channels.
    """
    read = grid_sample(frames.flatten(1, 2), grid.permute(0, 2, 3, 1), align_corners=False)
    return read.view(frames.shape)
