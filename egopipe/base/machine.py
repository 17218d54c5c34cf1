"""What this machine has, and the record of it that each artifact carries."""

import gc
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from egopipe import __version__


def usable_cores() -> int:
    """The cores that this process may run on, which a scheduler can make fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def allows_fast_paths() -> bool:
    """A machine whose GPU fails `doctor --gpu` can turn them off for every run and model."""
    return os.environ.get("EGOPIPE_FAST_PATHS") != "0"


def launched_rank() -> tuple[int, int]:
    """This process's rank and the number of ranks, which are known before they connect."""
    if "LOCAL_RANK" not in os.environ:
        return 0, 1
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def provenance(packages: Iterable[str]) -> dict[str, Any]:
    from importlib.metadata import version

    return {
        "packages": {"egopipe": __version__, **{name: version(name) for name in packages}},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": usable_cores(),
    }
