"""Generating a suite's demonstrations with its experts.

Each attempt leaves a file of its own, so an interrupted generation resumes where it stopped.
"""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import quote

import numpy as np

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import exclusive, replacing
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.base.machine import usable_cores
from egopipe.base.text import some
from egopipe.base.threads import READING_NPY, in_parallel
from egopipe.sim import registry
from egopipe.sim.simulator import Demonstration, Start
from egopipe.sim.suite import View
from egopipe.sim.workers import WorkerPool

FIRST_SEED = 3_000_000_000  # beyond every seed that `rollout` accepts
_ATTEMPTS_EACH, _LEAST_ATTEMPTS = 5, 20  # for each wanted demonstration, and for a task
_VECTOR = "observation/"


class _Attempts(ABC):
    """The successful attempts that a `sim:` source names, kept in a folder under `sources`.

    At most `threads` simulators run at once. None is one for each core.
    """

    _FIRST_SEED = FIRST_SEED

    def __init__(self, source: str, sources: Path, threads: int | None = None) -> None:
        self.settings = settings = registry.read_source(source)
        self.suite = registry.suite_of(settings)
        if lacking := [task.name for task in self.suite.tasks if task.expert is None]:
            raise InputError(
                f"{source} cannot be generated, since there is no expert for {some(lacking)}. Choose other "
                "tasks, or name recordings as the source."
            )
        self._threads = min(threads or usable_cores(), usable_cores())
        self._pool = WorkerPool(settings, self._threads)
        self.env = self._pool.env
        made_by = [settings.env, self.suite.version, settings.options, self.env.packages]
        self.digest = fingerprint([*made_by, *registry.suite_code(settings, FileDigests()).values()])
        self.folder = sources / "sim" / f"{settings.env}-{self.digest[:12]}"

    def generate(self) -> dict[str, list[Start]]:
        """Return each task's first successful attempts, in the order of their seeds. Missing ones are run."""
        wanted, names = self.settings.episodes, [task.name for task in self.suite.tasks]
        most = max(_LEAST_ATTEMPTS, _ATTEMPTS_EACH * wanted)
        seeds = {name: iter(range(self._FIRST_SEED, self._FIRST_SEED + most)) for name in names}
        found: dict[str, list[Start]] = {name: [] for name in names}

        def next_round() -> Iterator[Start]:
            for name, successes in found.items():
                starts = [Start(name, seed) for seed in islice(seeds[name], wanted - len(successes))]
                if len(starts) + len(successes) < wanted:
                    raise InputError(
                        f"The expert of {name} succeeds too seldom to give {wanted} demonstrations in {most} "
                        "attempts. Check the environment's options, or leave the task out with `tasks`."
                    )
                yield from starts

        self.folder.mkdir(parents=True, exist_ok=True)
        with (
            exclusive(self.folder / ".lock", lambda: console.notice(f"Waiting for {self.folder}.")),
            console.progress("Demonstrating", wanted * len(names), "episodes") as advance,
        ):

            def attempt(start: Start) -> bool:
                if succeeded := self._attempt(start):
                    advance()
                return succeeded

            while starts := list(next_round()):
                for start, succeeded in zip(starts, in_parallel(attempt, starts, self._threads), strict=True):
                    if succeeded:
                        found[start.task].append(start)
        return found

    @abstractmethod
    def _attempt(self, start: Start) -> bool:
        """Return whether the expert succeeds from this start. An attempt that is on disk is not run again."""


class PeopleRecordings(_Attempts):
    """The episodes of a suite's stand-in for people, as the files of a headset."""

    _FIRST_SEED = FIRST_SEED + 500_000_000  # people meet other placements than the robot does

    def __init__(self, source: str, sources: Path, threads: int | None = None) -> None:
        if not registry.suite_of(registry.read_source(source)).stand_in:
            raise InputError(f"The simulator of {source} has no stand-in for people. Use sim:metaworld.")
        super().__init__(source, sources, threads)

    def file(self, start: Start) -> Path:
        return self.folder / quote(start.task, safe="") / f"{start.seed}.hdf5"

    def _attempt(self, start: Start) -> bool:
        file = self.file(start)
        failure = file.with_suffix(".failed")
        if file.exists() and file.with_suffix(".mp4").exists():
            return True
        if not failure.exists() and self._pool.call("record_person", start, file):
            return True
        failure.parent.mkdir(exist_ok=True)
        failure.touch()
        return False


class Demonstrations(_Attempts):
    """The robot's demonstrations, each as one small file of states and actions.

    No frame is kept: replaying the actions renders those that are asked for, at the size that is asked for.
    """

    def file(self, start: Start) -> Path:
        return self.folder / fingerprint(start.task)[:12] / f"{start.seed}.npz"  # a name may be any text

    def _attempt(self, start: Start) -> bool:
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # missing or damaged
            return self._load(start) is not None
        made: Demonstration | None = self._pool.call("demonstrate", start, self.env.vectors)
        arrays: dict = {}  # a failure leaves an empty file, so that it is not tried again
        if made:
            arrays = {_VECTOR + key: rows for key, rows in made.vectors.items()}
            arrays |= {"actions": made.actions, "instruction": made.instruction or ""}
        with replacing(self.file(start)) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)
        return made is not None

    def _load(self, start: Start) -> Demonstration | None:
        with READING_NPY, np.load(self.file(start), allow_pickle=False) as arrays:
            if not arrays.files:
                return None
            vectors = {key: arrays[_VECTOR + key] for key in self.env.vectors}
            return Demonstration(vectors, arrays["actions"], str(arrays["instruction"]) or None)

    def read(self, start: Start) -> Demonstration:
        """Return a demonstration that `generate` listed."""
        demonstration = self._load(start)
        assert demonstration
        return demonstration

    def frames(self, start: Start, key: str, view: View, rows: Sequence[int]) -> np.ndarray:
        """Render a view of some rows of a demonstration, as uint8 (rows, H, W, 3)."""
        return self._pool.call("replay", start, self.read(start), key, view, rows)
