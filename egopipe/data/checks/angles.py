"""Find rotations whose numbers jump while the robot does not: angles that wrap, and quaternions that flip."""

from collections.abc import Iterator, Mapping

import numpy as np

from egopipe.actions.naming import Vector, measured
from egopipe.actions.quaternions import mean_rotation
from egopipe.config.actions import ActionSettings
from egopipe.data.checks.finding import Finding
from egopipe.data.checks.profile import ALIGNED, TURNS, Profile, stacked

_OFF_THE_SEAM = 0.2  # the least cosine between a quaternion and their mean: a rotation of 157 degrees


def wrapping(profiles: list[Profile], what: str) -> dict[int, tuple[str, int, float]]:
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
    """Find angles that wrap and are not in `actions.wrap`. In the state alone they are harmless."""
    state, action = vectors["state"], vectors["action"]
    in_state, in_action = (
        {d: found for d, found in wrapping(profiles, what).items() if f"{what}[{d}]" not in (used.wrap or {})}
        for what in ("state", "action")
    )
    origins = dict(zip(used.delta_dimensions, used.delta_origins, strict=True))
    # A state angle that wraps makes its delta action wrap too, so report it as the action's.
    for ours, theirs in origins.items():
        if theirs in in_state:
            found = in_state.pop(theirs)
            if f"action[{ours}]" not in (used.wrap or {}):
                in_action.setdefault(ours, found)
    by_name, causes, entries = measured(action, state), [], []
    for dimension, (unit, jumps, seam) in in_action.items():
        in_state.pop(by_name[dimension], None)  # type: ignore[arg-type]
        causes.append(
            f"The action's {action.in_words(dimension)} is an angle that wraps: {_jumps(unit, jumps)}."
        )
        entries.append(
            f'"{action.label(dimension)}": {unit if dimension in origins else _around(unit, seam)}'
        )
    if in_action:
        text = (
            f"{' '.join(causes)} That dwarfs the real motion once it is scaled. Set "
            f"`actions: {{wrap: {{{', '.join(entries)}}}}}`."
        )
        if in_action.keys() - origins.keys():
            text += " An angle that turns all the way round also belongs in `delta`."
        yield Finding(text, kind="wrapped_angle", subject=str(sorted(in_action)))
    for dimension, (unit, jumps, seam) in in_state.items():
        yield Finding(
            f"The state's {state.in_words(dimension)} is an angle that wraps: {_jumps(unit, jumps)}. If it "
            f'stays near one value, `actions: {{wrap: {{"state[{dimension}]": {_around(unit, seam)}}}}}` '
            "moves the wrap point."
        )


def _around(unit: str, seam: float) -> str:
    return f"{{unit: {unit}, around: {seam:.4g}}}"


def _jumps(unit: str, count: int) -> str:
    turn = "2 pi" if unit == "radians" else "360 degrees"
    places = "places" if count > 1 else "place"
    return f"it jumps by {turn} in {count:,} {places}"


def flipping(profiles: list[Profile], what: str) -> dict[int, np.ndarray]:
    """Find the quaternions that take both signs, within an episode or from one to the next.

    Return some rows of each, under its first dimension.
    """
    if getattr(profiles[0], what) is None:
        return {}
    summaries = [getattr(each, what) for each in profiles]
    starts = set.intersection(*(set(each.quaternions) for each in summaries))
    errors = {start: max(each.quaternions[start].error for each in summaries) for start in starts}
    firsts, middles = stacked(profiles, what, "first"), np.concatenate(stacked(profiles, what, "middle"))
    chosen: list[int] = []
    for start in sorted(starts, key=errors.__getitem__):  # beside a zero, the next four have length 1 too
        if all(abs(start - other) >= 4 for other in chosen):
            chosen.append(start)
    found = {}
    for start in sorted(chosen):
        rows = np.concatenate([firsts, middles])[:, start : start + 4]
        sides = rows[: len(firsts)] @ mean_rotation(rows)
        has_flips = any(each.quaternions[start].flips for each in summaries)
        is_keyboard = np.isin(np.abs(rows), (0, 1)).all()
        if not is_keyboard and (has_flips or (sides.min() < -ALIGNED and sides.max() > ALIGNED)):
            found[start] = rows
    return found


def quaternions(profiles: list[Profile], used: ActionSettings) -> Iterator[Finding]:
    """Find quaternions that flip and are not in `actions.wrap`. In the state alone they are harmless."""
    found = {
        (what, start): rows
        for what in ("action", "state")
        for start, rows in flipping(profiles, what).items()
        if f"{what}[{start}]" not in (used.wrap or {})
    }
    if not found:
        return
    means = {place: mean_rotation(rows) for place, rows in found.items()}
    for ours, theirs in zip(used.delta_dimensions, used.delta_origins, strict=True):
        if ("action", ours) in means and ("state", theirs) in means:  # a delta needs both on one side
            means["state", theirs] = means["action", ours]
    keys = {(what, start): f"{what}[{start}:{start + 4}]" for what, start in found}
    if all(np.abs(rows @ means[place]).min() > _OFF_THE_SEAM for place, rows in found.items()):
        entries = (
            f'"{keys[place]}": {{unit: quaternion, around: {(mean.round(2) + 0).tolist()}}}'
            for place, mean in means.items()
        )
        remedy = f"`actions: {{wrap: {{{', '.join(entries)}}}}}` keeps one sign."
    else:
        remedy = "It turns too far to keep one sign, so choose an `actions.convention` for poses."
    reaches_action = any(what == "action" or start in used.delta_origins for what, start in found)
    places = " and ".join(keys.values())
    yield Finding(
        f"The quaternion in {places} flips between q and -q, so its numbers jump while the rotation does "
        f"not. {remedy}",
        kind="quaternion_flips" if reaches_action else None,
        subject=places,
    )
