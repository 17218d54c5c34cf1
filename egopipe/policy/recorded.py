"""The ranges of a dataset's training episodes, which a robot's requests are checked against."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypedDict

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.joint_poses import JointPoses
from egopipe.actions.joints import Quaternion, with_one_sign
from egopipe.actions.quaternions import quaternions_in
from egopipe.config.actions import ActionSettings, Angle
from egopipe.data.proposal import are_targets
from egopipe.data.sources.io.timeline import is_rate_guessed
from egopipe.data.store import Store, StoredEpisode

_OFTEN = 0.01  # the fraction of a camera's frames


class Orientation(TypedDict):
    """How a gripper was turned when the episodes began."""

    dimensions: Sequence[int]  # of its quaternion in the state
    usual: Sequence[float]
    spread: float  # the largest angle from that, in radians


class RecordedRanges(TypedDict, total=False):
    """What was usual in the training episodes. It is plain data, since a model file stores it."""

    state_range: Sequence[Sequence[float]]  # each dimension's least and greatest value
    action_range: Sequence[Sequence[float]]
    state_start: Sequence[Sequence[float]]  # the same, of the episodes' first frames
    action_start: Sequence[Sequence[float]]
    start_orientations: Sequence[Orientation]  # of poses in the frame of a robot's base
    action_step: Sequence[float]  # each dimension's largest change in one tick
    action_lead: Sequence[Sequence[float] | None]  # the range of an action less the joint of its name
    targets: Sequence[int | None]  # for each action dimension, the state dimension that tracks it
    quaternions: Sequence[int]  # the first dimension of each one that the action's names show
    often_black: Sequence[str]  # cameras
    state_columns: Sequence[str]
    fps_is_guessed: bool  # neither the recordings nor the config stated their rate


def guarded_ranges(
    store: Store, training: Collection[str], shown: Collection[str], space: ActionSpace
) -> RecordedRanges:
    """Measure the limits that guard the robot, on `shown`: the demonstrations, or else all of `training`.

    A policy's own jumps must not widen them. But the robot may go wherever an attempt has gone and succeeded,
    or been corrected, since the model has learned to act there.
    """
    return with_attempts(recorded_in(store, shown, space), store, training, space)


def with_attempts(
    recorded: RecordedRanges, store: Store, training: Collection[str], space: ActionSpace
) -> RecordedRanges:
    """Return `recorded` with the ranges of the demonstrations, and of what went well in the attempts."""
    recorded = recorded.copy()
    episodes = [each for each in store.episodes if each.id in training]
    learned = {each.id: kept for each in episodes if each.is_attempt and (kept := _went_well(each)).any()}
    if learned and "action_range" in recorded:
        demonstrated = {each.id for each in episodes if not each.is_attempt}
        ranges = recorded_in(store, demonstrated.union(learned), space, learned)
        recorded["state_range"], recorded["action_range"] = ranges["state_range"], ranges["action_range"]
    return recorded


def _went_well(attempt: StoredEpisode) -> np.ndarray:
    """Mark an attempt's corrections, unless it failed, and the policy's frames that led on to a success."""
    kept = np.zeros(len(attempt), bool)
    if attempt.succeeded is not False:
        kept |= attempt.marks.get("intervention", False)
    if attempt.succeeded:
        kept[np.flatnonzero(kept).max(initial=0) :] = True
    return kept


def recorded_in(
    store: Store, ids: Collection[str], space: ActionSpace, in_range: Mapping[str, np.ndarray] | None = None
) -> RecordedRanges:
    """Measure the ranges of the episodes `ids`, and find the actions that are targets for joints.

    Of an episode that has a mask in `in_range`, only those frames count for the state's and action's range.
    """
    episodes = [episode for episode in store.episodes if episode.id in ids]
    recorded = RecordedRanges(
        often_black=[camera for camera in store.cameras if _is_often_black(episodes, camera)],
        state_columns=list(store.manifest.about.get("state_columns", ())),
        fps_is_guessed=is_rate_guessed(store.manifest.about.get("notes", ())),
    )
    if space.arms:  # the state ends with the present poses, in the layout of the action
        recorded["targets"] = list(range(space.state_dim - space.action_dim, space.state_dim))
    quaternions = wrapped_quaternions(space.settings, space.action_dim)

    def as_served(rows: np.ndarray | None) -> np.ndarray:
        return with_one_sign(np.asarray(rows, np.float64), quaternions)

    if episodes:
        steps = [_largest_steps(as_served(episode.action), space) for episode in episodes]
        recorded["action_step"] = np.max(steps, axis=0).tolist()
    if space.arms and space.settings.convention == "camera_frame":
        firsts = np.array([np.asarray(each.state)[0].copy() for each in episodes]).reshape(
            -1, space.state_dim
        )
        if len(firsts := firsts[~space.arms.lost(firsts)]):
            rotations = space.arms.rotation_dimensions
            recorded["start_orientations"] = [_orientation(firsts, each) for each in rotations]
    if space.arms or not episodes:  # poses in the world may lie anywhere
        return recorded
    named = (quaternions_in(as_served(each.action), store.manifest.action_names) for each in episodes)
    recorded["quaternions"] = sorted(set.intersection(*map(set, named)))
    pairs = _likely_pairs(store, space)
    in_action, in_state = list(pairs), list(pairs.values())
    # `sums` accumulates the actions, their squares, and their squared distance from the paired joint.
    starts, ends, leads, sums = [], [], [], np.zeros((3, space.action_dim))
    for episode in episodes:
        state, action = episode.state, as_served(episode.action)
        state = action[:, :0] if state is None else state
        both = np.hstack([state, action])
        starts.append(both[0].copy())
        counted = both[in_range[episode.id]] if in_range and episode.id in in_range else both
        ends += [counted.min(axis=0), counted.max(axis=0)]
        sums[:2] += action.sum(axis=0), np.square(action).sum(axis=0)
        joints = action.copy()
        joints[:, in_action] = state[:, in_state]
        for start in {*quaternions, *recorded["quaternions"]}:  # the state may have the other sign
            four = joints[:, start : start + 4]
            four[(four * action[:, start : start + 4]).sum(axis=1) < 0] *= -1
        lead = _short_way(action - joints, space)
        sums[2] += np.square(lead).sum(axis=0)
        leads += [lead.min(axis=0), lead.max(axis=0)]
    ranges = range_of(np.array(ends))
    recorded["state_range"], recorded["action_range"] = ranges[: space.state_dim], ranges[space.state_dim :]
    ranges = range_of(np.array(starts))
    recorded["state_start"], recorded["action_start"] = ranges[: space.state_dim], ranges[space.state_dim :]
    if space.state_dim:
        mean, square, gap = sums / sum(map(len, episodes))
        spread = np.sqrt(np.maximum(0, square - mean**2))
        follows = are_targets(np.sqrt(gap), spread)
        follows[list(space.settings.delta_dimensions)] = True
        if isinstance(space.convention, JointPoses):
            follows[[joint.action for arm in space.convention.converter.arms for joint in arm.joints]] = True
        elif space.settings.step_size:  # a state of velocities follows them too, but holding one would go on
            follows[:] = False
        recorded["targets"] = [pairs.get(each) if follows[each] else None for each in range(space.action_dim)]
        if (names := store.manifest.action_names) and (joint_names := store.manifest.state_names):
            recorded["action_lead"] = [
                each if name in joint_names else None
                for name, each in zip(names, range_of(np.array(leads)), strict=False)
            ]
    return recorded


def _orientation(states: np.ndarray, dimensions: list[int]) -> Orientation:
    units = states[:, dimensions] / np.linalg.norm(states[:, dimensions], axis=1, keepdims=True)
    usual = np.linalg.eigh(units.T @ units)[1][:, -1]  # a mean for which q and -q are the same
    spread = 2 * np.arccos(min(1, np.abs(units @ usual).min()))
    return Orientation(dimensions=dimensions, usual=usual.tolist(), spread=float(spread))


def range_of(rows: np.ndarray) -> list[list[float]]:
    """Return the least and greatest value of each column."""
    return np.stack([rows.min(axis=0), rows.max(axis=0)], axis=1).tolist()


def whole_turns(actions: ActionSettings, action_dim: int) -> list[tuple[int, float]]:
    """Return each action dimension that is a wrapped angle, with the size of one turn."""
    return [(n, angle.turn) for n, angle in _wrapped(actions, action_dim) if angle.unit != "quaternion"]


def wrapped_quaternions(actions: ActionSettings, action_dim: int) -> dict[int, Quaternion]:
    """Return the `around` of each quaternion in the action's `wrap`, under its first dimension."""
    parts = [(n, each.around) for n, each in _wrapped(actions, action_dim) if isinstance(each.around, tuple)]
    return dict(parts[::4])


def _wrapped(actions: ActionSettings, action_dim: int) -> list[tuple[int, Angle]]:
    return [(n, angle) for n in range(action_dim) if (angle := (actions.wrap or {}).get(f"action[{n}]"))]


def _short_way(changes: np.ndarray, space: ActionSpace) -> np.ndarray:
    """Remove whole turns from rows of changes in the action, in place."""
    for dimension, turn in whole_turns(space.settings, space.action_dim):
        changes[:, dimension] -= turn * np.rint(changes[:, dimension] / turn)
    return changes


def _largest_steps(action: np.ndarray, space: ActionSpace) -> np.ndarray:
    """Return the most that each dimension of an episode's actions changes in one tick.

    Angles go the short way round. A pose may move in any direction, so its axes all get the distance or the
    angle.
    """
    stride = space.settings.frames_per_tick
    before, after = action[:-stride], action[stride:]
    if arms := space.arms:
        tracked = ~(arms.lost(before) | arms.lost(after))
        before, after = before[tracked], after[tracked]
    if not len(before):
        return np.zeros(space.action_dim)
    steps = _short_way(after - before, space)
    if arms:
        errors = arms.errors(after, before).reshape(len(steps), arms.count, -1)
        for arm, rotation in enumerate(arms.rotation_dimensions):
            distance = np.linalg.norm(errors[:, arm, :3], axis=1, keepdims=True)
            steps[:, rotation[0] - 3 : rotation[0]] = distance
            steps[:, rotation] = errors[:, arm, 3:4] / (2 if arms.has_quaternions else 1)
    return np.abs(steps).max(axis=0)


def _likely_pairs(store: Store, space: ActionSpace) -> dict[int, int]:
    """Pair each action dimension with a state dimension: by `delta`, else by name, else by index."""
    if isinstance(space.convention, JointPoses):
        return space.convention.pairs
    pairs = {each: each for each in range(min(space.state_dim, space.action_dim))}
    places = {name: place for place, name in enumerate(store.manifest.state_names or ())}
    action_names = store.manifest.action_names or ()
    named = {number: places[name] for number, name in enumerate(action_names) if name in places}
    if named:
        pairs = {
            in_action: in_state for in_action, in_state in pairs.items() if in_state not in named.values()
        } | named
    return pairs | dict(zip(space.settings.delta_dimensions, space.settings.delta_origins, strict=True))


def _is_often_black(episodes: Sequence[StoredEpisode], camera: str) -> bool:
    found = [episode.record.findings.get(camera, {}) for episode in episodes]
    count, frames = (sum(each.get(key, 0) for each in found) for key in ("black", "frames"))
    return count > _OFTEN * frames
