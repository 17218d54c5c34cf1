"""Marks the parts of a sampler that torch.compile may fuse, so that a model is written only once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Runner = Callable[..., Any]
"""Takes a region and its arguments, and returns what the region would."""


class _Current(threading.local):
    runner: Runner | None = None


_current = _Current()


def fusable(region: Callable[..., Any], *arguments: Any) -> Any:
    """Call `region(*arguments)`, through compiled kernels if the policy has been compiled.

    The region is a module or a top-level function, and has no graph break. Calls that differ only in their
    tensors' values share one compilation, so mark a repeated block and not the loop over it.
    """
    return region(*arguments) if _current.runner is None else _current.runner(region, *arguments)


@contextmanager
def regions_run_by(runner: Runner | None) -> Iterator[None]:
    """Hand this thread's `fusable` calls to `runner` in the block."""
    before, _current.runner = _current.runner, runner
    try:
        yield
    finally:
        _current.runner = before
