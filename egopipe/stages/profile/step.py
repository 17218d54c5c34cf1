"""What `profile` depends on: all that training does, but no trained model."""

import os
from pathlib import Path

from egopipe.base.errors import EgopipeError
from egopipe.base.files import read_json
from egopipe.config.loading import LoadedConfig
from egopipe.plan.artifacts import Recipe
from egopipe.plan.steps import Step
from egopipe.stages.profile.report import print_profile
from egopipe.stages.project import Plan
from egopipe.stages.train.step import ensure_inputs

PROFILE_JSON, PROFILE_PAGE, TRACE = "profile.json", "profile.html", "profile.trace.json.gz"
_VERSION = 1


def profiling(plan: Plan, run: str) -> Step:
    training, settings = plan.training(run), plan.config.run(run)

    def recipe() -> Recipe:
        # These change no model, but they do change its speed.
        speed = settings.model_dump(
            mode="json",
            include={"profile": True, "train": {"device", "threads"}, "model": set(settings.model.NEUTRAL)},
        )
        merged = {key: {**training.recipe.settings.get(key, {}), **values} for key, values in speed.items()}
        return Recipe("profile", _VERSION, {**training.recipe.settings, **merged}, training.recipe.inputs)

    outputs = (PROFILE_JSON, PROFILE_PAGE, TRACE)
    return plan.step("profile", run, plan.layout.run(run), outputs, recipe, list(training.needs))


# Read when torch loads. Otherwise its profiler logs each start and stop, and a missing GPU as an error.
_QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def profile(loaded: LoadedConfig, run: str, *, threads: int | None = None, again: bool = False) -> None:
    with Plan(loaded.config, loaded.layout) as plan:
        ensure_inputs(loaded, plan, run, threads)

        def build(work: Path) -> None:
            for name, level in _QUIET_PROFILER.items():
                os.environ.setdefault(name, level)
            from egopipe.stages.profile.run import run_profile

            run_profile(plan, run, threads, work)

        step = profiling(plan, run)
        step.ensure(build, rebuild=again)
    figures, page, trace = step.artifact.paths
    result = read_json(figures, "Run the command again.")
    print_profile(result)
    print(f"{figures} and {page} are ready. Open {trace} in Perfetto.")
    if result["broken_budgets"]:
        raise EgopipeError(f"{' '.join(result['broken_budgets'])} {page} shows where.")
