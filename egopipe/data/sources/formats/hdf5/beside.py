"""Gives an HDF5 file without cameras the video of the same name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Camera, Episode, Table
from egopipe.data.sources.formats.hdf5 import SUFFIXES, VIDEO_CAMERA, videos_beside
from egopipe.data.sources.formats.video.camera import VideoCamera
from egopipe.data.sources.formats.video.pairing import Pairing, pair_alone
from egopipe.data.sources.io.video_file import VideoFile
from egopipe.data.sources.listing import FileTree


def videos_to_read(tree: FileTree, settings: ReadSettings, has_cameras: bool) -> dict[Path, Path]:
    """Returns each file's video. Beside files that have cameras they are previews, unless they are named."""
    is_wanted = not has_cameras if settings.cameras is None else VIDEO_CAMERA in settings.cameras
    if is_wanted:
        found = videos_beside(tree, tree.by_id(SUFFIXES).values())
        return {tree.file(name): tree.file(video) for name, video in found.items()}
    return {}


def without_the_video(settings: ReadSettings, videos: Mapping[Path, Path]) -> ReadSettings:
    """Returns the settings by which to choose among the file's own arrays."""
    if not videos or settings.cameras is None:
        return settings
    return settings.model_copy(update={"cameras": tuple(c for c in settings.cameras if c != VIDEO_CAMERA)})


@dataclass(frozen=True)
class EpisodeWithVideo:
    """An episode whose row i goes with frame i of a video."""

    arrays: Episode
    video: Path | None
    has_own_rate: bool  # otherwise it takes the video's

    @property
    def id(self) -> str:
        return self.arrays.id

    @property
    def file(self) -> Path:
        return self.arrays.file

    def table(self) -> Table:
        table = self.arrays.table()
        return table if self.has_own_rate else replace(table, fps=pair_alone(self._video, None).fps)

    def cameras(self) -> Mapping[str, Camera]:
        return {**self.arrays.cameras(), VIDEO_CAMERA: VideoCamera(self._video, self._pairing)}

    @cached_property
    def _video(self) -> VideoFile:
        if self.video is None:
            raise InputError(
                f"{self.file} has no video of the same name, and other files have. Add it, leave the episode "
                "out, or set `cameras: []`."
            )
        return VideoFile(self.video)

    def _pairing(self) -> Pairing:
        table, times = self.table(), self._video.index.times
        # A video of one more frame is complete too, since the last observation may have no action.
        if len(times) - table.length not in (0, 1):
            raise InputError(
                f"{self.video} has {len(times):,} frames, and {self.file} has {table.length:,} rows. Leave "
                "the episode out, or set `cameras: []` if the videos are only previews."
            )
        return Pairing(table.fps, np.arange(table.length), times[: table.length] - times[0])
