"""Variants of a run, each trained with several seeds: what A/B tests and sweeps have in common."""

import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from egopipe.base import console
from egopipe.base.errors import Diverged, EgopipeError, NotFinite
from egopipe.base.files import read_json
from egopipe.base.gpus import CLAIM_VARIABLE, visible_gpus
from egopipe.base.machine import usable_cores
from egopipe.base.processes import run_egopipe
from egopipe.config.runs import RunConfig
from egopipe.layout import METRICS, MODEL
from egopipe.plan.dag import Dag
from egopipe.plan.steps import FORCE_VARIABLE, Step, ensure
from egopipe.training.metrics import read_metrics


class Trials:
    """Each trial is a run of its own in the DAG, in the folder HEADING/NAME/VARIANT/seed-N."""

    HEADING: ClassVar[str]  # in the config, and under the results
    COMMAND: ClassVar[str]
    VARIANT: ClassVar[str]  # the word for one, and the command's option that chooses it
    TRIAL: ClassVar[str]  # the stage of one trial

    def __init__(self, dag: Dag, name: str, runs: Mapping[str, RunConfig], seeds: Sequence[int]) -> None:
        self.dag, self.name, self.runs, self.seeds = dag, name, runs, seeds
        self.trials = [(variant, seed) for seed in seeds for variant in runs]
        self.folder = dag.layout.root / self.HEADING / name
        threads = self.trial_threads(dag.threads)
        for variant, seed in self.trials:
            dag.add_run(self.run_name(variant, seed), self._seeded(runs[variant], seed), threads)

    def _seeded(self, run: RunConfig, seed: int) -> RunConfig:
        """Each seed has episodes of its own, which all variants play."""
        sections: dict[str, Any] = {"train": run.train.model_copy(update={"seed": seed})}
        if run.rollout:
            first = run.rollout.seed + self.seed_index(seed) * run.rollout.episodes
            sections["rollout"] = run.rollout.model_copy(update={"seed": first})
        return run.model_copy(update=sections)

    def seed_index(self, seed: int) -> int:
        """How many seeds' episodes lie before this seed's."""
        return self.seeds.index(seed)

    def run_name(self, variant: str, seed: int | None = None) -> str:
        """The name of a trial's run. Without a seed, it is the variant's first."""
        seed = self.seeds[0] if seed is None else seed
        if variant not in self.runs or seed not in self.seeds:
            raise self.no_such_trial(variant, seed)
        return f"{self.HEADING}/{self.name}/{variant}/seed-{seed}"

    def no_such_trial(self, variant: str, seed: int) -> EgopipeError:
        raise NotImplementedError

    def training(self, variant: str, seed: int | None = None) -> Step:
        return self.dag.step("train", self.run_name(variant, seed))

    def trial(self, variant: str, seed: int) -> Step:
        return self.dag.step(self.TRIAL, self.run_name(variant, seed))

    def training_in(self, folder: Path) -> Step | None:
        for variant, seed in self.trials:
            if folder == self.folder.resolve() / variant / f"seed-{seed}":
                return self.training(variant, seed)
        return None

    @cached_property
    def uses_gpu(self) -> bool:
        return any(run.train.device != "cpu" for run in self.runs.values()) and bool(visible_gpus())

    def trials_at_once(self, cores: int | None = None) -> int:
        """One trial runs for each GPU, or without any, one for each core."""
        cores = min(cores or usable_cores(), usable_cores())
        return min(cores, len(visible_gpus())) if self.uses_gpu else cores

    def trial_threads(self, cores: int | None) -> int:
        """A trial on a CPU has one thread, so that it gives the same numbers on any number of cores."""
        return (cores or usable_cores()) if self.uses_gpu else 1

    def train_side_by_side(self) -> None:
        """Run the unfinished trials in child processes, if the machine holds more than one at a time."""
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


def outcome_of(training: Step, who: str) -> tuple[dict[str, Any], dict[str, dict[int, float]]]:
    """Train, and return the outcome and the metrics. To diverge is an outcome too."""
    try:
        model, diverged_at = ensure(training).outputs[MODEL], None
        metrics = read_metrics(training.output(METRICS))
    except Diverged as error:
        model, diverged_at = None, error.step
        metrics = read_metrics(training.artifact.work_folder(training.recipe) / METRICS)
        console.warn(f"{who} diverged at step {diverged_at}.")
    curve = [[step, loss] for step, loss in metrics["heldout_loss"].items() if math.isfinite(loss)]
    return {"heldout_loss": curve, "diverged_at_step": diverged_at, "model_sha256": model}, metrics


def result_of(step: Step) -> Any:
    """Build a step that runs a policy, and read its result. None means actions that are not finite."""
    try:
        ensure(step)
    except NotFinite as error:
        console.warn(f"{step.label}: {error}")
        return None
    return read_json(step.output(step.artifact.outputs[0]), "Run the command again.")
