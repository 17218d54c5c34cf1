"""Reads plain videos, and the state, action and task in the tables beside them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Camera, Source, Table
from egopipe.data.sources.formats import people
from egopipe.data.sources.formats.choosing import (
    check_same_length,
    choose,
    dimension_names,
    join_columns,
    refuse_color_order,
    with_frame_tasks,
)
from egopipe.data.sources.formats.video import VIDEO_SUFFIXES, class_of, files, find_tables, sidecar
from egopipe.data.sources.formats.video.camera import VideoCamera
from egopipe.data.sources.formats.video.pairing import Pairing, pair_alone, pair_with_rows
from egopipe.data.sources.formats.vocabulary import mark_columns
from egopipe.data.sources.io.video_file import VideoFile, opened
from egopipe.data.sources.listing import FileTree, stem

_CAMERA = "video"


@dataclass(frozen=True)
class _ColumnChoice:
    state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    poses: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # if they are a head's and hands'


def read(tree: FileTree, settings: ReadSettings) -> Source:
    path = tree.path
    refuse_color_order(settings, "plain video", path)
    cameras = choose(settings.cameras, [_CAMERA], "camera", path)
    videos, tables = tree.by_id(VIDEO_SUFFIXES), find_tables(tree, settings)
    own_tables = {episode: tables.get(stem(video), []) for episode, video in videos.items()}
    paired = [table for found in own_tables.values() for table in found]
    declared = set(files(tree, settings))
    columns = _choose_columns([tree.file(table) for table in paired if table in declared], settings, path)
    episodes = [
        _Clip(
            name, tree.file(video), list(map(tree.file, own_tables[name])), columns, settings, bool(cameras)
        )
        for name, video in videos.items()
    ]

    source = Source("plain video", episodes, columns.state, columns.action)
    source.left_out = [
        *(f"{name} (column)" for name in columns.unused),
        *_other_streams(tree.file(next(video for video in videos.values() if video in declared))),
    ]
    if not paired:
        source.notes.append(
            "No tables are read beside the videos, so they have no state or action to train on."
        )
    stray = sorted({table for found in tables.values() for table in found} - set(paired))
    if stray and path == tree.folder:
        source.warnings.append(
            f"{len(stray)} tables have no video of their name and are not used, such as {stray[0]}."
        )
    return source


def _choose_columns(tables: Sequence[Path], settings: ReadSettings, path: Path) -> _ColumnChoice:
    """Chooses the columns from the first readable table, so that all episodes have the same order."""
    if not tables and (settings.state or settings.action):
        raise InputError(
            f"state or action is set, but no video in {path} has a CSV, parquet or NPZ table of the same "
            "name. Add the tables, or remove the setting."
        )
    for file in tables:
        try:
            names = sidecar.open_sidecar(file).names
        except InputError:
            continue  # its episode will report it
        columns = _columns_of(names, settings, file)
        if not (columns.state or columns.action) and settings.state is None and settings.action is None:
            raise InputError(
                f"{file} has no columns named like state or action, only {', '.join(names[:12])}. Choose "
                "them with `state` and `action`, or set `state: []` and `action: []` to ignore the tables."
            )
        return columns
    return _ColumnChoice()


def _columns_of(names: Sequence[str], settings: ReadSettings, file: Path) -> _ColumnChoice:
    state = sidecar.choose_columns(settings.state, "state", names, file)
    action = sidecar.choose_columns(settings.action, "action", names, file)
    poses = {} if state or action or () in (settings.state, settings.action) else people.pose_columns(names)
    if poses:
        state = tuple(column for own in poses.values() for column in own)
        action = state[len(people.POSE) :]
    used = {
        *state,
        *action,
        *sidecar.time_columns(names),
        sidecar.task_column(names),
        *mark_columns(names).values(),
    }
    return _ColumnChoice(state, action, tuple(name for name in names if name not in used), poses)


def _other_streams(video: Path) -> list[str]:
    with suppress(InputError), opened(video) as (container, main):
        kinds = {
            "other video" if s.type == "video" else s.type for s in container.streams if s.index != main.index
        }
        return [f"{kind} streams" for kind in sorted(kinds)]
    return []


class _Clip:
    """One video and its table, as an episode."""

    def __init__(
        self,
        name: str,
        video: Path,
        tables: Sequence[Path],
        columns: _ColumnChoice,
        settings: ReadSettings,
        has_camera: bool,
    ) -> None:
        self.id = name
        self._tables = tables
        self.file = self._tables[0] if self._tables else video
        self._video = VideoFile(video)
        self._columns, self._settings, self._has_camera = columns, settings, has_camera
        self._camera = VideoCamera(self._video, lambda: self._read()[1])

    def table(self) -> Table:
        return self._read()[0]

    def cameras(self) -> Mapping[str, Camera]:
        return {_CAMERA: self._camera} if self._has_camera else {}

    def _read(self) -> tuple[Table, Pairing]:
        """Returns the episode's table, and the video frame for each of its rows."""
        if len(self._tables) > 1:
            raise InputError(
                f"{self._video.path} has both {self._tables[0].name} and {self._tables[1].name}. Keep one."
            )
        if self._tables:
            table, pairing = self._read_table(sidecar.open_sidecar(self.file))
        elif self._columns.state or self._columns.action:
            raise InputError(
                f"{self._video.path} has no table of the same name, and other videos have. Add it, leave the "
                "episode out, or set `state: []` and `action: []` to ignore the tables."
            )
        else:
            pairing = pair_alone(self._video, self._settings.fps)
            table = Table(len(pairing.frames), pairing.fps, None, None)
        return replace(table, label=class_of(self.id), warnings=table.warnings + pairing.warnings), pairing

    def _read_table(self, source: sidecar.Sidecar) -> tuple[Table, Pairing]:
        own = _columns_of(source.names, self._settings, self.file)
        differing = {*own.state, *own.action} ^ {*self._columns.state, *self._columns.action}
        if differing:
            raise InputError(
                f"{self.file} and the first table differ in the columns {', '.join(sorted(differing)[:12])}. "
                "Give all tables the same, or choose with `state` and `action`."
            )
        limits.check_dimensions(len(own.state), "state", self.file)
        limits.check_dimensions(len(own.action), "action", self.file)
        source.use(
            [*own.state, *own.action, *list(sidecar.time_columns(source.names))[:1]],
            own.state if own.poses else (),
        )
        state = {name: source.numbers(name) for name in self._columns.state}
        action = {name: source.numbers(name) for name in self._columns.action}
        joined = {"state": join_columns(state, self.file), "action": join_columns(action, self.file)}
        lengths = {what: len(values) for what, values in joined.items() if values is not None}
        check_same_length(lengths, self.file)
        length = max(lengths.values(), default=0)
        if not length:
            raise InputError(f"{self.file} has no rows of state or action. Save it again, or remove it.")

        pairing = pair_with_rows(self._video, self._settings.fps, source, length, self.file)
        table = Table(length, pairing.fps, joined["state"], joined["action"], warnings=tuple(source.warnings))
        table = replace(table, state_names=dimension_names(state), action_names=dimension_names(action))
        if self._columns.poses:
            table = _as_a_persons(table, self._columns.poses)
        if name := sidecar.task_column(source.names):
            texts = source.texts(name)
            texts = texts * length if len(texts) == 1 else texts
            check_same_length({**lengths, name: len(texts)}, self.file)
            table = with_frame_tasks(table, _filled_down(texts))
        return _with_marks(table, source), pairing


def _as_a_persons(table: Table, columns: Mapping[str, Sequence[str]]) -> Table:
    """Gives a table of a head's and hands' poses the names and the checks of other people's recordings."""
    assert table.state is not None
    ends = np.cumsum([len(own) for own in columns.values()])
    if table.state.shape[1] != ends[-1]:  # the cells hold lists
        return table
    poses = dict(zip(columns, map(people.tracked_poses, np.hsplit(table.state, ends[:-1])), strict=True))
    parts = (*people.POSE, "gripper")
    names = tuple(f"{owner}.{part}" for owner, rows in poses.items() for part in parts[: rows.shape[1]])
    state, head = np.hstack(list(poses.values())), len(people.POSE)
    table = replace(table, state=state, action=state[:, head:].copy())
    warnings = (*table.warnings, *people.pose_warnings(poses))
    return replace(table, state_names=names, action_names=names[head:], warnings=warnings)


def _with_marks(table: Table, source: sidecar.Sidecar) -> Table:
    """Returns the table with the sidecar's marks. A success that is stated only once is the episode's."""
    marks = {mark: sidecar.mark_values(source, name) for mark, name in mark_columns(source.names).items()}
    stated = [value for value in marks.get("success", ()) if not np.isnan(value)]
    if len(stated) == 1 and stated[0] in (0, 1):
        del marks["success"]
        table = replace(table, outcome="succeeded" if stated[0] else "failed")
    return replace(table, marks=marks)


def _filled_down(texts: list[str]) -> list[str]:
    """Fills empty cells from above, since people write a task once, in the row where it starts."""
    above = ""
    return [above := text or above for text in texts]
