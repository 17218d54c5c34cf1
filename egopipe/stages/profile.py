"""`egopipe profile`. torch is imported only if there is something to measure."""

import os
from pathlib import Path

from egopipe.config.loading import LoadedConfig
from egopipe.errors import EgopipeError
from egopipe.files import read_json
from egopipe.plan import Plan
from egopipe.plan.profile import profiling
from egopipe.report.profile_text import print_profile
from egopipe.stages.inputs import ensure_inputs

# Read when torch loads. Otherwise its profiler logs each start and stop, and a missing GPU as an error.
_QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def profile(loaded: LoadedConfig, run: str, *, threads: int | None = None, again: bool = False) -> None:
    with Plan(loaded.config, loaded.layout) as plan:
        ensure_inputs(loaded, plan, run, threads)

        def build(work: Path) -> None:
            for name, level in _QUIET_PROFILER.items():
                os.environ.setdefault(name, level)
            from egopipe.stages.profile_job import run_profile

            run_profile(plan, run, threads, work)

        step = profiling(plan, run)
        step.ensure(build, rebuild=again)
    figures, page, trace = step.artifact.paths
    result = read_json(figures, "Run the command again.")
    print_profile(result)
    print(f"{figures} and {page} are ready. Open {trace} in Perfetto.")
    if result["broken_budgets"]:
        raise EgopipeError(f"{' '.join(result['broken_budgets'])} {page} shows where.")
