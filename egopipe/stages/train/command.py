"""`egopipe train`."""

from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.stages.options import Force, OtherDataset, StageOptions


def train(
    options: StageOptions,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="The same as --run, which torchrun takes for its own."),
    ] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="A run in the config.")] = None,
    dataset: OtherDataset = None,
    devices: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="Train with N ranks, through torchrun.")
    ] = 1,
    force: Force = False,
) -> None:
    """Train a run's model, or resume from its last checkpoint."""
    if (run is None) == (name is None):
        raise InputError("Name one run, as in `egopipe train --run pi05`.")
    run = run or name or ""
    loaded = options.load_for_run(run, dataset)
    from egopipe.stages.train import step

    with options.open_dag(loaded, f"train {run}" if force else None) as dag:
        step.train(dag, run, devices)
