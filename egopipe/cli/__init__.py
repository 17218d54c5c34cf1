"""The command line. A command imports what it computes with only when called, so `--help` is quick."""

import os
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import wraps
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

import typer

from egopipe import __version__
from egopipe.base import console
from egopipe.base.errors import explained
from egopipe.base.gpus import claimed_gpus
from egopipe.cli import data, deploy, project, trainings
from egopipe.cli.addresses import with_addresses
from egopipe.stages.table import STAGES


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `options` parameter by the fields of its dataclass, which Typer can read."""
    own = dict(signature(command).parameters)
    if "options" not in own:
        return command
    options_class = own.pop("options").annotation
    shared = signature(options_class).parameters

    @wraps(command)
    def expanded(**values: Any) -> None:
        options = options_class(**{name: values.pop(name) for name in shared})
        options.run_name, options.dataset_name = values.get("run"), values.get("dataset")
        command(options=options, **values)

    parameters = [*own.values(), *shared.values()]
    expanded.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded


app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: list[Callable[..., None]] = [
    project.init,
    data.inspect,
    data.fetch,
    *(resolve_name(stage.command) for stage in STAGES.values() if stage.command),
    deploy.export,
    deploy.serve,
    data.show,
    project.status,
    trainings.runs,
    trainings.snapshot,
    trainings.describe,
    trainings.compare,
    data.verify,
    project.clean,
    deploy.doctor,
    project.reference,
]
for _command in _COMMANDS:
    app.command()(with_addresses(_with_shared_options(_command)))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"egopipe {__version__}")
        raise typer.Exit


@app.callback()
def _egopipe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """From robot and egocentric recordings to a trained policy."""


def run_command(arguments: list[str] | None) -> None:
    """Run a command, and let its errors through."""
    # By default torch's idle threads spin so long that one other busy program slows training severalfold.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # A command may move to the project's folder.
    with claimed_gpus(), chdir(Path.cwd()), console.printable_stdout():
        app(arguments, prog_name="egopipe")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Exit with 0 on success, 2 for a mistake in input or config, and 1 for anything else."""
    try:
        run_command(arguments)
    except Exception as error:
        if os.environ.get("EGOPIPE_DEBUG") == "1":
            raise
        console.notice(f"Error: {explained(error)}")
        sys.exit(explained(error).exit_status)
