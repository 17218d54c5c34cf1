"""Find episodes whose joints mean something else than the others': another zero, order or orientation.

A robot repeats its start or its furthest reach in one task. Where a stretch of episodes repeats other values,
the check looks for swaps and offsets that explain the motion of every joint. If one remains unexplained,
that is another way of doing the task, and is sound: among many joints, some look shifted by chance.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations, groupby

import numpy as np

from egopipe.actions.naming import Vector
from egopipe.base.text import some
from egopipe.data.checks.finding import Finding, as_setting, exclusion
from egopipe.data.checks.profile import TURNS, Profile, stacked
from egopipe.data.episode_ids import in_words

_SEVERAL = 5  # episodes in a row
_APART = 0.1  # the least difference that counts, as a fraction of a joint's reach in an episode
_REPEATED, _SIGNIFICANT = 6, 3  # a difference in stds of the most repeatable landmark, and in standard errors
_EXPLAINED = 0.25  # the most that an edit may leave of a difference
_MOVES = 0.25  # a fraction of a typical joint's reach; a joint that moves less may be parked anywhere
_EVAS_TURN = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
_SAME_START, _SAME_COURSE = np.radians([20, 45])


def other_calibrations(profiles: list[Profile], vectors: Mapping[str, Vector]) -> Iterator[Finding]:
    """Yield the findings of all checks in this module."""
    profiles = [each for each in profiles if not each.is_attempt]
    if len(profiles) < 2:
        return
    yield from _turned_grippers(profiles, vectors["state"])
    swaps = _crossed(profiles, vectors)
    shifts: dict[tuple[str, ...], dict[tuple[str, int], float]] = defaultdict(dict)
    by_task = defaultdict(list)
    for each in profiles:
        by_task[each.tasks].append(each)
    for own in (own for own in by_task.values() if len(own) >= 2 * _SEVERAL):
        for what in (what for what, vector in vectors.items() if vector.width):
            landmarks, moves = _landmarks(own, what)
            for odd, usual in _stretches(landmarks, moves):
                episodes = tuple(own[number].id for number in odd)
                pairs, offsets = _edits(landmarks[odd], landmarks[usual], moves[odd], moves[usual])
                for pair in pairs:
                    swaps[" and ".join(map(vectors[what].in_words, pair))].update(episodes)
                for dimension, offset in offsets.items():
                    shifts[episodes][what, dimension] = offset
    for joints, swapped in swaps.items():
        yield Finding(
            f"In {in_words(swapped)}, {joints} seem to have changed places. List that recording in `source`, "
            "and order its joints with recordings.NAME.state and .action, and `match_joints: position`. Or "
            f"set {exclusion(swapped)}.",
            "swapped joints",
            sorted(swapped),
            "joint_order",
            joints,
        )
    for episodes, found in shifts.items():
        if not any(swapped.issuperset(episodes) for swapped in swaps.values()):
            yield _other_zero(episodes, found, vectors)


def _landmarks(profiles: list[Profile], what: str) -> tuple[np.ndarray, np.ndarray]:
    """Return (episode, landmark, dimension): start, least, greatest and mean value. Also what moves."""
    first, low, high, middle, step = (
        stacked(profiles, what, field).astype(np.float64)
        for field in ("first", "low", "high", "middle", "step")
    )
    reach = high - low
    # Most of a humanoid's joints may be parked, and two grippers may have a larger unit.
    reaches = np.sort(np.median(reach, axis=0))
    typical = reaches[max(len(reaches) - 3, int(0.75 * (len(reaches) - 1)))]
    moves = (reach > 8 * step) & (reach > _MOVES * typical)
    for start in set.intersection(*({*getattr(each, what).quaternions} for each in profiles)):
        moves[:, start : start + 4] = False  # their signs have a check of their own
    return np.stack([first, low, high, middle.mean(axis=1)], axis=1), moves


def _stretches(landmarks: np.ndarray, moves: np.ndarray) -> Iterator[tuple[list[int], list[int]]]:
    """Yield stretches of episodes in which some landmark lies apart, each with the usual episodes."""
    reach, seen = np.median(landmarks[:, 2] - landmarks[:, 1], axis=0), set()
    for dimension in np.flatnonzero(moves.mean(axis=0) > 0.5):
        for values in landmarks[:, :3, dimension].T:
            ordered = np.sort(values)
            gaps = ordered[:-1][np.diff(ordered) > _APART * reach[dimension]]
            levels: list[int] = np.ravel(np.searchsorted(gaps, values)).tolist()
            groups: dict[int, list[int]] = defaultdict(list)
            for level, run in groupby(range(len(values)), levels.__getitem__):
                if len(numbers := list(run)) >= _SEVERAL:
                    groups[level] += numbers
            usual, *others = sorted(groups.values(), key=len, reverse=True) or [[]]
            for odd in others:
                if tuple(odd) not in seen:
                    seen.add(tuple(odd))
                    yield odd, usual


def _edits(
    odd: np.ndarray, usual: np.ndarray, *moves: np.ndarray
) -> tuple[list[tuple[int, int]], dict[int, float]]:
    """Return the swaps, and the offsets by dimension, that turn all odd landmarks into the usual ones."""
    ours, theirs = odd.mean(axis=0), usual.mean(axis=0)
    gaps, reach = theirs - ours, theirs[2] - theirs[1]
    variances = [each.var(axis=0, ddof=1) + np.square(1e-3 * reach) + 1e-30 for each in (odd, usual)]
    stds = np.sqrt(np.maximum(*variances))
    errors = np.sqrt(variances[0] / len(odd) + variances[1] / len(usual))
    offsets = np.average(gaps, axis=0, weights=errors**-2)
    rest = np.abs(gaps - offsets)

    is_moving = np.array([each.mean(axis=0) > 0.5 for each in moves])
    differs = ((np.abs(gaps) > _REPEATED * stds) & (np.abs(gaps) > _APART * reach)).any(axis=0)
    differs &= is_moving.all(axis=0)
    has_other_shape = (rest > _APART * reach + 2 * errors).any(axis=0) & is_moving.any(axis=0)

    def is_swapped(pair: list[int]) -> bool:
        left = np.linalg.norm(theirs[:, pair] - ours[:, pair[::-1]])
        return bool(left < min(_EXPLAINED * np.linalg.norm(gaps[:, pair]), np.linalg.norm(rest[:, pair])))

    suspects = np.flatnonzero((differs | has_other_shape) & is_moving.all(axis=0)).tolist()
    pairs = [pair for pair in combinations(suspects, 2) if is_swapped([*pair])]
    if np.delete(has_other_shape, [each for pair in pairs for each in pair]).any():
        return [], {}

    is_shifted = (rest < _EXPLAINED * np.abs(offsets) + 2 * errors).all(axis=0)
    is_clear = (np.sign(offsets) * gaps > _SIGNIFICANT * errors).all(axis=0)
    # A whole turn is the same angle.
    is_a_turn = np.any([np.abs(np.abs(offsets) / turn - 1) < 0.05 for turn in TURNS.values()], axis=0)
    shifted = np.flatnonzero(differs & is_shifted & is_clear & ~is_a_turn).tolist()
    return [pair for pair in pairs if differs[[*pair]].any()], {n: float(offsets[n]) for n in shifted}


def _other_zero(
    episodes: tuple[str, ...], offsets: Mapping[tuple[str, int], float], vectors: Mapping[str, Vector]
) -> Finding:
    places = some(f"the {what}'s {vectors[what].in_words(dimension)}" for what, dimension in offsets)
    entries = []
    for (what, dimension), offset in offsets.items():
        other = "action" if what == "state" else "state"
        entries.append(
            f"{{episodes: {as_setting(episodes)}, offset: {offset:.4g}, {what}: [{dimension}], {other}: []}}"
        )
    return Finding(
        f"All motion of {in_words(episodes)} is shifted against the others' in {places}, as if the robot had "
        "been calibrated anew or its frame moved. If the others are as the robot is now, correct these with "
        f"about `rescale: [{', '.join(entries)}]`. Or leave them out with {exclusion(episodes)}.",
        "other zero",
        episodes,
        "other_zero",
        places,
    )


def _crossed(profiles: list[Profile], vectors: Mapping[str, Vector]) -> dict[str, set[str]]:
    """Find episodes in which two joints follow each other's actions, where they usually follow their own."""
    swaps: dict[str, set[str]] = defaultdict(set)
    if not (width := min(vector.width for vector in vectors.values())):
        return swaps
    states, actions = (stacked(profiles, what, "middle")[..., :width].astype(np.float64) for what in vectors)
    gaps = np.abs(actions - states).mean(axis=1)
    reach = np.median(stacked(profiles, "state", "high") - stacked(profiles, "state", "low"), axis=0)[:width]
    lag = np.quantile(gaps, 0.25, axis=0)
    is_off = (lag < _APART * reach) & (gaps > np.maximum(_REPEATED * lag, _APART * reach))
    for number in np.flatnonzero(is_off.sum(axis=1) > 1):
        for pair in map(list, combinations(np.flatnonzero(is_off[number]).tolist(), 2)):
            crossed = np.abs(actions[number][:, pair] - states[number][:, pair[::-1]]).mean(axis=0)
            if (crossed < _EXPLAINED * gaps[number, pair]).all():
                swaps[" and ".join(map(vectors["state"].in_words, pair))].add(profiles[number].id)
    return swaps


def _turned_grippers(profiles: list[Profile], state: Vector) -> Iterator[Finding]:
    """Find a mixture of Eva's orientations as its hardware gives them, and as a converter turns them."""
    names = list(state.names or ())
    arms = [names.index(name) + np.arange(4) for name in ("left.qw", "right.qw") if name in names]
    if not arms or "head.qw" in names or arms[-1][-1] >= state.width:
        return
    from scipy.spatial.transform import Rotation

    rows = np.hstack([stacked(profiles, "state", "first")[:, None], stacked(profiles, "state", "middle")])
    quaternions = rows[..., np.array(arms)].astype(np.float64)  # (episode, row, arm, 4)
    quaternions[~quaternions.any(axis=-1)] = 1, 0, 0, 0  # lost tracking
    matrices = Rotation.from_quat(quaternions.reshape(-1, 4), scalar_first=True).as_matrix()
    matrices = matrices.reshape(*quaternions.shape[:-1], 3, 3)

    turns = np.eye(3), _EVAS_TURN, _EVAS_TURN.T
    earlier, later, starts_there = np.zeros((3, len(profiles)), bool)
    for reference in matrices[:: -(-len(profiles) // 20)]:
        traces = np.array([(matrices * (turn @ reference)).sum(axis=(-2, -1)) for turn in turns])
        angles = np.arccos(np.clip((traces - 1) / 2, -1, 1))  # (turn, episode, row, arm)
        starts_alike = (angles[:, :, 0] < _SAME_START).all(axis=-1)
        same, turned, unturned = starts_alike & (angles.mean(axis=2) < _SAME_COURSE).all(axis=-1)
        if turned.any() or unturned.any():
            earlier |= unturned | (same & turned.any())
            later |= turned | (same & unturned.any())
            starts_there |= starts_alike.any(axis=0)
    # Where grippers start in all directions, a few are turned like that by chance.
    if starts_there.mean() > 0.5:
        ours, theirs = ([profiles[number].id for number in np.flatnonzero(each)] for each in (later, earlier))
        yield Finding(
            f"The orientations of {in_words(ours)} are those of {in_words(theirs)}, turned as EgoVerse's "
            "later converter turns Eva's. One policy cannot serve both. Keep those that are as your robot "
            f"reports them. {exclusion(ours)} leaves out the turned ones.",
            "turned poses",
            ours,
            "wrong_convention",
            "Eva's rotation",
        )
