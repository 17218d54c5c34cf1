"""Check for inputs that a policy should not get: privileged state, its own action, copies, label images."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import groupby

import numpy as np

from egopipe.actions.naming import Vector, counterparts
from egopipe.base.text import some
from egopipe.data.checks.finding import Finding, exclusion
from egopipe.data.checks.profile import ColumnSummary, Profile, stacked
from egopipe.data.episode_ids import in_words
from egopipe.data.sources.formats import vocabulary

_ROWS_AT_LEAST = 8
_OF_THE_ROBOT = re.compile(
    r"(?i)(?<![a-z])(can_?([0-9]|left|right)|ball_?joint)"
)  # CAN buses, and a kind of joint
PUSHT_AGENT = "state[0:2]"  # the rest of Push-T's state is the block's pose
_PUSHT_BLOCK = re.compile(r"state\.[234]|keypoint\.[0-9]+|n_contacts")


def is_pusht(state_names: Collection[str], left_out: Collection[str]) -> bool:
    """Return whether Push-T's own arrays are in a source's state, or among those that it leaves out."""
    unused = (entry.partition(" (")[0].rpartition(": ")[2] for entry in left_out)
    return {*unused, *(name.partition(".")[0] for name in state_names)} >= vocabulary.PUSHT_ARRAYS


def label_images(cameras: Collection[str]) -> Iterator[Finding]:
    """Find cameras whose names suggest a segmentation image."""
    if labels := [name for name in cameras if vocabulary.LABEL_IMAGE.search(name)]:
        others = ", ".join(name for name in cameras if name not in labels)
        yield Finding(
            f"By its name, {some(labels)} is a label image, not a camera: a real robot has none, and scaling "
            f"blurs its labels. `cameras: [{others}]` leaves it out.",
            kind="privileged_input",
            subject=str(labels),
        )


def state_content(
    profiles: list[Profile], state: Vector, action: Vector, has_cameras: bool, left_out: Collection[str]
) -> Iterator[Finding]:
    """Find object poses, previous actions and duplicate columns in the state."""
    if not state.width:
        return
    names = state.names or ()
    is_object = _PUSHT_BLOCK.fullmatch if is_pusht(names, left_out) else _is_object
    objects = [number for number, name in enumerate(names) if has_cameras and is_object(name)]
    previous = {number for number, name in enumerate(names) if vocabulary.PREVIOUS_ACTION.search(name)}
    copies: dict[int, int] = {}
    if sum(each.length for each in profiles) >= _ROWS_AT_LEAST:
        copies = _copies(profiles)
        previous |= _previous_actions(profiles, state, action, copies)
    remedy = _without(state, {*objects, *previous, *copies})
    if objects:
        yield Finding(
            f"The state seems to hold the simulator's own object poses: {_columns(state, objects)}. A real "
            f"robot lacks them, and a policy that has them learns to ignore its cameras. {remedy}",
            kind="privileged_input",
            subject=str(objects),
        )
    if previous:
        yield Finding(
            f"The state holds the previous action: {_columns(state, sorted(previous))}. A policy can learn "
            f"to repeat that instead of using its cameras. {remedy}",
            kind="action_in_state",
            subject=str(sorted(previous)),
        )
    if copies:
        pairs = (f"{state.label(copy)} = {state.label(first)}" for copy, first in copies.items())
        yield Finding(f"The state holds the same column twice: {some(pairs)}. {remedy}")


def own_actions(profiles: list[Profile], state: Vector, action: Vector) -> Iterator[Finding]:
    """Find state dimensions that equal the same row's action, which gives a policy its own label.

    A few are harmless, such as a gripper that has no sensor and reports its command.
    """
    cases = defaultdict(list)
    for each in profiles:
        if each.state and each.action and each.length >= _ROWS_AT_LEAST:
            readings, commands = _contents(each.state), set(_contents(each.action).values())
            if copied := {d: content for d, content in readings.items() if content in commands}:
                count = len(set(copied.values()))
                is_most = count == len(commands) or (count > 1 and 2 * count >= len(commands))
                cases[is_most].append((each.id, copied.keys(), len(readings) >= 2 * len(copied)))
    for is_most, found in cases.items():
        episodes = [episode for episode, _, _ in found]
        dimensions = sorted({dimension for _, own, _ in found for dimension in own})
        where = "" if len(episodes) == len(profiles) else f" in {in_words(episodes)}"
        text = f"The state holds the same row's action{where}: {_columns(state, dimensions)}."
        if not is_most:
            yield Finding(text)
            continue
        if where and 2 * len(episodes) < len(profiles):
            remedy = f"Leave them out with {exclusion(episodes)}."
        elif all(has_readings for _, _, has_readings in found) and state.width > action.width:
            remedy = _without(state, dimensions)
        else:
            remedy = (
                "Name the commands' columns in `action`, and the readings' in `state`. If the robot was "
                "guided by hand and has no commands, name the same columns in both."
            )
        text += f" A policy would learn to copy that, and a robot does not have it beforehand. {remedy}"
        yield Finding(text, None, episodes if where else (), "action_in_state", str(dimensions))


def _contents(columns: ColumnSummary) -> dict[int, tuple[int, int]]:
    """Return a hash of each dimension that moves."""
    moving = np.flatnonzero(columns.high > columns.low).tolist()
    return {dimension: (int(columns.head[dimension]), int(columns.tail[dimension])) for dimension in moving}


def _is_object(name: str) -> bool:
    return bool(vocabulary.OBJECT.search(name)) and not _OF_THE_ROBOT.search(name)


def _moving(profiles: list[Profile], what: str) -> list[int]:
    """Return the dimensions that change within at least one episode."""
    return np.flatnonzero(
        (stacked(profiles, what, "high") > stacked(profiles, what, "low")).any(axis=0)
    ).tolist()


def _copies(profiles: list[Profile]) -> dict[int, int]:
    """Map each state dimension that equals an earlier one in every row to that one."""
    heads, tails = stacked(profiles, "state", "head"), stacked(profiles, "state", "tail")
    firsts: dict[bytes, int] = {}
    found = {
        d: firsts.setdefault(heads[:, d].tobytes() + tails[:, d].tobytes(), d)
        for d in _moving(profiles, "state")
    }
    return {copy: first for copy, first in found.items() if copy != first}


def _previous_actions(
    profiles: list[Profile], state: Vector, action: Vector, copies: Collection[int]
) -> set[int]:
    """Return the state dimensions that hold the previous row's action.

    Joints that reach their targets exactly look the same. They are told apart by being the robot's only
    state, by having the action's names, or by starting at a value of their own.
    """
    if not action.width or state.width <= action.width:
        return set()
    # A state column echoes an action if its rows 1..T hash like the action's rows 0..T-1.
    heads, tails = stacked(profiles, "action", "head"), stacked(profiles, "state", "tail")
    actions = {heads[:, d].tobytes(): d for d in _moving(profiles, "action")}
    firsts, first_actions = stacked(profiles, "state", "first"), stacked(profiles, "action", "first")
    joints, echoes = counterparts(action, state), defaultdict(list)
    for dimension in _moving(profiles, "state"):
        if (source := actions.get(tails[:, dimension].tobytes())) is not None:
            echoes[source].append(dimension)
    found = set()
    for source, dimensions in echoes.items():
        for dimension in dimensions:
            start = firsts[:, dimension]
            is_padded = not start.any() or np.array_equal(start, first_actions[:, source])
            is_extra = joints[source] is not None or (dimension != dimensions[0] and dimension not in copies)
            if dimension != joints[source] and (is_extra or (is_padded and dimension != source)):
                found.add(dimension)
    return found if 2 * len(found) >= len(actions) else set()


def _columns(state: Vector, dimensions: list[int]) -> str:
    """Name dimensions for a message. A whole array is named once, by its own name."""
    names = (state.names[d] if state.names else f"state[{d}]" for d in dimensions)
    others = {name.rpartition(".")[0] for d, name in enumerate(state.names or ()) if d not in dimensions}
    stems = []
    for name in names:
        stem, _, suffix = name.rpartition(".")
        stems.append(stem if stem and suffix.isdigit() and stem not in others else name)
    return some(dict.fromkeys(stems))


def _without(state: Vector, dropped: Collection[int]) -> str:
    """Write the remedy: a `state` setting without the `dropped` dimensions."""
    runs = [
        list(run) for is_dropped, run in groupby(range(state.width), dropped.__contains__) if not is_dropped
    ]
    slices = ", ".join(f'"state[{run[0]}:{run[-1] + 1}]"' for run in runs)
    return f"Choose the rest in `state`. Of the detected state, that is `state: [{slices}]`."
