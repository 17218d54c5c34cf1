"""Batched versions of torchvision's bilinear resized crop, rotation and shift, for (B, T, 3, H, W) frames.

Each has two halves. The host computes a sample's `lines`, with a value for each column and then each row, and
the device spreads them over the frame. So the device's half can be part of a CUDA graph.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample


def crop_lines(boxes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the lines that stretch each box, a row of (top, left, height, width), over the whole frame."""
    top, left, box_height, box_width = boxes.T
    return np.hstack([_span(left, box_width, width), _span(top, box_height, height)])


def resized_crop(frames: Tensor, lines: Tensor) -> Tensor:
    x, y = _columns_and_rows(frames, lines)
    return _sample(frames, torch.stack(torch.broadcast_tensors(x, y), dim=1))


def rotation_lines(degrees: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the lines that rotate each sample anticlockwise about its centre, and leave black corners."""
    angle = np.radians(degrees)[:, None]
    x, y = _pixel_centres(width), _pixel_centres(height)
    # The rotated grid is the sum of a term for each column and one for each row, corrected for the aspect
    # ratio since both axes run from -1 to 1.
    per_column = np.stack([np.cos(angle) * x, np.sin(angle) * x * width / height], axis=1)
    per_row = np.stack([-np.sin(angle) * y * height / width, np.cos(angle) * y], axis=1)
    return np.concatenate([per_column, per_row], axis=2)


def rotate(frames: Tensor, lines: Tensor) -> Tensor:
    return _sample(frames, torch.add(*_columns_and_rows(frames, lines)))


def shift_lines(offsets: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the lines that shift each sample by whole (rows, columns), repeating the border pixels."""
    columns = (np.arange(width) + offsets[:, 1:]).clip(0, width - 1)
    return np.hstack([columns, (np.arange(height) + offsets[:, :1]).clip(0, height - 1)])


def shift(frames: Tensor, lines: Tensor) -> Tensor:
    columns, rows = _columns_and_rows(frames, lines.long())
    places = (rows * frames.shape[-1] + columns).view(len(frames), 1, 1, -1)
    return frames.flatten(3).gather(3, places.expand(*frames.shape[:3], -1)).view(frames.shape)


OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "crop": resized_crop,
    "rotation": rotate,
    "shift": shift,
}


def _columns_and_rows(frames: Tensor, lines: Tensor) -> tuple[Tensor, Tensor]:
    """Split the lines into (..., 1, W) and (..., H, 1), which broadcast to a frame."""
    width = frames.shape[-1]
    return lines[..., None, :width], lines[..., width:, None]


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
