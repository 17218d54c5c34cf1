"""A `Simulator` in a child process, whose methods are called through a pipe.

multiprocessing's own processes would either fork torch's threads or import the caller's script again.
"""

import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from egopipe.base.errors import EgopipeError, InputError
from egopipe.config.rollout import RolloutSettings

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
_SECONDS_TO_EXIT = 2


class Worker:
    """It begins by trying the environment, and the first `receive` gives that `EnvSpec`."""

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
        self._pipe.send(("offer", ()))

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
