"""Builds a store's action space so that it matches existing statistics.

Release 0.1 and openpi pair each delta action with the state dimension of the same index. egopipe now pairs
them by name. This module is the only place that keeps the older pairing.
"""

from pathlib import Path

from egopipe.actions import ActionSpace
from egopipe.actions.norm_stats import NormStats
from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.finding import Finding
from egopipe.data.store import Store


def space_for(settings: DatasetConfig, store: Store, stats: NormStats | None = None) -> ActionSpace:
    """Returns the action space. If the statistics paired delta joints by index, it keeps that."""
    given, manifest = settings.actions, store.manifest
    shape = (store.state_dim or 0, store.action_dim or 0, manifest.state_names, manifest.action_names)
    if stats and pairing_findings(settings, store, stats):
        given = given.model_copy(update={"delta_from": "position"})
    return ActionSpace(given, *shape)


def pairing_findings(
    settings: DatasetConfig, store: Store, stats: NormStats, file: Path | None = None
) -> list[Finding]:
    """Returns a finding if the statistics in `file` subtracted other joints than the names pair."""
    given = settings.actions
    is_numbered = isinstance(given.delta, str) and given.delta_from is None
    if not (_pairs_by_index(stats) and is_numbered and space_for(settings, store).settings.delta_from):
        return []
    text = (
        f"{file} was computed with `delta` by position, although the joints' names pair the action with "
        "other dimensions of the state. To go by name, list the joints' names in actions.delta and use the "
        "dataset's own statistics."
    )
    return [Finding(text, kind="wrong_delta", subject="by position")]


def _pairs_by_index(stats: NormStats) -> bool:
    """Returns whether the statistics are from openpi or release 0.1, which record no `delta_from`."""
    return "delta_from" not in (stats.computed_from or {}).get("actions", ())
