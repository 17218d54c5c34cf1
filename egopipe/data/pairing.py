"""Builds a store's action space so that it matches existing statistics.

Release 0.1 and openpi pair each delta action with the state dimension of the same index. egopipe now pairs
them by name. This module is the only place that keeps the older pairing.
"""

from pathlib import Path

from egopipe.actions import ActionSpace
from egopipe.actions.norm_stats import NormStats
from egopipe.base import console
from egopipe.config.datasets import DatasetConfig
from egopipe.data.store import Store


def space_for(
    settings: DatasetConfig, store: Store, stats: NormStats | None = None, file: Path | None = None
) -> ActionSpace:
    """Returns the action space. If the statistics paired delta joints by index, it keeps that and warns."""
    given, manifest = settings.actions, store.manifest
    shape = (store.state_dim or 0, store.action_dim or 0, manifest.state_names, manifest.action_names)
    space = ActionSpace(given, *shape)
    is_numbered = isinstance(given.delta, str) and given.delta_from is None
    if stats is None or not _pairs_by_index(stats) or not (is_numbered and space.settings.delta_from):
        return space
    console.warn(
        f"{file} was computed with `delta` by position, so that is kept, although the joints' names pair the "
        "action with other dimensions of the state. To go by name, list the joints' names in actions.delta "
        "and use the dataset's own statistics."
    )
    return ActionSpace(given.model_copy(update={"delta_from": "position"}), *shape)


def _pairs_by_index(stats: NormStats) -> bool:
    """Returns whether the statistics are from openpi or release 0.1, which record no `delta_from`."""
    return "delta_from" not in (stats.computed_from or {}).get("actions", ())
