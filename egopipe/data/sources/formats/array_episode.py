"""Episodes made of named arrays, shared by the HDF5 and zarr formats."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Camera, Episode, Footage, Frame, Source, Table
from egopipe.data.sources.formats.choosing import (
    Naming,
    check_same_length,
    choose_keys,
    dimension_names,
    join_columns,
    short_camera_names,
)
from egopipe.data.sources.formats.vocabulary import mark_columns
from egopipe.data.sources.io.arrays import ArrayCamera, ArrayInfo, StoredArray, read_numbers
from egopipe.data.sources.listing import NEVER_CAMERAS

Arrays = Mapping[str, StoredArray]


@dataclass(frozen=True)
class ChosenArrays:
    """The arrays chosen as state, action and cameras, by key."""

    state: tuple[str, ...]
    action: tuple[str, ...]
    cameras: Mapping[str, str]  # by short name
    left_out: tuple[str, ...]
    warnings: tuple[str, ...]
    marks: Mapping[str, str] = field(default_factory=dict)  # by mark

    def source(self, format_name: str, episodes: Sequence[Episode], notes: Iterable[str]) -> Source:
        return Source(
            format_name,
            episodes,
            state_columns=self.state,
            action_columns=self.action,
            left_out=list(self.left_out),
            notes=list(notes),
            warnings=list(self.warnings),
        )


class Inventory:
    """The arrays found across the episodes. Only one that at least half of them have is used by default."""

    def __init__(self, episodes: Sequence[Arrays], path: Path) -> None:
        self._path = path
        self._episodes = len(episodes)
        self._infos: dict[str, list[ArrayInfo]] = defaultdict(list)
        for arrays in episodes:
            for key, array in arrays.items():
                self._infos[key].append(array.info)
        self.arrays = {key: _typical(infos) for key, infos in self._infos.items()}

    def usual(self, keys: Iterable[str]) -> list[str]:
        """Returns those of the keys that at least half of the episodes have."""
        return [key for key in keys if key in self.arrays and 2 * len(self._infos[key]) >= self._episodes]

    def choose(
        self,
        settings: ReadSettings,
        state: Sequence[str],
        action: Sequence[str],
        cameras: Sequence[str],
        naming: Naming = short_camera_names,
    ) -> ChosenArrays:
        """Chooses the arrays that the settings name. The given keys are the defaults, if they are `usual`."""
        if not self._episodes:  # every episode is unreadable, and reports its own error
            return ChosenArrays((), (), {}, (), ())
        state_keys = self._columns(settings.state, state)
        action_keys = self._columns(settings.action, action)
        wanted = self.usual(cameras) if settings.cameras is None else settings.cameras
        camera_keys = choose_keys(wanted, cameras, "camera", self._path, naming)
        marks = mark_columns(key for key, info in self.arrays.items() if info.is_numeric and info.width == 1)
        unused = sorted(
            self.arrays.keys() - {*state_keys, *action_keys, *camera_keys.values(), *marks.values()}
        )
        warnings = [
            f"{key} is left out, since only {len(self._infos[key])} of {self._episodes} episodes have it."
            for key in unused
            if key in (*state, *action, *cameras) and not self.usual([key])
        ]
        left_out = [f"{key} ({_describe(self.arrays[key])})" for key in unused]
        return ChosenArrays(state_keys, action_keys, camera_keys, tuple(left_out), tuple(warnings), marks)

    def _columns(self, requested: Sequence[str] | None, detected: Sequence[str]) -> tuple[str, ...]:
        if requested is None:
            return tuple(self.usual(detected))
        numeric = [key for key, info in self.arrays.items() if info.is_numeric]
        return tuple(choose_keys(requested, numeric, "column", self._path).values())


def _typical(infos: Sequence[ArrayInfo]) -> ArrayInfo:
    """Returns an array of the commonest rank and type, so that one odd episode does not decide its role."""
    kinds = [(len(info.shape), info.dtype.kind) for info in infos]
    return infos[kinds.index(Counter(kinds).most_common(1)[0][0])]


def _describe(info: ArrayInfo) -> str:
    if "depth" in info.key.lower():
        return "depth"
    if info.holds_pixels:
        return "camera"
    return f"{'x'.join(map(str, info.shape[1:])) or 1} a frame" if info.is_numeric else "not numbers"


def is_color_camera(info: ArrayInfo, may_be_encoded: bool = False) -> bool:
    if any(word in info.key.lower() for word in NEVER_CAMERAS):
        return False
    return info.holds_pixels or (may_be_encoded and info.holds_bytes)


@dataclass(frozen=True)
class ArrayEpisode:
    """An episode whose state, action and cameras are rows of stored arrays."""

    id: str
    file: Path
    arrays: Arrays
    choice: ChosenArrays
    fps: float
    rows: range | None = None  # None means all rows, and the arrays must then be equally long
    tasks: tuple[str, ...] = ()
    known_names: Mapping[str, Sequence[str]] | None = None  # dimension names, by array
    is_bgr: Callable[[ArrayInfo], bool] = lambda _: False
    succeeded: bool | None = None

    def table(self) -> Table:
        rows = self._rows()
        state = self._columns(self.choice.state, "state", rows)
        action = self._columns(self.choice.action, "action", rows)
        return Table(
            len(rows),
            self.fps,
            join_columns(state, self.file),
            join_columns(action, self.file),
            self.tasks,
            state_names=dimension_names(state, self.known_names),
            action_names=dimension_names(action, self.known_names),
            warnings=tuple(text for key in {**state, **action} for text in self.arrays[key].warnings(rows)),
            outcome=None if self.succeeded is None else "succeeded" if self.succeeded else "failed",
            marks=self._marks(),
        )

    def _marks(self) -> dict[str, np.ndarray]:
        actions = {self.arrays[key].info.shape[0] for key in self.choice.action}
        marks = {}
        for mark, key in self.choice.marks.items():
            if (array := self.arrays.get(key)) and array.info.is_numeric:
                count = array.info.shape[0]
                rows = self.rows if self.rows and self.rows.stop <= count else range(count)
                if mark != "intervention" and actions == {count - 1} and rows.stop < count:
                    rows = range(
                        rows.start + 1, rows.stop + 1
                    )  # the first belongs to the reset, not to an action
                marks[mark] = read_numbers(array, rows)
        return marks

    def cameras(self) -> Mapping[str, Camera]:
        return {name: self._camera(key) for name, key in self.choice.cameras.items()}

    def chosen_files(self) -> Iterator[Path]:
        """Yields the files that hold the chosen arrays' rows, as far as the metadata alone can tell."""
        choice = self.choice
        for key in (*choice.state, *choice.action, *choice.cameras.values(), *choice.marks.values()):
            with suppress(InputError):  # reading the episode will report it
                yield from self._array(key).files(self._rows())

    def _camera(self, key: str) -> Camera:
        try:
            array, rows = self._array(key), self._rows()
            if self.rows is None and array.info.shape[0] != len(rows):
                raise InputError(
                    f"{array.info} has {array.info.shape[0]} frames, and the episode has {len(rows)} rows. "
                    "Record or copy the episode again."
                )
        except InputError as error:
            return _UnreadableCamera(str(error))
        return ArrayCamera(array, rows, self.is_bgr(array.info))

    def _rows(self) -> range:
        rows = self.rows
        if rows is None:
            keys = (*self.choice.state, *self.choice.action) or tuple(self.choice.cameras.values())
            lengths = {key: self._array(key).info.shape[0] for key in keys}
            check_same_length(lengths, self.file)
            rows = range(max(lengths.values(), default=0))
        if not rows:
            raise InputError(f"{self.file} has no frames of episode {self.id}. Leave the episode out.")
        limits.check_rows(rows.stop - rows.start, f"Episode {self.id} of {self.file}")
        return rows

    def _columns(self, keys: Sequence[str], what: str, rows: range) -> dict[str, np.ndarray]:
        arrays = {key: self._array(key) for key in keys}
        width = sum(array.info.width for array in arrays.values())
        limits.check_dimensions(width, what, self.file)
        limits.check_numbers(width * len(rows), self.file)
        return {key: read_numbers(array, rows) for key, array in arrays.items()}

    def _array(self, key: str) -> StoredArray:
        if key not in self.arrays:
            raise InputError(
                f"{self.file} lacks {key!r} for episode {self.id}, which other episodes have. "
                "Leave the episode out, or choose with `cameras`, `state` and `action`."
            )
        return self.arrays[key]


@dataclass(frozen=True)
class UnreadableEpisode:
    """An episode that failed to open. It raises that error when read, so that the others stay usable."""

    id: str
    file: Path
    fault: str

    def table(self) -> Table:
        raise InputError(self.fault)

    def cameras(self) -> Mapping[str, Camera]:
        return {}


@dataclass(frozen=True)
class _UnreadableCamera:
    fault: str

    def probe(self, digests: FileDigests) -> Footage:
        raise InputError(self.fault)

    def frames(self) -> Iterator[Frame]:
        raise InputError(self.fault)

    def files(self) -> list[Path]:
        return []
