"""The command-line options that commands share.

A command takes one parameter of type `ConfigOptions` or `StageOptions`, which stands for all of that class's
options. `egopipe --help` imports this module, so the config is imported only when it is loaded.
"""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from egopipe.base import console
from egopipe.base.addresses import is_remote
from egopipe.layout import for_each_source, local_source
from egopipe.stages.table import open_dag

if TYPE_CHECKING:
    from egopipe.config.layers import Layer
    from egopipe.config.loading import LoadedConfig
    from egopipe.plan.dag import Dag

Threads = Annotated[
    int | None, typer.Option(min=1, max=4096, metavar="N", help="Cores to use. Default: all.")
]
Dataset = Annotated[str, typer.Option(metavar="NAME", help="The dataset's name.")]
Run = Annotated[str, typer.Option(metavar="NAME", help="A run in the config.")]
TrainedRun = Annotated[
    str | None, typer.Option(metavar="NAME", help="A run in the config; trained first if stale.")
]
Checkpoint = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="A model.ckpt or its hf://, s3:// or gs:// address, in place of --run."
    ),
]
Force = Annotated[
    bool, typer.Option("--force", help="Compute it again, even if it is current. The earlier result is kept.")
]
OtherDataset = Annotated[
    str | None, typer.Option("--dataset", metavar="NAME", help="Use this dataset in place of the run's own.")
]
Snapshots = Annotated[
    bool,
    typer.Option(
        "--snapshots", help="Evaluate each of the run's snapshots, and plot them by step. It never trains."
    ),
]
Ema = Annotated[
    bool | None,
    typer.Option(
        "--ema/--no-ema",
        help="The moving average of the weights, or the last step's. Default: the average, if there is one.",
    ),
]
Robot = Annotated[
    str | None, typer.Option(metavar="NAME", help="The dataset that a co-trained model acts as.")
]
SOURCE_HELP = (
    "A path, a glob, sample:aloha_pen, sim:metaworld, s3://bucket/path, gs://bucket/path or "
    "hf://datasets/owner/name[/path][@revision]."
)
Source = Annotated[str | None, typer.Option(metavar="PATH", help=SOURCE_HELP)]

# The dataset's name in the config when a command takes a bare path.
BARE_SOURCE = "source"

_PATH_KEYS = ("results", "source", "rollouts")

Flags = Mapping[tuple[str, ...], Any]  # a command's own options, under the config keys that they set


@dataclass
class ConfigOptions:
    """--config, --set and --results. Their first use in a subfolder moves the process to the project's."""

    config: Annotated[
        list[Path] | None,
        typer.Option(
            "--config", metavar="FILE", help="A config file; later ones win. Default: config/config.yaml."
        ),
    ] = None
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override one dotted key: of the config, or of the --run or --dataset. The value is YAML.",
        ),
    ] = None
    results: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for outputs. Default: results.")
    ] = None

    # The command's own --run and --dataset, whose keys --set may name directly.
    run_name: str | None = field(default=None, init=False)
    dataset_name: str | None = field(default=None, init=False)

    def load(self, flags: Flags | None = None) -> "LoadedConfig":
        """Load the config, with `flags` on top. A flag of None sets nothing."""
        from egopipe.config.improve import split_round
        from egopipe.config.layers import key_layer
        from egopipe.config.loading import load_config

        files, typed_in = self._project
        overrides = []
        for keys, value in {("results",): self.results and str(self.results), **(flags or {})}.items():
            if value is None:
                continue
            if keys[0] == "runs":  # a round has the settings of its run
                keys = (keys[0], split_round(keys[1])[0], *keys[2:])
            is_path = typed_in and keys[-1] in _PATH_KEYS
            given = for_each_source(value, self.source_path) if is_path else value
            overrides.append(key_layer("the command line", keys, given))
        run = self.run_name and split_round(self.run_name)[0]
        return load_config(files, self.assignments or [], overrides, run, self.dataset_name)

    def load_for_run(
        self, run: str, dataset: str | None = None, flags: Flags | None = None
    ) -> "LoadedConfig":
        """Load the config and check that it has the run. `dataset` replaces the run's own datasets."""
        loaded = self.load()
        loaded.config.run_entry(run)
        if dataset is not None:
            loaded.config.dataset(dataset)
        flags = {("runs", run, "datasets"): dataset, **(flags or {})}
        return loaded if all(value is None for value in flags.values()) else self.load(flags)

    def path(self, typed: Path) -> Path:
        """Return a path from the command line as seen from the project's folder."""
        typed, (_, typed_in) = typed.expanduser(), self._project
        if typed_in is None or typed.is_absolute() or is_remote(typed):
            return typed
        return Path(os.path.relpath(typed_in / typed))

    def source_path(self, typed: str) -> str:
        """Return a source from the command line as seen from the project's folder."""
        from egopipe.config.datasets import spelled_out

        if not local_source(typed):
            return typed
        path = self.path(Path(typed))
        is_public = not os.path.lexists(path) and spelled_out(typed) != typed
        return spelled_out(typed) if is_public else str(path)

    @cached_property
    def _project(self) -> tuple[list["Layer"], Path | None]:
        """Enter the project's folder. Return its config files, and the folder that was left, if any."""
        from egopipe.config.layers import enclosing_project, file_layer
        from egopipe.config.loading import is_snapshot, snakefile_layers

        files, typed_in = [file_layer(file.expanduser()) for file in self.config or ()], None
        if project := enclosing_project(files):
            console.notice(f"Using the project in {project}. The paths below start from there.")
            typed_in = Path.cwd()
            os.chdir(project)
        if not any(map(is_snapshot, self.config or ())):
            files = [*snakefile_layers(), *files]
        return files, typed_in


@dataclass
class StageOptions(ConfigOptions):
    """The config's options and --threads, for a command that computes something."""

    threads: Threads = None

    def open_dag(self, loaded: "LoadedConfig", forced: str | None = None) -> AbstractContextManager["Dag"]:
        """Open the DAG, and keep the site current. `forced` is a step to repeat, as in "train pi05"."""
        from egopipe.report.site.renewal import kept_current

        return kept_current(open_dag(loaded, self.threads, [forced] if forced else []))
