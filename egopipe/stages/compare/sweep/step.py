"""The step that compares a sweep's trials."""

from egopipe.base.hashes import FileDigests
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step
from egopipe.stages.compare.sweep.trials import Sweep

_VERSION = 1


def comparison(dag: Dag, name: str) -> Step:
    sweep = dag.cached(Sweep, name)
    trials = {f"{point}, seed {seed}": sweep.trial(point, seed) for point, seed in sweep.trials}

    def recipe(_: FileDigests) -> Recipe:
        settings = {"run": sweep.settings.run, "points": list(sweep.points), "seeds": list(sweep.seeds)}
        inputs = {what: step.output_digest() for what, step in trials.items()}
        return Recipe("sweep", _VERSION, settings, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.compare.sweep.run import compare

        compare(sweep, build)

    artifact = dag.artifact("sweep", sweep.folder)
    return Step(name, artifact, recipe, build, list(trials.values()), sweep.train_in_parallel)
