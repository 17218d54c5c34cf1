"""`egopipe sweep`."""

from typing import Annotated

import typer

from egopipe.stages.compare.options import TrialOptions


def sweep(
    options: TrialOptions,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="A sweep under `sweeps` in the config.")
    ],
) -> None:
    """Train a grid of variants of a run, and compare them."""
    from egopipe.plan.steps import ensure, ensure_and_print
    from egopipe.stages.compare.sweep.trials import Sweep

    with options.open_dag(options.load()) as dag:
        trials = dag.cached(Sweep, name)
        if trial := options.chosen_trial(trials):
            ensure(trial)
            return
        from egopipe.stages.compare.sweep.report import print_sweep

        ensure_and_print(options.comparison(trials), print_sweep)
