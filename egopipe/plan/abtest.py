"""The steps of an A/B test: a trial for each arm and seed, the measurements, and the comparison."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from egopipe.config.loading import LoadedConfig
from egopipe.config.runs import RunConfig
from egopipe.errors import InputError
from egopipe.gpus import visible_gpus
from egopipe.layout import REPORT
from egopipe.machine import usable_cores
from egopipe.plan.arms import ARMS, abtest_entry, resolve_arms
from egopipe.plan.artifacts import Recipe
from egopipe.plan.core import Plan
from egopipe.plan.evaluate import output_digest
from egopipe.plan.steps import Step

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
