"""Decides, for all commands at once, which paths may be addresses, and uploads what goes to one."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import wraps
from inspect import signature
from io import StringIO
from pathlib import Path
from typing import Any, TextIO, cast

from typer.models import OptionInfo

from egopipe.base import console
from egopipe.base.addresses import (
    BucketAddress,
    bucket_address,
    refuse_address,
    refuse_remote_results,
    scheme_of,
)
from egopipe.layout import CONVERTED, HISTORY

_DESTINATIONS = ("out", "record")
_NOT_UPLOADED = (HISTORY, CONVERTED)
_NEVER_UPLOADS = ("show",)  # its page links to files on this disk


def with_addresses(command: Callable[..., None]) -> Callable[..., None]:
    """Let `--out` and `--record` be in object storage, and a path whose help offers `hf://` be any address.

    An address in any other path is refused.
    """
    parameters = signature(command).parameters

    @wraps(command)
    def checked(**values: Any) -> None:
        destinations = {}
        for name, given in values.items():
            for path in given if isinstance(given, list) else [given]:
                if not isinstance(path, Path):
                    continue
                declared, address = parameters[name].annotation.__metadata__[-1], bucket_address(path)
                if name == "results":
                    refuse_remote_results("--results", path)
                elif address and name in _DESTINATIONS and command.__name__ not in _NEVER_UPLOADS:
                    destinations[name] = address, declared.metavar == "FILE"
                elif not ((address or scheme_of(path) == "hf") and "hf://" in (declared.help or "")):
                    refuse_address(f"--{name}" if isinstance(declared, OptionInfo) else f"The {name}", path)
        if destinations:
            _run_and_upload(command, values, destinations)
        else:
            command(**values)

    return checked


def _run_and_upload(
    command: Callable[..., None], values: dict[str, Any], destinations: dict[str, tuple[BucketAddress, bool]]
) -> None:
    """Run a command with local paths for these parameters. It says that they are ready once that is true."""
    from egopipe.base.uploads import uploaded

    with ExitStack() as stack:
        local = {
            name: stack.enter_context(uploaded(*each, _NOT_UPLOADED)) for name, each in destinations.items()
        }
        names = {str(local[name]): str(address) for name, (address, _) in destinations.items()}
        with redirect_stdout(printed := StringIO()), redirect_stderr(_renaming(sys.stderr, names)):
            command(**values | local)
    _renaming(sys.stdout, names).write(printed.getvalue())


def _renaming(stream: TextIO, names: dict[str, str]) -> TextIO:
    """Return a stream that shows each address in place of its local copy."""

    class Renaming(console.PrintableStream):
        def write(self, text: str) -> int:
            shown = text
            for path, address in names.items():
                shown = shown.replace(path, address)
            self.unfiltered.write(shown)
            return len(text)

    return cast(TextIO, Renaming(stream))
