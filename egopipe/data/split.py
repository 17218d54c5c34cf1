"""Choose the episodes that are held out from training."""

import hashlib
from collections.abc import Collection

from egopipe.base.errors import InputError
from egopipe.config.datasets import DatasetConfig
from egopipe.data.episode_ids import matcher, named_by


def held_out_of(episode_ids: Collection[str], settings: DatasetConfig) -> set[str]:
    """Return the episodes that `episodes.holdout` names, or else the `holdout` fraction of all."""
    named = settings.episodes.holdout
    if named is None:
        return held_out_ids(episode_ids, settings.holdout)
    is_excluded = matcher(settings.episodes.exclude, episode_ids)
    entries = [entry for entry in named if not is_excluded(entry) or any(map(matcher([entry]), episode_ids))]
    held_out = named_by(entries, episode_ids, "episodes.holdout: the dataset")
    if held_out and len(held_out) == len(episode_ids):
        raise InputError("episodes.holdout names every episode, so none is left to train on. Name fewer.")
    return held_out


def held_out_ids(episode_ids: Collection[str], fraction: float) -> set[str]:
    """Return about `fraction` of the ids, chosen by each id's hash.

    Adding recordings therefore moves no episode to the other side. The one exception keeps both sides
    non-empty when there are two episodes or more and `fraction` is not 0.
    """
    if fraction == 0 or len(episode_ids) < 2:
        return set()
    held_out = {episode_id for episode_id in episode_ids if _position(episode_id) < fraction}
    if not held_out:
        return {min(episode_ids, key=_position)}
    if len(held_out) == len(episode_ids):
        held_out.remove(max(episode_ids, key=_position))
    return held_out


def _position(episode_id: str) -> float:
    """Hash an id to a number in [0, 1)."""
    digest = hashlib.sha256(f"held out:{episode_id}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:6]) / 2**48
