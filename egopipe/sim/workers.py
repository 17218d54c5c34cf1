"""A `Simulator` in a child process, whose methods are called through a pipe.

multiprocessing's own processes would either fork torch's threads or import the caller's script again. No
process both renders and loads torch, since Triton crashes one in which Mesa has rendered.
"""

import os
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from egopipe.base.errors import EgopipeError, InputError
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.wiring import EnvSpec

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
_ONE_THREAD["LP_NUM_THREADS"] = "0"  # Mesa's software renderer then works in the calling thread
_SECONDS_TO_EXIT = 2


class Worker:
    """One child process. It begins by trying the environment, and the first `receive` gives its `EnvSpec`."""

    def __init__(self, settings: RolloutSettings) -> None:
        self._env = settings.env
        self._pipe, theirs = Pipe()
        with theirs:
            # With -m, a module in the project's folder can register the environment.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | {"PYGAME_HIDE_SUPPORT_PROMPT": "1"},
                process_group=0,  # Ctrl-C is for the parent, which then ends its workers
            )
        self._pipe.send(settings)
        self._pipe.send(("configure", (settings,)))

    def call(self, method: str, *arguments: Any) -> Any:
        with suppress(ConnectionError):  # `receive` explains it
            self._pipe.send((method, arguments))
        return self.receive()

    def receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise InputError(
                f"The simulator of {self._env} died with status {self._process.wait()}. Check that it runs "
                "by itself. If memory ran out, lower rollout.batch or --threads."
            ) from None
        if isinstance(answer, EgopipeError):
            raise answer
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_EXIT)
        self.kill()
        self._process.wait()


@contextmanager
def started_workers(settings: RolloutSettings, count: int) -> Iterator[list[Worker]]:
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Worker(settings))) for _ in range(count)]


class WorkerPool:
    """Workers for any number of threads to call. They start when needed, and end with the pool."""

    def __init__(self, settings: RolloutSettings, most: int) -> None:
        self._settings, self._turns = settings, threading.Semaphore(most)
        first = Worker(settings)
        self._idle = [first]
        weakref.finalize(self, _close_all, self._idle)
        self.env: EnvSpec = first.receive()

    def call(self, method: str, *arguments: Any) -> Any:
        with self._turns, ExitStack() as unless_it_answers:
            try:
                worker = unless_it_answers.enter_context(closing(self._idle.pop()))
            except IndexError:
                worker = unless_it_answers.enter_context(closing(Worker(self._settings)))
                worker.receive()
            answer = worker.call(method, *arguments)
            unless_it_answers.pop_all()
            self._idle.append(worker)
            return answer


def _close_all(workers: list[Worker]) -> None:
    for worker in workers:
        worker.close()


def _serve(pipe: Connection) -> None:
    from egopipe.sim.simulator import Simulator

    settings = pipe.recv()
    simulator = Simulator(settings)
    while True:
        method, arguments = pipe.recv()
        try:
            answer = getattr(simulator, method)(*arguments)
        except EgopipeError as error:
            answer = error
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            answer = InputError(
                f"{settings.env} failed at line {place.lineno} of {place.filename} with "
                f"{type(error).__name__}: {error}. Check rollout.options, and that the environment runs and "
                "renders by itself."
            )
        pipe.send(answer)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent is done, or dead
        _serve(Connection(int(sys.argv[1])))
