"""A run's datasets, each with its split and with statistics that fit it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.norm_stats import read_norm_stats
from egopipe.actions.normalize import Mode
from egopipe.config.datasets import DatasetConfig
from egopipe.data.loaders.windows import WindowLoader
from egopipe.data.split import held_out_ids
from egopipe.data.store import Store, StoredEpisode
from egopipe.policy.robot import Robot


@dataclass(frozen=True)
class TrainingSet:
    store: Store
    robot: Robot
    share: float  # of the loss
    training_ids: Collection[str]
    held_out_ids: Collection[str]

    def loader(self, episodes: Collection[str], **options: Any) -> WindowLoader:
        """Batches of the windows that `robot.space` encodes, without the frames that make no sample."""
        drops_frames = self.robot.actions.convention == "egocentric"
        return WindowLoader(
            self.store,
            offsets={"action": self.robot.space.offsets},
            episodes=sorted(episodes),
            keep=self._usable_frames if drops_frames else None,
            **options,
        )

    def _usable_frames(self, episode: StoredEpisode) -> np.ndarray | None:
        state, action = episode.state, episode.action
        assert state is not None and action is not None
        return self.robot.space.usable_frames(state, action)


def training_set(
    name: str, settings: DatasetConfig, store: Store, statistics: Path, normalization: Mode, share: float
) -> TrainingSet:
    state_dim, action_dim = store.state_dim or 0, store.action_dim or 0
    stats = read_norm_stats(statistics)
    stats.check_made_for(settings.actions, ActionSpace(settings.actions, state_dim, action_dim), statistics)
    ids = [episode.id for episode in store.episodes]
    held_out = held_out_ids(ids, settings.holdout)
    robot = Robot(
        name=name,
        cameras=_frame_sizes(store),
        sometimes_absent=[
            name for name in store.cameras if any(name not in e.cameras for e in store.episodes)
        ],
        state_dim=state_dim,
        action_dim=action_dim,
        state_names=store.manifest.state_names,
        action_names=store.manifest.action_names,
        fps=store.episodes[0].fps,
        tasks=sorted({task for episode in store.episodes for task in episode.tasks}),
        generated=store.manifest.generated,
        actions=settings.actions,
        stats=stats,
        normalization=normalization,
    )
    return TrainingSet(store, robot, share, set(ids) - held_out, held_out)


def _frame_sizes(store: Store) -> dict[str, tuple[int, int]]:
    """The size that holds every frame of each camera."""
    sizes = dict.fromkeys(store.cameras, (0, 0))
    for episode in store.episodes:
        for name, camera in episode.record.cameras.items():
            sizes[name] = max(sizes[name][0], camera.height), max(sizes[name][1], camera.width)
    return sizes


def recorded_state(batch: Mapping[str, Any]) -> np.ndarray:
    """A loader batch's state, which has no columns if the recordings have none."""
    return batch["state"] if "state" in batch else np.zeros((len(batch["frame"]), 0), np.float32)
