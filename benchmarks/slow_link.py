"""A relay on loopback that holds back a server's replies, as a larger model or a network would."""

import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import ServerConnection, serve


@contextmanager
def slow_link(url: str, least: float, most: float) -> Iterator[str]:
    """Yield the URL of a relay that sends no reply sooner than `least` to `most` seconds after its request.

    The relay has a process of its own, so that it does not compete for the robot's interpreter.
    """
    command = [sys.executable, "-m", __name__, url, str(least), str(most)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def relay(client: ServerConnection) -> None:
    url, least, most = sys.argv[1], *map(float, sys.argv[2:])
    with suppress(ConnectionClosed, OSError), connect(url, compression=None, proxy=None) as server:
        client.send(server.recv())
        for request in client:
            due = time.monotonic() + random.uniform(least, most)
            server.send(request)
            reply = server.recv()
            time.sleep(max(0, due - time.monotonic()))
            client.send(reply)


if __name__ == "__main__":
    with serve(relay, "127.0.0.1", 0, compression=None, max_size=None) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        print(f"ws://127.0.0.1:{listening.socket.getsockname()[1]}", flush=True)
        sys.stdin.read()
