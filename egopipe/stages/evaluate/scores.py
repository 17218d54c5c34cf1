"""Compute a policy's action error on held-out episodes, and that of two baselines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from egopipe.actions.framed import PoseConvention
from egopipe.actions.poses import POSITION, Arms
from egopipe.config.runs import RunConfig
from egopipe.data.proposal import are_targets
from egopipe.policy import Policy
from egopipe.policy.robot import Robot
from egopipe.stages.evaluate.chunks import (
    Chunks,
    frames_ahead,
    sample_chunks,
    spread_start_frames,
    usable_frames,
)
from egopipe.stages.evaluate.groups import joint_groups
from egopipe.training.datasets import TrainingSet


def action_names(robot: Robot) -> list[str]:
    """Name each dimension of the recorded action."""
    if isinstance(poses := robot.space.convention, PoseConvention):
        return [f"{owner}_{part}" for owner in poses.owners(robot.action_names) for part in poses.arms.parts]
    if robot.actions.urdf:
        return list(robot.action_names or (f"action_{number}" for number in range(robot.action_dim)))
    _, names = robot.space.names(None, tuple(robot.action_names or ()))
    return list(names)


def error_names(robot: Robot) -> list[str]:
    """Name each column of `absolute_errors`."""
    if isinstance(poses := robot.space.convention, PoseConvention):
        parts = (*POSITION, "angle", *poses.arms.gripper)
        return [f"{owner}_{part}" for owner in poses.owners(robot.action_names) for part in parts]
    return action_names(robot)


def absolute_errors(actions: np.ndarray, recorded: np.ndarray, arms: Arms | None) -> np.ndarray:
    """Return each joint's error. A rotation's is one angle, since q and -q are the same rotation."""
    actions, recorded = np.broadcast_arrays(actions.astype(np.float64), recorded.astype(np.float64))
    return arms.errors(actions, recorded) if arms else np.abs(actions - recorded)


@dataclass(frozen=True)
class Baselines:
    """Two ways to act without a policy. Their actions broadcast against `Chunks.recorded`."""

    hold_still: np.ndarray
    mean_action: np.ndarray
    holds_state: np.ndarray  # bool (D,); the other dimensions hold the previous action


def baselines(dataset: TrainingSet, chunks: Chunks) -> Baselines:
    """Return what holding still and the mean action would do at each chunk's start."""
    robot, state = dataset.robot, chunks.state
    if robot.space.arms:
        # A mean pose in the world would mean nothing for a person who walks about, so it is the model's view.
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
    """Return the mean action, and the dimensions in which the state follows the action.

    Elsewhere the state is another quantity or in other units, so holding it would be a weak baseline.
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
    mean, gap = total / count, np.sqrt(from_state / count)
    spread = np.sqrt(np.maximum(0, squares / count - mean**2))
    return mean, (gap < spread) & are_targets(gap, spread)


_CHUNKS_SHOWN = 16


@dataclass(frozen=True)
class Motion:
    """The chunks that `eval.html` plots for one episode."""

    episode: str
    duration: float  # of the whole episode, in seconds
    names: list[str]
    seconds: np.ndarray  # (N, horizon)
    chunks: Chunks

    @property
    def span(self) -> tuple[float, float]:
        """The first and the last second that is plotted."""
        shown = self.seconds[self.chunks.valid]
        return float(shown.min()), float(shown.max())


def score(policy: Policy, dataset: TrainingSet, run: RunConfig) -> dict[str, Any]:
    """Return the mean absolute errors of the policy and the baselines. Padded steps do not count."""
    robot = dataset.robot
    starts = spread_start_frames([dataset], dataset.held_out_ids, run.evaluate.samples)
    chunks = sample_chunks(policy, dataset, starts, run)
    plain = baselines(dataset, chunks)
    actors = {"policy": chunks.predicted, "hold_still": plain.hold_still, "mean_action": plain.mean_action}
    names, arms = error_names(robot), robot.space.arms
    spreads = absolute_errors(plain.mean_action, chunks.recorded, arms)[chunks.valid].mean(axis=0)
    groups = joint_groups(names, spreads)
    errors = {
        actor: _averages(absolute_errors(actions, chunks.recorded, arms), chunks, groups)
        for actor, actions in actors.items()
    }
    return {
        "beats_hold_still": errors["policy"]["mean"] < errors["hold_still"]["mean"],
        "beats_mean_action": errors["policy"]["mean"] < errors["mean_action"]["mean"],
        "chunks": len(chunks.frame),
        "episodes": list(starts),
        "joints": names,
        "groups": {group: [names[joint] for joint in joints] for group, joints in groups.items()},
        "seconds_ahead": (frames_ahead(robot.space) / robot.fps).tolist(),
        "holds_previous_action": [
            name for name, holds in zip(action_names(robot), plain.holds_state, strict=True) if not holds
        ],
        "errors": errors,
    }


def _averages(errors: np.ndarray, chunks: Chunks, groups: Mapping[str, list[int]]) -> dict[str, Any]:
    """Average errors of shape (N, horizon, D) in each way that `eval.json` reports."""
    valid, over_joints = chunks.valid, errors.mean(axis=-1)

    def summary(counted: np.ndarray) -> dict[str, Any]:
        per_group = {group: float(errors[counted][:, joints].mean()) for group, joints in groups.items()}
        return {"mean": float(over_joints[counted].mean()), "per_group": per_group}

    return {
        **summary(valid),
        "per_task": {
            str(task): summary(valid & (chunks.task == task)[:, None]) for task in np.unique(chunks.task)
        },
        "per_joint": errors[valid].mean(axis=0).tolist(),
        "per_step": [
            float(column[kept].mean()) if kept.any() else None
            for column, kept in zip(over_joints.T, valid.T, strict=True)
        ],
        "per_episode": [
            float(over_joints[valid & (chunks.episode == episode)[:, None]].mean())
            for episode in np.unique(chunks.episode)
        ],
    }


def motion(policy: Policy, dataset: TrainingSet, run: RunConfig, episode_id: str) -> Motion:
    """Sample chunks from the start of an episode on, each beginning halfway through the one before."""
    robot = dataset.robot
    episode = next(episode for episode in dataset.store.episodes if episode.id == episode_id)
    ahead = frames_ahead(robot.space)
    starts = usable_frames([dataset], episode)[:: max(1, round(ahead[-1] / 2))][:_CHUNKS_SHOWN]
    chunks = sample_chunks(policy, dataset, {episode_id: starts}, run)
    seconds = (chunks.frame[:, None] + ahead) / robot.fps
    return Motion(episode_id, (len(episode) - 1) / robot.fps, action_names(robot), seconds, chunks)
