"""Define the step that computes a dataset's statistics, and what they depend on."""

from egopipe.base.hashes import FileDigests
from egopipe.base.processes import run_egopipe
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step, ensure
from egopipe.stages.convert.split import split_input
from egopipe.stages.convert.step import content

VERSION = 1


def statistics(dag: Dag, dataset: str) -> Step:
    converted = dag.step("convert", dataset)

    def recipe(_: FileDigests) -> Recipe:
        settings = dag.config.dataset(dataset).statistics_settings()
        tables = content(converted, "tables")
        inputs = {"the states and actions": tables, **split_input(dag, dataset, tables)}
        return Recipe("normstats", VERSION, settings, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.normstats.run import build_statistics

        build_statistics(dag, dataset, build)

    def build_in_a_child() -> None:
        """Compute missing statistics in a child process.

        JAX must not load into a process that trains: it brings its own threads, allocator and cuDNN.
        """
        ensure(converted)
        wanted = recipe(dag.digests)
        if not (artifact.current(wanted) or artifact.finished(wanted)):
            dag.digests.save()
            run_egopipe(
                ["normstats", f"--dataset={dataset}", f"--config={dag.loaded.snapshot()}"],
                f"The statistics of {dataset} could not be computed, for the reason above.",
            )

    artifact = dag.artifact("normstats", dag.layout.dataset(dataset))
    return Step(dataset, artifact, recipe, build, [converted], prepare=build_in_a_child)
