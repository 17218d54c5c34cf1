"""Reads an episode's rows from a parquet file that may hold other episodes too."""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from egopipe.base.errors import InputError, suggest
from egopipe.data.sources.formats.lerobot.metadata import RESTORE, EpisodeEntry
from egopipe.data.sources.io import parquet

BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


@dataclass(frozen=True)
class EpisodeRows:
    """One episode's rows in a data file.

    Columns are converted once for the whole file. If another episode's bad values prevent that, only these
    rows are converted.
    """

    file: "_DataFile"
    positions: np.ndarray  # in the file, in the order of the episode
    warnings: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def path(self) -> Path:
        return self.file.path

    @cached_property
    def table(self) -> pa.Table:
        return _take(self.file.table, self.positions)

    def numbers(self, name: str) -> np.ndarray:
        if name not in self.file.names:
            with parquet.opened(self.path) as file:
                raise InputError(
                    f"{self.path} has no column {name!r}. {suggest(name, file.schema_arrow.names)}"
                )
        if (whole := self.file.numbers(name)) is not None:
            return whole.take(self.positions, axis=0)
        return parquet.numbers(self.table[name], name, self.path)

    def scalars(self, name: str) -> np.ndarray | None:
        if name not in self.file.names:
            return None
        whole = self.file.scalars(name)
        return _scalars(self.table, name, self.path) if whole is None else whole[self.positions]


def _numbers(table: pa.Table, name: str, path: Path) -> np.ndarray | None:
    try:
        return parquet.numbers(table[name], name, path)
    except InputError:
        return None


def _scalars(table: pa.Table, name: str, path: Path) -> np.ndarray | None:
    """Returns a bookkeeping column, or None if it is absent or lacks a number in some row."""
    values = _numbers(table, name, path) if name in table.column_names else None
    return values[:, 0] if values is not None and values.shape[1] == 1 and np.isfinite(values).all() else None


class _DataFile:
    """The wanted columns of one file, and the rows of each episode in it."""

    def __init__(
        self, path: Path, wanted: Collection[str], listings: Sequence[EpisodeEntry], shared: bool
    ) -> None:
        with parquet.opened(path) as file:
            names = [name for name in file.schema_arrow.names if name in wanted]
            self.table = parquet.read(file, names, path).combine_chunks()
            self._size = file.metadata.num_rows
        self.path, self.names = path, frozenset(names)
        self.numbers = cache(partial(_numbers, self.table, path=path))
        self.scalars = cache(partial(_scalars, self.table, path=path))
        self.frame_index = self.scalars("frame_index")
        self.positions = self._group(listings)
        # Renumbering a dataset's files often leaves the old numbers inside them.
        self.renumbered = not shared and len(self.positions) == 1 and len(listings) == 1
        if self.renumbered:
            self.renumbered = listings[0].episode_index not in self.positions
            self.positions = {listings[0].episode_index: np.arange(self._size)}

    def _group(self, listings: Sequence[EpisodeEntry]) -> dict[int, np.ndarray]:
        """Returns each episode's row positions: by `episode_index`, else by `index`, else by the listed
        lengths.
        """
        episodes = _scalars(self.table, "episode_index", self.path)
        if episodes is not None:
            order = np.argsort(episodes, kind="stable")
            ids, starts = np.unique(episodes[order], return_index=True)
            return dict(zip(ids.tolist(), np.split(order, starts[1:]), strict=False))
        if not listings:
            return {}
        if len(listings) == 1 and listings[0].dataset_from_index is None:
            return {listings[0].episode_index: np.arange(self._size)}
        index = _scalars(self.table, "index", self.path)
        spans = {each.episode_index: (each.dataset_from_index, each.dataset_to_index) for each in listings}
        if index is not None and not any(None in span for span in spans.values()):
            order = np.argsort(index, kind="stable")
            bounds = np.searchsorted(index[order], np.array(list(spans.values()))).tolist()
            return {key: np.sort(order[start:end]) for key, (start, end) in zip(spans, bounds, strict=True)}
        return self._group_by_length(listings)

    def _group_by_length(self, listings: Sequence[EpisodeEntry]) -> dict[int, np.ndarray]:
        ordered = sorted(listings, key=lambda each: (each.dataset_from_index or 0, each.episode_index))
        ends = np.cumsum([each.length or 0 for each in ordered])
        if ends[-1] != self._size:
            raise InputError(
                f"{self.path} has no episode_index column, and its {self._size} rows are not the {ends[-1]} "
                f"that its {len(ordered)} episodes are listed with. Add the column."
            )
        pieces = np.split(np.arange(self._size), ends[:-1])
        return {each.episode_index: piece for each, piece in zip(ordered, pieces, strict=True)}


class DataFiles:
    """Gives thread-safe access to episodes' rows.

    It caches the last few files, since episodes come in order.
    """

    def __init__(
        self, listings: Mapping[Path, Sequence[EpisodeEntry]], wanted: Collection[str], shared: bool
    ) -> None:
        """Takes each file's listed episodes. A file with none is still searched for misplaced rows."""
        self._paths, self._shared = list(listings), shared
        self._load = lru_cache(maxsize=2 if shared else 4)(
            lambda path: _DataFile(path, wanted, listings[path], shared)
        )
        self._exists = cache(Path.exists)
        self._lock = threading.Lock()
        self._homes: dict[int, list[Path]] | None = None

    def rows(self, path: Path, listing: EpisodeEntry) -> EpisodeRows:
        """Returns an episode's rows in frame order, with warnings where the episode list disagrees."""
        episode = listing.episode_index
        warnings = []
        with self._lock:
            home = self.file_of(path, episode)
            file = self._load(home)
            if home != path:
                warnings.append("The rows are not in the data file that the list of episodes names.")
        positions = file.positions.get(episode, ())
        if not len(positions):
            raise InputError(f"{path} has no rows for episode {episode}. {RESTORE}")
        if file.renumbered:
            warnings.append("The episode_index column disagrees with the file's name, which is used.")
        if listing.length not in (None, len(positions)):
            warnings.append(f"The table has {len(positions)} rows, not the {listing.length} that are listed.")
        ordered = _in_frame_order(file, np.asarray(positions), listing)
        return EpisodeRows(file, ordered, tuple(warnings))

    def file_of(self, listed: Path, episode: int) -> Path:
        """Returns the listed file, unless it lacks the episode and exactly one other has it."""
        if not self._shared or (self._exists(listed) and episode in self._load(listed).positions):
            return listed
        homes = self._files_holding(episode)
        return homes[0] if len(homes) == 1 else listed

    def _files_holding(self, episode: int) -> list[Path]:
        """Returns the files that hold an episode's rows. Merging datasets can leave the listed one wrong."""
        if self._homes is None:
            self._homes = {}
            for path in self._paths:
                try:
                    held = self._load(path).positions
                except InputError:
                    continue  # reported by the episodes that are listed in it
                for key in held:
                    self._homes.setdefault(key, []).append(path)
        return self._homes.get(episode, [])


def advances(values: np.ndarray) -> bool:
    """Returns whether the values rise strictly."""
    return bool((values[1:] > values[:-1]).all())


def _in_frame_order(file: _DataFile, positions: np.ndarray, listing: EpisodeEntry) -> np.ndarray:
    """Sorts an episode's row positions by `frame_index`, and refuses rows that were recorded twice."""
    if file.frame_index is None or advances(numbers := file.frame_index[positions]):
        return positions
    frames, first_rows = np.unique(numbers, return_index=True)
    if len(frames) == len(positions):
        return positions[first_rows]
    if listing.length == len(positions):
        return positions  # the rows are as listed, so it is the column that is wrong
    raise InputError(
        f"{file.path} has {len(positions)} rows for episode {listing.episode_index} but only {len(frames)} "
        "frame numbers, as if it had been recorded twice. Remove the extra rows, or leave the episode out."
    )


def _take(table: pa.Table, positions: np.ndarray) -> pa.Table:
    if not table.num_columns:
        return table
    if (np.diff(positions) == 1).all():
        return table.slice(positions[0], len(positions))
    return table.take(positions)
