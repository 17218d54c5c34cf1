"""Trials: variants of a run, each trained with several seeds. A/B tests and sweeps are both made of them."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from egopipe.base import console
from egopipe.base.errors import Diverged, EgopipeError, InputError, NotFinite, suggest
from egopipe.base.files import write_json
from egopipe.base.gpus import CLAIM_VARIABLE, visible_gpus
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import usable_cores
from egopipe.base.processes import run_egopipe
from egopipe.base.text import some
from egopipe.config.runs import RunConfig
from egopipe.config.schema import Config
from egopipe.layout import METRICS, MODEL
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import FORCE_VARIABLE, Build, Step, ensure, ensure_needs
from egopipe.stages.evaluate.step import require_held_out_episodes
from egopipe.stages.rollout.step import check_before_training
from egopipe.stages.train.step import THE_MODEL
from egopipe.training.metrics import read_metrics

TRIAL_FORMAT_VERSION = 1
_VERSION = 1
_BLOCKS = 10_000  # of rollout episodes. Seeds that lie this far apart share a block.

Curves = Mapping[str, Mapping[int, float]]  # the columns of metrics.csv, each by training step


class Trials(ABC):
    """The trials of one config entry. Each is a run in the DAG, in the folder HEADING/NAME/VARIANT/seed-N."""

    HEADING: ClassVar[str]  # in the config, and under the results
    COMMAND: ClassVar[str]  # also the stage that compares the trials
    VARIANT: ClassVar[str]  # the word for a variant, and the hidden option that chooses one
    TRIAL: ClassVar[str]  # the stage of one trial

    def __init__(
        self,
        dag: Dag,
        name: str,
        runs: Mapping[str, RunConfig],
        seeds: int | Sequence[int],
        seed_of_first_block: int,
    ) -> None:
        """Add a run to the DAG for each variant in `runs` and each seed.

        `seeds` is a list, or a count that starts at the run's own seed. Each seed has a block of rollout
        episodes, which all variants play. The blocks are numbered from `seed_of_first_block`.
        """
        if isinstance(seeds, int):
            first = next(iter(runs.values())).train.seed
            seeds = range(first, first + seeds)
        self.dag, self.name, self.runs, self.seeds = dag, name, runs, seeds
        self.trials = [(variant, seed) for seed in seeds for variant in runs]
        self.folder = dag.layout.root / self.HEADING / name
        self._checked_variants: set[str] = set()
        threads = self.trial_threads(dag.threads)
        for variant, seed in self.trials:
            block = (seed - seed_of_first_block) % _BLOCKS
            dag.add_run(self.run_name(variant, seed), _seeded(runs[variant], seed, block), threads)

    @classmethod
    def entry(cls, config: Config, name: str) -> Any:
        """Return the config's entry of that name. Raise if it, or the run that it names, does not exist."""
        entries = getattr(config, cls.HEADING)
        if name not in entries:
            raise InputError(
                f"The config has no {cls.COMMAND} {name!r} under `{cls.HEADING}`. {suggest(name, entries)}"
            )
        if (run := entries[name].run) not in config.runs:
            raise InputError(
                f"{cls.HEADING}.{name}.run: there is no run {run!r}. {suggest(run, config.runs)}"
            )
        return entries[name]

    @abstractmethod
    def evaluating_stages(self, variant: str) -> list[str]:
        """Return the stages that a trial runs on its trained model."""

    @abstractmethod
    def outcome(self, training: Step, curves: Curves, evaluations: Sequence[Step]) -> dict[str, Any]:
        """Build `evaluations`, and return what the trial's file adds. There are none after a divergence."""

    def version_key(self, stage: str) -> str:
        """Return the key of a stage's version in a trial's recipe. It is hashed, so it must not change."""
        return f"{stage} version"

    def needs(self, variant: str) -> Sequence[Step]:
        """Return the steps that a variant's trials need."""
        return self.training(variant).needs

    def check(self, variant: str) -> None:
        """Build what a variant trains from, and raise if it could not be evaluated once it is trained."""
        if variant in self._checked_variants:
            return
        if "rollout" not in self.evaluating_stages(variant):
            require_held_out_episodes(self.dag, self.runs[variant])
        elif not all(self.trial(variant, seed).finished() for seed in self.seeds):
            check_before_training(self.dag, self.run_name(variant))
        ensure_needs(self.training(variant))
        self._checked_variants.add(variant)

    def run_name(self, variant: str, seed: int | None = None) -> str:
        """Return the name of a trial's run. Without a seed, it is that of the variant's first trial."""
        seed = self.seeds[0] if seed is None else seed
        missing = f"The {self.COMMAND} {self.name} has no {self.VARIANT} {variant} with seed {seed}."
        if variant not in self.runs:
            raise InputError(f"{missing} {suggest(variant, self.runs)}")
        if seed not in self.seeds:
            raise InputError(
                f"{missing} Its seeds are {some([str(each) for each in self.seeds])}. To add one, change "
                f"{self.HEADING}.{self.name}.seeds."
            )
        return f"{self.HEADING}/{self.name}/{variant}/seed-{seed}"

    def training(self, variant: str, seed: int | None = None) -> Step:
        return self.dag.step("train", self.run_name(variant, seed))

    def trial(self, variant: str, seed: int) -> Step:
        return self.dag.step(self.TRIAL, self.run_name(variant, seed))

    def training_in(self, folder: Path) -> Step | None:
        """Return the training of the trial whose folder this is, or None."""
        for variant, seed in self.trials:
            if folder == self.folder.resolve() / variant / f"seed-{seed}":
                return self.training(variant, seed)
        return None

    @cached_property
    def uses_gpu(self) -> bool:
        return any(run.train.device != "cpu" for run in self.runs.values()) and bool(visible_gpus())

    def trials_at_once(self, cores: int | None = None) -> int:
        """Return how many trials run in parallel: one for each GPU, or without GPUs, one for each core."""
        cores = min(cores or usable_cores(), usable_cores())
        return min(cores, len(visible_gpus())) if self.uses_gpu else cores

    def trial_threads(self, cores: int | None) -> int:
        """Return a trial's threads. On a CPU it has one, so its numbers do not depend on the cores."""
        return (cores or usable_cores()) if self.uses_gpu else 1

    def train_in_parallel(self) -> None:
        """Check every variant. Then run the unfinished trials in child processes, if several fit at once."""
        for variant in self.runs:
            self.check(variant)
        dag = self.dag
        waiting = [
            each for each in self.trials if self.trial(*each).forced or not self.trial(*each).finished()
        ]
        at_once = min(self.trials_at_once(dag.threads), len(waiting))
        if at_once < 2:
            return
        console.notice(f"{self.COMMAND} {self.name}: {len(waiting)} trainings to run, {at_once} at a time.")
        dag.digests.save()
        threads = self.trial_threads((dag.threads or usable_cores()) // at_once)
        command = [
            self.COMMAND,
            f"--name={self.name}",
            f"--threads={threads}",
            f"--config={dag.loaded.snapshot()}",
        ]
        environment = {"OMP_NUM_THREADS": str(threads), CLAIM_VARIABLE: str(int(self.uses_gpu))}
        failed = threading.Event()

        def run(variant: str, seed: int) -> None:
            if failed.is_set():
                return
            step, chosen = self.trial(variant, seed), [f"--{self.VARIANT}={variant}", f"--seed={seed}"]
            failure = (
                f"{self.VARIANT.capitalize()} {variant} with seed {seed} did not finish. The same command "
                f"resumes {self.name}."
            )
            forced = {FORCE_VARIABLE: step.label if step.forced else ""}
            try:
                run_egopipe([*command, *chosen], failure, **environment, **forced)
            except EgopipeError:
                failed.set()
                raise
            step.forced = False

        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(run, *zip(*waiting, strict=True)))


def trial(dag: Dag, name: str) -> Step:
    """Plan one trial: a training, its evaluations, and a file with their outcome.

    A training that diverges fails, but its trial finishes, and records the divergence.
    """
    heading, entry, variant, seed_folder = name.split("/")
    trials: Trials = dag.trials(heading, entry)
    seed = int(seed_folder.removeprefix("seed-"))
    training = trials.training(variant, seed)
    evaluations = [dag.step(stage, name) for stage in trials.evaluating_stages(variant)]

    def recipe(digests: FileDigests) -> Recipe:
        settings: dict[str, Any] = {}
        inputs: dict[str, str] = {}
        for step in (training, *evaluations):
            part = step.make_recipe(digests)
            settings |= {**part.settings, trials.version_key(part.stage): part.version}
            inputs |= {what: digest for what, digest in part.inputs.items() if what != THE_MODEL}
        return Recipe(trials.TRIAL, _VERSION, settings, inputs)

    def build(build: Build) -> None:
        for step in (training, *evaluations):
            step.forced = build.forced
        outcome, curves = _train(training, f"{entry}: {trials.VARIANT} {variant} with seed {seed}")
        outcome |= trials.outcome(training, curves, evaluations if outcome["model_sha256"] else [])
        build.inputs_read()
        write_json(build.outputs[0], {"format_version": TRIAL_FORMAT_VERSION, **outcome})

    artifact = dag.artifact(trials.TRIAL, training.artifact.folder)
    return Step(name, artifact, recipe, build, trials.needs(variant), lambda: trials.check(variant))


def result_if_finite(step: Step) -> Any:
    """Build a step that runs a policy, and return its result, or None if the actions were not finite."""
    try:
        ensure(step)
    except NotFinite as error:
        console.warn(f"{step.label}: {error}")
        return None
    return step.result()


def _seeded(run: RunConfig, seed: int, block: int) -> RunConfig:
    """Return the run with this training seed, and with this block of rollout episodes."""
    sections: dict[str, Any] = {"train": run.train.model_copy(update={"seed": seed})}
    if run.rollout:
        first_episode = run.rollout.seed + block * run.rollout.episodes
        sections["rollout"] = run.rollout.model_copy(update={"seed": first_episode})
    return run.model_copy(update=sections)


def _train(training: Step, label: str) -> tuple[dict[str, Any], Curves]:
    """Build a training, and return its outcome and its curves, even if it diverges."""
    try:
        model, diverged_at = ensure(training).outputs[MODEL], None
        curves = read_metrics(training.output(METRICS))
    except Diverged as error:
        model, diverged_at = None, error.step
        curves = read_metrics(training.artifact.work_folder(training.recipe) / METRICS)
        console.warn(f"{label} diverged at step {diverged_at}.")
    held_out = [[step, loss] for step, loss in curves["heldout_loss"].items() if math.isfinite(loss)]
    return {"heldout_loss": held_out, "diverged_at_step": diverged_at, "model_sha256": model}, curves
