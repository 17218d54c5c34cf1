"""Spread work over threads. Decoding, resizing, JPEG and hashing all release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from itertools import chain, islice
from typing import TypeVar

_BATCH = 4  # items are produced and processed a few at a time, to keep each phase's code in the CPU cache

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Hold it to read a .npy file. NumPy parses the header with `ast`, which Python 3.11 cannot do in two threads.
READING_NPY = threading.Lock()


def in_parallel(
    work: Callable[[_Item], _Result],
    items: Sequence[_Item],
    threads: int,
    stop: threading.Event | None = None,
) -> list[_Result]:
    """Map `work` over the items on threads, and return the results in order.

    The first error, or Ctrl-C, cancels the items that have not started. `stop` is set on the way out, so that
    running ones can end early.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        futures = [pool.submit(work, item) for item in items]
        finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for future in finished:
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        if stop:
            stop.set()
        pool.shutdown()


def streamed(work: Callable[[_Item], _Result], items: Iterable[_Item], threads: int) -> Iterator[_Result]:
    """Map `work` over the items on threads, and yield the results in order.

    Only a few are in memory at once.
    """

    def work_on(batch: list[_Item]) -> list[_Result]:
        return [work(item) for item in batch]

    remaining = iter(items)
    batches = iter(lambda: list(islice(remaining, _BATCH)), [])
    if threads == 1:
        yield from chain.from_iterable(map(work_on, batches))
        return
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[list[_Result]]] = deque()
        for batch in batches:
            running.append(pool.submit(work_on, batch))
            if len(running) > threads:
                yield from running.popleft().result()
        for future in running:
            yield from future.result()
