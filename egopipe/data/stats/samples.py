"""The samples of a set of episodes, in blocks that can be read several times."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Self

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.base.errors import InputError
from egopipe.base.files import writing

_BYTES_IN_MEMORY = 128 << 20


@dataclass(frozen=True)
class Piece:
    """Some samples of one episode, with its whole table."""

    state: np.ndarray
    action: np.ndarray
    frames: np.ndarray


@dataclass(frozen=True)
class _StoredTable:
    length: int
    usable: int
    chosen: np.ndarray | None = None  # positions among the usable frames; None is all of them


class Samples:
    """The samples that statistics are computed from.

    Each episode's table is copied, and spills into a temporary file when the set is large. So memory does not
    grow with the data, the source is parsed once, and every pass sees the same values.
    """

    def __init__(self, space: ActionSpace) -> None:
        self.space = space
        self.width = space.model_state_dim + space.horizon * space.model_action_dim
        self.digest = hashlib.sha256()
        self.frames = 0
        self.frames_left_out = 0
        self._entries: list[_StoredTable] = []
        self._folder = Path(gettempdir())
        self._tables = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (closed by __exit__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tables.close()

    def __len__(self) -> int:
        return sum(entry.usable if entry.chosen is None else len(entry.chosen) for entry in self._entries)

    @property
    def episodes(self) -> int:
        return len(self._entries)

    def add(self, episode: str, state: np.ndarray, action: np.ndarray) -> None:
        """Add one episode's tables. Without a state, `state` is (T, 0)."""
        state, action = (np.ascontiguousarray(table, np.float32) for table in (state, action))
        for kind, table in ("state", state), ("action", action):
            if not np.isfinite(table).all():
                frame, dimension = np.argwhere(~np.isfinite(table))[0]
                raise InputError(
                    f"Episode {episode} has {table[frame, dimension]} at frame {frame}, dimension "
                    f"{dimension} of the {kind}. Repair it, or leave it out with episodes.exclude."
                )
        content = state.tobytes() + action.tobytes()
        with writing(self._folder):
            self._tables.write(content)
        self.digest.update(content)
        usable = len(self._usable(state, action))
        self._entries.append(_StoredTable(len(action), usable))
        self.frames += len(action)
        self.frames_left_out += len(action) - usable

    def draw(self, count: int, seed: int) -> None:
        """Keep a random `count` of the samples, each with its whole chunk."""
        ends = np.cumsum([entry.usable for entry in self._entries])
        if count >= ends[-1]:
            return
        drawn = np.sort(np.random.default_rng(seed).choice(ends[-1], count, replace=False))
        by_episode = np.split(drawn, np.searchsorted(drawn, ends[:-1]))
        self._entries = [
            replace(entry, chosen=drawn_here - (end - entry.usable))
            for entry, drawn_here, end in zip(self._entries, by_episode, ends, strict=True)
        ]

    def blocks(self, size: int) -> Iterator[list[Piece]]:
        """Yield the samples in blocks.

        Blocks cross episodes, so all but the last have exactly `size` samples.
        """
        block: list[Piece] = []
        room = size
        for episode in self._episodes():
            frames = episode.frames
            while len(frames):
                block.append(replace(episode, frames=frames[:room]))
                frames, room = frames[room:], room - len(block[-1].frames)
                if not room:
                    yield block
                    block, room = [], size
        if block:
            yield block

    def tables(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each episode's whole state and action."""
        self._tables.seek(0)
        for entry in self._entries:
            yield (
                self._read(entry.length, self.space.state_dim),
                self._read(entry.length, self.space.action_dim),
            )

    def encode(self, block: list[Piece], out: np.ndarray | None = None) -> np.ndarray:
        """Return a row for each sample, as the model sees it: the state, then the chunk step by step."""
        offsets = np.array(self.space.offsets)
        state = _joined([piece.state[piece.frames] for piece in block])
        # Clipping an index repeats the episode's last action.
        window = _joined(
            [piece.action.take(piece.frames[:, None] + offsets, 0, mode="clip") for piece in block]
        )
        chunks = self.space.encode_actions(state, window).reshape(len(state), -1)
        return np.concatenate([self.space.encode_state(state), chunks], axis=1, out=out)

    def _episodes(self) -> Iterator[Piece]:
        for entry, (state, action) in zip(self._entries, self.tables(), strict=True):
            frames = self._usable(state, action)
            yield Piece(state, action, frames if entry.chosen is None else frames[entry.chosen])

    def _read(self, length: int, width: int) -> np.ndarray:
        return np.frombuffer(self._tables.read(4 * length * width), np.float32).reshape(length, width)

    def _usable(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        usable = self.space.usable_frames(state, action)
        return np.arange(len(action)) if usable is None else np.flatnonzero(usable)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
