"""Check that the action settings suit the recordings: `delta`, angles that wrap, and ALOHA's grippers."""

from collections.abc import Iterator, Mapping

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.joints import GRIPPERS
from egopipe.actions.naming import Vector, measured, stated_pairs
from egopipe.base.text import some
from egopipe.config.actions import ActionSettings
from egopipe.config.dimensions import spans
from egopipe.data.checks.finding import Finding
from egopipe.data.checks.profile import TURNS, Profile, stacked
from egopipe.data.sources.episode import Table

_GRIPPER_SLACK = 0.5  # real ALOHA grippers overshoot their calibration
_GRIPPER_TRAVEL = 0.15  # a fraction of the full range; a gripper that never opens further is in metres


class Spreads:
    """Accumulate the std of each delta dimension, with and without the state subtracted."""

    def __init__(self, settings: ActionSettings) -> None:
        self._settings, self._count = settings, 0
        # (sum or sum of squares, before or after the subtraction, dimension)
        self._sums = np.zeros((2, 2, len(settings.delta_dimensions)))

    def add(self, table: Table) -> None:
        if table.state is not None and table.action is not None and self._sums.size:
            action = table.action.T.take(self._settings.delta_dimensions, axis=0).astype(np.float64)
            both = np.array([action, action - table.state.T.take(self._settings.delta_origins, axis=0)])
            self._sums[0] += both.sum(axis=2)
            self._sums[1] += np.square(both).sum(axis=2)
            self._count += table.length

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
        yield Finding(f"actions.delta pairs the action with the state by name: {places}.", is_note=True)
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
            "no names to go by. `delta_from` pairs them otherwise.",
            is_note=True,
        )


def widening(
    spreads: Spreads, used: ActionSettings, profiles: list[Profile], vectors: Mapping[str, Vector]
) -> Iterator[Finding]:
    """Warn of delta dimensions whose spread grows when the state is subtracted.

    Subtracting a joint's position from its target should shrink it.
    """
    if not used.delta:
        return
    before, after = spreads.before_and_after()
    # Ignore a parked joint, whose noise widens too, and an angle that wraps, which has its own warning.
    is_wider = (
        (after > before)
        & (before > 0)
        & (after > 0.02 * after.max(initial=0))
        & (after > 0.02 * before.max())
    )
    wraps = {what: _wrapping(profiles, what) for what in vectors}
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
            f"`delta: {suggested}`, or pair it with `delta_from`."
        )


def _wrapping(profiles: list[Profile], what: str) -> dict[int, tuple[str, int, float]]:
    """Find the angles that wrap.

    Return each one's unit, its number of jumps and the value at which it wraps.
    """
    if getattr(profiles[0], what) is None:
        return {}
    whole, part = (stacked(profiles, what, field).sum(axis=0) for field in ("whole_turns", "part_turns"))
    low, high = stacked(profiles, what, "low").min(axis=0), stacked(profiles, what, "high").max(axis=0)
    rows, found = sum(each.length for each in profiles), {}
    for (unit, turn), jumps, others in zip(TURNS.items(), whole, part, strict=True):
        # An angle stays within one turn, and its large jumps are mostly of a whole turn.
        is_one_turn = (high - low <= 1.01 * turn) & (low >= -0.51 * turn) & (high <= 1.01 * turn)
        for dimension in np.flatnonzero(
            is_one_turn & (jumps > 0) & (others <= np.maximum(jumps, rows / 100) / 2)
        ):
            found[int(dimension)] = (
                unit,
                int(jumps[dimension]),
                turn / 2 if low[dimension] < -turn / 4 else 0.0,
            )
    return found


def angles(profiles: list[Profile], used: ActionSettings, vectors: Mapping[str, Vector]) -> Iterator[Finding]:
    """Warn of angles that wrap and are not in `actions.wrap`."""
    state, action = vectors["state"], vectors["action"]
    in_state, in_action = (
        {
            d: found
            for d, found in _wrapping(profiles, what).items()
            if f"{what}[{d}]" not in (used.wrap or {})
        }
        for what in ("state", "action")
    )
    origins = dict(zip(used.delta_dimensions, used.delta_origins, strict=True))
    # A state angle that wraps makes its delta action wrap too, so report it as the action's.
    for ours, theirs in origins.items():
        if theirs in in_state:
            found = in_state.pop(theirs)
            if f"action[{ours}]" not in (used.wrap or {}):
                in_action.setdefault(ours, found)
    by_name = measured(action, state)
    for dimension, (unit, jumps, seam) in in_action.items():
        in_state.pop(by_name[dimension], None)  # type: ignore[arg-type]
        key, moved = f'"{action.label(dimension)}"', _around(unit, seam)
        remedy = (
            f"`actions: {{wrap: {{{key}: {unit}}}}}` takes its delta the short way round."
            if dimension in origins
            else f"`actions: {{wrap: {{{key}: {moved}}}}}` moves the wrap point. If it turns all the way "
            "round, put it into `delta` too."
        )
        yield Finding(
            f"The action's {action.in_words(dimension)} is an angle that wraps: {_jumps(unit, jumps)}, which "
            f"dwarfs its real motion once it is scaled. {remedy}"
        )
    for dimension, (unit, jumps, seam) in in_state.items():
        yield Finding(
            f"The state's {state.in_words(dimension)} is an angle that wraps: {_jumps(unit, jumps)}. If it "
            f'stays near one value, `actions: {{wrap: {{"state[{dimension}]": {_around(unit, seam)}}}}}` '
            "moves the wrap point.",
            is_note=True,
        )


def _around(unit: str, seam: float) -> str:
    return f"{{unit: {unit}, around: {seam:.4g}}}"


def _jumps(unit: str, count: int) -> str:
    turn = "2 pi" if unit == "radians" else "360 degrees"
    places = "places" if count > 1 else "place"
    return f"it jumps by {turn} in {count:,} {places}"


def grippers(profiles: list[Profile], space: ActionSpace) -> Iterator[Finding]:
    """Warn if ALOHA's gripper values are outside the range that the convention expects."""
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
                f"{ends}` under `actions`, or set `convention: none`."
            )
            return
