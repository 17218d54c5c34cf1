"""Sends prepared requests through the real openpi-client. It runs in that client's environment, alone.

Standard input is the job, and standard output each client's answers, both packed by the client's own code.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from openpi_client import image_tools, msgpack_numpy
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy


def letterboxed(request: dict[str, Any], side: int) -> dict[str, Any]:
    """Resize and pad the request's images as openpi's ALOHA example does."""
    images = {
        name: image_tools.resize_with_pad(image, side, side).transpose(2, 0, 1)
        for name, image in request["images"].items()
    }
    return {**request, "images": images}


def run_client(job: dict[str, Any], order: list[int]) -> list[dict[str, Any]]:
    policy = WebsocketClientPolicy(job["url"], api_key=job.get("api_key"))
    if "broker_steps" in job:
        policy = ActionChunkBroker(policy, job["broker_steps"])
    answers = []
    for number in order:
        request = job["requests"][number]
        if "letterbox" in job:
            request = letterboxed(request, job["letterbox"])
        started = time.perf_counter()
        try:
            answer = policy.infer(request)
        except RuntimeError as error:
            answer = {"error": str(error)}
        answers.append({**answer, "round_trip_ms": 1000 * (time.perf_counter() - started)})
    return answers


def main() -> None:
    job = msgpack_numpy.unpackb(sys.stdin.buffer.read())
    with ThreadPoolExecutor(len(job["orders"])) as clients:
        answers = list(clients.map(lambda order: run_client(job, order), job["orders"]))
    sys.stdout.buffer.write(msgpack_numpy.packb(answers))


if __name__ == "__main__":
    main()
