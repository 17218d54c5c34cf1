"""Check that the action settings suit the recordings: `delta`, and ALOHA's grippers."""

import json
from collections.abc import Iterator, Mapping

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.joints import GRIPPERS
from egopipe.actions.naming import Vector, measured, stated_pairs
from egopipe.base.text import some
from egopipe.config.actions import ActionSettings
from egopipe.config.dimensions import spans
from egopipe.data.checks.angles import flipping, wrapping
from egopipe.data.checks.finding import Finding
from egopipe.data.checks.profile import Profile, stacked
from egopipe.data.sources.episode import Table
from egopipe.data.sources.formats import vocabulary

_WIDER = 1.2  # subtracting an unrelated joint gives 1.41, and a joint that lags its target about 1
_NEARER = 0.3  # a target is much nearer to its own joint than to another, unless both move alike
_GRIPPER_SLACK = 0.5  # real ALOHA grippers overshoot their calibration
_GRIPPER_TRAVEL = 0.15  # a fraction of the full range; a gripper that never opens further is in metres


class Spreads:
    """Accumulate the std of each delta dimension, with and without the state subtracted."""

    def __init__(self, settings: ActionSettings) -> None:
        self._settings, self._count = settings, 0
        # (sum or sum of squares, before or after the subtraction, dimension)
        self._sums = np.zeros((2, 2, len(settings.delta_dimensions)))
        self._distances: np.ndarray | float = 0.0  # summed squares, (delta dimension, state dimension)

    def add(self, table: Table) -> None:
        if table.state is not None and table.action is not None and self._sums.size:
            action = table.action.T.take(self._settings.delta_dimensions, axis=0).astype(np.float64)
            both = np.array([action, action - table.state.T.take(self._settings.delta_origins, axis=0)])
            self._sums[0] += both.sum(axis=2)
            self._sums[1] += np.square(both).sum(axis=2)
            state = table.state.astype(np.float64)
            squares = np.square(action).sum(axis=1)[:, None] + np.square(state).sum(axis=0)
            self._distances = self._distances + squares - 2 * action @ state
            self._count += table.length

    def distances(self) -> np.ndarray:
        """Return the root mean square distance of each delta dimension from each dimension of the state."""
        return np.sqrt(np.maximum(np.atleast_2d(self._distances), 0) / max(1, self._count))

    def before_and_after(self) -> np.ndarray:
        """Return the stds (2, delta dimensions): of the action, and of the action minus the state."""
        mean, square = self._sums / max(1, self._count)
        return np.sqrt(np.maximum(square - mean**2, 0))


def pairing(given: ActionSettings, used: ActionSettings, state: Vector, action: Vector) -> Iterator[Finding]:
    """Report how delta dimensions were paired with the state, unless the settings say so themselves."""
    pairs = dict(zip(used.delta_dimensions, used.delta_origins, strict=True))
    if given.delta_from == "position":
        return
    by_name, stated = measured(action, state), stated_pairs(given, state, action)
    pairs = {ours: theirs for ours, theirs in pairs.items() if ours not in stated}

    if moved := [ours for ours, theirs in pairs.items() if ours != theirs]:
        places = some(f"{action.label(ours)} with its dimension {pairs[ours]}" for ours in moved)
        yield Finding(f"actions.delta pairs the action with the state by name: {places}.")
    unmatched = [ours for ours in pairs if by_name[ours] is None]
    named = [ours for ours in unmatched if action.keys()[ours] and state.keys()[ours]]
    if named:
        described = some(f"{action.label(ours)} minus {state.label(pairs[ours])}" for ours in named)
        yield Finding(
            "actions.delta pairs by position where the state has no joint with the action's name: "
            f"{described}. If those are different things, take them out of `delta` or pair them with "
            "`delta_from`. If they are right, set `delta_from: position`."
        )
    if unnamed := [ours for ours in unmatched if ours not in named]:
        yield Finding(
            f"actions.delta pairs dimensions {spans(unnamed)} with the state's by position, since they have "
            "no names to go by. `delta_from` pairs them otherwise."
        )


def _following_others(spreads: Spreads, used: ActionSettings, state: Vector) -> Iterator[Finding]:
    """Find delta dimensions that follow another joint than the one that is subtracted from them.

    A bag's joints are sorted by name, for example, while its array of commands keeps its own order.
    """
    distances, (spread, _) = spreads.distances(), spreads.before_and_after()
    if distances.shape != (len(used.delta_dimensions), state.width):
        return
    # A goal or a leader arm in the state is nearer than any joint, but is not what the action moves.
    joints = [
        d for d, key in enumerate(state.keys()) if d in used.delta_origins or _is_a_joint(key, state.label(d))
    ]
    followed = {}
    pairs = zip(used.delta_dimensions, used.delta_origins, strict=True)
    for (ours, theirs), own, moves in zip(pairs, distances, spread, strict=True):
        nearest = min(joints, key=own.__getitem__)
        if own[nearest] < _NEARER * own[theirs] and own[nearest] < moves:
            followed[str(ours)] = state.label(nearest)
    if followed:
        which, line = spans(map(int, followed)), json.dumps(followed, ensure_ascii=False)
        yield Finding(
            f"The action's dimensions {which} follow other joints than those that `delta` "
            f"subtracts from them. Set `delta_from: {line}` under `actions`.",
            kind="joint_order",
            subject=which,
        )


def _is_a_joint(words: tuple[str, ...], name: str) -> bool:
    return bool(words) and not vocabulary.COMMAND.search(name) and "goal" not in name.lower()


def widening(
    spreads: Spreads, used: ActionSettings, profiles: list[Profile], vectors: Mapping[str, Vector]
) -> Iterator[Finding]:
    """Find delta dimensions whose spread grows when the state is subtracted.

    Subtracting a joint's position from its target should shrink it.
    """
    if not used.delta:
        return
    if misordered := list(_following_others(spreads, used, vectors["state"])):
        yield from misordered  # which explains any widening
        return
    before, after = spreads.before_and_after()
    # Ignore a joint that hardly moves, whose lag widens too. A rotation that jumps has its own finding.
    is_wider = (
        (after > _WIDER * before)
        & (before > 0)
        & (after > 0.02 * after.max(initial=0))
        & (after > 0.25 * before.max())
    )
    wraps = {
        what: {
            *wrapping(profiles, what),
            *(start + n for start in flipping(profiles, what) for n in range(4)),
        }
        for what in vectors
    }
    pairs = zip(used.delta_dimensions, used.delta_origins, strict=True)
    found = {
        ours: after[number] / before[number]
        for number, (ours, theirs) in enumerate(pairs)
        if is_wider[number] and ours not in wraps["action"] and theirs not in wraps["state"]
    }
    if found:
        listed = some(f"{vectors['action'].in_words(d)} ({times:.3g} times)" for d, times in found.items())
        rest = spans(set(used.delta_dimensions) - found.keys())
        suggested = f'"{rest}"' if rest else "none"
        yield Finding(
            f"Subtracting the state widens the action's {listed}, where it should narrow a target. The "
            "action is probably a step already, or another quantity than the state. Set "
            f"`delta: {suggested}` under `actions`, or pair it with `delta_from`.",
            kind="wrong_delta",
            subject=spans(found),
        )


def grippers(profiles: list[Profile], space: ActionSpace) -> Iterator[Finding]:
    """Check that ALOHA's gripper values are within the range that the convention expects."""
    if not space.convention.uses_pi_joints:
        return
    closed, opened = space.settings.gripper_range or (0, 1)
    for what in ("state", "action"):
        low, high = (
            stacked(profiles, what, "low")[:, GRIPPERS].min(),
            stacked(profiles, what, "high")[:, GRIPPERS].max(),
        )
        least, most = sorted((float(end) - closed) / (opened - closed) for end in (low, high))
        ends = f"[{low if abs(low) > 1e-3 * (high - low) else 0:.3g}, {high:.3g}]"
        if least < -_GRIPPER_SLACK or most > 1 + _GRIPPER_SLACK or (least < most < _GRIPPER_TRAVEL):
            yield Finding(
                f"`convention: aloha` expects the grippers, dimensions 6 and 13, within about {closed:g} to "
                f"{opened:g}, and the {what}'s range from {low:.3g} to {high:.3g}. The model would hardly "
                f"see them move. Give the values of a closed and an open one, as in `gripper_range: "
                f"{ends}` under `actions`, or set `convention: none`.",
                kind="wrong_convention",
                subject="grippers",
            )
            return
