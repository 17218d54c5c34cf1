"""The commands that look at recordings and datasets, or download them."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.stages.options import (
    BARE_SOURCE,
    SOURCE_HELP,
    ConfigOptions,
    Dataset,
    StageOptions,
)


def inspect(
    options: ConfigOptions,
    path: Annotated[list[str] | None, typer.Argument(help=f"{SOURCE_HELP} Several are merged.")] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Look at this dataset, with its settings.")
    ] = None,
) -> None:
    """Say what a source holds and what is wrong with it, and propose a crop.

    To try a dataset's settings on a path, write --set KEY=VALUE.
    """
    if not path and dataset is None:
        raise InputError("Give the path of the recordings, or --dataset NAME.")
    name, source = dataset or BARE_SOURCE, path[0] if path and len(path) == 1 else path or None
    options.dataset_name = name
    loaded = options.load({("datasets", name, "source"): source})
    from egopipe.commands.inspect import inspect_source

    settings = loaded.config.dataset(name)
    inspect_source(settings.source, settings, loaded.layout)


def fetch(
    options: ConfigOptions,
    dataset: Annotated[str | None, typer.Option(metavar="NAME", help="Download this dataset.")] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Download this run's pretrained model.")
    ] = None,
) -> None:
    """Do the downloads now, so that later stages need no network."""
    if dataset is None and run is None:
        raise InputError("Give --dataset NAME, --run NAME or both.")
    loaded = options.load()
    if dataset is not None:
        from egopipe.data.sources.opening import open_source

        settings = loaded.config.dataset(dataset)
        with console.logged_to(loaded.layout.dataset(dataset) / "fetch.log"):
            source = open_source(settings.source, settings, loaded.layout)
        print(f"{dataset}: the files of {len(source.episodes)} episodes are on this disk.")
    if run is not None:
        pretrained = loaded.config.run(run).model.pretrained_parts()
        if pretrained.hub_names():
            with console.logged_to(loaded.layout.run(run) / "fetch.log"):
                pretrained.download()
        print(f"{run}: its model needs no further download.")


def show(
    options: StageOptions,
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
    serve: Annotated[
        bool,
        typer.Option("--serve", help="Serve the results and all the dataset's episodes to this machine."),
    ] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port for --serve. Default: any free one.")
    ] = 0,
) -> None:
    """Play an episode in the browser, with all its cameras beside its traces."""
    if (out and serve) or (port and not serve):
        raise InputError("--out names the file of one page, and --port is for --serve, which writes no file.")
    loaded = options.load()
    from egopipe.commands.show import run as viewer

    if serve:
        with options.open_dag(loaded) as dag:
            server, address = viewer.start_server(dag, dataset, episode, run, chunks, port)
        viewer.serve(server, address)
        return
    with options.open_dag(loaded) as dag:
        page = viewer.show(dag, dataset, episode, run, chunks, out and options.path(out.expanduser()))
    viewer.open_in_browser(page.resolve().as_uri())


def verify(
    options: ConfigOptions,
    dataset: Dataset,
) -> None:
    """Check every file of a store against its checksum."""
    loaded = options.load()
    loaded.config.dataset(dataset)
    from egopipe.commands.verify import verify as verify_store

    verify_store(loaded.layout, dataset)
