"""The two steps that an A/B test adds to its trials: the measurements and the comparison."""

from typing import Any

from egopipe.base.hashes import FileDigests
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step
from egopipe.stages.compare.abtest.trials import AbTest
from egopipe.stages.train.step import training_recipe

_MEASUREMENT_VERSION = 1
_COMPARISON_VERSION = 1


def measurement(dag: Dag, name: str) -> Step:
    """Plan the measurements of step time, numerics and augmentation, which do not depend on the seeds."""
    test = dag.cached(AbTest, name)

    def recipe(digests: FileDigests) -> Recipe:
        # The differences hold what training's own recipe leaves out, such as threads.
        settings: dict[str, Any] = {"differences": test.differences}
        inputs: dict[str, str] = {}
        for arm, run in test.arms.runs.items():
            trained = training_recipe(dag, run, digests)
            settings[arm] = trained.settings
            inputs |= {f"{what} (arm {arm})": digest for what, digest in trained.inputs.items()}
        return Recipe("measure", _MEASUREMENT_VERSION, settings, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.compare.abtest.measure import measure

        measure(test, build)

    return Step(name, dag.artifact("measure", test.folder), recipe, build, test.needs(), test.check)


def comparison(dag: Dag, name: str) -> Step:
    """Plan the verdict on arm b, from the trials, the measurements and any rollouts on a robot."""
    test, measured = dag.cached(AbTest, name), dag.step("measure", name)
    trials = {f"arm {arm}, seed {seed}": test.trial(arm, seed) for arm, seed in test.trials}

    def recipe(digests: FileDigests) -> Recipe:
        settings = test.settings.model_dump(
            mode="json", include={"run", "metric", "margin", "max_step_ratio"}
        )
        settings |= {"seeds": len(test.seeds), "differences": test.differences}
        if test.arms.loss_changers and not test.settings.metric:
            settings["evaluate"] = test.arms.runs["a"].evaluate.model_dump(mode="json")
        inputs = {what: step.output_digest() for what, step in trials.items()}
        inputs["the measurements"] = measured.output_digest()
        if test.rollouts_file:
            inputs["the rollouts"] = digests.of_tree(test.rollouts_file)
        return Recipe("abtest", _COMPARISON_VERSION, settings, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.compare.abtest.run import compare

        compare(test, build)

    def prepare() -> None:
        if test.rollouts_file:
            from egopipe.stages.compare.abtest.rollouts import read_rollouts

            read_rollouts(test.rollouts_file)  # report a mistake in the file before any training
        test.train_in_parallel()

    return Step(
        name, dag.artifact("abtest", test.folder), recipe, build, [*trials.values(), measured], prepare
    )
