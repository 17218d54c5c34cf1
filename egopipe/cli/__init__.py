"""The command line. Each command imports its stage when it is called, which keeps `--help` quick."""

import os
import sys
from contextlib import chdir
from pathlib import Path
from typing import Annotated

import typer

from egopipe import __version__
from egopipe.base import console
from egopipe.base.errors import explained
from egopipe.base.gpus import claimed_gpus
from egopipe.cli import data, deploy, evaluate, project, rollout, runs, trainings

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    project.init,
    data.inspect,
    data.fetch,
    data.convert,
    data.show,
    data.normstats,
    runs.train,
    trainings.snapshot,
    runs.profile,
    evaluate.evaluate,
    rollout.rollout,
    runs.abtest,
    runs.sweep,
    deploy.export,
    deploy.serve,
    project.status,
    trainings.runs,
    trainings.describe,
    data.verify,
    project.clean,
    deploy.doctor,
    project.reference,
):
    app.command()(command)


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


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 on success, 2 for a mistake in input or config, and 1 for anything else."""
    # By default torch's idle threads spin so long that one other busy program slows a training many times.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        # A command may move to the project's folder.
        with claimed_gpus(), chdir(Path.cwd()), console.printable_stdout():
            app(arguments, prog_name="egopipe")
    except Exception as error:
        if os.environ.get("EGOPIPE_DEBUG") == "1":
            raise
        console.notice(f"Error: {explained(error)}")
        sys.exit(explained(error).exit_status)
