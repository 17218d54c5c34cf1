"""One entry under `datasets`."""

from typing import Any

from egopipe.config.actions import ActionSettings, StatsSettings
from egopipe.config.base import Count, Share
from egopipe.config.reading import ImageSettings, ReadSettings


class DatasetConfig(ReadSettings):
    source: str
    """A path, `sample:aloha_pen`, or `hf://datasets/owner/name[@revision]`."""
    images: ImageSettings = ImageSettings()
    actions: ActionSettings = ActionSettings()
    stats: StatsSettings = StatsSettings()
    holdout: Share = 0.1
    """Share of the episodes that is kept out of statistics and training."""

    conversion_jobs: Count = 1
    """Snakemake jobs that share the episodes, for a large dataset on a cluster. The store is the same."""

    def conversion_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={*ReadSettings.model_fields, "images"})

    def statistics_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"actions", "stats", "holdout"})
