"""The DAG: the steps that a config makes of a table of stages.

Commands, Snakemake, `status` and `clean` all get their steps here. This module imports no stage.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self, TypeVar

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.config.loading import LoadedConfig
from egopipe.config.runs import RunConfig
from egopipe.layout import MODEL, NORM_STATS
from egopipe.plan.artifacts import Artifact
from egopipe.plan.stage import Stage
from egopipe.plan.steps import FORCE_VARIABLE, Step, nothing

T = TypeVar("T")
_LONGEST_CHAIN = 100


class Dag:
    """The steps of one config, each planned once. Leaving a `with` block saves the files' hashes."""

    def __init__(
        self,
        loaded: LoadedConfig,
        stages: Mapping[str, Stage],
        threads: int | None = None,
        forced: Iterable[str] = (),
    ) -> None:
        """`forced` holds the labels of the steps to compute again. A parent process may name more."""
        self.loaded, self.config, self.layout = loaded, loaded.config, loaded.layout
        self.stages, self.threads = stages, threads
        self.digests = FileDigests(self.layout.digests)
        self.when_a_page_is_published: Callable[[], None] = nothing
        self.only_looks = False  # if so, planning writes nothing, and an input that is missing stays pending
        self._forced = {*forced, *os.environ.get(FORCE_VARIABLE, "").split(",")}
        self._steps: dict[str, Step] = {}
        self._cache: dict[tuple[Callable[..., Any], str], Any] = {}
        self._planning: list[str] = []
        self._depths: dict[Step, int] = {}
        self._derived_runs: dict[str, tuple[RunConfig, int | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.digests.save()

    def step(self, stage: str, name: str) -> Step:
        """Return a stage's step for one dataset, run or other entry. The first call plans it."""
        label = f"{stage} {name}"
        if label not in self._steps:
            self._refuse_a_cycle(label)
            _limit_the_chain(label, len(self._planning))
            self._planning.append(label)
            try:
                step = resolve_name(self.stages[stage].plan)(self, name)
            finally:
                self._planning.pop()
            self._depths[step] = 1 + max((self._depths[need] for need in step.needs), default=0)
            _limit_the_chain(label, self._depths[step])
            step.forced, step.when_forced = label in self._forced, partial(self._refuse_if_named, step)
            if self.stages[stage].page:
                step.when_published = self.when_a_page_is_published
            self._steps[label] = step
        return self._steps[label]

    @property
    def planned(self) -> Mapping[str, Step]:
        """The steps that were asked for so far, by label."""
        return self._steps

    def cached(self, make: Callable[["Dag", str], T], name: str) -> T:
        """Return `make(dag, name)`, computed once, for what several steps of one entry share."""
        if (make, name) not in self._cache:
            self._cache[make, name] = make(self, name)
        return self._cache[make, name]

    def trials(self, heading: str, name: str) -> Any:
        """Return the `Trials` of the entry `name` under `heading`, or None if there are none."""
        for stage in self.stages.values():
            if stage.trials and stage.heading == heading and name in getattr(self.config, heading):
                return self.cached(resolve_name(stage.trials), name)
        return None

    def artifact(self, stage: str, folder: Path) -> Artifact:
        return Artifact(stage, folder, self.stages[stage].outputs, self.digests)

    def described(self) -> Iterator[tuple[str, str]]:
        """Yield the stage and the name of each step that the config asks for."""
        for heading in dict.fromkeys(stage.heading for stage in self.stages.values() if stage.heading):
            for name, entry in getattr(self.config, heading).items():
                for key, stage in self.stages.items():
                    if stage.heading == heading and stage.applies_to(entry):
                        yield key, name

    def all_steps(self) -> list[Step]:
        """Return the steps that the config asks for, and the steps that those need."""
        for stage, name in self.described():
            self.step(stage, name)
        return list(self._steps.values())

    def producer(self, file: str) -> Step | None:
        """Return the step that publishes this model or statistics file, or None for any other file."""
        path = Path(file).expanduser()
        for candidate in (path.parent.resolve() / path.name, path.resolve()):
            if candidate in self._published:
                return self.step(*self._published[candidate])
            if candidate.name == MODEL and (training := self._trial_training_in(candidate.parent)):
                return training
        return None

    def input_path(self, file: str) -> Path:
        """Return where a build reads a file that its run names: in the history, if a step publishes it."""
        producer = self.producer(file)
        return producer.output(producer.artifact.outputs[0]) if producer else Path(file).expanduser()

    @cached_property
    def named(self) -> "NamedPaths":
        return NamedPaths(self.loaded)

    @cached_property
    def run_folders(self) -> set[Path]:
        return {self.layout.run(name).resolve() for name in self.config.runs}

    def run(self, name: str) -> RunConfig:
        return self._derived_runs[name][0] if name in self._derived_runs else self.config.run(name)

    def threads_of(self, run: str) -> int | None:
        return self._derived_runs[run][1] if run in self._derived_runs else self.threads

    def add_run(self, name: str, settings: RunConfig, threads: int | None) -> None:
        """Add a run that a stage derives from the config. Its name is its folder under the results."""
        self._derived_runs[name] = settings, threads

    @cached_property
    def _published(self) -> dict[Path, tuple[str, str]]:
        layout, config = self.layout, self.config
        return {layout.run(name).resolve() / MODEL: ("train", name) for name in config.run_names()} | {
            layout.dataset(name).resolve() / NORM_STATS: ("normstats", name) for name in config.datasets
        }

    def _trial_training_in(self, folder: Path) -> Step | None:
        """Return the training of the trial in RESULTS/HEADING/NAME/VARIANT/seed-N, if the folder is one."""
        if len(folder.parents) < 4:
            return None
        heading, name = folder.parts[-4:-2]
        if folder.parents[2] != self.layout.root.resolve() / heading:
            return None
        trials = self.trials(heading, name)
        return trials.training_in(folder) if trials else None

    def _refuse_a_cycle(self, label: str) -> None:
        """Raise if `init_from` forms a cycle, and name the runs in it."""
        if label in self._planning:
            cycle = (each.partition(" ") for each in self._planning[self._planning.index(label) :])
            first, *others = (name for stage, _, name in cycle if stage == "train")
            through = f", through {', '.join(others)}" if others else ""
            key = f"The init_from of {first}" if first in self._derived_runs else f"runs.{first}.init_from"
            raise InputError(
                f"{key} leads back to the run's own model{through}, so training would never be current. "
                f"Copy {self.layout.run(first) / MODEL} to another name and start from the copy, or give "
                "the continued run a name of its own."
            )

    def _refuse_if_named(self, step: Step) -> None:
        if self.named.points_into(kept := step.artifact.history(step.recipe)):
            raise InputError(
                f"The config names a file in {kept}, and forcing {step.label} would put another in its "
                "place. Copy that file out of the history, and name the copy."
            )


class NamedPaths:
    """The paths under the results folder that any string in the config names."""

    def __init__(self, loaded: LoadedConfig) -> None:
        root, self._paths = loaded.layout.root.resolve(), set()
        for text in set(_strings(loaded.values)):
            with suppress(OSError, ValueError, RuntimeError):  # most strings are not paths
                path = Path(text).expanduser()
                if path.exists():
                    places = (path.resolve(), path.parent.resolve() / path.name)
                    self._paths |= {place for place in places if root in place.parents}
        self._holders = {holder for path in self._paths for holder in (path, *path.parents)}

    def points_into(self, folder: Path) -> bool:
        """Return whether the config names this folder or something inside it."""
        return folder.resolve() in self._holders

    def covers(self, path: Path) -> bool:
        """Return whether the config names this path, something inside it, or a folder above it."""
        return self.points_into(path) or not self._paths.isdisjoint(path.resolve().parents)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _limit_the_chain(label: str, length: int) -> None:
    if length > _LONGEST_CHAIN:
        raise InputError(
            f"{label} is in a chain of steps that is longer than the limit of {_LONGEST_CHAIN}. Copy one of "
            "the models in init_from to another name, and start from the copy."
        )
