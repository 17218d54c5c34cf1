"""The real hub client runs against a stand-in hub on this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from egopipe.base.errors import InputError
from egopipe.models.downloads import PublicCopy, locate, model_path
from egopipe.models.pi05 import weights
from egopipe.models.pi05.settings import Pi05Settings
from tests.support.pi05 import sentencepiece_model

FILES = {"/lab/arm/resolve/main/weights.bin": b"newest", "/lab/arm/resolve/v1/weights.bin": b"oldest one"}
REFUSALS = {"gated": (403, "GatedRepo"), "forbidden": (403, ""), "private": (401, "")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = FILES.get(self.path, b"")
        if content:
            self.send_response(200)
            self.send_header("ETag", content[:20].hex())
            self.send_header("X-Repo-Commit", content[:20].hex().ljust(40, "0"))
        else:
            status, code = REFUSALS.get(self.path.split("/")[2], (404, "RepoNotFound"))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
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
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        yield address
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
        ("lab/forbidden", r"403.*hf auth login"),
        ("lab/private", "lab/private.*hf auth login"),
        ("lab/nothing", "lab/nothing is not a local path"),
        ("lab/not--valid", "is not a local path"),
        ("./missing/folder", "does not exist"),
        (".", "has no weights.bin"),
    ],
)
def test_what_cannot_be_found_names_the_cause_and_the_setting(source, message):
    with pytest.raises(InputError, match=rf"{message}.*model\.weights"):
        content_of(source)


def test_a_refused_model_file_is_not_blamed_on_the_connection():
    with pytest.raises(InputError, match=r"lab/forbidden.*403.*hf auth login"):
        model_path("hf://lab/forbidden")


def test_a_download_that_keeps_breaking_off_is_explained(monkeypatch):
    monkeypatch.setitem(FILES, "/lab/arm/resolve/main/model.ckpt", b"weights")
    monkeypatch.setattr(Hub, "do_GET", Hub.do_HEAD)  # promises the bytes, and then closes the connection
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(InputError, match=r"hf://lab/arm.*Check the network"):
        model_path("hf://lab/arm")
    with pytest.raises(InputError, match=r"Check the network.*model\.weights"):
        content_of("lab/arm")


@pytest.fixture
def tokenizer(hub, monkeypatch):
    """The bytes of the public tokenizer, whose address is on the stand-in."""
    content = sentencepiece_model()
    monkeypatch.setitem(FILES, "/public/tokenizer", content)
    public = PublicCopy(f"{hub}/public/tokenizer", hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(weights, "PUBLIC_TOKENIZER", public)
    monkeypatch.setitem(REFUSALS, "paligemma-3b-pt-224", REFUSALS["gated"])
    return content


PUBLISHED = Pi05Settings(tokenizer="google/paligemma-3b-pt-224")


@pytest.mark.parametrize("refusal", [(401, "GatedRepo"), *REFUSALS.values()])
def test_a_refused_tokenizer_comes_from_its_public_address_and_then_works_offline(
    tokenizer, monkeypatch, refusal
):
    monkeypatch.setitem(REFUSALS, "paligemma-3b-pt-224", refusal)
    PUBLISHED.pretrained_parts().download()
    monkeypatch.setitem(FILES, "/public/tokenizer", b"")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert PUBLISHED.pretrained_parts().fetch_assets([]) == {"tokenizer.model": tokenizer}


def test_a_damaged_public_tokenizer_is_fetched_again(tokenizer, tmp_path):
    PUBLISHED.pretrained_parts().download()
    (cached,) = tmp_path.glob("assets/**/tokenizer.model")
    cached.write_bytes(tokenizer[:-1])
    assert PUBLISHED.pretrained_parts().fetch_assets([]) == {"tokenizer.model": tokenizer}


@pytest.mark.parametrize(("served", "words"), [(b"another", "SHA-256"), (b"", "HTTP Error 404")])
def test_a_wrong_or_missing_public_tokenizer_is_named_and_not_kept(
    tokenizer, monkeypatch, tmp_path, served, words
):
    monkeypatch.setitem(FILES, "/public/tokenizer", served)
    with pytest.raises(
        InputError, match=rf"is gated, and http.*/public/tokenizer .*{words}.*model\.tokenizer"
    ):
        PUBLISHED.pretrained_parts().download()
    assert not (tmp_path / "assets").exists()


def test_the_public_tokenizer_replaces_no_other_and_is_not_fetched_offline(tokenizer, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="lab/gated is gated"):
        Pi05Settings(tokenizer="lab/gated").pretrained_parts().download()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"HF_HUB_OFFLINE.*local copy"):
        PUBLISHED.pretrained_parts().download()
    assert not (tmp_path / "assets").exists()
