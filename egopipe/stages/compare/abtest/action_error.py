"""Action error on the episodes that both arms held out, for arms whose losses are not comparable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.runs import RunConfig
from egopipe.data.store.manifest import column_file
from egopipe.policy import Policy
from egopipe.stages.evaluate.chunks import frames_ahead, sample_chunks, spread_start_frames
from egopipe.stages.evaluate.scores import absolute_errors, baselines
from egopipe.training.datasets import TrainingSet


@dataclass(frozen=True)
class SharedEpisodes:
    """Recordings that both arms have, perhaps as different datasets, and that neither trained on."""

    sets: Mapping[str, TrainingSet]  # by arm
    episode_ids: Sequence[str]

    @property
    def frames(self) -> int:
        """The number of frames that the shorter of the two chunks covers."""
        return 1 + min(dataset.robot.space.offsets[-1] for dataset in self.sets.values())

    def errors(self, arm: str, policy: Policy, run: RunConfig) -> tuple[float, float]:
        """Return the mean absolute error of the policy, and that of holding still.

        Both arms are evaluated from the same frames and over the same stretch of time.
        """
        _, ours, still = self._step_errors(arm, policy, run)
        return float(ours.mean()), float(still.mean())

    def errors_by_episode(self, arm: str, policy: Policy, run: RunConfig) -> dict[str, tuple[float, float]]:
        """Return the same two errors for each episode."""
        places, ours, still = self._step_errors(arm, policy, run)
        episodes = self.sets[arm].store.episodes
        return {
            episodes[place].id: (float(ours[places == place].mean()), float(still[places == place].mean()))
            for place in np.unique(places)
        }

    def _step_errors(self, arm: str, policy: Policy, run: RunConfig) -> tuple[np.ndarray, ...]:
        """Return each counted step's episode, as its position in the store, and its two errors."""
        sets = list(self.sets.values())
        starts = spread_start_frames(sets, self.episode_ids, run.evaluate.samples)
        chunks = sample_chunks(policy, self.sets[arm], starts, run)
        poses = next(filter(None, (dataset.robot.space.arms for dataset in sets)), None)
        counted = chunks.valid & (frames_ahead(policy.robot.space) <= self.frames - 1)
        ours, still = (
            absolute_errors(actions, chunks.recorded, poses)[counted]
            for actions in (chunks.predicted, baselines(self.sets[arm], chunks).hold_still)
        )
        return chunks.episode[np.nonzero(counted)[0]], ours, still


def shared_episodes(a: Sequence[TrainingSet], b: Sequence[TrainingSet]) -> list[SharedEpisodes]:
    """Pair each dataset of a with the dataset of b that shares the most held-out episodes with it, if any.

    People who are trained as a robot are left out, since the model cannot act as them.
    """
    a, b = ([dataset for dataset in sets if not dataset.pupil] for sets in (a, b))
    found = []
    for of_a in a:
        own = _held_out_content(of_a)
        candidates = [
            SharedEpisodes({"a": of_a, "b": of_b}, sorted(name for name, _ in own & _held_out_content(of_b)))
            for of_b in sorted(b, key=lambda dataset: dataset.robot.name != of_a.robot.name)
        ]
        best = max(candidates, key=lambda each: len(each.episode_ids))
        if best.episode_ids:
            found.append(best)
    if not found:
        names_a, names_b = (", ".join(dataset.robot.name for dataset in sets) for sets in (a, b))
        raise InputError(
            f"Arm a ({names_a}) and arm b ({names_b}) hold out no episode in common, so there is nothing to "
            "compare them on. Give both arms one dataset of the same recordings, beside any others."
        )
    return found


def _held_out_content(dataset: TrainingSet) -> set[tuple[str, str]]:
    """Identify held-out episodes by id and by their actions' hash, as most datasets have an episode 0."""
    return {
        (episode.id, episode.record.files[column_file("action")].sha256)
        for episode in dataset.store.episodes
        if episode.id in dataset.held_out_ids
    }
