"""`egopipe abtest`."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import EgopipeError, InputError
from egopipe.stages.compare.options import TrialOptions
from egopipe.stages.options import OtherDataset


def abtest(
    options: TrialOptions,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="A test under `abtests` in the config.")
    ],
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if there is a regression.")] = False,
    dataset: OtherDataset = None,
    rollouts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A CSV of real rollouts, with columns arm and success."),
    ] = None,
    # Snakemake runs the measurements as a job of their own.
    measure: Annotated[bool, typer.Option("--measure", hidden=True)] = False,
) -> None:
    """Train two variants of a run with several seeds, and say whether the second is worse."""
    from egopipe.plan.steps import ensure, ensure_and_print
    from egopipe.stages.compare.abtest.trials import AbTest

    AbTest.entry(options.load().config, name)  # or the flags below would create a misspelt test
    flags = {("both", "datasets"): dataset, ("rollouts",): rollouts and str(rollouts)}
    loaded = options.load({("abtests", name, *keys): value for keys, value in flags.items()})
    if dataset is not None:
        loaded.config.dataset(dataset)
    with options.open_dag(loaded) as dag:
        test = dag.cached(AbTest, name)
        if dataset is not None and not any(dataset in run.datasets for run in test.runs.values()):
            raise InputError(f"Both arms of {name} name their own datasets, so leave out --dataset.")
        if part := dag.step("measure", name) if measure else options.chosen_trial(test):
            ensure(part)
            return
        from egopipe.stages.compare.abtest.summary import print_comparison

        result = ensure_and_print(options.comparison(test), print_comparison)
    if check and result["regressions"]:
        raise EgopipeError(f"{name} found a regression: {'; '.join(result['regressions'])}.")
