import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from egopipe.commands.serve.messages import pack, unpack
from egopipe.commands.serve.responder import Responder
from egopipe.policy.inference import policy_of
from egopipe.policy.model_file import open_model
from tests.support.rollouts import write_toy_model


class Scripted:
    """A server whose action is [the observation's tick, its index in the chunk]. `answers` can stall it."""

    def __init__(self, metadata):
        self.metadata, self.requests, self.extra = dict(metadata), [], {}
        self.answers = threading.Semaphore(10**6)
        self._connections = []

    def converse(self, connection):
        self._connections.append(connection)
        with suppress(ConnectionClosed):
            connection.send(pack(self.metadata))
            for message in connection:
                self.requests.append(request := unpack(message))
                self.answers.acquire(timeout=30)
                actions = np.float32([[request["state"][0], place] for place in range(7)])
                connection.send(self.extra.get("refusal") or pack({"actions": actions, **self.extra}))

    def hang_up(self):
        self._connections[-1].close()

    @contextmanager
    def running(self):
        with serve(self.converse, "127.0.0.1", 0) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            self.url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
            yield self
            self.answers.release(10)


@pytest.fixture(scope="session")
def toy_metadata(tmp_path_factory):
    trained = open_model(write_toy_model(tmp_path_factory.mktemp("toy") / "model.ckpt"))
    return Responder(trained, policy_of(trained, "cpu", 0)).metadata


@pytest.fixture
def server(toy_metadata, monkeypatch):
    monkeypatch.delenv("EGOPIPE_API_KEY", raising=False)
    with Scripted(toy_metadata).running() as scripted:
        yield scripted
