"""The server on a thread or in a process of its own, and the real openpi-client in another."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgpack
import numpy as np
from websockets.sync.client import connect

from egopipe.commands.serve.access import permitted_address, reserved
from egopipe.commands.serve.messages import pack
from egopipe.commands.serve.responder import Responder
from egopipe.commands.serve.server import PolicyServer
from egopipe.policy.inference import policy_of
from egopipe.policy.model_file import open_model
from tests.support.files import ROOT

OPENPI_PYTHON = Path(os.environ.get("EGOPIPE_OPENPI_PYTHON", ROOT / ".venv-openpi/bin/python"))
WAIT = 30


@contextmanager
def starting(file, api_key=None, before_infer=None, port=0, renames=None, strict=None, seed=0):
    """Start a server on a thread.

    Yields the port and a future URL. `before_infer` runs on the model's thread, also for the warm-up.
    """
    checkpoint = open_model(file)
    policy = policy_of(checkpoint, "cpu", seed)
    if before_infer:
        infer = policy.infer
        policy.infer = lambda *arguments, **keys: before_infer() or infer(*arguments, **keys)
    server = PolicyServer(Responder(checkpoint, policy, renames, strict), api_key, 3)
    url, stop = Future(), threading.Event()

    async def run(bound):
        async with server.running(bound) as address:
            url.set_result(address)
            await asyncio.to_thread(stop.wait)

    address = permitted_address("127.0.0.1", port, has_key=False, allow_anyone=False)
    with reserved(address) as bound, ThreadPoolExecutor(1) as thread:
        port = bound.getsockname()[1]
        finished = thread.submit(asyncio.run, run(bound))
        try:
            yield port, url
        finally:
            stop.set()
            finished.result(WAIT)


@contextmanager
def serving(file, **options):
    with starting(file, **options) as (_, url):
        yield url.result(WAIT)


@contextmanager
def client(url, **options):
    with connect(url, compression=None, max_size=None, proxy=None, **options) as connection:
        connection.metadata = plain_unpack(connection.recv(WAIT))
        yield connection


def ask(connection, message):
    connection.send(pack(message) if isinstance(message, dict) else message)
    reply = connection.recv(WAIT)
    return reply if isinstance(reply, str) else plain_unpack(reply)


@contextmanager
def server_process(checkpoint, *options, **popen_options):
    """Yields the process and its URL, on a free port of loopback."""
    command = [sys.executable, "-m", "egopipe", "serve", f"--checkpoint={checkpoint}", "--port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options) as process:
        try:
            ready = process.stdout.readline()
            assert ready.startswith("Ready on ws://127.0.0.1:"), ready
            yield process, ready.split()[-1]
        finally:
            process.terminate()


def plain_unpack(message):
    """Decode a reply as a client does, without the server's code."""

    def array(entries):
        if b"__ndarray__" not in entries:
            return entries
        return np.frombuffer(entries[b"data"], entries[b"dtype"]).reshape(entries[b"shape"])

    return msgpack.unpackb(message, object_hook=array)


def through_openpi_client(url, requests, orders=None, **options):
    """Send requests with openpi's client, and return each client's answers.

    Each of `orders` lists the requests that one client sends.
    """
    job = {"url": url, "requests": requests, "orders": orders or [list(range(len(requests)))], **options}
    client = subprocess.run(
        [OPENPI_PYTHON, "-I", ROOT / "benchmarks/serve_client.py"],
        input=pack(job),
        env=os.environ | {"no_proxy": "127.0.0.1"},
        capture_output=True,
        timeout=600,
        check=False,
    )
    assert client.returncode == 0, client.stderr.decode()
    return plain_unpack(client.stdout)
