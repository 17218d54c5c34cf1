"""The options that all stage commands share, and the DAG that they describe."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from egopipe.base import console
from egopipe.layout import for_each_source, local_source
from egopipe.stages import table

if TYPE_CHECKING:
    from egopipe.config.loading import LoadedConfig
    from egopipe.plan.dag import Dag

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
Threads = Annotated[
    int | None, typer.Option(min=1, max=4096, metavar="N", help="Cores to use. Default: all.")
]
Dataset = Annotated[str, typer.Option(metavar="NAME", help="The dataset's name.")]
Run = Annotated[str, typer.Option(metavar="NAME", help="A run in the config.")]
Force = Annotated[
    bool, typer.Option("--force", help="Compute it again, even if it is current. The earlier result is kept.")
]
OtherDataset = Annotated[
    str | None, typer.Option("--dataset", metavar="NAME", help="Use this dataset in place of the run's own.")
]

Snapshots = Annotated[
    bool,
    typer.Option(
        "--snapshots", help="Judge each of the run's snapshots, and plot them by step. It never trains."
    ),
]

# The name under which a source is configured when a command takes a bare path.
BARE_SOURCE = "source"

_PATH_KEYS = ("results", "source", "rollouts")


class Settings:
    """What a command was told about its config. From a subfolder, it moves the process to the project's."""

    def __init__(self, files: list[Path] | None, assignments: list[str] | None, results: Path | None) -> None:
        from egopipe.config.layers import enclosing_project, file_layer
        from egopipe.config.loading import is_snapshot, snakefile_layers

        self._files = [file_layer(file.expanduser()) for file in files or ()]
        self._assignments, self._results = assignments or [], results and str(results)
        self._typed_in: Path | None = None
        if project := enclosing_project(self._files):
            console.notice(f"Using the project in {project}. The paths below start from there.")
            self._typed_in = Path.cwd()
            os.chdir(project)
        if not any(map(is_snapshot, files or ())):
            self._files = [*snakefile_layers(), *self._files]

    def path(self, typed: Path) -> Path:
        """A path from the command line, which starts from the folder that the command was typed in."""
        typed = typed.expanduser()
        if self._typed_in is None or typed.is_absolute() or typed.parts[:1] == ("hf:",):
            return typed
        return Path(os.path.relpath(self._typed_in / typed))

    def _from_the_project(self, typed: str) -> str:
        return str(self.path(Path(typed))) if local_source(typed) else typed

    def load(self, flags: Mapping[tuple[str, ...], Any] | None = None) -> "LoadedConfig":
        """`flags` are a command's own options, under the keys that they set. A None sets nothing."""
        from egopipe.config.layers import key_layer
        from egopipe.config.loading import load_config

        overrides = []
        for keys, value in {("results",): self._results, **(flags or {})}.items():
            if value is not None:
                is_path = self._typed_in and keys[-1] in _PATH_KEYS
                given = for_each_source(value, self._from_the_project) if is_path else value
                overrides.append(key_layer("the command line", keys, given))
        return load_config(self._files, self._assignments, overrides)

    def load_for_run(
        self, run: str, dataset: str | None, flags: Mapping[tuple[str, ...], Any] | None = None
    ) -> "LoadedConfig":
        """Load the config with `dataset`, if it is given, in place of the run's own datasets."""
        loaded = self.load()
        loaded.config.run_entry(run)
        if dataset is not None:
            loaded.config.dataset(dataset)
        flags = {("runs", run, "datasets"): dataset, **(flags or {})}
        return loaded if all(value is None for value in flags.values()) else self.load(flags)


def open_dag(loaded: "LoadedConfig", threads: int | None = None, forced: str | None = None) -> "Dag":
    """`forced` is the label of a step to compute again."""
    return table.open_dag(loaded, threads, [forced] if forced else [])


def warn_of_training(dag: "Dag", run: str, dataset: str | None, instead: str) -> None:
    from egopipe.stages.train.step import warn_of_a_new_training

    if dataset is not None:
        warn_of_a_new_training(dag, run, instead)
