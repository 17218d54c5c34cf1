"""Facts about this machine and process, and the provenance that each artifact records."""

import gc
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egopipe import __version__


def usable_cores() -> int:
    """Return the number of cores that this process may run on, which a scheduler may have limited."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def user_cache() -> Path:
    """Return the folder for what egopipe keeps between projects, and can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "egopipe"


def allows_fast_paths() -> bool:
    """Return False if EGOPIPE_FAST_PATHS=0, which turns fast paths off for every run and model.

    That is for a machine whose GPU fails `doctor --gpu`.
    """
    return os.environ.get("EGOPIPE_FAST_PATHS") != "0"


def launched_rank() -> tuple[int, int]:
    """Return this process's rank and the world size from the launcher's environment, before ranks connect."""
    if "LOCAL_RANK" not in os.environ:
        return 0, 1
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause Python's cyclic garbage collector in the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def provenance(packages: Iterable[str]) -> dict[str, Any]:
    """Return the versions of egopipe, these packages and Python, with a description of the machine."""
    from importlib.metadata import version

    return {
        "packages": {"egopipe": __version__, **{name: version(name) for name in packages}},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": usable_cores(),
    }
