"""One dataset's entry in `eval.json`, and the stretch of motion that its page shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from egopipe.config.runs import RunConfig
from egopipe.evaluation.baselines import baselines
from egopipe.evaluation.chunks import Chunks, frames_ahead, sample_chunks, spread_moments, usable_frames
from egopipe.evaluation.distances import absolute_errors, action_names, error_names, has_poses
from egopipe.policy import Policy
from egopipe.training.datasets import TrainingSet

_CHUNKS_SHOWN = 16


@dataclass(frozen=True)
class Motion:
    episode: str
    names: list[str]
    seconds: np.ndarray  # (N, horizon)
    chunks: Chunks


def score(policy: Policy, dataset: TrainingSet, run: RunConfig) -> dict[str, Any]:
    """Every figure is a mean absolute error over the steps that lie within their episode."""
    robot = dataset.robot
    moments = spread_moments([dataset], dataset.held_out_ids, run.evaluate.samples)
    chunks = sample_chunks(policy, dataset, moments, run)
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
        "episodes": list(moments),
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
    """Chunks from the start of an episode on, each beginning halfway through the one before."""
    robot = dataset.robot
    episode = next(episode for episode in dataset.store.episodes if episode.id == episode_id)
    ahead = frames_ahead(robot.space)
    starts = usable_frames([dataset], episode)[:: max(1, round(ahead[-1] / 2))][:_CHUNKS_SHOWN]
    chunks = sample_chunks(policy, dataset, {episode_id: starts}, run)
    return Motion(episode_id, action_names(robot), (chunks.frame[:, None] + ahead) / robot.fps, chunks)
