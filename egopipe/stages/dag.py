"""The table of stages, and the steps that a config makes of them.

Commands, Snakemake, `status` and `clean` all get their steps here. It imports neither NumPy nor torch.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.config.loading import LoadedConfig
from egopipe.config.runs import RunConfig
from egopipe.layout import CHECKPOINTS, EXTENSION, MANIFEST, METRICS, MODEL, NORM_STATS, REPORT
from egopipe.plan.artifacts import Artifact
from egopipe.plan.steps import FORCE_VARIABLE, Step
from egopipe.stages.compare.abtest import step as abtest
from egopipe.stages.compare.sweep import step as sweep
from egopipe.stages.convert import step as convert
from egopipe.stages.evaluate import step as evaluate
from egopipe.stages.normstats import step as normstats
from egopipe.stages.profile import step as profile
from egopipe.stages.rollout import step as rollout
from egopipe.stages.train import step as train
from egopipe.stages.train.catalog import RECORD, RUNNING

_LONGEST_CHAIN = 100


@dataclass(frozen=True)
class Stage:
    plan: Callable[["Dag", str], Step]
    heading: str | None  # the config has a step for each entry under it; None for a part of another stage
    rule: str  # in workflow/rules/
    outputs: tuple[str, ...]  # the main one first
    scraps: tuple[str, ...] = ()  # patterns of what else it writes into its folder in the history
    section: str | None = None  # an entry without this optional section has no such step


_TRAINING_SCRAPS = (
    METRICS,
    RECORD,
    RUNNING,
    *(
        f"{folder}/step-*/{file}"
        for folder in (CHECKPOINTS, EXTENSION)
        for file in ("index.json", "rank*.safetensors")
    ),
    "tensorboard/events.out.tfevents.*",
    "wandb/**/*",
)
STAGES = {
    "convert": Stage(convert.conversion, "datasets", "convert", (MANIFEST,)),
    "report": Stage(convert.dataset_report, "datasets", "dataset_report", (REPORT,)),
    "normstats": Stage(normstats.statistics, "datasets", "normstats", (NORM_STATS,)),
    "train": Stage(train.training, "runs", "train", (MODEL, METRICS, REPORT), _TRAINING_SCRAPS),
    "evaluate": Stage(evaluate.evaluation, "runs", "evaluate", (evaluate.EVAL_JSON, evaluate.EVAL_PAGE)),
    "rollout": Stage(rollout.of_run, "runs", "rollout", rollout.OUTPUTS, section="rollout"),
    "profile": Stage(
        profile.profiling, "runs", "profile", (profile.PROFILE_JSON, profile.PROFILE_PAGE, profile.TRACE)
    ),
    "trial": Stage(abtest.trial, None, "abtest_trial", (abtest.TRIAL,)),
    "measure": Stage(abtest.measurement, None, "abtest_measure", (abtest.MEASUREMENTS,)),
    "abtest": Stage(abtest.comparison, "abtests", "abtest", (abtest.RESULT, REPORT, abtest.SEEDS_TABLE)),
    "point": Stage(sweep.point, None, "sweep_point", (sweep.POINT,)),
    "sweep": Stage(sweep.comparison, "sweeps", "sweep", (sweep.RESULT, REPORT, sweep.RUNS_TABLE)),
}
TRIALS: dict[str, type[abtest.AbTest | sweep.Sweep]] = {"abtests": abtest.AbTest, "sweeps": sweep.Sweep}


class Dag:
    """The steps of one config, each planned once. Leaving a `with` block saves the files' hashes."""

    def __init__(self, loaded: LoadedConfig, threads: int | None = None, forced: Iterable[str] = ()) -> None:
        """`forced` holds the labels of the steps to compute again. A parent process may name more."""
        self.loaded, self.config, self.layout = loaded, loaded.config, loaded.layout
        self.threads = threads
        self.digests = FileDigests(self.layout.digests)
        self.abtests: dict[str, abtest.AbTest] = {}
        self.sweeps: dict[str, sweep.Sweep] = {}
        self._forced = {*forced, *os.environ.get(FORCE_VARIABLE, "").split(",")}
        self._steps: dict[str, Step] = {}
        self._planning: list[str] = []
        self._depths: dict[Step, int] = {}
        self._derived_runs: dict[str, tuple[RunConfig, int | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.digests.save()

    def step(self, stage: str, name: str) -> Step:
        label = f"{stage} {name}"
        if label not in self._steps:
            self._refuse_a_cycle(label)
            _limit_the_chain(label, len(self._planning))
            self._planning.append(label)
            try:
                step = STAGES[stage].plan(self, name)
            finally:
                self._planning.pop()
            self._depths[step] = 1 + max((self._depths[need] for need in step.needs), default=0)
            _limit_the_chain(label, self._depths[step])
            step.forced, step.when_forced = label in self._forced, partial(self._refuse_if_named, step)
            self._steps[label] = step
        return self._steps[label]

    def artifact(self, stage: str, folder: Path) -> Artifact:
        return Artifact(stage, folder, STAGES[stage].outputs, self.digests)

    def described(self) -> Iterator[tuple[str, str]]:
        """The stage and name of each step that the config asks for."""
        for heading in dict.fromkeys(stage.heading for stage in STAGES.values() if stage.heading):
            for name, entry in getattr(self.config, heading).items():
                for key, stage in STAGES.items():
                    if stage.heading == heading and (not stage.section or getattr(entry, stage.section)):
                        yield key, name

    def all_steps(self) -> list[Step]:
        """The steps that the config asks for, and those that they are made of."""
        for stage, name in self.described():
            self.step(stage, name)
        return list(self._steps.values())

    def producer(self, file: str) -> Step | None:
        """The step whose published model or statistics a setting names, which makes that an edge."""
        path = Path(file).expanduser()
        for candidate in (path.parent.resolve() / path.name, path.resolve()):
            if candidate in self._published:
                return self.step(*self._published[candidate])
            if candidate.name == MODEL and (training := self._trial_training_in(candidate.parent)):
                return training
        return None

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
        return {layout.run(name).resolve() / MODEL: ("train", name) for name in config.runs} | {
            layout.dataset(name).resolve() / NORM_STATS: ("normstats", name) for name in config.datasets
        }

    def _trial_training_in(self, folder: Path) -> Step | None:
        heading, name = ("", "", "", "", *folder.parts)[-4:-2]
        is_trial = heading in TRIALS and folder.parents[2] == self.layout.root.resolve() / heading
        if is_trial and name in getattr(self.config, heading):
            return TRIALS[heading].of(self, name).training_in(folder)
        return None

    def _refuse_a_cycle(self, label: str) -> None:
        """Only `init_from` can close a cycle, so it is told by its trainings."""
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
    """The paths under the results folder that any text of the config names, wherever it stands."""

    def __init__(self, loaded: LoadedConfig) -> None:
        root, self._paths = loaded.layout.root.resolve(), set()
        for text in set(_texts(loaded.values)):
            with suppress(OSError, ValueError, RuntimeError):  # most texts are no paths
                path = Path(text).expanduser()
                if path.exists():
                    places = (path.resolve(), path.parent.resolve() / path.name)
                    self._paths |= {place for place in places if root in place.parents}
        self._holders = {holder for path in self._paths for holder in (path, *path.parents)}

    def points_into(self, folder: Path) -> bool:
        return folder.resolve() in self._holders

    def covers(self, path: Path) -> bool:
        """Whether the path is named, holds something that is, or lies in a folder that is."""
        return self.points_into(path) or not self._paths.isdisjoint(path.resolve().parents)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in (
        [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _texts(item)


def _limit_the_chain(label: str, length: int) -> None:
    if length > _LONGEST_CHAIN:
        raise InputError(
            f"{label} is in a chain of steps that is longer than the limit of {_LONGEST_CHAIN}. Copy one of "
            "the models in init_from to another name, and start from the copy."
        )
