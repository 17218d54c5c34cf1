"""The commands on recordings and datasets."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.cli.options import BARE_SOURCE, Assignments, ConfigFiles, Dataset, Results, Threads, load

if TYPE_CHECKING:
    from egopipe.config.loading import LoadedConfig

_SOURCE_HELP = "A path, sample:aloha_pen, or hf://datasets/owner/name[@revision]."
Source = Annotated[str | None, typer.Option(metavar="PATH", help=_SOURCE_HELP)]


def inspect(
    path: Annotated[str, typer.Argument(help=_SOURCE_HELP)],
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Say what a source holds and what is wrong with it.

    To try settings on it, write --set datasets.source.KEY=VALUE.
    """
    loaded = load(config, assignments, results, {("datasets", BARE_SOURCE, "source"): path})
    from egopipe.stages.convert.inspect import inspect_source

    inspect_source(path, loaded.config.dataset(BARE_SOURCE), loaded.layout)


def fetch(
    dataset: Annotated[str | None, typer.Option(metavar="NAME", help="Download this dataset.")] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Download this run's pretrained model.")
    ] = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Do the downloads now, so that later stages need no network."""
    if dataset is None and run is None:
        raise InputError("Give --dataset NAME, --run NAME or both.")
    loaded = load(config, assignments, results)
    from egopipe.stages.fetch import fetch_dataset, fetch_run

    if dataset is not None:
        fetch_dataset(loaded, dataset)
    if run is not None:
        fetch_run(loaded, run)


def convert(
    dataset: Dataset,
    source: Source = None,
    part: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Convert only share N, from 0, of the dataset's conversion_jobs."
        ),
    ] = None,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Decode a dataset's recordings once, into a zarr store."""
    loaded = load(config, assignments, results, {("datasets", dataset, "source"): source})
    from egopipe.stages.convert.run import ensure_store
    from egopipe.stages.project import Plan

    with Plan(loaded.config, loaded.layout) as plan:
        if part is not None:
            from egopipe.stages.convert.run import convert_part

            convert_part(plan, dataset, part, threads=threads)
            return
        store = ensure_store(plan, dataset, threads=threads, repair=True)
    if source is not None:
        _remember(loaded, dataset, source)
    print(f"{dataset} is ready: {len(store.episodes)} episodes in {loaded.layout.dataset(dataset)}")


def normstats(
    dataset: Annotated[str | None, typer.Option(metavar="NAME", help="The dataset's name.")] = None,
    source: Source = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Cover all episodes of --source, without converting.")
    ] = None,
    horizon: Annotated[int | None, typer.Option(metavar="N", help="Steps in an action chunk.")] = None,
    delta: Annotated[
        str | None, typer.Option(metavar="DIMS", help="Dimensions relative to the state, such as 0-5,7-12.")
    ] = None,
    convention: Annotated[str | None, typer.Option(metavar="NAME", help="aloha or egocentric.")] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="One pass, with a bound on the quantiles' error.")
    ] = False,
    max_frames: Annotated[
        int | None, typer.Option(metavar="N", help="Use a seeded sample of frames.")
    ] = None,
    compare: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show how another file differs.")
    ] = None,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Compute exact normalization statistics, for openpi too."""
    if dataset is None and (source is None or out is None):
        raise InputError("Give --dataset NAME, or --source PATH with --out FILE.")
    # Most of this command's time is imports, whose new objects the collector would walk again and again.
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
    loaded = load(
        config, assignments, results, {("datasets", name, *keys): value for keys, value in flags.items()}
    )
    from egopipe.stages.normstats.run import normstats_of_dataset, normstats_of_source
    from egopipe.stages.project import Plan

    if out is not None:
        normstats_of_source(loaded.config.dataset(name), loaded.layout, out, threads=threads, compare=compare)
        return
    with Plan(loaded.config, loaded.layout) as plan:
        normstats_of_dataset(plan, name, threads=threads, compare=compare)
    if source is not None:
        _remember(loaded, name, source)


def verify(
    dataset: Dataset, config: ConfigFiles = None, assignments: Assignments = None, results: Results = None
) -> None:
    """Check every file of a store against its checksum."""
    loaded = load(config, assignments, results)
    loaded.config.dataset(dataset)
    from egopipe.stages.convert.verify import verify as verify_store

    verify_store(loaded.layout, dataset)


def _remember(loaded: "LoadedConfig", dataset: str, source: str) -> None:
    """Let later commands find a dataset that was given with --source."""
    from egopipe.config.registry import register

    configured = [layer for layer in loaded.file_layers if layer.mentions(("datasets", dataset, "source"))]
    if not configured:
        register(loaded.layout, dataset, loaded.values["datasets"][dataset])
    elif (other := configured[-1].values["datasets"][dataset]["source"]) != source:
        console.warn(
            f"{configured[-1].origin} gives {dataset} the source {other}, and later commands follow "
            "the config. To train on this source, edit that entry or convert under another name."
        )
