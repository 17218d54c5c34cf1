"""The steps of an A/B test: a trial for each arm and seed, the measurements, and the comparison."""

from pathlib import Path
from typing import Any

from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import read_json, write_json
from egopipe.base.hashes import FileDigests
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step, ensure, ensure_needs
from egopipe.stages.compare.abtest.arms import ARMS, abtest_entry, resolve_arms
from egopipe.stages.compare.trials import Trials, outcome_of, result_of
from egopipe.stages.evaluate.step import require_held_out_episodes
from egopipe.stages.rollout import step as rollout
from egopipe.stages.train.step import THE_MODEL, training_recipe

TRIAL, MEASUREMENTS, RESULT, SEEDS_TABLE = "trial.json", "measurements.json", "result.json", "seeds.csv"
TRIAL_FORMAT_VERSION = 1
_VERSIONS = {"trial": 1, "measure": 1, "abtest": 1}


def abtest(dag: Dag, name: str, *, check: bool = False, force: bool = False) -> None:
    """`egopipe abtest`. With `force`, the trials and the measurements are repeated as well."""
    from egopipe.stages.compare.abtest.report import print_comparison

    step = dag.step("abtest", name)
    for part in (step, *step.needs) if force else ():
        part.forced = True
    ensure(step)
    result = read_json(step.output(RESULT), "Run the command again.")
    print_comparison(result)
    result_file, page, _ = step.artifact.paths
    print(f"{result_file} and {page} are ready.")
    if check and result["regressions"]:
        raise EgopipeError(f"{name} found a regression: {'; '.join(result['regressions'])}.")


class AbTest(Trials):
    """One entry under `abtests`."""

    HEADING, COMMAND, VARIANT, TRIAL = "abtests", "abtest", "arm", "trial"

    def __init__(self, dag: Dag, name: str) -> None:
        self.settings = abtest_entry(dag.config, name)
        self.arms = resolve_arms(dag.loaded, name)
        self._checked = False
        first_seed = self.arms.runs["a"].train.seed
        only_the_end = {"snapshot_every": None, "extendable": False}
        runs = {
            arm: run.model_copy(update={"train": run.train.model_copy(update=only_the_end)})
            for arm, run in self.arms.runs.items()
        }
        super().__init__(dag, name, runs, range(first_seed, first_seed + self.settings.seeds))

    @classmethod
    def of(cls, dag: Dag, name: str) -> "AbTest":
        return dag.cached(cls, name)

    def no_such_trial(self, variant: str, seed: int) -> InputError:
        return InputError(
            f"The test {self.name} has no arm {variant} with seed {seed}. It has arms a and b, and seeds "
            f"{self.seeds[0]} to {self.seeds[-1]}. For more, raise abtests.{self.name}.seeds."
        )

    @property
    def rollouts_file(self) -> Path | None:
        return Path(self.settings.rollouts).expanduser() if self.settings.rollouts else None

    @property
    def differences(self) -> dict[str, list[Any]]:
        return {key: list(values) for key, values in self.arms.differences.items()}

    def needs(self) -> list[Step]:
        """What either arm trains from. Each trial needs both, so that `check` precedes any training."""
        return list(dict.fromkeys(step for arm in ARMS for step in self.training(arm).needs))

    def check(self) -> None:
        """Refuse arms that could not be compared once they are trained."""
        if self._checked:
            return
        for arm in ARMS:
            if not self.settings.metric:
                require_held_out_episodes(self.dag, self.arms.runs[arm])
            elif not all(self.trial(arm, seed).finished() for seed in self.seeds):
                rollout.check_before_training(self.dag, self.run_name(arm))
            ensure_needs(self.training(arm))
        if "datasets" in self.arms.differences and not self.settings.metric:
            from egopipe.stages.compare.abtest.action_error import shared_episodes
            from egopipe.stages.train.run import training_sets

            shared_episodes(*(training_sets(self.dag, self.run_name(arm)) for arm in ARMS))
        self._checked = True


def trial(dag: Dag, name: str) -> Step:
    """A training, any rollout of it, and their outcome. Unlike those, this also finishes by diverging."""
    _, test_name, arm, seed = name.split("/")
    test = AbTest.of(dag, test_name)
    training = test.training(arm, int(seed.removeprefix("seed-")))
    played = dag.step("rollout", name) if test.settings.metric else None

    def recipe(digests: FileDigests) -> Recipe:
        trained = training.make_recipe(digests)
        settings, inputs = {**trained.settings, "trainer": trained.version}, dict(trained.inputs)
        if played:
            rolled = played.make_recipe(digests)
            settings |= {**rolled.settings, "simulator": rolled.version}
            inputs |= {what: digest for what, digest in rolled.inputs.items() if what != THE_MODEL}
        return _recipe("trial", settings, inputs)

    def build(build: Build) -> None:
        training.forced = build.forced
        outcome, _ = outcome_of(training, f"{test.name}: arm {arm} with {seed.replace('-', ' ')}")
        if played:
            played.forced = build.forced
            result = result_of(played) if outcome["model_sha256"] else None
            outcome["episodes"] = result and result["episodes"]
        build.inputs_read()
        write_json(build.work / TRIAL, {"format_version": TRIAL_FORMAT_VERSION, **outcome})

    return Step(
        name, dag.artifact("trial", training.artifact.folder), recipe, build, test.needs(), test.check
    )


def measurement(dag: Dag, name: str) -> Step:
    """Step times, numerics and augmentation, none of which depends on the number of seeds."""
    test = AbTest.of(dag, name)

    def recipe(digests: FileDigests) -> Recipe:
        # The differences hold what training's own recipe leaves out, such as threads.
        settings: dict[str, Any] = {"differences": test.differences}
        inputs: dict[str, str] = {}
        for arm, run in test.arms.runs.items():
            trained = training_recipe(dag, run, digests)
            settings[arm] = trained.settings
            inputs |= {f"{what} (arm {arm})": digest for what, digest in trained.inputs.items()}
        return _recipe("measure", settings, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.compare.abtest.measure import measure

        measure(test, build)

    return Step(name, dag.artifact("measure", test.folder), recipe, build, test.needs(), test.check)


def comparison(dag: Dag, name: str) -> Step:
    test, measured = AbTest.of(dag, name), dag.step("measure", name)
    trials = {f"arm {arm}, seed {seed}": test.trial(arm, seed) for arm, seed in test.trials}

    def recipe(digests: FileDigests) -> Recipe:
        settings = test.settings.model_dump(
            mode="json", include={"run", "metric", "margin", "max_step_ratio"}
        )
        settings |= {"seeds": len(test.seeds), "differences": test.differences}
        if test.arms.loss_changers and not test.settings.metric:
            settings["evaluate"] = test.arms.runs["a"].evaluate.model_dump(mode="json")
        inputs = {what: step.output_digest(TRIAL) for what, step in trials.items()}
        inputs["the measurements"] = measured.output_digest(MEASUREMENTS)
        if test.rollouts_file:
            inputs["the rollouts"] = digests.of_tree(test.rollouts_file)
        return _recipe("abtest", settings, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.compare.abtest.run import compare

        compare(test, build)

    def prepare() -> None:
        if test.rollouts_file:
            from egopipe.stages.compare.abtest.rollouts import read_rollouts

            read_rollouts(test.rollouts_file)  # a mistake in it should not show only after the training
        test.check()
        test.train_side_by_side()

    return Step(
        name, dag.artifact("abtest", test.folder), recipe, build, [*trials.values(), measured], prepare
    )


def _recipe(stage: str, settings: dict[str, Any], inputs: dict[str, str]) -> Recipe:
    return Recipe(stage, _VERSIONS[stage], settings, inputs)
