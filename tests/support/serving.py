"""`egopipe serve` in a process of its own, and the real openpi-client in another."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import msgpack
import numpy as np

from egopipe.stages.serve.messages import pack
from tests.support.files import ROOT

OPENPI_PYTHON = Path(os.environ.get("EGOPIPE_OPENPI_PYTHON", ROOT / ".venv-openpi/bin/python"))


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
    """As a client reads a reply, without the server's code."""

    def array(entries):
        if b"__ndarray__" not in entries:
            return entries
        return np.frombuffer(entries[b"data"], entries[b"dtype"]).reshape(entries[b"shape"])

    return msgpack.unpackb(message, object_hook=array)


def through_openpi_client(url, requests, orders=None, **options):
    """Each of `orders` lists the requests that one client sends. Returns each client's answers."""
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
