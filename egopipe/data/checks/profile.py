"""What the checks keep of an episode. It holds no rows, so that any dataset fits in memory."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from egopipe.data.sources.episode import Table
from egopipe.data.sources.idling import idle_frames

TURNS = {"radians": 2 * np.pi, "degrees": 360.0}
SKETCH = 24  # the smallest hashes of an episode's rows, which are a fair sample of them


@dataclass(frozen=True)
class Columns:
    """Each array has one value for each dimension of the state or the action."""

    low: np.ndarray
    high: np.ndarray
    first: np.ndarray
    middle: np.ndarray  # (rows, D): a few, evenly spaced
    step: np.ndarray  # the mean change from one row to the next
    whole_turns: np.ndarray  # (unit, D): the jumps by about one turn
    part_turns: np.ndarray  # (unit, D): the other large jumps, which an angle does not make
    head: np.ndarray  # a hash of all rows but the last
    tail: np.ndarray  # a hash of all rows but the first


@dataclass(frozen=True)
class Profile:
    id: str
    length: int
    fps: float
    tasks: tuple[str, ...]
    outcome: str | None
    listed_task: str | None
    idle: int
    pictures: frozenset[str]  # a hash for each camera, where that is known
    state: Columns | None
    action: Columns | None
    content: int  # a hash of the states and actions
    sketch: np.ndarray


def profile_of(episode: str, table: Table, pictures: frozenset[str]) -> Profile:
    vectors = [each for each in (table.state, table.action) if each is not None]
    rows = _hashes(np.concatenate(vectors, axis=1)) if vectors else np.zeros(0, np.uint64)
    state, action = (None if each is None else _columns(each) for each in (table.state, table.action))
    return Profile(
        episode,
        table.length,
        table.fps,
        table.tasks,
        table.outcome,
        table.listed_task,
        idle_frames(table),
        pictures,
        state,
        action,
        int(rows @ _weights(len(rows))),
        np.unique(rows)[:SKETCH].copy(),
    )


def _columns(values: np.ndarray) -> Columns:
    steps = np.abs(np.diff(values.astype(np.float64), axis=0))
    turns = steps / np.array(list(TURNS.values()))[:, None, None]
    is_whole = np.abs(turns - 1) < 0.15
    return Columns(
        values.min(axis=0),
        values.max(axis=0),
        values[0].copy(),
        values[np.arange(1, 5) * len(values) // 5],
        steps.sum(axis=0) / max(1, len(steps)),
        is_whole.sum(axis=1, dtype=np.int32),
        ((turns > 0.15) & ~is_whole).sum(axis=1, dtype=np.int32),
        _hashes(values[:-1].T),
        _hashes(values[1:].T),
    )


def _hashes(rows: np.ndarray) -> np.ndarray:
    """Returns 64 bits for each row."""
    bits = (rows.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)  # -0 is 0
    mixed = bits @ _weights(bits.shape[1])
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


def _weights(count: int) -> np.ndarray:
    return _odd_numbers(1 << count.bit_length())[:count]


@cache
def _odd_numbers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**64, count, np.uint64) | np.uint64(1)


def stacked(profiles: list[Profile], what: str, field: str) -> np.ndarray:
    """Returns one field of the state's or the action's `Columns`, with a row for each episode."""
    return np.stack([getattr(getattr(each, what), field) for each in profiles])
