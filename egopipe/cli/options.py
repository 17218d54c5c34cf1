"""The options that all stage commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from egopipe.config.loading import LoadedConfig

ConfigFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--config", metavar="FILE", help="A config file; later ones win. Default: config/config.yaml."
    ),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override one dotted key; the value is read as YAML."),
]
Results = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder for outputs. Default: results.")
]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Cores to use. Default: all.")]
Dataset = Annotated[str, typer.Option(metavar="NAME", help="The dataset's name.")]
Run = Annotated[str, typer.Option(metavar="NAME", help="A run in the config.")]

# The name under which a source is configured when a command takes a bare path.
BARE_SOURCE = "source"


def load(
    files: list[Path] | None,
    assignments: list[str] | None,
    results: Path | None,
    flags: Mapping[tuple[str, ...], Any] | None = None,
) -> "LoadedConfig":
    """`flags` are a command's own options, under the keys that they set. Those left at None set nothing."""
    from egopipe.config.layers import key_layer
    from egopipe.config.loading import load_config

    given = {("results",): results and str(results), **(flags or {})}
    overrides = [
        key_layer("the command line", keys, value) for keys, value in given.items() if value is not None
    ]
    return load_config(files or (), assignments or (), overrides)


def load_for_run(
    files: list[Path] | None,
    assignments: list[str] | None,
    results: Path | None,
    run: str,
    dataset: str | None,
) -> "LoadedConfig":
    """The config, with `dataset`, if given, in place of the run's own datasets."""
    loaded = load(files, assignments, results)
    loaded.config.run_entry(run)
    if dataset is None:
        return loaded
    loaded.config.dataset(dataset)
    return load(files, assignments, results, {("runs", run, "datasets"): dataset})
