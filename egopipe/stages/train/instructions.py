"""Refuse to train a model that reads no instruction on tasks that only their instructions tell apart."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.datasets import DatasetConfig
from egopipe.config.models import ModelSettings
from egopipe.data.checks.finding import Finding, unaccepted
from egopipe.data.store import Store, StoredEpisode
from egopipe.images import resize

_MAX_TASKS, _EPISODES_PER_TASK = 64, 8  # these are examined
_MOMENTS = 8  # the actions of an episode that stand for its motion
_SAME_MOTION = 0.9  # the distance within tasks, over that between them, from which they count as one
_THUMBNAIL = 24  # pixels
_RECOGNIZED = 0.9  # the fraction of episodes whose task must show at their start


def refuse_unread_instructions(
    model: ModelSettings, name: str, settings: DatasetConfig, store: Store
) -> None:
    """Raise if the model reads no instruction, and only the instruction says what to do in an episode."""
    by_task: dict[tuple[str, ...], list[StoredEpisode]] = defaultdict(list)
    for episode in store.episodes:
        if tasks := tuple(sorted(filter(str.strip, episode.tasks))):
            by_task[tasks].append(episode)
    if model.capabilities.reads_prompt or len(by_task) < 2:
        return
    texts = sorted({task for tasks in by_task for task in tasks})
    stops = unaccepted([Finding("", kind="unread_instructions", subject="\n".join(texts))], settings.accept)
    if stops and _needs_instructions(store, list(by_task.values())):
        reader = "Set model.text_encoder, or train" if "text_encoder" in type(model).model_fields else "Train"
        waivers = ", ".join([*settings.accept, *stops])
        raise InputError(
            f"{model.label} reads no instruction, and the tasks of {name} start alike, so it could not tell "
            f"which one to do: {some(map(repr, texts), 4)}. {reader} compact or pi05. If these are wordings "
            f"of one task, or the scene shows the task, put `accept: [{waivers}]` under datasets.{name}."
        )


def _needs_instructions(store: Store, tasks: Sequence[Sequence[StoredEpisode]]) -> bool:
    """Return whether the tasks have different motions, and the episodes' starts do not show which."""
    chosen = [own[:: -(-len(own) // _EPISODES_PER_TASK)] for own in tasks if len(own) > 1][:_MAX_TASKS]
    if len(chosen) < 2:  # the recordings cannot tell, so go by how many instructions there are
        return len(tasks) > 2
    episodes = [episode for own in chosen for episode in own]
    labels = np.repeat(np.arange(len(chosen)), [len(own) for own in chosen])
    is_other_task = labels[:, None] != labels
    is_same_task = ~is_other_task & ~np.eye(len(labels), dtype=bool)

    moments = [np.linspace(0, len(each) - 1, _MOMENTS).astype(int) for each in episodes]
    actions = np.stack([np.asarray(each.action)[own] for each, own in zip(episodes, moments, strict=True)])
    motions = _distances(actions / np.maximum(actions.std(axis=(0, 1)), 1e-9))
    if motions[is_same_task].mean() >= _SAME_MOTION * motions[is_other_task].mean():
        return False  # the instructions are wordings of one task

    views = [
        [resize(each.frames(camera, [0])[0], _THUMBNAIL, _THUMBNAIL).ravel() for each in episodes]
        for camera in store.cameras
        if all(camera in each.cameras for each in episodes)
    ]
    if store.state_dim:
        views.append([each.rows("state", 0, 1)[0] for each in episodes])
    for distances in map(_distances, views):
        own, other = (np.where(mask, distances, np.inf).min(axis=1) for mask in (is_same_task, is_other_task))
        if (own < other).mean() >= _RECOGNIZED:
            return False
    return True


def _distances(features: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    """Return the L1 distance between each two episodes' features."""
    rows = np.array(features, np.float32).reshape(len(features), -1)
    return np.stack([np.abs(rows - row).sum(axis=1) for row in rows])
