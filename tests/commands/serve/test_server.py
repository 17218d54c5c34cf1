"""The server, on a thread of this process and a free port of loopback."""

import http.client
import socket
import threading
from urllib.parse import urlsplit

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from egopipe import load_policy
from egopipe.commands.serve.access import is_foreign_page
from egopipe.commands.serve.messages import pack
from tests.support.models import make_robot, random_noise, random_observation, write_model
from tests.support.serving import WAIT, ask, client, plain_unpack, serving, starting

OBSERVATION = random_observation(make_robot())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served") / "model.ckpt", [make_robot(recorded={})])


@pytest.fixture(scope="module")
def url(file):
    with serving(file) as url:
        yield url


def health(url):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=WAIT)
    connection.request("GET", "/healthz")
    response = connection.getresponse()
    return response.status, response.read()


@pytest.mark.parametrize("name", ["pi05", "hpt"])
def test_replies_are_load_policys_whatever_the_warm_up_and_bad_requests(name, tmp_path):
    file = write_model(tmp_path / "model.ckpt", name=name)
    policy = load_policy(file, device="cpu")
    with serving(file) as url, client(url) as connection:
        first = ask(connection, OBSERVATION)
        assert "NaN" in ask(connection, OBSERVATION | {"state": np.full(14, np.nan)})
        second = ask(connection, OBSERVATION)
    for reply in first, second:
        np.testing.assert_array_equal(reply["actions"], policy.infer(OBSERVATION)["actions"])
    assert 0 < first["policy_timing"]["infer_ms"] < first["server_timing"]["infer_ms"]
    assert second["server_timing"]["prev_total_ms"] > first["server_timing"]["infer_ms"]
    assert connection.metadata["model"] == name
    assert connection.metadata["cameras"]["cam_high"] == [48, 64]


def test_the_warm_up_suits_an_egocentric_model_with_several_tasks(tmp_path):
    hands = {"horizon": 4, "convention": "egocentric"}
    robot = make_robot("human", hands, state_dim=21, tasks=["fold", "wipe"])
    with serving(write_model(tmp_path / "model.ckpt", [robot])) as url, client(url) as connection:
        assert connection.metadata["default_prompt"] is None
        assert connection.metadata["horizon"] == 30  # the frames of its window


def test_numpy_scalars_and_plain_lists_are_understood(url):
    noise = random_noise((6, 32))
    scalars = [
        {b"__npgeneric__": True, b"data": float(each), b"dtype": "<f4"} for each in OBSERVATION["state"]
    ]
    respelt = {"state": scalars, "noise": noise.tolist(), "prompt": np.asarray(OBSERVATION["prompt"])}
    with client(url) as connection:
        expected = ask(connection, OBSERVATION | {"noise": noise})["actions"]
        np.testing.assert_array_equal(ask(connection, OBSERVATION | respelt)["actions"], expected)


def state_as(data=bytes(56), dtype="<f4", shape=(14,)):
    return OBSERVATION | {"state": {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}}


BAD_MESSAGES = {
    "text": ('{"state": []}', "should be binary"),
    "empty": (b"", "not valid msgpack"),
    "garbage": (b"\xc1\xc1", "not valid msgpack"),
    "cut short": (pack(OBSERVATION)[:-9], "not valid msgpack"),
    "trailing bytes": (pack(OBSERVATION) + b"\x01", "not valid msgpack"),
    "nested too deep": (b"\x91" * 5000 + b"\x01", "not valid msgpack"),
    "extension": (msgpack.packb({"state": msgpack.ExtType(1, b"abc")}), "not valid msgpack"),
    "number as key": ({1: 2}, "not valid msgpack"),
    "no map": (msgpack.packb([1, 2]), "is a dict"),
    "object array": (state_as(bytes(112), "|O"), "has the type '|O'"),
    "unknown type": (state_as(dtype="<f1"), "f1"),
    "too few bytes": (state_as(bytes(8)), "has 8 bytes"),
    "huge shape": (state_as(shape=(2**40, 2**40)), "has 56 bytes"),
    "negative shape": (state_as(shape=(-1,)), "valid shape"),
    "list of text": (OBSERVATION | {"state": ["1"] * 14}, "other than numbers"),
    "too many values": ({"state": [[0] * 60_000] * 34}, "values in lists"),
    "oversized": ({"state": np.zeros(4_000_000, np.uint8)}, "4.0 MB, and the limit is 3"),
    "unknown camera": (OBSERVATION | {"images": {"side": 0}}, "no camera 'side'"),
    "long key": ({"x" * 60_000: 0}, "unknown key 'xxx"),
    "long prompt": (OBSERVATION | {"prompt": "go " * 5000}, "Shorten the task"),
    "wrong noise": (OBSERVATION | {"noise": np.zeros(3)}, "noise has the shape"),
    "overflow": (OBSERVATION | {"noise": np.full((6, 32), 3e38)}, "not finite"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", BAD_MESSAGES)
def test_a_bad_message_gets_its_cause_and_the_connection_goes_on(url, case, capsys):
    message, cause = BAD_MESSAGES[case]
    with client(url) as connection:
        error = ask(connection, message)
        assert ask(connection, message) == error
        assert ask(connection, OBSERVATION)["actions"].shape == (6, 14)
    assert cause in error
    assert len(error) <= 1000
    assert capsys.readouterr().err == f"Refused 127.0.0.1: {error}\n"


def test_a_message_far_over_the_limit_ends_only_its_own_connection(url):
    with client(url) as other, client(url) as connection:
        with pytest.raises(ConnectionClosed):
            ask(connection, bytes(13_000_000))
        assert "actions" in ask(other, OBSERVATION)


def test_a_failure_inside_the_model_is_reported_without_a_traceback(file):
    failures = iter([None, RuntimeError("out of memory"), None])

    def fail_once():
        if failure := next(failures):
            raise failure

    with serving(file, before_infer=fail_once) as url, client(url) as connection:
        assert ask(connection, OBSERVATION) == "Inference failed with RuntimeError: out of memory"
        assert "actions" in ask(connection, OBSERVATION)


def test_nobody_connects_before_the_warm_up_and_health_is_answered_during_inference(file):
    entered, released = threading.Semaphore(0), threading.Semaphore(0)

    def hold():
        entered.release()
        assert released.acquire(timeout=WAIT)

    with starting(file, before_infer=hold) as (port, ready):
        assert entered.acquire(timeout=WAIT)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        released.release()
        with client(ready.result(WAIT)) as connection:
            connection.send(pack(OBSERVATION))
            assert entered.acquire(timeout=WAIT)
            assert health(ready.result()) == (200, b"OK\n")
            released.release()
            assert "actions" in plain_unpack(connection.recv(WAIT))


def test_clients_that_hang_up_or_speak_no_websocket_disturb_nobody(url, caplog):
    with client(url) as connection:
        connection.send(pack(OBSERVATION))
        connection.socket.shutdown(socket.SHUT_RDWR)
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as stranger:
        stranger.sendall(b"hello\r\n\r\n")
        stranger.recv(1)
    with client(url) as connection:
        assert "actions" in ask(connection, OBSERVATION)
    assert not [record for record in caplog.records if record.exc_info and "client" not in record.name]


def test_the_api_key_is_checked_but_not_for_health(file):
    with serving(file, api_key="s3cret") as url:
        for value in None, "Api-Key s3cre", "Api-Key s3crets", "s3cret", "Api-Key sécret":
            headers = {"Authorization": value} if value else None
            with pytest.raises(InvalidStatus, match="401"), client(url, additional_headers=headers):
                pass
        with client(url, additional_headers={"Authorization": "Api-Key s3cret"}) as connection:
            assert "actions" in ask(connection, OBSERVATION)
        assert health(url)[0] == 200


def test_without_a_key_a_foreign_web_page_is_refused_and_a_robot_is_not(file):
    with serving(file) as url:
        for origin in (
            "https://page.example",
            "null",
            "http://localhost.example",
            "http://192.0.2.1",
            "http://[",
        ):
            with pytest.raises(InvalidStatus, match="403"), client(url, origin=origin):
                pass
        for origin in None, url.replace("ws:", "http:"), "http://localhost:3000":
            with client(url, origin=origin) as connection:
                assert connection.metadata["horizon"]


@pytest.mark.parametrize(
    ("host", "is_foreign"),
    [
        ("192.0.2.1:8000", False),
        ("gpu:8000", False),
        ("gpu.local:8000", False),
        ("rebound.example:8000", True),
    ],
)
def test_the_servers_own_address_is_no_foreign_origin_but_a_domain_name_is(host, is_foreign):
    assert is_foreign_page([f"http://{host}"], [host]) == is_foreign
