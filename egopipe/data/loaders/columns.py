"""Read the state, action and task of a catalog's rows, from joined arrays or from the stores' files."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.base.errors import EgopipeError
from egopipe.data.loaders.catalog import Catalog

# Bytes. It is fixed, since several ranks and loaders share the memory. Beyond it, the page cache helps.
LARGEST_IN_MEMORY = 256 * 2**20


class Columns:
    """Each column of all episodes as one array, in memory or memory-mapped.

    Narrower stores are padded with zeros on the right, and `widths` has each store's own width.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.widths = _widths(catalog)
        self.vectors = {
            name: self._join(self._padded(name), (catalog.rows.total, int(of_stores.max())), np.float32)
            for name, of_stores in self.widths.items()
        }
        self.tasks = list(dict.fromkeys(task for each in catalog.episodes for task in each.tasks or [""]))
        self.task_index = self._join(self._task_numbers(), (catalog.rows.total,), np.int32)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker reads the store again; pickling would pull mapped columns into memory.
        return Columns, (self._catalog,)

    def take(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Return (B, K, D) of the state or the action, for frames (B, K) of episodes (B,)."""
        return self.vectors[name].take(self._catalog.rows.starts[episodes, None] + frames, axis=0)

    def task_texts(self, episodes: np.ndarray, frames: np.ndarray) -> list[str]:
        """Return the task at one frame of each episode."""
        numbers = self.task_index[self._catalog.rows.starts[episodes] + frames]
        return [self.tasks[number] for number in numbers.tolist()]

    def _padded(self, name: str) -> Iterator[np.ndarray]:
        width = self.widths[name].max()
        for episode in self._catalog.episodes:
            padded = np.zeros((len(episode), width), np.float32)
            if (recorded := getattr(episode, name)) is not None:
                padded[:, : recorded.shape[1]] = recorded
            yield padded

    def _task_numbers(self) -> Iterator[np.ndarray]:
        number_of = {task: number for number, task in enumerate(self.tasks)}
        for episode in self._catalog.episodes:
            yield np.array([number_of[task] for task in episode.tasks or [""]], np.int32)[episode.task_index]

    def _join(self, pieces: Iterable[np.ndarray], shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """Concatenate the episodes' arrays, into a memory-mapped file if they are large."""
        if np.prod(shape) * np.dtype(dtype).itemsize > LARGEST_IN_MEMORY:
            return _mapped(pieces, shape, dtype, self._catalog.stores[0].path)
        joined: np.ndarray = np.empty(shape, dtype)
        for start, piece in zip(self._catalog.rows.starts, pieces, strict=False):
            joined[start : start + len(piece)] = piece
        return joined


class StoredColumns:
    """Like `Columns`, but read from the episodes' own files, so that no rank copies the tables."""

    def __init__(self, catalog: Catalog) -> None:
        self._episodes, self.widths = catalog.episodes, _widths(catalog)

    def take(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> np.ndarray:
        taken = np.zeros((*frames.shape, self.widths[name].max()), np.float32)
        starts, stops = frames.min(axis=1), frames.max(axis=1) + 1
        spans = zip(episodes.tolist(), starts.tolist(), stops.tolist(), strict=True)
        for out, places, (number, start, stop) in zip(taken, frames - starts[:, None], spans, strict=True):
            episode = self._episodes[number]
            if width := getattr(episode.record, f"{name}_dim"):
                out[:, :width] = episode.rows(name, start, stop)[places]
        return taken

    def task_texts(self, episodes: np.ndarray, frames: np.ndarray) -> list[str]:
        texts = []
        for number, frame in zip(episodes.tolist(), frames.tolist(), strict=True):
            episode = self._episodes[number]
            tasks = episode.tasks or ("",)
            texts.append(tasks[episode.rows("task_index", frame, frame + 1)[0] if len(tasks) > 1 else 0])
        return texts


def columns_for_windows(catalog: Catalog) -> Columns | StoredColumns:
    """Return joined columns if they fit in memory, and otherwise ones that read from the stores."""
    width = sum(int(of_stores.max()) for of_stores in _widths(catalog).values()) + 1
    return Columns(catalog) if 4 * width * catalog.rows.total <= LARGEST_IN_MEMORY else StoredColumns(catalog)


def _widths(catalog: Catalog) -> dict[str, np.ndarray]:
    """Return each store's width of the state and of the action. A column that no store has is left out."""
    widths = {
        "state": np.array([store.state_dim or 0 for store in catalog.stores]),
        "action": np.array([store.action_dim or 0 for store in catalog.stores]),
    }
    return {name: of_stores for name, of_stores in widths.items() if of_stores.any()}


def _mapped(pieces: Iterable[np.ndarray], shape: tuple[int, ...], dtype: type, store: Path) -> np.ndarray:
    """Write the pieces to an unnamed temporary file and map it.

    The file vanishes however the process ends.
    """
    # Prefer the store's disk, because the temporary folder is often held in memory.
    folder = store if os.access(store, os.W_OK) else tempfile.gettempdir()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            for piece in pieces:
                file.write(piece.data)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r", shape=shape))
    except OSError as error:
        raise EgopipeError(
            f"Cannot keep {shape[0]} rows of numbers in {folder}: {error.strerror}. Free some space."
        ) from error
