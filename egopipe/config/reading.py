"""The settings that decide what `convert` reads and how it stores it."""

from typing import Annotated, Literal

from pydantic import Field

from egopipe.config.base import Count, Integer, Names, Positive, Section


class ImageSettings(Section):
    size: Count | None = 224
    """Longest side of the stored frames. They are never enlarged; null keeps the source's size."""
    codec: Literal["jpeg", "raw"] | None = None
    """Null is raw for lossless sources of at most 128 pixels, and JPEG for all others."""
    quality: Annotated[Integer, Field(ge=1, le=100)] = 95
    """JPEG quality."""


class EpisodeSelection(Section):
    include: Names | None = None
    """Ids of the episodes to use; null is all."""
    exclude: Names = ()
    """Ids of the episodes to leave out."""


class ReadSettings(Section):
    """How a source is read. Null means detected."""

    cameras: Names | None = None
    """The cameras to keep; null is every colour camera."""
    state: Names | None = None
    """The columns that are joined into the state; null detects them."""
    action: Names | None = None
    """The columns that are joined into the action; null detects them."""
    fps: Positive | None = None
    """Frames per second, for formats that do not record it."""
    task: str | None = None
    """The task text of every frame, in place of the source's."""
    color_order: Literal["rgb", "bgr"] | None = None
    """What a standard decoder yields from an ALOHA file. Null is rgb for raw frames and bgr for JPEG."""
    episodes: EpisodeSelection = EpisodeSelection()
    trim_idle: bool = False
    """Drop the frames at the start of each episode in which the action has not yet moved."""
    on_bad_episode: Literal["error", "skip"] = "error"
    """With skip, damaged episodes are listed and left out."""
