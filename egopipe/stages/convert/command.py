"""`egopipe convert`."""

from typing import TYPE_CHECKING, Annotated

import typer

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.layout import for_each_source
from egopipe.stages.options import (
    Dataset,
    Force,
    Source,
    StageOptions,
)

if TYPE_CHECKING:
    from egopipe.config.loading import LoadedConfig


def convert(
    options: StageOptions,
    dataset: Dataset,
    source: Source = None,
    part: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Convert only part N, from 0, of the dataset's conversion_jobs."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Decode a dataset's recordings once, into a zarr store."""
    loaded = options.load({("datasets", dataset, "source"): source})
    from egopipe.stages.convert.run import convert_dataset, convert_part

    if force and part is not None:
        raise InputError("--force converts the whole dataset again, so leave out --part.")
    with options.open_dag(loaded, f"convert {dataset}" if force else None) as dag:
        if part is not None:
            with console.logged_to(loaded.layout.dataset(dataset) / f"convert-part-{part}.log"):
                convert_part(dag, dataset, part)
            return
        store = convert_dataset(dag, dataset)
    if source is not None:
        remember_source(loaded, dataset)
    print(f"{dataset} is ready: {len(store.episodes)} episodes in {loaded.layout.dataset(dataset)}")


def remember_source(loaded: "LoadedConfig", dataset: str) -> None:
    """Register a dataset that was given with --source, so that later commands find it."""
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
