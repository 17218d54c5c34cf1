"""A policy's action error on held-out episodes, beside that of two baselines."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from egopipe.config.runs import RunConfig
from egopipe.policy import Policy
from egopipe.policy.robot import Robot
from egopipe.stages.evaluate.chunks import (
    Chunks,
    frames_ahead,
    sample_chunks,
    spread_start_frames,
    usable_frames,
)
from egopipe.training.datasets import TrainingSet

_POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")
_POSE_ERRORS = ("x", "y", "z", "angle")


def has_poses(robot: Robot) -> bool:
    return robot.space.convention.has_poses


def action_names(robot: Robot) -> list[str]:
    if has_poses(robot):
        return _per_hand(robot, _POSE)
    _, names = robot.space.names(None, tuple(robot.action_names or ()))
    return list(names)


def error_names(robot: Robot) -> list[str]:
    """Name each column of `absolute_errors`."""
    return _per_hand(robot, _POSE_ERRORS) if has_poses(robot) else action_names(robot)


def absolute_errors(actions: np.ndarray, recorded: np.ndarray, poses: bool) -> np.ndarray:
    """Take the error of each joint.

    A pose has x, y, z and one angle in radians, since q and -q are the same rotation.
    """
    actions, recorded = np.broadcast_arrays(actions.astype(np.float64), recorded.astype(np.float64))
    if not poses:
        return np.abs(actions - recorded)
    leading = recorded.shape[:-1]
    ours, theirs = (each.reshape(*leading, -1, len(_POSE)) for each in (actions, recorded))
    cosine = np.abs((_unit(ours[..., 3:]) * _unit(theirs[..., 3:])).sum(axis=-1, keepdims=True))
    angle = 2 * np.arccos(np.minimum(cosine, 1))
    return np.concatenate([np.abs(ours[..., :3] - theirs[..., :3]), angle], axis=-1).reshape(*leading, -1)


def _unit(quaternions: np.ndarray) -> np.ndarray:
    return quaternions / np.maximum(np.linalg.norm(quaternions, axis=-1, keepdims=True), 1e-12)


def _per_hand(robot: Robot, parts: tuple[str, ...]) -> list[str]:
    hands = ("left", "right") if robot.action_dim > len(_POSE) else ("hand",)
    return [f"{hand}_{part}" for hand in hands for part in parts]


@dataclass(frozen=True)
class Baselines:
    """Two ways to act without a policy. Their actions broadcast against `Chunks.recorded`."""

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
    """Take the policy's and the baselines' mean absolute errors, over the steps within their episode."""
    robot = dataset.robot
    starts = spread_start_frames([dataset], dataset.held_out_ids, run.evaluate.samples)
    chunks = sample_chunks(policy, dataset, starts, run)
    plain = baselines(dataset, chunks)
    actors = {"policy": chunks.predicted, "hold_still": plain.hold_still, "mean_action": plain.mean_action}
    errors = {
        actor: _averages(absolute_errors(actions, chunks.recorded, has_poses(robot)), chunks)
        for actor, actions in actors.items()
    }
    return {
        "beats_hold_still": errors["policy"]["mean"] < errors["hold_still"]["mean"],
        "beats_mean_action": errors["policy"]["mean"] < errors["mean_action"]["mean"],
        "chunks": len(chunks.frame),
        "episodes": list(starts),
        "joints": error_names(robot),
        "seconds_ahead": (frames_ahead(robot.space) / robot.fps).tolist(),
        "holds_previous_action": [
            name for name, holds in zip(action_names(robot), plain.holds_state, strict=True) if not holds
        ],
        "errors": errors,
    }


def _averages(errors: np.ndarray, chunks: Chunks) -> dict[str, Any]:
    valid, over_joints = chunks.valid, errors.mean(axis=-1)
    return {
        "mean": float(over_joints[valid].mean()),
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
