"""Turn SIGTERM, SIGUSR1 and Ctrl-C into a request to save and exit."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from egopipe.base import console

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
SECONDS_TO_END_A_STEP = 60.0
_SAME_KEYPRESS_S = 1.0  # a launcher may pass on a Ctrl-C that the terminal has already delivered


class StopRequest:
    """Whether training should stop after the current step."""

    def __init__(self, stop_with_parent: bool) -> None:
        self.signalled = False
        self.saving = False  # while this is set, the watchdog does not time out
        self._parent = os.getppid() if stop_with_parent else None

    @property
    def requested(self) -> bool:
        # A rank whose launcher was killed would otherwise keep training and hold the run's lock.
        return self.signalled or self._parent not in (None, os.getppid())


@contextmanager
def stop_on_signals(stop_with_parent: bool) -> Iterator[StopRequest]:
    """Yield a request that a signal sets, or with `stop_with_parent` the death of the parent process."""
    request = StopRequest(stop_with_parent)
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    watchdog = threading.Thread(target=_watch, args=(receiver, request), name="egopipe-stop", daemon=True)
    watchdog.start()
    with ExitStack() as undo:
        undo.callback(watchdog.join)
        undo.callback(sender.close)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
        for number in SIGNALS:
            undo.callback(
                signal.signal, number, signal.signal(number, lambda *_: setattr(request, "signalled", True))
            )
        yield request


def _watch(receiver: socket.socket, request: StopRequest) -> None:
    """Exit the process if it does not stop in time, or on a second Ctrl-C.

    That frees its device.

    Python runs no signal handler while the main thread hangs in a CUDA call, but the wake-up socket still
    gets a byte.
    """
    asked_at = None
    with receiver:
        while True:
            try:
                received = receiver.recv(1)
            except TimeoutError:
                if not request.saving:
                    _abandon(
                        f"The step did not end within {SECONDS_TO_END_A_STEP:.0f} s of the request to stop."
                    )
                continue
            if not received:
                return
            if received[0] in SIGNALS and asked_at is None:
                asked_at = time.monotonic()
                receiver.settimeout(SECONDS_TO_END_A_STEP)
            elif received[0] == signal.SIGINT and asked_at and time.monotonic() - asked_at > _SAME_KEYPRESS_S:
                _abandon("Interrupted again.")


def _abandon(cause: str) -> None:
    console.notice(
        f"Error: {cause} Exiting without saving; the same command resumes from the last checkpoint."
    )
    os._exit(1)
