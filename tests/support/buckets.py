"""Real object storage on loopback: SeaweedFS for S3, and an emulator of Google's service."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

WRITER, READER = ("writer-key-id", "writer-secret-7f3a"), ("reader-key-id", "reader-secret-9c1d")
_PORTS = ("master", "volume", "filer", "s3")


def keep_off_the_cloud():
    """Point the cloud libraries at a port that this process holds and never answers on, for all tests.

    They get dummy credentials, read none of the user's, and ask no instance metadata service.
    """
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    nowhere = f"http://127.0.0.1:{held.getsockname()[1]}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=nowhere,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        STORAGE_EMULATOR_HOST=nowhere,
        NO_GCE_CHECK="true",
        GCSFS_NO_TELEMETRY="true",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # its gRPC client ignores the emulator's address
        FSSPEC_CONFIG_DIR=os.devnull,
        FSSPEC_GS=json.dumps({"token": "anon"}),
    )
    return held


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def _running(command, folder, is_ready):
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 180
        while not is_ready():
            assert server.poll() is None, (folder / "server.log").read_text()
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
        yield
    finally:
        server.kill()
        server.wait()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def weed():
    """Return SeaweedFS's program, from the PATH or from where `.ci/run` installs it."""
    return shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "seaweedfs/bin"))


@contextmanager
def s3_server(folder):
    """Start SeaweedFS with a bucket `lab`, and yield its endpoint."""
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for (key, secret), actions in ((WRITER, ["Admin"]), (READER, ["Read", "List"]))
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in _PORTS for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [weed(), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3", "-s3.config=s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-volume.max=100"]
    command += ["-master.volumeSizeLimitMB=1000", *(f"-{name}={port}" for name, port in ports.items())]
    with _running(command, folder, lambda: _listens(ports["s3.port"])):
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        s3_client(endpoint).mkdir("lab")
        yield endpoint


def s3_client(endpoint):
    from s3fs import S3FileSystem

    return S3FileSystem(endpoint_url=endpoint, key=WRITER[0], secret=WRITER[1], use_listings_cache=False)


@contextmanager
def gs_server(folder):
    """Start the emulator with a bucket `lab`, and yield its endpoint."""
    (port,) = _free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    with _running([*command, "--in-memory", "--default-bucket=lab"], folder, lambda: _listens(port)):
        yield f"http://127.0.0.1:{port}"


class Bucket:
    """A new folder in a server's bucket, and an environment in which egopipe finds it."""

    def __init__(self, scheme, endpoint, monkeypatch, cache):
        self._monkeypatch = monkeypatch
        self.path = f"lab/{uuid.uuid4().hex[:8]}"
        self.address = f"{scheme}://{self.path}"
        monkeypatch.setenv("HF_ASSETS_CACHE", str(cache))
        monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(cache))
        if scheme == "s3":
            self.client = s3_client(endpoint)
            self.set(AWS_ENDPOINT_URL=endpoint)
            self.log_in(*WRITER)
        else:
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
            self.client = pytest.importorskip("gcsfs").GCSFileSystem(token="anon", use_listings_cache=False)

    def set(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, value)
        type(self.client).clear_instance_cache()  # a client keeps what it started with

    def log_in(self, key, secret):
        self.set(AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)

    def write(self, name, content):
        self.client.pipe_file(f"{self.path}/{name}", content)

    def put(self, folder, name):
        for file in filter(Path.is_file, folder.rglob("*")):
            self.write(f"{name}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.address}/{name}"

    def content(self, name):
        """Return the objects in a folder, by their names in it."""
        keys = self.client.find(f"{self.path}/{name}")
        return {key.removeprefix(f"{self.path}/{name}/"): self.client.cat_file(key) for key in keys}
