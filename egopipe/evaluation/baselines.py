"""Two ways to act without a model, which a policy has to beat. Both know the training episodes only."""

from dataclasses import dataclass

import numpy as np

from egopipe.evaluation.chunks import Chunks
from egopipe.evaluation.distances import has_poses
from egopipe.training.datasets import TrainingSet


@dataclass(frozen=True)
class Baselines:
    """The actions broadcast against `Chunks.recorded`."""

    hold_still: np.ndarray
    mean_action: np.ndarray
    holds_state: np.ndarray  # bool (D,); the other dimensions hold the previous action


def baselines(dataset: TrainingSet, chunks: Chunks) -> Baselines:
    robot, state = dataset.robot, chunks.state
    if has_poses(robot):
        # A mean pose in the world would mean nothing for a person who walks about, so it is the head's view.
        width = robot.space.model_action_dim
        mean = robot.stats.actions.without_padding(width).mean
        chunk = np.broadcast_to(mean, (len(state), robot.space.horizon, width))
        hands = state[:, None, -robot.action_dim :]
        return Baselines(hands, robot.space.decode_actions(state, chunk), np.ones(robot.action_dim, bool))
    mean, holds_state = _mean_and_following_state(dataset)
    held = (
        np.where(holds_state, state, chunks.previous_action) if holds_state.any() else chunks.previous_action
    )
    return Baselines(held[:, None], mean, holds_state)


def _mean_and_following_state(dataset: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
    """The mean action, and the dimensions in which the state lies nearer to the action than that mean does.

    Elsewhere the state is another quantity or in other units, and holding it would be a straw man.
    """
    count = 0
    total, squares, from_state = np.zeros((3, dataset.robot.action_dim))
    for episode in dataset.store.episodes:
        if episode.id in dataset.training_ids:
            state, action = episode.state, np.asarray(episode.action, np.float64)
            count += len(action)
            total += action.sum(axis=0)
            squares += np.square(action).sum(axis=0)
            if state is not None and state.shape == action.shape:
                from_state += np.square(action - state).sum(axis=0)
            else:
                from_state += np.inf
    return total / count, from_state < squares - total**2 / count
