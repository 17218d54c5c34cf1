"""A small summary of each episode for the checks. It holds no rows, so that any dataset fits in memory."""

import hashlib
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from egopipe.data.signatures import signature_of
from egopipe.data.sources.edits.idling import idle_frames
from egopipe.data.sources.episode import Table
from egopipe.data.twins import Signature

TURNS = {"radians": 2 * np.pi, "degrees": 360.0}
_JUMP = 0.15  # a change by more than this fraction of a turn is a jump
ALIGNED = 0.9  # the least cosine between two quaternions of about the same rotation
_UNIT_LENGTH = 3e-3  # the error in a quaternion's squared length, if it was saved with three decimals
_SPIKE, _CALM = 0.3, 0.05  # changes from one row to the next, as fractions of a dimension's range


class Quaternion(NamedTuple):
    """Four dimensions that have length 1 in every row."""

    error: float  # the largest, of the squared length
    flips: int  # how often they turn into their negative from one row to the next


@dataclass(frozen=True, slots=True)
class ColumnSummary:
    """Summaries of the state or the action. Each array has one value for each dimension."""

    low: np.ndarray
    high: np.ndarray
    first: np.ndarray
    middle: np.ndarray  # (rows, D): a few, evenly spaced
    step: np.ndarray  # the mean change from one row to the next
    whole_turns: np.ndarray  # (unit, D): the jumps by about one turn
    part_turns: np.ndarray  # (unit, D): the other large jumps, which an angle does not make
    head: np.ndarray  # a hash of all rows but the last
    tail: np.ndarray  # a hash of all rows but the first
    quaternions: dict[int, Quaternion]  # by the first dimension
    spikes: int  # the rows in which most dimensions leave a smooth motion, and return to it at once


@dataclass(frozen=True, slots=True)
class Profile:
    """What the checks keep of one episode."""

    id: str
    length: int
    fps: float
    tasks: tuple[str, ...]
    outcome: str | None
    is_attempt: bool
    may_be_demonstration: bool
    listed_task: str | None
    idle: int
    state: ColumnSummary | None
    action: ColumnSummary | None
    signature: Signature


def profile_of(episode: str, table: Table, images: frozenset[str]) -> Profile:
    """Summarize an episode's table."""
    vectors = [each for each in (table.state, table.action) if each is not None]
    joints = [np.add(each.T, 0, dtype=np.float32, order="C") for each in vectors]  # adding 0 turns -0 into 0
    bits = [each.view(np.uint32).astype(np.uint64) for each in joints]
    content = hashlib.sha256(b"".join(each.tobytes() for each in joints)).hexdigest()
    columns = map(_columns, joints, bits)
    state, action = (None if each is None else next(columns) for each in (table.state, table.action))
    return Profile(
        episode,
        table.length,
        table.fps,
        table.tasks,
        table.outcome,
        bool(table.is_attempt),
        table.may_be_demonstration,
        table.listed_task,
        idle_frames(table),
        state,
        action,
        signature_of(table.state, table.action, content, images or [episode]),
    )


def _columns(joints: np.ndarray, bits: np.ndarray) -> ColumnSummary:
    """Summarize values of shape (D, T), which NumPy reduces far faster than (T, D)."""
    steps = np.abs(np.subtract(joints[:, 1:], joints[:, :-1], dtype=np.float64))
    whole, part = np.zeros((2, len(TURNS), len(joints)), np.int32)
    largest = steps.max(initial=0)
    for unit, turn in enumerate(TURNS.values()):
        if largest > _JUMP * turn:
            turns = steps / turn
            whole[unit] = (np.abs(turns - 1) < _JUMP).sum(axis=1)
            part[unit] = (turns > _JUMP).sum(axis=1) - whole[unit]
    return ColumnSummary(
        joints.min(axis=1),
        joints.max(axis=1),
        joints[:, 0].copy(),
        joints.T[np.arange(1, 5) * joints.shape[1] // 5],
        steps.sum(axis=1) / max(1, steps.shape[1]),
        whole,
        part,
        _hashes(bits[:, :-1]),
        _hashes(bits[:, 1:]),
        _quaternions(joints),
        _spikes(joints, steps),
    )


def _quaternions(joints: np.ndarray) -> dict[int, Quaternion]:
    squares = np.square(joints[:, 0], dtype=np.float64)
    lengths = squares[:-3] + squares[1:-2] + squares[2:-1] + squares[3:]
    found = {}
    for start in np.flatnonzero(np.abs(lengths - 1) < _UNIT_LENGTH).tolist():
        four = joints[start : start + 4].astype(np.float64)
        if (error := np.abs(np.square(four).sum(axis=0) - 1).max()) < _UNIT_LENGTH:
            cosines = (four[:, 1:] * four[:, :-1]).sum(axis=0)
            found[start] = Quaternion(float(error), int((cosines < -ALIGNED).sum()))
    return found


def _spikes(joints: np.ndarray, steps: np.ndarray) -> int:
    ranges = joints.max(axis=1, keepdims=True).astype(np.float64) - joints.min(axis=1, keepdims=True)
    moving, is_jump = np.count_nonzero(ranges), steps > _SPIKE * ranges
    if moving < 2 or not (is_jump.sum(axis=0) >= 0.75 * moving).any() or joints.shape[1] < 3:
        return 0
    across = np.abs(np.subtract(joints[:, 2:], joints[:, :-2], dtype=np.float64))
    # Noise jumps in every row, and a switch has no small steps.
    nearest = np.minimum(steps[:, 1:], across)
    is_smooth = (np.median(nearest, axis=1, keepdims=True) < _CALM * ranges) & (
        (nearest > 0) & (nearest < _CALM * ranges)
    ).any(axis=1, keepdims=True)
    is_spike = is_smooth & is_jump[:, 1:] & is_jump[:, :-1] & (across < _SPIKE / 2 * ranges)
    return int((is_spike.sum(axis=0) >= 0.75 * moving).sum())


def _hashes(bits: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row."""
    mixed = bits @ _weights(bits.shape[1])
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


def _weights(count: int) -> np.ndarray:
    """Return `count` fixed, random, odd multipliers for hashing."""
    return _odd_numbers(1 << count.bit_length())[:count]


@cache
def _odd_numbers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**64, count, np.uint64) | np.uint64(1)


def stacked(profiles: list[Profile], what: str, field: str) -> np.ndarray:
    """Return one field of the state's or the action's `ColumnSummary`, with a row for each episode."""
    return np.stack([getattr(getattr(each, what), field) for each in profiles])
