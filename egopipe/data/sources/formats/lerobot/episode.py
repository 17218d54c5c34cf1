"""Reads one LeRobot episode: its rows as a table, and its cameras."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.findings import stopping
from egopipe.data.sources.episode import Camera, Outcome, Table
from egopipe.data.sources.formats.lerobot.columns import VectorColumns
from egopipe.data.sources.formats.lerobot.embedded import EmbeddedCamera, ImageColumns
from egopipe.data.sources.formats.lerobot.metadata import RESTORE, EpisodeEntry, FrameEdit
from egopipe.data.sources.formats.lerobot.relocation import CameraVideos
from egopipe.data.sources.formats.lerobot.tables import DataFiles, EpisodeRows, advances
from egopipe.data.sources.formats.lerobot.videos import ListedVideoCamera
from egopipe.data.sources.io import parquet, timeline
from egopipe.images import Crop

TASK_TEXT_COLUMNS = ("task", "language_instruction", "prompt")
OUTCOME_COLUMNS = ("is_episode_successful", "episode_success")
_SECONDS_PER_UNIT = np.array([1, 1e-3, 1e-6, 1e-9])
_MAX_EXACT_ROWS = 100_000  # beyond this, float32 rounds a timestamp by over 1% of a step


@dataclass(frozen=True)
class DatasetContext:
    """What all episodes of a dataset have in common."""

    root: Path
    fps: float
    files: DataFiles
    state: VectorColumns
    action: VectorColumns
    tasks: Mapping[int, str] | None  # None where the settings give the task
    task_columns: tuple[str, ...]  # in order of preference
    cameras: Mapping[str, str]  # short name to key
    images: ImageColumns
    videos: Mapping[str, CameraVideos]  # by key; the other cameras are inside the table
    mark_columns: Mapping[str, str]  # by mark
    frame_edits: Mapping[str, FrameEdit]  # by key
    holds_attempts: bool | None  # None where only the columns can tell


@dataclass(frozen=True)
class LeRobotEpisode:
    shared: DatasetContext
    listing: EpisodeEntry
    file: Path

    @property
    def id(self) -> str:
        return str(self.listing.episode_index)

    def table(self) -> Table:
        rows = self.shared.files.rows(self.file, self.listing)
        warnings = list(rows.warnings)
        fps = self.shared.fps if _has_exact_timestamps(rows, self.shared.fps) else self._rate(rows, warnings)
        state, state_names = self.shared.state.read(rows.numbers, rows.path)
        action, action_names = self.shared.action.read(rows.numbers, rows.path)
        tasks, task_index = self._tasks(rows, warnings)
        listed = self.listing.is_attempt
        return Table(
            len(rows),
            fps,
            state,
            action,
            tasks,
            task_index,
            state_names,
            action_names,
            warnings=tuple(warnings),
            outcome=self._outcome(rows),
            listed_task=self._other_listed_task(tasks),
            marks=self._marks(rows),
            is_attempt=self.shared.holds_attempts if listed is None else listed,
        )

    def _rate(self, rows: EpisodeRows, warnings: list[str]) -> float:
        """Returns the frame rate, corrected by the timestamps if they disagree. Appends to `warnings`."""
        fps, times = self.shared.fps, self._times(rows)
        rate = computed_rate(times)
        if rate and abs(rate / fps - 1) > 0.01:
            warnings.append(
                f"The timestamps are {rate:g} a second, which is used in place of fps {fps:g}. "
                + timeline.CORRECT_THE_RATE
            )
            fps = rate
        warnings += _order_warnings(rows)
        if not rate:
            warnings += _clock_warnings(times, fps)
        return fps

    def _marks(self, rows: EpisodeRows) -> dict[str, np.ndarray]:
        marks = {
            mark: rows.numbers(name)
            for mark, name in self.shared.mark_columns.items()
            if name in rows.file.names and parquet.holds_numbers(rows.file.table[name].type)
        }
        if self.listing.success is None and "success" in self.listing.model_fields_set:
            # Nobody judged the episode, so columns of zeros do not mean that it failed.
            return {mark: values for mark, values in marks.items() if mark == "intervention" or values.any()}
        return marks

    def _outcome(self, rows: EpisodeRows) -> Outcome | None:
        if self.listing.success is not None:
            return "succeeded" if self.listing.success else "failed"
        for name in OUTCOME_COLUMNS:
            if (flags := rows.scalars(name)) is not None:
                return "succeeded" if flags.any() else "failed"
        return None

    def _other_listed_task(self, own: tuple[str, ...]) -> str | None:
        """Returns the episode list's task if none of the rows has it."""
        listed = [text for text in self.listing.tasks if text.strip()]
        is_apart = own and {text.strip() for text in own}.isdisjoint(map(str.strip, listed))
        return listed[0] if listed and is_apart else None

    def cameras(self) -> Mapping[str, Camera]:
        rows = self.shared.files.rows(self.file, self.listing)
        times = self._times(rows)
        return {name: self._camera(key, rows, times) for name, key in self.shared.cameras.items()}

    def _camera(self, key: str, rows: EpisodeRows, times: np.ndarray) -> Camera:
        shared = self.shared
        if key not in shared.videos:
            return EmbeddedCamera(shared.images, shared.root, rows.path, key, rows.positions)
        if (found := shared.videos[key].of(self.listing.episode_index)) is None:
            raise InputError(f"{shared.root / 'meta/episodes'} names no video of {key} for it. {RESTORE}")
        video, place, warnings = found
        edit = shared.frame_edits.get(key)
        crop = Crop(edges=list(edit.crop.edges), whole=list(edit.crop.whole)) if edit and edit.crop else None
        return ListedVideoCamera(video, place, times, warnings, crop, is_turned=edit is not None)

    def _times(self, rows: EpisodeRows) -> np.ndarray:
        return row_times(rows.scalars("timestamp"), rows.scalars("frame_index"), len(rows), self.shared.fps)

    def _tasks(self, rows: EpisodeRows, warnings: list[str]) -> tuple[tuple[str, ...], np.ndarray | None]:
        """Returns the episode's tasks in order of appearance, and each row's index into them."""
        if self.shared.tasks is None:
            return (), None
        texts = self._task_of_each_row(rows, self.shared.tasks, warnings)
        if texts is None:
            if len(self.listing.tasks) > 1:
                warnings.append(
                    stopping(
                        "wrong_task",
                        "No column says which of the listed tasks a frame has, so all have the first. "
                        "Choose one with `tasks`.",
                    )
                )
            return self.listing.tasks[:1], None
        positions = {text: position for position, text in enumerate(dict.fromkeys(texts))}
        return tuple(positions), np.array([positions[text] for text in texts]) if len(positions) > 1 else None

    def _task_of_each_row(
        self, rows: EpisodeRows, known: Mapping[int, str], warnings: list[str]
    ) -> list[str] | None:
        """Returns each row's task text from the first usable task column, or None if there is none."""
        for name in self.shared.task_columns:
            numbers = rows.scalars(name)
            if numbers is None and name in rows.file.names:
                texts = rows.table[name].to_pylist()
                if all(isinstance(text, str) for text in texts):
                    return texts
            elif numbers is not None and known:
                listed = numbers.tolist()
                if not (unknown := {number for number in set(listed) if number not in known}):
                    return list(map(known.__getitem__, listed))
                if len(self.listing.tasks) != 1:
                    raise InputError(
                        f"{rows.path} has {name} {min(unknown)}, which is not in the {len(known)} tasks in "
                        f"{self.shared.root / 'meta'}. Add it there, or set `task`."
                    )
                warnings.append(f"{name} {min(unknown)} is not a known task, so the listed one is used.")
                return None
        return None


def row_times(stamps: np.ndarray | None, frame_index: np.ndarray | None, rows: int, fps: float) -> np.ndarray:
    """Returns each row's time in seconds, from `timestamp` if it rises and else from the frame number."""
    numbers = frame_index if frame_index is not None and advances(frame_index) else np.arange(rows)
    if stamps is None or rows < 2 or not advances(stamps) or np.array_equal(stamps, numbers):
        return numbers.astype(np.float64) / fps
    stamps = stamps.astype(np.float64)
    # Timestamps may be in s, ms, us or ns. Take the unit that best fits the frame rate.
    step = np.median(np.diff(stamps))
    return stamps * _SECONDS_PER_UNIT[np.abs(np.log(step * _SECONDS_PER_UNIT * fps)).argmin()]


def _has_exact_timestamps(rows: EpisodeRows, fps: float) -> bool:
    """Returns whether each timestamp is exactly its frame number divided by `fps`, as is usual."""
    stamps, numbers = rows.scalars("timestamp"), rows.scalars("frame_index")
    if stamps is None or numbers is None or stamps.dtype.kind != "f" or len(rows) > _MAX_EXACT_ROWS:
        return False
    counted = np.arange(len(rows))
    return bool(((numbers == counted) & (stamps == (counted / fps).astype(stamps.dtype))).all())


def computed_rate(times: np.ndarray) -> float | None:
    """Returns the rate of evenly spaced times that start at zero, or None if they came from a real clock."""
    if len(times) < 3 or times[0] != 0:
        return None
    rate = (len(times) - 1) / times[-1]
    on_grid = np.allclose(times, np.arange(len(times)) / rate, rtol=1e-6, atol=1e-5)
    return float(f"{rate:.5g}") if on_grid else None


def _order_warnings(rows: EpisodeRows) -> list[str]:
    """Returns warnings about the rows' order.

    Raises InputError if time runs backwards and rows are unnumbered.
    """
    stamps, numbers = rows.scalars("timestamp"), rows.scalars("frame_index")
    if numbers is None or not advances(numbers):
        numbers = rows.scalars("index")
    is_numbered = numbers is not None and advances(numbers)
    row = None if stamps is None else timeline.first_step_back(stamps)
    if row is not None and not is_numbered:
        raise InputError(
            f"The timestamps of {rows.path} do not rise at row {row + 1} of the episode, and no frame_index "
            "gives the order of its rows. Sort the rows, or add that column."
        )
    if row is not None:
        return [f"The timestamps do not rise at row {row + 1}, so the frame numbers order the rows."]
    if numbers is not None and is_numbered and (skips := timeline.gap_warnings(numbers, "frame numbers")):
        return skips
    if stamps is None and numbers is not None and not is_numbered and np.ptp(numbers):
        return [
            stopping(
                "uneven_rows",
                "Neither frame_index nor index rises, and there are no timestamps. Check the rows' order.",
            )
        ]
    # Repeating times are not used to pair frames, so their gaps are checked only here.
    return [] if stamps is None or advances(stamps) else timeline.gap_warnings(stamps)


def _clock_warnings(times: np.ndarray, fps: float) -> list[str]:
    """Returns warnings if measured times have gaps or do not fit `fps`."""
    warnings = timeline.gap_warnings(times)
    recorded = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else fps
    if not warnings and abs(recorded / fps - 1) * (len(times) - 1) > 1 and abs(recorded / fps - 1) > 0.02:
        return timeline.rate_warnings(recorded, fps)
    return warnings
