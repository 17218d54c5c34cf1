"""One entry under `datasets`: what `convert` reads, how it stores it, and the action settings."""

from typing import Annotated, Any, Literal

from pydantic import Field

from egopipe.config.actions import ActionSettings, StatsSettings
from egopipe.config.base import Count, Integer, Names, Positive, Section, Share
from egopipe.config.cameras import Role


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
    """The columns that are joined into the state, or slices such as `state[0:2]`; null detects them."""
    action: Names | None = None
    """The columns that are joined into the action, or slices of them; null detects them."""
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


class DatasetConfig(ReadSettings):
    source: str
    """A path, `sample:aloha_pen`, or `hf://datasets/owner/name[@revision]`."""
    images: ImageSettings = ImageSettings()
    camera_roles: dict[str, Role] = Field(default_factory=dict)
    """The role of each camera named, such as `{cam2: wrist}`. Any other is a wrist camera if its name has
    wrist, hand or gripper in it. A role decides the camera's place in the model, its augmentation, and
    whether an observation may lack it."""
    actions: ActionSettings = ActionSettings()
    stats: StatsSettings = StatsSettings()
    holdout: Share = 0.1
    """Share of the episodes that is kept out of statistics and training."""

    conversion_jobs: Annotated[Count, Field(le=10_000)] = 1
    """Snakemake jobs that share the episodes, for a large dataset on a cluster. The store is the same."""

    def conversion_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={*ReadSettings.model_fields, "images"})

    def statistics_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"actions", "stats", "holdout"})
