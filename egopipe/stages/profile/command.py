"""`egopipe profile`."""

from typing import Annotated

import typer

from egopipe.base.errors import EgopipeError
from egopipe.stages.options import OtherDataset, Run, StageOptions


def profile(
    options: StageOptions,
    run: Run,
    dataset: OtherDataset = None,
    force: Annotated[
        bool, typer.Option("--force", help="Measure again, as on other hardware, and keep both results.")
    ] = False,
) -> None:
    """Show where a run's training step spends its time."""
    loaded = options.load_for_run(run, dataset)
    from egopipe.plan.steps import ensure_and_print
    from egopipe.stages.profile.report import print_profile

    with options.open_dag(loaded, f"profile {run}" if force else None) as dag:
        step = dag.step("profile", run)
        result = ensure_and_print(step, print_profile)
    _, page, trace = step.artifact.paths
    print(f"Open {trace} in Perfetto.")
    if result["broken_budgets"]:
        raise EgopipeError(f"{' '.join(result['broken_budgets'])} {page} shows where.")
