"""Print notices and progress to standard error, and copy them to the running stage's log."""

import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Protocol, TextIO, cast

SECONDS_BETWEEN_LINES = 10.0

# Control characters but for tab and newline, and the surrogates that stand for a file name's bad bytes.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

_silent = False
_logs: list[Path] = []


class Advance(Protocol):
    """The callback of `progress`: it adds `amount` to the work done, and shows `detail` beside it."""

    def __call__(self, amount: int = 1, detail: str | None = None) -> None: ...


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on, as in `\\x1b[2J`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class PrintableStream:
    """A stream wrapper that passes all text through `printable`."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        encoding = self.unfiltered.encoding or "utf-8"
        self.unfiltered.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def printable_stdout() -> redirect_stdout[TextIO]:
    """Return a context in which `print` is safe for text from recordings, configs and file names."""
    return redirect_stdout(cast(TextIO, PrintableStream(sys.stdout)))


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    """Hide notices and progress in the block, as on all ranks but the first. Logs still get them."""
    global _silent
    before, _silent = _silent, silent or _silent
    try:
        yield
    finally:
        _silent = before


@contextmanager
def logged_to(log: Path) -> Iterator[None]:
    """Append the block's notices and Python warnings to a file, along with any error that ends it."""
    show = warnings.showwarning

    def show_and_log(message: Any, category: type[Warning], *place: Any, **options: Any) -> None:
        _append(log, f"{category.__name__}: {message}")
        show(message, category, *place, **options)

    _logs.append(log)
    warnings.showwarning = show_and_log
    try:
        with errors_logged_to(log):
            yield
    finally:
        _logs.remove(log)
        warnings.showwarning = show


@contextmanager
def errors_logged_to(log: Path) -> Iterator[None]:
    """Append any error that ends the block to a file, and raise it again."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        _append(log, f"Error: {str(error) or type(error).__name__}")
        raise


def record(message: str) -> None:
    """Write a line to the open logs without showing it."""
    for log in _logs:
        _append(log, message)


def _append(log: Path, message: str) -> None:
    # A log that cannot be written, for example before its folder exists, must not stop the work.
    with suppress(OSError), log.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {printable(message)}\n")


def notice(message: str) -> None:
    """Print a message to standard error, and write it to the open logs."""
    record(message)
    # Plain print, not Rich: the message holds users' text, which must not be read as markup.
    if not _silent:
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Print and log a warning."""
    notice(f"Warning: {message}")


@contextmanager
def progress(label: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    """Show progress as a bar on a terminal, and as occasional lines elsewhere.

    It yields a function that any thread may call to report work done.
    """
    # Snakemake's jobs share one terminal, where several bars would draw over each other.
    if sys.stderr.isatty() and not _silent and not os.environ.get("EGOPIPE_PLAIN_PROGRESS"):
        with _bar(label, total, unit, done) as advance:
            yield advance
    else:
        yield _Lines(label, total, unit, done)


@contextmanager
def _bar(label: str, total: int, unit: str, done: int) -> Iterator[Advance]:
    from rich import progress as columns
    from rich.console import Console  # noqa: TID251

    # The bar replaces standard output with its own stream, so that needs filtering too.
    with (
        columns.Progress(
            columns.TextColumn("{task.description}", markup=False),
            columns.BarColumn(),
            columns.MofNCompleteColumn(),
            columns.TextColumn(f"{unit},"),
            columns.TimeRemainingColumn(),
            columns.TextColumn("left {task.fields[detail]}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=4,
        ) as bar,
        printable_stdout(),
    ):
        task = bar.add_task(printable(label), total=total, completed=done, detail="")

        def advance(amount: int = 1, detail: str | None = None) -> None:
            bar.advance(task, amount)
            if detail is not None:
                bar.update(task, detail=printable(detail))

        yield advance


class _Lines:
    """Progress as a plain line every `SECONDS_BETWEEN_LINES`."""

    def __init__(self, label: str, total: int, unit: str, done: int) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = self._done_at_start = done
        self._detail = ""
        self._started = self._last_line = time.monotonic()
        self._lock = threading.Lock()

    def __call__(self, amount: int = 1, detail: str | None = None) -> None:
        with self._lock:
            self._done += amount
            self._detail = self._detail if detail is None else f", {detail}"
            now = time.monotonic()
            if now - self._last_line < SECONDS_BETWEEN_LINES or self._done == self._done_at_start:
                return
            self._last_line = now
            seconds_each = (now - self._started) / (self._done - self._done_at_start)
            left = timedelta(seconds=round(seconds_each * max(0, self._total - self._done)))
            notice(f"{self._label}: {self._done}/{self._total} {self._unit}, {left} left{self._detail}")
