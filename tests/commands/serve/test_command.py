"""`egopipe serve`. No test binds or contacts any address but loopback."""

import os
import resource
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from egopipe import load_policy
from egopipe.base.errors import EgopipeError
from egopipe.cli import main
from egopipe.commands.serve.messages import pack
from tests.support.models import make_robot, random_observation, write_model
from tests.support.serving import plain_unpack, server_process

WOULD_BIND = "The test stopped before binding"


@pytest.fixture
def serve(capsys, monkeypatch):
    """Runs a command that ends before it serves, and returns its status and messages."""
    monkeypatch.delenv("EGOPIPE_API_KEY", raising=False)

    def run(*options, checkpoint="absent.ckpt"):
        with pytest.raises(SystemExit) as ended:
            main(["serve", f"--checkpoint={checkpoint}", "--port=0", *options])
        printed = capsys.readouterr()
        assert not printed.out
        return ended.value.code, printed.err

    return run


@pytest.fixture
def never_binding(monkeypatch):
    def stop(address):
        raise EgopipeError(f"{WOULD_BIND} {address.endpoint[0]}.")

    monkeypatch.setattr("egopipe.commands.serve.run.reserved", stop)


@pytest.mark.usefixtures("never_binding")
class TestAddresses:
    @pytest.mark.parametrize("options", [(), ("--host=127.0.0.1",)])
    def test_loopback_is_the_default_and_needs_no_key(self, serve, options):
        assert serve(*options)[1] == f"Error: {WOULD_BIND} 127.0.0.1.\n"

    @pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "[::]", "192.0.2.1"])
    def test_any_other_is_refused(self, serve, host):
        status, message = serve(f"--host={host}")
        assert status == 2
        assert "other machines could use the model" in message

    def test_a_key_or_the_flag_permits_it(self, serve, monkeypatch):
        assert serve("--host=0.0.0.0", "--api-key=k")[1] == f"Error: {WOULD_BIND} 0.0.0.0.\n"
        _, message = serve("--host=0.0.0.0", "--allow-anyone")
        assert message.startswith("Warning: There is no API key")
        assert WOULD_BIND in message
        monkeypatch.setenv("EGOPIPE_API_KEY", "k")
        assert WOULD_BIND in serve("--host=0.0.0.0")[1]

    @pytest.mark.parametrize("key", ["", " ", "clé"])
    def test_an_unusable_key_is_no_key(self, serve, key):
        status, message = serve("--host=0.0.0.0", f"--api-key={key}")
        assert status == 2
        assert "empty or is not printable" in message


def test_a_taken_port_is_reported_before_the_model_is_read(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, message = serve(f"--port={taken.getsockname()[1]}")
    assert status == 2
    assert "Choose another with --port" in message


def test_asking_for_an_average_that_was_not_kept_is_refused(serve, tmp_path):
    status, message = serve("--ema", checkpoint=write_model(tmp_path / "model.ckpt"))
    assert status == 2
    assert "has no moving average" in message


def test_a_model_that_gives_nan_never_gets_ready(serve, tmp_path):
    file = write_model(tmp_path / "model.ckpt")
    stored = torch.load(file, weights_only=True)
    stored["state_dict"]["expert.action_out.bias"].fill_(torch.nan)
    torch.save(stored, file)
    status, message = serve(checkpoint=file)
    assert status == 1
    assert "not finite" in message


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_needs_only_the_checkpoint_and_stops_cleanly(tmp_path, stop):
    robot = make_robot("second", tasks=["push", "pull"])
    file = write_model(tmp_path / "model.ckpt", [make_robot(), robot], ema=True)
    observation = random_observation(robot) | {"prompt": None}
    options = [
        "--robot=second",
        "--no-ema",
        "--seed=5",
        "--default-prompt=pull",
        "--device=cpu",
        "--threads=1",
    ]
    bare = os.environ | {"PATH": "", "HF_HUB_OFFLINE": "1", "EGOPIPE_API_KEY": "s3cret"}

    with server_process(file, *options, cwd=tmp_path, env=bare, stderr=subprocess.PIPE) as (process, url):
        with pytest.raises(InvalidStatus, match="401"):
            connect(url, proxy=None)
        with connect(url, proxy=None, additional_headers={"Authorization": "Api-Key s3cret"}) as connection:
            metadata = plain_unpack(connection.recv())
            connection.send(pack(observation))
            reply = plain_unpack(connection.recv())
            process.send_signal(stop)
            assert process.wait(30) == 0
        log = process.stderr.read()

    policy = load_policy(file, dataset="second", device="cpu", ema=False, seed=5)
    expected = policy.infer(observation | {"prompt": "pull"})["actions"]
    np.testing.assert_allclose(reply["actions"], expected, atol=1e-5)
    assert (metadata["ema"], metadata["default_prompt"]) == (False, "pull")
    assert "Weights: the last step's" in log
    assert "Traceback" not in log
    assert "s3cret" not in log
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.long
def test_out_of_file_descriptors_it_logs_one_line_and_serves_again(tmp_path):
    file, log = write_model(tmp_path / "model.ckpt", [make_robot(recorded={})]), tmp_path / "log"
    request = pack(random_observation(make_robot()))
    with log.open("w") as errors, server_process(file, stderr=errors) as (process, url):
        before = log.read_text()
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (40, 40))
        with connect(url, proxy=None) as early, ExitStack() as idle:
            early.recv()
            for _ in range(60):
                idle.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port), 5))
            time.sleep(2.5)  # two more tries to accept
            early.send(request)
            assert "actions" in plain_unpack(early.recv(30))
        with connect(url, proxy=None, open_timeout=30) as late:
            late.recv()
            late.send(request)
            assert "actions" in plain_unpack(late.recv(30))
        (line,) = log.read_text().removeprefix(before).splitlines()
    assert "out of file descriptors" in line
