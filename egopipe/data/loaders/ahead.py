"""Build batches on threads, ahead of the consumer, and yield them in order.

All threads work on the oldest unfinished batch instead of each building its own. Batches therefore arrive one
by one and not in bursts, and memory does not grow with the number of threads.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

from egopipe.base.machine import usable_cores
from egopipe.data.loaders.schedule import whole_number

BATCHES_AHEAD = 4
_MOST_DEFAULT_THREADS = 16


@dataclass(frozen=True)
class BatchJob:
    """The work for one batch: parts that may run in parallel, and a last call that returns the batch."""

    parts: Sequence[Callable[[], None]]
    finish: Callable[[], Any]


def thread_count(threads: int | None) -> int:
    """Validate a number of threads. The default is one for each usable core, up to a limit."""
    if threads is None:
        return min(usable_cores(), _MOST_DEFAULT_THREADS)
    return whole_number("threads", threads, 1)


def run_ahead(
    plan: Callable[[int], BatchJob], steps: Iterable[int], threads: int
) -> Generator[Any, None, None]:
    """Yield each step's batch, or raise its error when its turn comes.

    Closing the generator ends the threads.
    """
    workers: list[threading.Thread] = []
    pool = ThreadPoolExecutor(threads, "egopipe-loader", lambda: workers.append(threading.current_thread()))
    upcoming = (_RunningJob(pool, plan, step).batch for step in steps)
    try:
        pending = deque(islice(upcoming, BATCHES_AHEAD))
        while pending:
            pending.extend(islice(upcoming, 1))
            yield pending.popleft().result()
    finally:
        # The garbage collector may close an abandoned loop on a worker thread, which cannot join itself.
        pool.shutdown(wait=threading.current_thread() not in workers, cancel_futures=True)


class _RunningJob:
    """One job on the pool. No thread waits for another: the one that ends the last part finishes the job."""

    def __init__(self, pool: ThreadPoolExecutor, plan: Callable[[int], BatchJob], step: int) -> None:
        self.batch: Future[Any] = Future()
        self._pool = pool
        self._lock = threading.Lock()
        self._parts_left = 0
        pool.submit(self._guarded, self._start, plan, step)

    def _start(self, plan: Callable[[int], BatchJob], step: int) -> None:
        job = plan(step)
        self._parts_left = len(job.parts)
        for part in job.parts:
            self._pool.submit(self._guarded, self._run_part, part, job)
        if not job.parts:
            self.batch.set_result(job.finish())

    def _run_part(self, part: Callable[[], None], job: BatchJob) -> None:
        part()
        with self._lock:
            self._parts_left -= 1
            was_last = self._parts_left == 0
        if was_last:
            self.batch.set_result(job.finish())

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        """Run `work`, and pass any error on to the batch's future."""
        try:
            work(*arguments)
        except BaseException as error:  # a lost error would leave the consumer waiting forever
            with self._lock:
                if not self.batch.done():
                    self.batch.set_exception(error)
