"""Implements `resample`: keeps rows at a lower rate, and combines relative actions over the dropped rows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from egopipe.actions.naming import Vector
from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.datasets import ReadSettings, StepKind
from egopipe.config.dimensions import spans
from egopipe.config.findings import stopping
from egopipe.data.marks import at_rows
from egopipe.data.sources.edits.slices import shape_of
from egopipe.data.sources.episode import Table

_SAME_RATE = 0.002  # 29.97 frames a second count as 30
_FOLLOWS = 0.8  # the least correlation of an absolute target with its joint
_NEAR = 0.2
_NAMED_LIKE_A_STEP = re.compile(
    r"(?i)(^|[^a-z])(d(x|y|z|r[xyz]|roll|pitch|yaw)|delta|vel|velocity)([^a-z]|$)"
)


def kept_rows(table: Table, settings: ReadSettings, file: Path | str) -> np.ndarray:
    """Returns the row that is nearest to each tick of the lower rate."""
    ratio = table.fps / (settings.resample or table.fps)
    if ratio < 1 - _SAME_RATE:
        raise InputError(
            f"resample is {settings.resample:g}, and {file} has only {table.fps:g} frames a second. No frame "
            "is made up, so choose a lower rate. If that one is stated wrongly, set `true_fps`."
        )
    ratio = round(ratio) if _is_whole(ratio) else ratio
    rows = np.floor(np.arange(int(table.length / ratio) + 1) * ratio + 0.5).astype(np.int64)
    return rows[rows < table.length]


def is_thinned(table: Table, settings: ReadSettings) -> bool:
    """Returns whether `resample` drops rows from this table."""
    return table.fps / (settings.resample or table.fps) >= 1 + _SAME_RATE


def _is_whole(ratio: float) -> bool:
    return abs(ratio - round(ratio)) <= _SAME_RATE * ratio


def resampled(table: Table, settings: ReadSettings, file: Path) -> Table:
    """Returns the table at the rate of `resample`, with the actions in `action_steps` combined."""
    if settings.resample is None:
        return table
    rows = kept_rows(table, settings, file)
    state, action, task_index = (
        None if values is None else values[rows] for values in (table.state, table.action, table.task_index)
    )
    if table.action is not None and action is not None and 0 < len(rows) < table.length:
        for kind, group in _groups(table, settings):
            action[:, group] = _joined(table.action[:, group].astype(np.float64), rows, kind)
    table = replace(table, state=state, action=action, task_index=task_index)
    return replace(table, length=len(rows), fps=settings.resample, marks=at_rows(table.marks, rows))


def _groups(table: Table, settings: ReadSettings) -> list[tuple[StepKind, list[int]]]:
    """Returns the kind and the dimensions of each entry of `action_steps`."""
    assert table.action is not None
    action = Vector(table.action.shape[1], table.action_names)
    groups: list[tuple[StepKind, list[int]]] = []
    for entry, kind in (settings.action_steps or {}).items():
        group = action.chosen(entry, "action", where := f"action_steps: {entry!r}")
        if kind == "rotation_vector" and len(group) != 3:
            raise InputError(f"{where} is {len(group)} dimensions, and a rotation vector has 3. Correct it.")
        if any(set(group) & set(other) for _, other in groups):
            raise InputError(f"{where} names a dimension that another entry names too. Name each once.")
        groups.append((kind, group))
    return groups


def _joined(steps: np.ndarray, rows: np.ndarray, kind: StepKind) -> np.ndarray:
    """Combines the actions from each kept row up to the next into one."""
    counts = np.diff(rows, append=len(steps))
    if kind == "pick" or not np.isfinite(steps).all():  # a fault is then reported from a kept row
        return steps[rows] if kind == "pick" else np.add.reduceat(steps, rows)
    if kind != "rotation_vector":
        return np.add.reduceat(steps, rows) / (counts[:, None] if kind == "mean" else 1)
    from scipy.spatial.transform import Rotation

    whole = Rotation.from_rotvec(steps[rows])
    for offset in range(1, counts.max()):
        later = np.where((offset < counts)[:, None], steps.take(rows + offset, axis=0, mode="clip"), 0)
        whole = Rotation.from_rotvec(later) * whole  # each step turns about the world's axes
    return whole.as_rotvec()


def check_actions(tables: Sequence[Table], settings: ReadSettings, where: str) -> tuple[list[str], list[str]]:
    """Refuses to drop actions that look relative, and returns notes and warnings about what was assumed.

    An absolute target correlates with a dimension of the state. A relative action correlates with its change.
    """
    rate, first = settings.resample, tables[0]
    if rate is None or not is_thinned(first, settings):
        kept_rows(max(tables, key=lambda each: each.fps), settings, where)  # refuses too high a rate once
        return [], []
    notes = [f"resample keeps {rate:g} of the {first.fps:g} rows a second."]
    if not _is_whole(first.fps / rate):
        notes[0] += f" Each is the nearest to its time, within {500 / first.fps:.3g} ms."
    if first.action is None:
        return notes, []
    alike = [each for each in tables if _widths(each) == _widths(first)]
    action = _joined_rows(alike, "action")
    names = Vector(action.shape[1], first.action_names)
    declared = {dimension for _, group in _groups(first, settings) for dimension in group}
    # A gripper's open and close are commands, which hold until the next.
    counts = {d: len(np.unique(action[:, d])) for d in range(names.width) if d not in declared}
    steps = [d for d, count in counts.items() if count > 1 and _NAMED_LIKE_A_STEP.search(names.label(d))]
    candidates = [d for d, count in counts.items() if count > 2 or d in steps]
    unknown = candidates
    if first.state is not None and candidates:
        state = _joined_rows(alike, "state")
        changes = np.diff(state, axis=0, append=state[-1:])
        changes[np.cumsum([each.length for each in alike]) - 1] = 0
        level, change = _best_correlation(action, state), _best_correlation(action, changes)
        is_near = _stays_near(action, state)  # a resting joint's noise correlates with nothing
        spread = action.std(axis=0)
        steps = [
            d for d in candidates if change[d] > max(level[d], _FOLLOWS) or (d in steps and level[d] < 0.99)
        ]
        is_unknown = (level < _FOLLOWS) & ~is_near & (spread > 0.01 * spread[candidates].max())
        unknown = [d for d in candidates if is_unknown[d]]
        if 2 * len(unknown) > len(candidates):
            steps = sorted({*steps, *unknown})
    remedy = f'`action_steps: {{"{spans(steps or unknown)}": sum}}`'
    if steps:
        raise InputError(
            f"resample would drop actions of {where} that look like steps or velocities, since they are not "
            f"targets for the state: {some(map(names.in_words, steps))}. Say how to join them, as in "
            f"{remedy}, with rotation_vector for a turn, mean for velocities, or pick if they are "
            "targets after all."
        )
    warning = (
        f"resample takes the action's {some(map(names.in_words, unknown))} as absolute targets, and drops "
        f"those between the kept rows. No state shows whether they are. If they are steps, set {remedy}; "
        "if not, pick."
    )
    return notes, [stopping("wrong_action", warning)] if unknown else []


def _widths(table: Table) -> tuple[int, int]:
    return shape_of(table, "state").width, shape_of(table, "action").width


def _joined_rows(tables: Sequence[Table], what: str) -> np.ndarray:
    return np.nan_to_num(np.concatenate([getattr(each, what) for each in tables]).astype(np.float64))


def _stays_near(action: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Returns which action dimensions are much closer to the state than to zero, as only targets are."""
    squares = np.square(action).sum(axis=0)
    gaps = squares[:, None] + np.square(state).sum(axis=0) - 2 * action.T @ state
    return gaps.min(axis=1) < _NEAR**2 * squares


def _best_correlation(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Returns each column's highest absolute correlation with any column of `theirs`."""

    def unit(values: np.ndarray) -> np.ndarray:
        centred = values - values.mean(axis=0)
        return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-30)

    return np.abs(unit(ours).T @ unit(theirs)).max(axis=1)
