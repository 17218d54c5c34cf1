"""The interface between `ClipLoader` and a source of clips, and its implementation for stores."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from egopipe.base.errors import InputError
from egopipe.data.store import Store
from egopipe.layout import MANIFEST


class LabelledVideo(NamedTuple):
    """A video's id, its class and its number of frames."""

    id: str
    label: str
    length: int


class ClipSource(Protocol):
    """Labelled videos whose frames can be read in any order."""

    @property
    def videos(self) -> Sequence[LabelledVideo]: ...

    def read(self, video: int, frames: np.ndarray) -> np.ndarray:
        """Return uint8 RGB (T, H, W, 3) for ascending frame numbers. Several threads call this at once."""

    def close(self) -> None:
        """Close any open files. A later `read` opens them again."""


def is_store(folder: Path) -> bool:
    """Return whether a folder is a store and not a folder of videos."""
    # A folder of videos may well have a manifest.json of its own.
    return (folder / MANIFEST).is_file() and (folder / "episodes").is_dir()


class StoredClips:
    """A `ClipSource` for a store in which each episode is one labelled video."""

    def __init__(self, store: Store) -> None:
        self._episodes = store.episodes
        self.videos = []
        for episode in store.episodes:
            if episode.label is None or len(episode.cameras) != 1:
                raise InputError(
                    f"Episode {episode.id} of {store.path} is not one video with a class. Convert a folder "
                    "laid out as root/class/*.mp4, or use WindowLoader, which reads any store."
                )
            self.videos.append(LabelledVideo(episode.id, episode.label, len(episode)))

    def read(self, video: int, frames: np.ndarray) -> np.ndarray:
        episode = self._episodes[video]
        return episode.frames(episode.cameras[0], frames.tolist())

    def close(self) -> None:
        """Do nothing, since a store keeps no file open."""
