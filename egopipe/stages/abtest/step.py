"""The steps of an A/B test: a trial for each arm and seed, the measurements, and the comparison."""

import copy
import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import read_json, write_json
from egopipe.base.gpus import CLAIM_VARIABLE, visible_gpus
from egopipe.base.machine import usable_cores
from egopipe.config.loading import LoadedConfig
from egopipe.config.runs import RunConfig
from egopipe.layout import METRICS, MODEL, REPORT
from egopipe.plan.artifacts import Recipe
from egopipe.plan.steps import Step
from egopipe.stages.abtest.arms import ARMS, abtest_entry, resolve_arms
from egopipe.stages.abtest.report import print_comparison
from egopipe.stages.evaluate.step import output_digest, require_held_out_episodes
from egopipe.stages.project import Plan
from egopipe.stages.train.step import ensure_inputs, train, training_sets
from egopipe.training.metrics import read_metrics

TRIAL, MEASUREMENTS, RESULT, SEEDS_TABLE = "trial.json", "measurements.json", "result.json", "seeds.csv"
_VERSIONS = {"trial": 1, "measure": 1, "abtest": 1}


class AbTestPlan:
    """Each trial is a run of its own in `loaded` and `plan`, named by its folder under the results."""

    def __init__(self, loaded: LoadedConfig, plan: Plan, name: str) -> None:
        self.name = name
        self.settings = abtest_entry(loaded.config, name)
        self.arms = resolve_arms(loaded, name)
        first_seed = self.arms.runs["a"].train.seed
        self.seeds = range(first_seed, first_seed + self.settings.seeds)
        self.trials = [(arm, seed) for seed in self.seeds for arm in ARMS]
        self.folder = plan.layout.root / "abtests" / name

        runs = {self.run_name(arm, seed): _seeded(self.arms.runs[arm], seed) for arm, seed in self.trials}
        self.loaded = replace(loaded, config=loaded.config.model_copy(update={"runs": runs}))
        self.plan = copy.copy(plan)  # which shares the hashes of files and sources
        self.plan.config = self.loaded.config

    def run_name(self, arm: str, seed: int | None = None) -> str:
        """Without a seed, the arm's first trial."""
        return f"abtests/{self.name}/{arm}/seed-{self.seeds[0] if seed is None else seed}"

    @property
    def rollouts_file(self) -> Path | None:
        return Path(self.settings.rollouts).expanduser() if self.settings.rollouts else None

    @property
    def uses_gpu(self) -> bool:
        return any(run.train.device != "cpu" for run in self.arms.runs.values()) and bool(visible_gpus())

    def trials_at_once(self, cores: int | None = None) -> int:
        """One for each GPU, or without any, one for each core."""
        cores = min(cores or usable_cores(), usable_cores())
        return min(cores, len(visible_gpus())) if self.uses_gpu else cores

    def trial_threads(self, cores: int | None) -> int:
        """One on a CPU, so that a trial gives the same numbers however many cores there are."""
        return (cores or usable_cores()) if self.uses_gpu else 1

    def training(self, arm: str, seed: int | None = None) -> Step:
        return self.plan.training(self.run_name(arm, seed))

    def trial(self, arm: str, seed: int) -> Step:
        """A training and its outcome. Unlike the training alone, this also finishes by diverging."""
        if (arm, seed) not in self.trials:
            raise InputError(
                f"The test {self.name} has no arm {arm} with seed {seed}. It has arms a and b, and seeds "
                f"{self.seeds[0]} to {self.seeds[-1]}. For more, raise abtests.{self.name}.seeds."
            )
        training = self.training(arm, seed)

        def recipe() -> Recipe:
            trained = training.recipe
            return _recipe("trial", {**trained.settings, "trainer": trained.version}, dict(trained.inputs))

        name, folder = self.run_name(arm, seed), training.artifact.folder
        return self.plan.step("trial", name, folder, (TRIAL,), recipe, self._datasets())

    def measurement(self) -> Step:
        """Step times, numerics and augmentation, none of which depends on the number of seeds."""

        def recipe() -> Recipe:
            # The differences hold what training's own recipe leaves out, such as threads.
            settings: dict[str, Any] = {"differences": self._differences()}
            inputs: dict[str, str] = {}
            for arm in ARMS:
                trained = self.training(arm).recipe
                settings[arm] = trained.settings
                inputs |= {f"{what} (arm {arm})": digest for what, digest in trained.inputs.items()}
            return _recipe("measure", settings, inputs)

        return self.plan.step("measure", self.name, self.folder, (MEASUREMENTS,), recipe, self._datasets())

    def comparison(self) -> Step:
        measurement = self.measurement()
        trials = {f"arm {arm}, seed {seed}": self.trial(arm, seed) for arm, seed in self.trials}

        def recipe() -> Recipe:
            settings = self.settings.model_dump(mode="json", include={"run", "margin", "max_step_ratio"})
            settings |= {"seeds": len(self.seeds), "differences": self._differences()}
            if self.arms.loss_changers:
                settings["evaluate"] = self.arms.runs["a"].evaluate.model_dump(mode="json")
            inputs = {what: output_digest(step, TRIAL) for what, step in trials.items()}
            inputs["the measurements"] = output_digest(measurement, MEASUREMENTS)
            if self.rollouts_file:
                inputs["the rollouts"] = self.plan.digests.of_tree(self.rollouts_file)
            return _recipe("abtest", settings, inputs)

        needs = [*trials.values(), measurement]
        return self.plan.step("abtest", self.name, self.folder, (RESULT, REPORT, SEEDS_TABLE), recipe, needs)

    def all_steps(self) -> list[Step]:
        comparison = self.comparison()
        return [*(self.training(arm, seed) for arm, seed in self.trials), *comparison.needs, comparison]

    def _datasets(self) -> list[Step]:
        """Those of both arms, so that arms with no episode in common are refused before either trains."""
        return list({step.label: step for arm in ARMS for step in self.training(arm).needs}.values())

    def _differences(self) -> dict[str, list[Any]]:
        return {key: list(values) for key, values in self.arms.differences.items()}


def _seeded(run: RunConfig, seed: int) -> RunConfig:
    return run.model_copy(update={"train": run.train.model_copy(update={"seed": seed})})


def _recipe(stage: str, settings: dict[str, Any], inputs: dict[str, str]) -> Recipe:
    return Recipe(stage, _VERSIONS[stage], settings, inputs)


TRIAL_FORMAT_VERSION = 1


def abtest(loaded: LoadedConfig, name: str, *, check: bool = False, threads: int | None = None) -> None:
    with Plan(loaded.config, loaded.layout) as plan:
        test = AbTestPlan(loaded, plan, name)
        if test.rollouts_file:
            from egopipe.stages.abtest.rollouts import read_rollouts

            read_rollouts(test.rollouts_file)  # a mistake in it should not show only after the training
        _ensure_datasets(test, threads)
        _run_trials(test, threads)
        _measure(test, threads)
        step = test.comparison()
        step.ensure(partial(_compare_in, test, threads))
    result_file, page, _ = step.artifact.paths
    result = read_json(result_file, "Run the command again.")
    print_comparison(result)
    print(f"{result_file} and {page} are ready.")
    if check and result["regressions"]:
        raise EgopipeError(f"{name} found a regression: {'; '.join(result['regressions'])}.")


def abtest_trial(loaded: LoadedConfig, name: str, arm: str, seed: int, threads: int | None) -> None:
    with Plan(loaded.config, loaded.layout) as plan:
        test = AbTestPlan(loaded, plan, name)
        _ensure_datasets(test, threads)
        _run_trial(test, arm, seed, threads)


def abtest_measure(loaded: LoadedConfig, name: str, threads: int | None) -> None:
    with Plan(loaded.config, loaded.layout) as plan:
        test = AbTestPlan(loaded, plan, name)
        _ensure_datasets(test, threads)
        _measure(test, threads)


def _ensure_datasets(test: AbTestPlan, threads: int | None) -> None:
    for arm in ARMS:
        ensure_inputs(test.loaded, test.plan, test.run_name(arm), threads)
        require_held_out_episodes(test.plan, test.run_name(arm))
    if "datasets" in test.arms.differences:
        from egopipe.stages.abtest.action_error import common_ground

        common_ground(*(training_sets(test.plan, test.run_name(arm)) for arm in ARMS))


def _run_trials(test: AbTestPlan, threads: int | None) -> None:
    stale = [trial for trial in test.trials if not test.trial(*trial).is_current()]
    untrained = [trial for trial in stale if not test.trial(*trial).finished()]
    at_once = min(test.trials_at_once(threads), len(untrained))
    if at_once > 1:
        console.notice(f"abtest {test.name}: {len(untrained)} trainings to run, {at_once} at a time.")
        test.plan.digests.save()
        _run_in_children(test, untrained, at_once, test.trial_threads((threads or usable_cores()) // at_once))
    for arm, seed in stale:
        _run_trial(test, arm, seed, threads)


def _run_in_children(
    test: AbTestPlan, trials: list[tuple[str, int]], at_once: int, threads_each: int
) -> None:
    command = [sys.executable, "-m", "egopipe", "abtest", f"--name={test.name}"]
    command += [f"--threads={threads_each}", f"--config={test.loaded.snapshot()}"]
    environment = os.environ | {"EGOPIPE_PLAIN_PROGRESS": "1", "OMP_NUM_THREADS": str(threads_each)}
    environment[CLAIM_VARIABLE] = str(int(test.uses_gpu))
    failed = threading.Event()

    def run(trial: tuple[str, int]) -> None:
        if failed.is_set():
            return
        arm, seed = trial
        if status := subprocess.call([*command, f"--arm={arm}", f"--seed={seed}"], env=environment):
            failed.set()
            kind = InputError if status == InputError.exit_status else EgopipeError
            raise kind(f"Arm {arm} with seed {seed} did not finish. The same command resumes the test.")

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run, trials))


def _run_trial(test: AbTestPlan, arm: str, seed: int, threads: int | None) -> None:
    def build(work: Path) -> None:
        outcome = _train(test, arm, seed, test.trial_threads(threads))
        write_json(work / TRIAL, {"format_version": TRIAL_FORMAT_VERSION, **outcome})

    test.trial(arm, seed).ensure(build)


def _train(test: AbTestPlan, arm: str, seed: int, threads: int | None) -> dict[str, Any]:
    step = test.training(arm, seed)
    metrics_file = step.artifact.work_folder(step.recipe) / METRICS
    try:
        train(test.loaded, test.run_name(arm, seed), threads=threads)
        diverged_at, model = None, output_digest(step, MODEL)
    except EgopipeError:
        diverged_at, model = _first_step_not_finite(metrics_file), None
        if diverged_at is None:
            raise
        console.warn(f"{test.name}: arm {arm} diverged at step {diverged_at} with seed {seed}.")
    held_out = read_metrics(metrics_file)["heldout_loss"]
    return {
        "heldout_loss": [[step, loss] for step, loss in held_out.items() if math.isfinite(loss)],
        "diverged_at_step": diverged_at,
        "model_sha256": model,
    }


def _first_step_not_finite(metrics_file: Path) -> int | None:
    columns = read_metrics(metrics_file).values() if metrics_file.exists() else ()
    steps = (step for column in columns for step, value in column.items() if not math.isfinite(value))
    return min(steps, default=None)


def _measure(test: AbTestPlan, threads: int | None) -> None:
    def build(work: Path) -> None:
        from egopipe.stages.abtest.measure import measure

        measure(test, threads, work)

    test.measurement().ensure(build)


def _compare_in(test: AbTestPlan, threads: int | None, work: Path) -> None:
    from egopipe.stages.abtest.run import compare

    compare(test, threads, work)
