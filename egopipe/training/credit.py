"""Decide how often training imitates each frame of a policy's own attempts.

A successful attempt holds many moves that did not help, so credit goes to chunks and not to episodes. A chunk
is imitated if its advantage is among the highest, and never if it led to a takeover or has a hold in it.
Corrections count most.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from egopipe.base.text import counted
from egopipe.data.marks import takeovers
from egopipe.data.store import StoredEpisode

Values = Mapping[str, np.ndarray]  # by episode: the expected return at each frame

BLAMED_SECONDS = 1.0  # before a takeover or a failure. A person takes about that long to see it and react.
_IMITATED_SHARE = 0.1  # of the policy's chunks. More would take in the hovering before a success.
_PATIENCE = 0.35  # a success counts 1/e as much if it lies this fraction of a usual successful attempt away
_LAMBDA = 0.8  # for each half chunk, the trust in what really followed over the value model's estimate
# All corrections weigh as much as all demonstrations, and all imitated chunks this many times as much, as far
# as the limits on one frame's weight allow. A frame of a demonstration has the weight 1.
_CHUNKS_TO_DEMONSTRATIONS = 3.0
_CORRECTION_WEIGHTS, _MOST_CHUNK_WEIGHT = (3.0, 10.0), 2.0

_SAME_ACTION = 0.005  # of each dimension's range in the episode
_AT_REST = 0.1  # of each state dimension's largest step in the episode


class Segment(NamedTuple):
    """Consecutive frames in which the policy acted. One that ends in a takeover has failed."""

    episode: StoredEpisode
    frames: range
    succeeded: bool

    def returns(self, discount: float) -> np.ndarray:
        """Return each frame's discounted success."""
        return self.succeeded * discount ** np.arange(len(self.frames), 0, -1)


@dataclass(frozen=True)
class Credit:
    """The weights of a dataset's attempts."""

    weights: Mapping[str, np.ndarray]  # by episode, for the sample that starts at each frame
    blamed: Mapping[str, np.ndarray]  # by episode, the ascending frames at which no chunk may go on
    holds: Mapping[str, np.ndarray]  # by episode, the ascending frames whose action nobody chose
    summary: str


def worth_scoring(episodes: Iterable[StoredEpisode]) -> list[StoredEpisode]:
    """Return the episodes that a model should resemble: the demonstrations, or else the unaided successes."""
    episodes = list(episodes)
    by_people = [each for each in episodes if not each.is_attempt or each.interventions.all()]
    return by_people or [each for each in episodes if each.succeeded and not each.interventions.any()]


def segments_of(episode: StoredEpisode) -> list[Segment]:
    """Return the parts of an attempt that the policy played, as far as their outcome is known."""
    segments = []
    for frames in takeovers(~episode.interventions):
        if frames.stop < len(episode):
            segments.append(Segment(episode, frames, False))
        elif episode.succeeded is not None:
            # The recording may go on after the success. A flag that is set throughout tells no time.
            flagged = np.flatnonzero(episode.marks.get("success", np.zeros(0))[frames.start :])
            if episode.succeeded and len(flagged) and flagged[0]:
                frames = frames[: flagged[0] + 1]
            segments.append(Segment(episode, frames, episode.succeeded))
    return segments


def discount_for(segments: Sequence[Segment]) -> float:
    """Return the discount for each frame, which suits the time that a success takes."""
    lengths = [len(each.frames) for each in segments if each.succeeded]
    return float(np.exp(-1 / (_PATIENCE * np.median(lengths or [1]))))


def advantages(segment: Segment, values: np.ndarray, discount: float, hop: int) -> np.ndarray:
    """Return each frame's generalized advantage estimate (arXiv 1506.02438), in hops of `hop` frames.

    `values` are those of the segment's frames. If they tell nothing, only a success's last moves stand out.
    """
    targets = segment.returns(discount)  # which is right for the last hop
    for stop in range(len(values) - hop, 0, -hop):
        start = max(0, stop - hop)
        later = slice(start + hop, stop + hop)
        targets[start:stop] = discount**hop * ((1 - _LAMBDA) * values[later] + _LAMBDA * targets[later])
    return targets - values


def assign_credit(episodes: Sequence[StoredEpisode], chunk: int, values: Values | None = None) -> Credit:
    """Weight the frames of the attempts among a dataset's training episodes.

    Args:
        episodes: The training episodes, with the demonstrations.
        chunk: The frames that a sample's actions cover.
        values: The value model's estimates. Without them, every frame of a task has the same value.
    """
    attempts = [each for each in episodes if each.is_attempt]
    blamed = {each.id: _blamed_frames(each) for each in attempts}
    holds = {each.id: np.flatnonzero(each.marks.get("awaiting_policy", ())) for each in attempts}
    corrected = {each.id: _corrections(each) for each in attempts}
    segments = [segment for each in attempts for segment in segments_of(each)]
    chosen = {each.id: np.zeros(len(each)) for each in attempts}
    by_task = defaultdict(list)
    for segment in segments:
        by_task[segment.episode.tasks].append(segment)
    discount = discount_for(segments)
    for own in by_task.values():
        for segment, is_good in zip(own, _best_chunks(own, values, discount, chunk), strict=True):
            episode, frames = segment.episode, np.array(segment.frames)
            # The chunk that starts at a frame must be over before any blamed frame or hold.
            barred = np.union1d(blamed[episode.id], holds[episode.id])
            is_clear = np.searchsorted(barred, frames) == np.searchsorted(barred, frames + chunk)
            chosen[episode.id][frames] = is_good & is_clear

    for each in attempts:
        if (starts := each.sample_starts) is not None:  # each of few samples stands for the frames near it
            by_policy = ~each.interventions
            chosen[each.id] *= starts * by_policy.sum() / max(1, (starts & by_policy).sum())
            corrected[each.id] &= starts
    demonstrated = sum(len(each) for each in episodes if not each.is_attempt)
    corrections, chunks = (sum(each.sum() for each in kind.values()) for kind in (corrected, chosen))
    correction_weight = np.clip(demonstrated / max(1, corrections), *_CORRECTION_WEIGHTS)
    chunk_weight = 1.0
    if demonstrated:
        chunk_weight = min(_CHUNKS_TO_DEMONSTRATIONS * demonstrated / max(1, chunks), _MOST_CHUNK_WEIGHT)
    weights = {
        each.id: (correction_weight * corrected[each.id] + chunk_weight * chosen[each.id]).astype(np.float32)
        for each in attempts
    }
    parts = np.array([demonstrated, correction_weight * corrections, chunk_weight * chunks])
    return Credit(weights, blamed, holds, _summary(attempts, parts / max(1, parts.sum())))


def _best_chunks(
    segments: Sequence[Segment], values: Values | None, discount: float, chunk: int
) -> list[np.ndarray]:
    """Mark the frames of one task's segments whose advantage is among the highest."""
    if not any(each.succeeded for each in segments):  # then nothing tells a good move from a bad one
        return [np.zeros(len(each.frames), bool) for each in segments]
    usual = np.concatenate([each.returns(discount) for each in segments]).mean()
    found = []
    for each in segments:
        own = values[each.episode.id][each.frames] if values else np.full(len(each.frames), usual)
        found.append(advantages(each, own, discount, max(1, chunk // 2)))
    least = max(0.0, float(np.quantile(np.concatenate(found), 1 - _IMITATED_SHARE)))
    return [each > least for each in found]


def _corrections(episode: StoredEpisode) -> np.ndarray:
    """Mark the frames in which a person acted, but for a takeover in which the attempt ended and failed.

    The wait with which a takeover begins is left out. It would teach a policy to freeze where it fails.
    """
    corrected = episode.interventions.copy()
    for frames in takeovers(corrected):
        has_failed = episode.succeeded is False and frames.stop == len(episode)
        corrected[frames if has_failed else frames[: _wait(episode, frames)]] = False
    return corrected


def _wait(episode: StoredEpisode, frames: range) -> int:
    """Count a takeover's first frames whose action is kept up in the next, if the robot rests by then.

    A steady velocity is also one action kept up, and only the state tells it from a hold.
    """
    action, state = episode.action, episode.state
    if action is None:
        return 0
    is_same = (np.abs(action[frames] - action[frames.start]) <= _SAME_ACTION * np.ptp(action, axis=0)).all(1)
    count = int(np.cumprod(is_same).sum()) - 1
    if count and state is not None:
        steps = np.abs(np.diff(state, axis=0))
        if (steps[frames.start + count - 1] > _AT_REST * steps.max(axis=0)).any():
            return 0
    return count


def _blamed_frames(episode: StoredEpisode) -> np.ndarray:
    """Return the policy's last frames before each takeover, and before a failure."""
    is_blamed, count = np.zeros(len(episode), bool), max(1, round(BLAMED_SECONDS * episode.fps))
    for segment in segments_of(episode):
        if not segment.succeeded:
            is_blamed[segment.frames[-count:]] = True
    return np.flatnonzero(is_blamed)


def _summary(attempts: Sequence[StoredEpisode], shares: np.ndarray) -> str:
    helped = {each.id for each in attempts if each.interventions.any()}
    unaided = [each.succeeded for each in attempts if each.id not in helped]
    text = (
        f"Of {len(attempts):,} attempts, {unaided.count(True):,} succeeded unaided, {unaided.count(False):,} "
        f"failed and {len(helped):,} had a takeover."
    )
    if helped:
        frames = sum(int(each.interventions.sum()) for each in attempts)
        text += f" The takeovers have {counted(frames, 'frame')}."
    if unknown := unaided.count(None):
        text += f" {unknown:,} have no outcome, and are not imitated."
    kinds = ("demonstrations", "corrections", "the policy's best chunks")
    mix = ", ".join(f"{share:.0%} {kind}" for share, kind in zip(shares, kinds, strict=True) if share)
    return f"{text} Training draws {mix}." if mix else text
