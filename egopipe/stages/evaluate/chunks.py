"""Choose held-out frames, and sample an action chunk at each through `Policy`."""

import zlib
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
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
class Sample:
    """One held-out frame: what the policy gets, and what was recorded from there on."""

    place: tuple[int, int]  # the episode's position in the store, and the frame
    observation: dict[str, Any]
    noise: np.ndarray
    state: np.ndarray  # the present one, to which relative actions are added
    previous_action: np.ndarray
    recorded: np.ndarray  # (ticks, D)
    valid: np.ndarray  # bool (ticks,): the step lies within its episode


@dataclass(frozen=True)
class Chunks:
    """Predicted and recorded chunks, a row for each start frame. Actions are in the recordings' units."""

    episode: np.ndarray  # its position in the store
    frame: np.ndarray
    task: np.ndarray
    state: np.ndarray
    previous_action: np.ndarray
    predicted: np.ndarray  # (N, ticks, D)
    recorded: np.ndarray  # (N, ticks, D)
    valid: np.ndarray  # bool (N, ticks): the step lies within its episode


def frames_ahead(space: ActionSpace) -> np.ndarray:
    """Count the frames from the observation to each action that a policy gives."""
    return np.linspace(0, space.offsets[-1], space.ticks)


def usable_frames(sets: Sequence[TrainingSet], episode: StoredEpisode) -> np.ndarray:
    """List the frames of an episode that can start a sample in each of `sets`, which all contain it."""
    usable = np.ones(len(episode), bool)
    for dataset in sets:
        if (own := dataset.usable_frames(episode)) is not None:
            usable &= own
    return np.flatnonzero(usable)


def spread_start_frames(sets: Sequence[TrainingSet], episode_ids: Collection[str], count: int) -> StartFrames:
    """Choose `count` frames, evenly spaced through the episodes, and one more for any task that they miss."""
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
    starts = {episodes[owner].id: frames[owners == owner] for owner in np.unique(owners)}
    covered = {episode.tasks for episode in episodes if episode.id in starts}
    for episode, own in zip(episodes, usable, strict=True):
        if episode.tasks not in covered and len(own):
            starts[episode.id] = own[[len(own) // 2]]
            covered.add(episode.tasks)
    return {episode.id: starts[episode.id] for episode in episodes if episode.id in starts}


def sample_chunks(policy: Policy, dataset: TrainingSet, starts: StartFrames, run: RunConfig) -> Chunks:
    """Have the policy predict a chunk at each start frame. The rows are in the store's order."""
    total, rows = sum(map(len, starts.values())), []
    with (
        console.progress(f"evaluate on {dataset.robot.name}", total, "chunks") as advance,
        closing(held_out_samples(policy, dataset, starts, run)) as batches,
    ):
        for batch in batches:
            chunks = policy.infer_batch([each.observation for each in batch], [each.noise for each in batch])
            for each, chunk in zip(batch, chunks, strict=True):
                task = each.observation["prompt"]
                rows.append(
                    (*each.place, task, each.state, each.previous_action, chunk, each.recorded, each.valid)
                )
            advance(len(batch))
    rows.sort(key=lambda row: row[:2])
    return Chunks(*map(np.array, zip(*rows, strict=True)))


def held_out_samples(
    policy: Policy, dataset: TrainingSet, starts: StartFrames, run: RunConfig
) -> Generator[list[Sample], None, None]:
    """Yield a sample for each start frame, in batches. A batch's images are valid until the next one."""
    loader = dataset.loader(
        starts.keys(),
        batch_size=run.train.batch_size // run.train.passes(1),
        offsets={"action": (-1, *policy.robot.space.offsets)},
        threads=1,
        cameras=[name for name in policy.cameras if name in dataset.store.cameras],
        keep=lambda episode: np.isin(np.arange(len(episode)), starts[episode.id]),
    )
    with closing(iter(loader)) as batches:
        for batch in batches:
            yield list(_samples(policy, dataset, batch, run.evaluate.seed))


def _samples(policy: Policy, dataset: TrainingSet, batch: Mapping[str, Any], seed: int) -> Iterator[Sample]:
    space, windows = policy.robot.space, np.array(dataset.recorded_state(batch))
    state, actions = policy.robot.present_state(windows), np.array(batch["action"])
    previous, recorded = actions[:, :1], actions[:, 1:]
    # Encoding and decoding put angles on the policy's turn, and give poses its timing and quaternion signs.
    if space.settings.wrap:
        previous, recorded = (
            space.decode_actions(state, space.encode_actions(state, each)) for each in (previous, recorded)
        )
    if space.convention.has_poses:
        recorded = space.decode_actions(state, space.encode_actions(state, recorded))
    valid = ~batch["action_is_pad"][:, 1 + np.searchsorted(space.offsets, frames_ahead(space).round())]
    for row, (position, frame) in enumerate(zip(batch["episode"], batch["frame"], strict=True)):
        images = {
            name: frames[row] for name, frames in batch["images"].items() if batch["present"][name][row]
        }
        # The start frame decides its noise, so that models which are compared get the same.
        episode_key = zlib.crc32(dataset.store.episodes[position].id.encode(errors="surrogatepass"))
        yield Sample(
            place=(int(position), int(frame)),
            observation=_observation(windows[row], images) | {"prompt": batch["task"][row], AS_STORED: True},
            noise=np.random.default_rng([seed, episode_key, frame]).standard_normal(policy.noise_shape),
            state=state[row],
            previous_action=previous[row, 0],
            recorded=recorded[row],
            valid=valid[row],
        )


def _observation(state: np.ndarray, images: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return one sample as a robot would send it. With a history, its arrays have a time axis."""
    if state.ndim == 1:
        return {"state": state, "images": images}
    *past, present = (
        _observation(row, {name: frames[time] for name, frames in images.items()})
        for time, row in enumerate(state)
    )
    return present | {"past": past}
