"""`egopipe abtest`: runs whichever of a test's steps are stale, and imports no more than those need."""

import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from egopipe import console
from egopipe.config.loading import LoadedConfig
from egopipe.errors import EgopipeError, InputError
from egopipe.files import read_json, write_json
from egopipe.gpus import CLAIM_VARIABLE
from egopipe.layout import METRICS, MODEL
from egopipe.machine import usable_cores
from egopipe.metrics import read_metrics
from egopipe.plan import Plan
from egopipe.plan.abtest import TRIAL, AbTestPlan
from egopipe.plan.arms import ARMS
from egopipe.plan.evaluate import output_digest
from egopipe.report.abtest_text import print_comparison
from egopipe.stages.evaluate import require_held_out_episodes
from egopipe.stages.inputs import ensure_inputs, training_sets
from egopipe.stages.train import train

TRIAL_FORMAT_VERSION = 1


def abtest(loaded: LoadedConfig, name: str, *, check: bool = False, threads: int | None = None) -> None:
    with Plan(loaded.config, loaded.layout) as plan:
        test = AbTestPlan(loaded, plan, name)
        if test.rollouts_file:
            from egopipe.comparison.rollouts import read_rollouts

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
        from egopipe.comparison.action_error import common_ground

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
        from egopipe.stages.abtest_measure import measure

        measure(test, threads, work)

    test.measurement().ensure(build)


def _compare_in(test: AbTestPlan, threads: int | None, work: Path) -> None:
    from egopipe.stages.abtest_compare import compare

    compare(test, threads, work)
