"""The settings that apply to every format alike: `episodes`, slices, `trim_idle` and `task`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.base.files import natural_key
from egopipe.base.hashes import FileDigests
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Camera, Episode, Footage, Frame, Table
from egopipe.data.sources.slices import Cut

_MOVED = 0.01  # of a dimension's range in the episode


def select(episodes: Sequence[Episode], settings: ReadSettings, source: str) -> list[Episode]:
    """Returns the chosen episodes in the natural order of their ids."""
    ids = Counter(episode.id for episode in episodes)
    if not ids:
        raise InputError(f"{source} holds no episodes. Check the path.")
    repeated, uses = ids.most_common(1)[0]
    if uses > 1:
        raise InputError(f"{source} has {uses} episodes with the id {repeated!r}. Rename or remove one.")

    include, exclude = settings.episodes.include, settings.episodes.exclude
    for key, listed in (("include", include or ()), ("exclude", exclude)):
        for name in listed:
            if name not in ids:
                raise InputError(f"episodes.{key}: {source} has no episode {name!r}. {suggest(name, ids)}")
    wanted = set(ids if include is None else include) - set(exclude)
    if not wanted:
        raise InputError(f"episodes.include and episodes.exclude leave no episode of {source}. Change them.")

    return sorted((each for each in episodes if each.id in wanted), key=lambda each: natural_key(each.id))


def edited(episodes: Sequence[Episode], settings: ReadSettings, cuts: Sequence[Cut]) -> Sequence[Episode]:
    """Returns the episodes sliced, trimmed and relabelled as the settings ask."""
    if cuts or settings.trim_idle or settings.task is not None:
        return [_EditedEpisode(episode, settings, cuts) for episode in episodes]
    return episodes


def idle_frames(table: Table) -> int:
    """Counts the frames before the action first moves, or the state if there is none. One always stays."""
    values = table.state if table.action is None else table.action
    if values is None or table.length < 3 or not np.isfinite(values).all():
        return 0
    spans = np.ptp(values, axis=0)
    moving = [d for d, span in enumerate(spans) if span and not _only_jitters(values[:, d], spans.max())]
    if not moving:
        return 0
    distance = (np.abs(values - values[0])[:, moving] / spans[moving]).max(axis=1)
    start = int(np.argmax(distance > _MOVED))
    while 0 < distance[start - 1] < distance[start]:  # a gentle start belongs to the motion
        start -= 1
    return start if start > 1 else 0


def _only_jitters(values: np.ndarray, widest_span: float) -> bool:
    """Tells a parked joint's sensor noise, which covers its small range within a few steps."""
    steps = np.abs(np.diff(values))
    return bool(np.ptp(values) < min(0.02 * widest_span, 10 * np.median(steps[steps > 0])))


@dataclass(frozen=True)
class _EditedEpisode:
    whole: Episode
    settings: ReadSettings
    cuts: Sequence[Cut]

    @property
    def id(self) -> str:
        return self.whole.id

    @property
    def file(self) -> Path:
        return self.whole.file

    def table(self) -> Table:
        table = self.whole.table()
        for cut in self.cuts:
            table = cut.apply(table, self)
        if self.settings.task is not None:
            table = replace(table, tasks=(self.settings.task,), task_index=None)
        if self.settings.trim_idle and (start := idle_frames(table)):
            state, action, task_index = (
                None if rows is None else rows[start:]
                for rows in (table.state, table.action, table.task_index)
            )
            table = replace(
                table,
                length=table.length - start,
                trimmed=start,
                state=state,
                action=action,
                task_index=task_index,
            )
        return table

    def cameras(self) -> Mapping[str, Camera]:
        cameras = self.whole.cameras()
        if self.settings.trim_idle and (start := self.table().trimmed):
            return {name: _TrimmedCamera(camera, start) for name, camera in cameras.items()}
        return cameras


@dataclass(frozen=True)
class _TrimmedCamera:
    whole: Camera
    start: int

    def probe(self, digests: FileDigests) -> Footage:
        footage = self.whole.probe(digests)
        return replace(footage, digest=f"{footage.digest}[{self.start}:]")

    def frames(self) -> Iterator[Frame]:
        return islice(self.whole.frames(), self.start, None)

    def files(self) -> Iterable[Path]:
        return self.whole.files()
