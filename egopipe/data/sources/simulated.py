"""`sim:SUITE`: the demonstrations of a simulator's experts, as a source."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Footage, Rendered, Source, Table
from egopipe.data.sources.listing import FileTree
from egopipe.sim.demonstrations import Demonstrations, PeopleRecordings
from egopipe.sim.simulator import Start
from egopipe.sim.suite import Task, View

_ACTION = "action"


def open_simulated(source: str, settings: ReadSettings, sources: Path, threads: int | None) -> Source:
    """Generate the demonstrations that `sources` lacks, and return them all."""
    demonstrations = Demonstrations(source, sources, threads)
    env = demonstrations.env
    keys = {key.rpartition("/")[2]: key for key in env.images}  # by the camera's short name
    main = [name for name, key in keys.items() if env.main_camera in (None, key)]
    wanted = (
        settings.cameras if settings.cameras is not None else list(demonstrations.settings.cameras) or main
    )
    state = _chosen(env.vectors if settings.state is None else settings.state, env.vectors, "vector", source)
    action = _chosen([_ACTION] if settings.action is None else settings.action, [_ACTION], "action", source)
    cameras = {name: keys[name] for name in _chosen(wanted, list(keys), "camera", source)}
    if not (fps := env.fps or settings.fps):
        raise InputError(f"The simulator of {source} states no rate. Set the dataset's `fps`.")

    starts = demonstrations.generate()
    episodes = [
        _SimulatedEpisode(
            f"{task.name}/{number}", demonstrations, task, start, state, bool(action), cameras, fps
        )
        for task in demonstrations.suite.tasks
        for number, start in enumerate(starts[task.name])
    ]
    left_out = [f"camera {name}" for name in keys if name not in cameras]
    return Source("simulated demonstrations", episodes, state, action, left_out, generated=True)


def files_of_people(source: str, sources: Path, threads: int | None) -> FileTree:
    """Generate the recordings of the stand-in for people that `sources` lacks, and list them all."""
    people = PeopleRecordings(source, sources, threads)
    files = [people.file(start) for starts in people.generate().values() for start in starts]
    files += [file.with_suffix(".mp4") for file in files]
    return FileTree(people.folder, people.folder, [f.relative_to(people.folder).as_posix() for f in files])


def _chosen(names: Sequence[str], valid: Sequence[str], kind: str, source: str) -> tuple[str, ...]:
    for name in names:
        if name not in valid:
            raise InputError(f"{source} has no {kind} {name!r}. {suggest(name, valid)}")
    return tuple(names)


@dataclass(frozen=True)
class _SimulatedEpisode:
    id: str
    demonstrations: Demonstrations
    task: Task
    start: Start
    state_keys: Sequence[str]
    has_action: bool
    camera_keys: Mapping[str, str]
    fps: float

    @property
    def file(self) -> Path:
        return self.demonstrations.file(self.start)

    def table(self) -> Table:
        demonstration = self.demonstrations.read(self.start)
        state = [demonstration.vectors[key] for key in self.state_keys]
        instruction = self.task.instruction or demonstration.instruction
        return Table(
            length=len(demonstration.actions),
            fps=self.fps,
            state=np.hstack(state) if state else None,
            action=demonstration.actions if self.has_action else None,
            tasks=(instruction,) if instruction else (),
            state_names=self._names(self.state_keys),
            action_names=self._names([_ACTION]) if self.has_action else None,
            outcome="succeeded",
        )

    def _names(self, keys: Sequence[str]) -> tuple[str, ...] | None:
        known = self.demonstrations.env.dimension_names
        return (
            tuple(name for key in keys for name in known[key]) if keys and known.keys() >= {*keys} else None
        )

    def cameras(self) -> dict[str, "_SimulatedCamera"]:
        return {
            name: _SimulatedCamera(self.demonstrations, self.start, key)
            for name, key in self.camera_keys.items()
        }


@dataclass(frozen=True)
class _SimulatedCamera:
    demonstrations: Demonstrations
    start: Start
    key: str

    def probe(self, digests: FileDigests) -> Footage:
        actions = self.demonstrations.read(self.start).actions
        digest = fingerprint([self.demonstrations.digest, *self.start, self.key, actions.tolist()])
        return Footage(*self.demonstrations.env.image_size(self.key), "rendered", True, digest)

    def files(self) -> list[Path]:
        return []

    def frames(self) -> Iterator[Rendered]:
        return self.frames_at(range(len(self.demonstrations.read(self.start).actions)))

    def frames_at(self, rows: Sequence[int]) -> Iterator[Rendered]:
        """Yield lazy frames. Reading the first renders them all, in one replay."""
        replays: dict[View, np.ndarray] = {}
        lock = threading.Lock()

        def render(number: int, box: tuple[int, int, int, int], height: int, width: int) -> np.ndarray:
            view = View(*box, height, width)
            with lock:
                if view not in replays:
                    replays[view] = self.demonstrations.frames(self.start, self.key, view, rows)
            return replays[view][number]

        size = self.demonstrations.env.image_size(self.key)
        for number in range(len(rows)):
            yield Rendered(*size, partial(render, number))
