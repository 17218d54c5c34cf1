"""Choosing held-out frames, and sampling an action chunk at each through `Policy`."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.config.runs import RunConfig
from egopipe.data.store import StoredEpisode
from egopipe.policy import Policy
from egopipe.policy.observations import AS_STORED
from egopipe.training.datasets import TrainingSet

StartFrames: TypeAlias = Mapping[str, np.ndarray]  # by episode id, the frames at which a chunk starts


@dataclass(frozen=True)
class Chunks:
    """Predicted and recorded chunks, a row for each start frame. Actions are in the recordings' units."""

    episode: np.ndarray  # its position in the store
    frame: np.ndarray
    state: np.ndarray
    previous_action: np.ndarray
    predicted: np.ndarray  # (N, horizon, D)
    recorded: np.ndarray  # (N, horizon, D)
    valid: np.ndarray  # bool (N, horizon): the step lies within its episode


def frames_ahead(space: ActionSpace) -> np.ndarray:
    """Count the frames from the observation to each step of a chunk, which may be a stretched window."""
    return np.linspace(0, space.offsets[-1], space.horizon)


def usable_frames(sets: Sequence[TrainingSet], episode: StoredEpisode) -> np.ndarray:
    """List the frames of an episode that make a sample for each of `sets`, which all hold it."""
    usable = np.ones(len(episode), bool)
    for dataset in sets:
        if (own := dataset.usable_frames(episode)) is not None:
            usable &= own
    return np.flatnonzero(usable)


def spread_start_frames(sets: Sequence[TrainingSet], episode_ids: Collection[str], count: int) -> StartFrames:
    """Choose up to `count` frames, evenly spaced through the episodes laid end to end."""
    episodes = [episode for episode in sets[0].store.episodes if episode.id in episode_ids]
    usable = [usable_frames(sets, episode) for episode in episodes]
    owners = np.repeat(np.arange(len(episodes)), [len(frames) for frames in usable])
    if not len(owners):
        raise InputError(
            f"Tracking is lost throughout the held-out episodes of {sets[0].robot.name}. Raise its `holdout`."
        )
    count = min(count, len(owners))
    chosen = np.unique(((np.arange(count) + 0.5) * len(owners) / count).astype(int))
    frames, owners = np.concatenate(usable)[chosen], owners[chosen]
    return {episodes[owner].id: frames[owners == owner] for owner in np.unique(owners)}


def sample_chunks(policy: Policy, dataset: TrainingSet, starts: StartFrames, run: RunConfig) -> Chunks:
    loader = dataset.loader(
        starts.keys(),
        batch_size=run.train.batch_size // run.train.passes(1),
        offsets={"action": (-1, *policy.robot.space.offsets)},
        threads=1,
        cameras=[name for name in policy.cameras if name in dataset.store.cameras],
        keep=lambda episode: np.isin(np.arange(len(episode)), starts[episode.id]),
    )
    total, parts = sum(map(len, starts.values())), []
    with (
        console.progress(f"evaluate on {dataset.robot.name}", total, "chunks") as advance,
        closing(iter(loader)) as batches,
    ):
        for batch in batches:
            parts.append(_sample_batch(policy, dataset, batch, run.evaluate.seed))
            advance(len(batch["frame"]))
    columns = {name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])}
    order = np.lexsort((columns["frame"], columns["episode"]))
    return Chunks(**{name: column[order] for name, column in columns.items()})


def _sample_batch(policy: Policy, dataset: TrainingSet, batch: Mapping[str, Any], seed: int) -> Chunks:
    space, states = policy.robot.space, dataset.recorded_state(batch)
    state, observations, noise = policy.robot.present_state(states), [], []
    for row, (position, frame) in enumerate(zip(batch["episode"], batch["frame"], strict=True)):
        images = {
            name: frames[row] for name, frames in batch["images"].items() if batch["present"][name][row]
        }
        observations.append(
            _observation(states[row], images) | {"prompt": batch["task"][row], AS_STORED: True}
        )
        # The start frame decides its noise, so that models which are compared get the same.
        episode_key = zlib.crc32(dataset.store.episodes[position].id.encode(errors="surrogatepass"))
        noise.append(np.random.default_rng([seed, episode_key, frame]).standard_normal(policy.noise_shape))
    previous, recorded = batch["action"][:, :1], batch["action"][:, 1:]
    if space.settings.wrap:  # on the same turn as the policy's angles
        previous, recorded = (
            space.decode_actions(state, space.encode_actions(state, each)) for each in (previous, recorded)
        )
    if space.convention.has_poses:  # stretched and spelt as the model's chunk is
        recorded = space.decode_actions(state, space.encode_actions(state, recorded))
    return Chunks(
        episode=batch["episode"],
        frame=batch["frame"],
        state=state,
        previous_action=previous[:, 0],
        predicted=policy.infer_batch(observations, noise),
        recorded=recorded,
        valid=~space.encode_padding(batch["action_is_pad"][:, 1:]),
    )


def _observation(state: np.ndarray, images: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Put one sample as a robot would send it. With a history, its arrays have a time axis."""
    if state.ndim == 1:
        return {"state": state, "images": images}
    *past, present = (
        _observation(row, {name: frames[time] for name, frames in images.items()})
        for time, row in enumerate(state)
    )
    return present | {"past": past}
