"""The real hub client runs against a stand-in hub on this machine."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from egopipe.base.errors import InputError
from egopipe.models.downloads import locate

FILES = {"/lab/arm/resolve/main/weights.bin": b"newest", "/lab/arm/resolve/v1/weights.bin": b"oldest one"}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = FILES.get(self.path, b"")
        if content:
            self.send_response(200)
            self.send_header("ETag", content.hex())
            self.send_header("X-Repo-Commit", content.hex().ljust(40, "0"))
        else:
            gated = self.path.startswith("/lab/gated/")
            self.send_response(403 if gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(FILES.get(self.path, b""))

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        yield
        server.shutdown()


def content_of(source):
    return locate(source, ["weights.bin"], "model.weights").read_bytes()


def test_a_hub_name_is_downloaded_at_its_revision_and_then_works_offline(monkeypatch):
    assert content_of("lab/arm") == b"newest"
    assert content_of("hf://lab/arm@v1") == b"oldest one"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert content_of("lab/arm") == b"newest"
    with pytest.raises(InputError, match="local copy"):
        content_of("lab/arm@v2")


def test_a_local_folder_wins_over_the_hub(tmp_path, monkeypatch):
    (tmp_path / "lab/arm").mkdir(parents=True)
    (tmp_path / "lab/arm/weights.bin").write_bytes(b"local")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert content_of("lab/arm") == content_of("~/lab/arm/") == b"local"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lab/gated", "hf auth login"),
        ("lab/nothing", "lab/nothing is not a local path"),
        ("lab/not--valid", "is not a local path"),
        ("./missing/folder", "does not exist"),
        (".", "has no weights.bin"),
    ],
)
def test_what_cannot_be_found_names_the_cause_and_the_setting(source, message):
    with pytest.raises(InputError, match=rf"{message}.*model\.weights"):
        content_of(source)
