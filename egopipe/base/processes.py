"""Run egopipe itself in a child process."""

import os
import subprocess
import sys
from collections.abc import Sequence

from egopipe.base.errors import EgopipeError, InputError

EGOPIPE = (sys.executable, "-m", "egopipe")


def run_egopipe(arguments: Sequence[str], failure: str, **environment: str) -> None:
    """Run a command with extra environment variables. If it fails, raise an error with the text `failure`."""
    environment |= {"EGOPIPE_PLAIN_PROGRESS": "1"}
    if status := subprocess.call([*EGOPIPE, *arguments], env=os.environ | environment):
        raise child_error(status, failure)


def child_error(status: int, message: str) -> EgopipeError:
    """Return an error for a failed child: an `InputError` if its exit status says that the input was bad."""
    return InputError(message) if status == InputError.exit_status else EgopipeError(message)
