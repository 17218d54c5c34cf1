"""`egopipe improve`."""

from typing import Annotated

import typer

from egopipe.stages.options import Run, StageOptions


def improve(
    options: StageOptions,
    run: Run,
    attempts_only: Annotated[bool, typer.Option("--attempts-only", hidden=True)] = False,
) -> None:
    """Let a policy attempt its task in a simulator and learn from that, in rounds. Show success by round."""
    from egopipe.plan.steps import ensure, ensure_and_print
    from egopipe.stages.improve.report import print_rounds

    with options.open_dag(options.load_for_run(run)) as dag:
        if attempts_only:  # of the round that `run` names, for Snakemake
            ensure(dag.step("attempts", run))
        else:
            ensure_and_print(dag.step("improve", run), print_rounds)
