"""Measure the protocol's overhead: the real openpi-client's round trip, minus the time in the policy.

That covers packing, both copies through loopback, unpacking and the hand-over to the model's thread. The
floor is the same client with a bare server, which unpacks nothing and runs the same policy on a copy of the
request that it already holds. So the client waits as long for both, and finds the caches as cold.
"""

import argparse
import math
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

from benchmarks.timing import hardware, print_table
from egopipe import load_policy
from egopipe.commands.serve.messages import pack
from egopipe.commands.serve.responder import milliseconds_since
from egopipe.policy import Policy
from tests.support.models import ALOHA_ACTIONS, ALOHA_CAMERAS, make_robot, random_observation, write_model
from tests.support.serving import server_process, through_openpi_client

UNCOUNTED = 10
TURNS = 3


def requests_for(policy: Policy) -> dict[str, dict]:
    """Return a request for each image size. Black images will do, as the protocol does not compress."""
    observation = random_observation(policy.robot)
    shapes = {"224x224, as openpi's examples send": (3, 224, 224), "480x640": (480, 640, 3)}
    return {
        label: observation | {"images": dict.fromkeys(policy.cameras, np.zeros(shape, np.uint8))}
        for label, shape in shapes.items()
    }


def measure(urls: dict[str, str], label: str, request: dict, count: int) -> Iterator[list[str]]:
    """Yield a row for each server. They take turns, so that a busy spell of the machine slows both."""
    order = [0] * (UNCOUNTED + math.ceil(count / TURNS))
    answers: dict[str, list[dict]] = {server: [] for server in urls}
    for _ in range(TURNS):
        for server, url in urls.items():
            answers[server] += through_openpi_client(url, [request], [order])[0][UNCOUNTED:]
    for server, counted in answers.items():
        in_policy = np.array([answer["policy_timing"]["infer_ms"] for answer in counted])
        overhead = np.array([answer["round_trip_ms"] for answer in counted]) - in_policy
        values = (len(pack(request)) / 1e6, np.median(in_policy), *np.percentile(overhead, [50, 99]))
        yield [server, label, *(f"{value:.2f}" for value in values)]


@contextmanager
def floor_server(policy: Policy, request: dict) -> Iterator[str]:
    def answer(connection: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            connection.send(pack({}))
            for _ in connection:
                started = time.perf_counter()
                result = policy.infer(request)
                connection.send(pack({**result, "policy_timing": {"infer_ms": milliseconds_since(started)}}))

    with serve(answer, "127.0.0.1", 0, compression=None, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def generated_model(folder: Path) -> Path:
    cameras = dict.fromkeys(ALOHA_CAMERAS, (168, 224))
    robot = make_robot(actions=ALOHA_ACTIONS | {"horizon": 50}, cameras=cameras)
    return write_model(folder / "model.ckpt", [robot], sampling_steps=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", type=Path, help="default: a tiny pi0.5 with random weights")
    parser.add_argument("--requests", type=int, default=200, help="to each server, over all turns")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = arguments.checkpoint or generated_model(Path(scratch))
        policy = load_policy(checkpoint, device="cpu")
        torch.set_num_threads(1)
        rows = []
        with server_process(checkpoint, "--threads=1", "--device=cpu") as (_, url):
            for label, request in requests_for(policy).items():
                with floor_server(policy, request) as floor_url:
                    rows += measure({"egopipe": url, "floor": floor_url}, label, request, arguments.requests)
    print(hardware())
    print_table(["Server", "Images", "Request, MB", "Policy, ms", "Overhead, median ms", "99th"], rows)


if __name__ == "__main__":
    main()
