"""Define the step that profiles a run. It depends on the inputs of training, but on no trained model."""

import os

from egopipe.base.hashes import FileDigests
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step
from egopipe.stages.train.rounds import rounds_of
from egopipe.stages.train.step import require_actions, training_recipe

_VERSION = 1
# Read when torch loads. Otherwise its profiler logs each start and stop, and a missing GPU as an error.
_QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def profiling(dag: Dag, run: str) -> Step:
    settings = dag.run(run)

    def recipe(digests: FileDigests) -> Recipe:
        trained = training_recipe(dag, settings, digests)
        # These change no model, but they do change its speed.
        speed = settings.model_dump(
            mode="json",
            include={"profile": True, "train": {"device", "threads"}, "model": set(settings.model.NEUTRAL)},
        )
        merged = {key: {**trained.settings.get(key, {}), **values} for key, values in speed.items()}
        return Recipe("profile", _VERSION, {**trained.settings, **merged}, trained.inputs)

    def build(build: Build) -> None:
        for name, level in _QUIET_PROFILER.items():
            os.environ.setdefault(name, level)
        from egopipe.stages.profile.run import run_profile

        run_profile(dag, run, build)

    trained = [run, *rounds_of(dag, run)][-1]  # a run with rounds has the settings of its last
    artifact, needs = dag.artifact("profile", dag.layout.run(run)), dag.step("train", trained).needs
    return Step(run, artifact, recipe, build, needs, lambda: require_actions(dag, settings.shares))
