"""`egopipe serve`: load a model, and serve it until a signal stops the process."""

import asyncio
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from egopipe.base import console
from egopipe.base.machine import usable_cores
from egopipe.commands.serve.access import checked_key, permitted_address, reserved

if TYPE_CHECKING:
    from egopipe.commands.serve.responder import Responder
    from egopipe.commands.serve.server import PolicyServer


@dataclass(frozen=True)
class Listening:
    host: str
    port: int
    api_key: str | None
    allow_anyone: bool
    max_message_mb: int
    renames: Sequence[str] = ()
    strict: bool | None = None


@dataclass(frozen=True)
class Sampling:
    robot: str | None
    ema: bool | None
    default_prompt: str | None
    device: str | None
    threads: int | None
    seed: int
    float8: bool = False


def serve(file: Path, listening: Listening, sampling: Sampling) -> None:
    key = checked_key(listening.api_key)
    address = permitted_address(
        listening.host, listening.port, has_key=key is not None, allow_anyone=listening.allow_anyone
    )
    # The port comes first, so that a taken one is reported before a large model loads.
    with reserved(address) as bound:
        from egopipe.commands.serve.dialects import parsed_renames
        from egopipe.commands.serve.server import PolicyServer

        responder = _responder(file, sampling, parsed_renames(listening.renames), listening.strict)
        server = PolicyServer(responder, key, listening.max_message_mb, sampling.float8)
        asyncio.run(_serve_until_signal(server, bound))


def _responder(file: Path, sampling: Sampling, renames: dict[str, str], strict: bool | None) -> "Responder":
    import torch

    from egopipe.commands.serve.responder import Responder
    from egopipe.policy.inference import policy_of
    from egopipe.policy.model_file import open_model

    if sampling.threads:
        torch.set_num_threads(min(sampling.threads, usable_cores()))
    trained = open_model(file, dataset=sampling.robot, ema=sampling.ema)
    console.notice(trained.describe())
    policy = policy_of(trained, sampling.device, sampling.seed)
    if sampling.float8:
        policy.require_float8("--float8")
    if sampling.default_prompt is not None:
        policy.default_prompt = sampling.default_prompt
    console.notice(f"Cameras: {', '.join(policy.cameras) or 'none'}. Warming up on {policy.device}.")
    return Responder(trained, policy, renames, strict)


async def _serve_until_signal(server: "PolicyServer", bound: socket.socket) -> None:
    stop = asyncio.Event()
    async with server.running(bound) as url:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        print(f"Ready on {url}", flush=True)
        await stop.wait()
