"""A run's datasets, each with its split and with statistics that fit it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.actions.norm_stats import read_norm_stats
from egopipe.base.machine import launched_rank
from egopipe.config.cameras import camera_roles
from egopipe.config.datasets import DatasetConfig
from egopipe.config.runs import RunConfig
from egopipe.data.loaders.windows import WindowLoader
from egopipe.data.pairing import space_for
from egopipe.data.split import held_out_of
from egopipe.data.store import Store, StoredEpisode
from egopipe.policy.intake import intake_of
from egopipe.policy.recorded import recorded_in
from egopipe.policy.robot import Robot


@dataclass(frozen=True)
class TrainingSet:
    """One dataset of a run, with its split into training and held-out episodes."""

    store: Store
    robot: Robot
    share: float  # of the loss
    training_ids: Collection[str]
    held_out_ids: Collection[str]

    def loader(self, episodes: Collection[str], **options: Any) -> WindowLoader:
        """Load the model's history and the window of actions, at each frame that makes a sample."""
        robot = self.robot
        offsets = {"action": robot.space.offsets, **options.pop("offsets", {})}
        if (history := robot.history_frames) is not None:
            offsets |= dict.fromkeys(["images", *["state"] * bool(robot.state_dim)], history)
        options.setdefault("keep", self.usable_frames if robot.space.convention.has_poses else None)
        return WindowLoader(self.store, offsets=offsets, episodes=sorted(episodes), **options)

    def usable_frames(self, episode: StoredEpisode) -> np.ndarray | None:
        """Mark the frames of an episode that make a sample. None means that all of them do."""
        state, action = episode.state, episode.action
        if state is None or action is None:
            return None
        return self.robot.space.usable_frames(state, action, self.robot.history_frames)

    def recorded_state(self, batch: Mapping[str, Any]) -> np.ndarray:
        """The state in one of the loader's batches. It has no columns if the recordings have none."""
        if "state" in batch:
            return batch["state"]
        frames = () if self.robot.history is None else (len(self.robot.history),)
        return np.zeros((len(batch["frame"]), *frames, 0), np.float32)


def training_set(
    name: str, settings: DatasetConfig, store: Store, statistics: Path, run: RunConfig
) -> TrainingSet:
    state_dim, action_dim = store.state_dim or 0, store.action_dim or 0
    stats = read_norm_stats(statistics)
    space = space_for(settings, store, stats, statistics)
    stats.check_made_for(space.settings, space, statistics)
    ids = [episode.id for episode in store.episodes]
    held_out = held_out_of(ids, settings)
    robot = Robot(
        name=name,
        cameras=store.frame_sizes(),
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
        actions=space.settings,
        stats=stats,
        normalization=run.normalization,
        roles=camera_roles(name, store.cameras, settings.stated_roles(store.cameras)),
        history=run.model.history,
        intake=intake_of(settings, store),
        # This reads every table, and only the first rank writes the model.
        recorded=None if launched_rank()[0] else recorded_in(store, set(ids) - held_out, space),
    )
    return TrainingSet(store, robot, run.shares[name], set(ids) - held_out, held_out)
