"""Estimating the size of a conversion before it starts."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from egopipe.conversion.encoding import Target
from egopipe.conversion.episodes import Job
from egopipe.errors import EgopipeError, InputError
from egopipe.store.summary import size_text

_BLOCK = 4096
_BLOCKS_PER_EPISODE, _BLOCKS_PER_CAMERA = 9, 3  # folders, metadata and half-filled blocks
_TRIALS = 3


def estimate_bytes(jobs: Sequence[Job]) -> int:
    """By encoding the first frames of a few episodes."""
    bytes_per_pixel = _jpeg_bytes_per_pixel(jobs)
    total = 0.0
    for job in jobs:
        pictures = sum(_frame_bytes(target, bytes_per_pixel) for target in job.targets.values())
        total += job.surveyed.length * (pictures + 4 * sum(job.surveyed.widths))
        total += _BLOCK * (_BLOCKS_PER_EPISODE + _BLOCKS_PER_CAMERA * len(job.targets))
    return round(total)


def _frame_bytes(target: Target, jpeg_bytes_per_pixel: float) -> float:
    return target.height * target.width * (3 if target.codec == "raw" else jpeg_bytes_per_pixel)


def _jpeg_bytes_per_pixel(jobs: Sequence[Job]) -> float:
    size = pixels = 0
    for job in jobs[:: -(-len(jobs) // _TRIALS)]:
        for camera, target in job.targets.items():
            if target.codec == "jpeg":
                try:
                    size += len(next(job.encoded(camera)).data)
                except InputError:
                    continue  # conversion meets the fault again, and reports it with the others
                pixels += target.height * target.width
    return size / pixels if pixels else 1.0


def require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise EgopipeError(
            f"The conversion needs about {size_text(needed)} of disk space, and {folder} has "
            f"{size_text(free)} free. Free some, choose another results folder, or lower images.size."
        )
