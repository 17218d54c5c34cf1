"""Choose the episodes that are held out from training."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from egopipe.base.errors import InputError
from egopipe.config.datasets import DatasetConfig
from egopipe.data.episode_ids import matcher, named_by
from egopipe.data.twins import Signature, twin_groups

Placed = tuple[Signature, bool]  # an episode that has a side, and whether it is held out
_SEVERAL = 3  # a task with this many episodes has one held out


def place_episodes(
    episodes: Mapping[str, Signature],
    tasks: Mapping[str, Sequence[str]],
    settings: DatasetConfig,
    earlier: Sequence[Placed] = (),
) -> set[str]:
    """Return the episodes to hold out. Twins lie on one side, which is that of an `earlier` twin if any.

    Args:
        episodes: The signature of each episode, by its id.
        tasks: The tasks of each episode, by its id.
        settings: The dataset's config.
        earlier: The episodes that these settings have placed before.
    """
    by_id = held_out_of(episodes, settings)
    numbers = twin_groups([*(signature for signature, _ in earlier), *episodes.values()])
    groups: dict[int, list[str]] = defaultdict(list)
    for episode, number in zip(episodes, numbers[len(earlier) :], strict=True):
        groups[number].append(episode)
    ranked = sorted(groups, key=lambda number: _position(groups[number][0]))

    if settings.episodes.holdout is not None:
        held_out = {number for number in ranked if not by_id.isdisjoint(groups[number])}
        if len(held_out) == len(ranked):  # the named episodes' twins are all that there is to train on
            held_out = {number for number in ranked if by_id.issuperset(groups[number])}
    else:
        sides: dict[int, bool] = {}
        for (_, is_held_out), number in zip(earlier, numbers, strict=False):
            sides[number] = sides.get(number, True) and is_held_out  # a twin in training decides
        held_out = {n for n in ranked if sides.get(n, _position(groups[n][0]) < settings.holdout)}
        if settings.holdout:
            _cover_tasks(held_out, {number: groups[number] for number in ranked}, tasks, sides.keys())
            if not held_out:
                held_out.add(next((number for number in ranked if number not in sides), ranked[0]))
    if len(held_out) == len(ranked):
        held_out.remove(ranked[-1])
    return {episode for number in held_out for episode in groups[number]}


def _cover_tasks(
    held_out: set[int],
    groups: Mapping[int, Sequence[str]],
    tasks: Mapping[str, Sequence[str]],
    fixed: Collection[int],
) -> None:
    """Move groups that are not `fixed`, so that each task with several episodes has some on both sides."""
    by_task: dict[str, list[int]] = defaultdict(list)
    for number, episodes in groups.items():
        for task in dict.fromkeys(task for episode in episodes for task in tasks.get(episode, ())):
            by_task[task].append(number)
    for own in by_task.values():
        movable = [number for number in own if number not in fixed]
        if movable and len(own) >= _SEVERAL and held_out.isdisjoint(own):
            held_out.add(movable[0])
    # Training comes last, since it matters more that a task is learned than that it is scored.
    for own in by_task.values():
        movable = [number for number in own if number not in fixed]
        if movable and sum(len(groups[number]) for number in own) > 1 and held_out.issuperset(own):
            held_out.remove(movable[-1])


def held_out_of(episode_ids: Collection[str], settings: DatasetConfig) -> set[str]:
    """Return the episodes that `episodes.holdout` names, or else the `holdout` fraction of all.

    This goes by ids alone. It was the whole split in releases 0.1 and 0.2.
    """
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

    Neither side is empty when there are two episodes or more and `fraction` is not 0.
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
