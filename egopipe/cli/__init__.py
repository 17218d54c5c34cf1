"""The command line. Each command imports its stage when it is called, which keeps `--help` quick."""

import errno
import os
import sys
from contextlib import chdir
from pathlib import Path
from typing import Annotated

import typer

from egopipe import __version__
from egopipe.base import console
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.gpus import claimed_gpus
from egopipe.cli import data, deploy, project, rollout, runs

_BAD_PATH = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
)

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
    data.normstats,
    runs.train,
    runs.profile,
    runs.evaluate,
    rollout.rollout,
    runs.abtest,
    deploy.export,
    deploy.serve,
    project.status,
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
    try:
        # A command may move to the project's folder.
        with claimed_gpus(), chdir(Path.cwd()), console.printable_stdout():
            app(arguments, prog_name="egopipe")
    except Exception as error:
        if os.environ.get("EGOPIPE_DEBUG") == "1":
            raise
        explained = _explained(error)
        console.notice(f"Error: {explained}")
        sys.exit(explained.exit_status)


def _explained(error: Exception) -> EgopipeError:
    if isinstance(error, EgopipeError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return EgopipeError(
            f"The disk is full{f' at {error.filename}' if error.filename else ''}. Free some space "
            "(`egopipe clean` lists what is unused) and repeat the command: finished work is kept."
        )
    if isinstance(error, OSError) and error.errno == errno.EFBIG:
        return EgopipeError(
            f"{error.filename or 'A file'} would be larger than `ulimit -f` or the file system allows. "
            "Raise the limit or use another disk, and repeat the command: finished work is kept."
        )
    if isinstance(error, OSError) and error.filename:
        kind = InputError if error.errno in _BAD_PATH else EgopipeError
        return kind(f"{error.filename}: {error.strerror}. Check the path and its permissions.")
    if isinstance(error, RuntimeError) and "home directory" in str(error):  # from Path.expanduser
        return InputError("A path starts with ~NAME, and there is no such user. Your own home is ~/.")
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):  # from Path.resolve
        return InputError(f"{error}. Check the path.")
    return EgopipeError(f"{type(error).__name__}: {error}\nSet EGOPIPE_DEBUG=1 to see where it happened.")
