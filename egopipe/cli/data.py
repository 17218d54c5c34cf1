"""The commands on recordings and datasets."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.cli.options import (
    BARE_SOURCE,
    Assignments,
    ConfigFiles,
    Dataset,
    Force,
    Results,
    Settings,
    Threads,
    open_dag,
)
from egopipe.layout import for_each_source

if TYPE_CHECKING:
    from egopipe.config.loading import LoadedConfig

_SOURCE_HELP = "A path, a glob, sample:aloha_pen, or hf://datasets/owner/name[/path][@revision]."
SourceOption = Annotated[str | None, typer.Option(metavar="PATH", help=_SOURCE_HELP)]


def inspect(
    path: Annotated[list[str] | None, typer.Argument(help=f"{_SOURCE_HELP} Several are merged.")] = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Look at this dataset, with its settings.")
    ] = None,
) -> None:
    """Say what a source holds and what is wrong with it.

    To try settings on a path, write --set datasets.source.KEY=VALUE.
    """
    if not path and dataset is None:
        raise InputError("Give the path of the recordings, or --dataset NAME.")
    name, source = dataset or BARE_SOURCE, path[0] if path and len(path) == 1 else path or None
    loaded = Settings(config, assignments, results).load({("datasets", name, "source"): source})
    from egopipe.commands.inspect import inspect_source

    settings = loaded.config.dataset(name)
    inspect_source(settings.source, settings, loaded.layout)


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
    loaded = Settings(config, assignments, results).load()
    from egopipe.commands.fetch import fetch_dataset, fetch_run

    if dataset is not None:
        fetch_dataset(loaded, dataset)
    if run is not None:
        fetch_run(loaded, run)


def convert(
    dataset: Dataset,
    source: SourceOption = None,
    part: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Convert only share N, from 0, of the dataset's conversion_jobs."
        ),
    ] = None,
    force: Force = False,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Decode a dataset's recordings once, into a zarr store."""
    loaded = Settings(config, assignments, results).load({("datasets", dataset, "source"): source})
    from egopipe.stages.convert.run import convert_dataset, convert_part

    if force and part is not None:
        raise InputError("--force converts the whole dataset again, so leave out --part.")
    with open_dag(loaded, threads, f"convert {dataset}" if force else None) as dag:
        if part is not None:
            with console.logged_to(loaded.layout.dataset(dataset) / f"convert-part-{part}.log"):
                convert_part(dag, dataset, part)
            return
        store = convert_dataset(dag, dataset)
    if source is not None:
        _remember(loaded, dataset)
    print(f"{dataset} is ready: {len(store.episodes)} episodes in {loaded.layout.dataset(dataset)}")


def show(
    dataset: Dataset,
    episode: Annotated[
        str | None, typer.Option(metavar="ID", help="Default: the first, or with --run the first held out.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add this run's view and predictions. It never trains.")
    ] = None,
    chunks: Annotated[
        int, typer.Option(min=1, max=2000, metavar="N", help="Chunks to predict, at most.")
    ] = 64,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: under the dataset's or the run's folder.")
    ] = None,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Play an episode in the browser, with all its cameras beside its traces."""
    settings = Settings(config, assignments, results)
    loaded = settings.load()
    from egopipe.commands.show import run as stage

    with open_dag(loaded, threads) as dag:
        page = stage.show(dag, dataset, episode, run, chunks, out and settings.path(out.expanduser()))
    stage.open_in_browser(page)


def normstats(
    dataset: Annotated[str | None, typer.Option(metavar="NAME", help="The dataset's name.")] = None,
    source: SourceOption = None,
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
    settings = Settings(config, assignments, results)
    loaded = settings.load({("datasets", name, *keys): value for keys, value in flags.items()})
    out, compare = out and settings.path(out), compare and settings.path(compare)
    from egopipe.stages.normstats.run import normstats_of_dataset, normstats_of_source

    if out is not None:
        normstats_of_source(loaded.config.dataset(name), loaded.layout, out, threads=threads, compare=compare)
        return
    with open_dag(loaded, threads, f"normstats {name}" if force else None) as dag:
        normstats_of_dataset(dag, name, compare)
    if source is not None:
        _remember(loaded, name)


def verify(
    dataset: Dataset, config: ConfigFiles = None, assignments: Assignments = None, results: Results = None
) -> None:
    """Check every file of a store against its checksum."""
    loaded = Settings(config, assignments, results).load()
    loaded.config.dataset(dataset)
    from egopipe.commands.verify import verify as verify_store

    verify_store(loaded.layout, dataset)


def _remember(loaded: "LoadedConfig", dataset: str) -> None:
    """Let later commands find a dataset that was given with --source."""
    from egopipe.config.registry import register

    configured = [layer for layer in loaded.file_layers if layer.mentions(("datasets", dataset, "source"))]
    if not configured:
        register(loaded.layout, dataset, loaded.values["datasets"][dataset])
        return
    other = configured[-1].values["datasets"][dataset]["source"]
    if other != for_each_source(loaded.config.dataset(dataset).source, str):
        console.warn(
            f"{configured[-1].origin} gives {dataset} the source {other}, and later commands follow "
            "the config. To train on this source, edit that entry or convert under another name."
        )
