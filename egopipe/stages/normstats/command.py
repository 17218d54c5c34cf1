"""`egopipe normstats`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.stages.convert.command import remember_source
from egopipe.stages.options import (
    BARE_SOURCE,
    Force,
    Source,
    StageOptions,
)


def normstats(
    options: StageOptions,
    dataset: Annotated[str | None, typer.Option(metavar="NAME", help="The dataset's name.")] = None,
    source: Source = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Cover all episodes of --source, without converting.")
    ] = None,
    horizon: Annotated[int | None, typer.Option(metavar="N", help="Steps in an action chunk.")] = None,
    delta: Annotated[
        str | None, typer.Option(metavar="DIMS", help="Joints relative to the state: names, or 0-5,7-12.")
    ] = None,
    convention: Annotated[
        str | None, typer.Option(metavar="NAME", help="aloha, egocentric, relative_pose or camera_frame.")
    ] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="One pass, with a bound on the quantiles' error.")
    ] = False,
    max_frames: Annotated[
        int | None, typer.Option(metavar="N", help="Use a seeded sample of frames.")
    ] = None,
    compare: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show how another file differs.")
    ] = None,
    force: Force = False,
) -> None:
    """Compute exact normalization statistics, for openpi too."""
    if dataset is None and (source is None or out is None):
        raise InputError("Give --dataset NAME, or --source PATH with --out FILE.")
    # Imports take most of this command's time, and garbage collection slows them down.
    gc.set_threshold(200_000)
    name = dataset or BARE_SOURCE
    flags = {
        ("source",): source,
        ("actions", "horizon"): horizon,
        ("actions", "delta"): delta,
        ("actions", "convention"): convention,
        ("stats", "fast"): fast or None,
        ("stats", "max_frames"): max_frames,
    }
    loaded = options.load({("datasets", name, *keys): value for keys, value in flags.items()})
    out, compare = out and options.path(out), compare and options.path(compare)
    from egopipe.stages.normstats.run import normstats_of_dataset, normstats_of_source

    if out is not None:
        normstats_of_source(
            loaded.config.dataset(name), loaded.layout, out, threads=options.threads, compare=compare
        )
        return
    with options.open_dag(loaded, f"normstats {name}" if force else None) as dag:
        normstats_of_dataset(dag, name, compare)
    if source is not None:
        remember_source(loaded, name)
