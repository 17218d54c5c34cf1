"""Bring a server's policy onto compiled kernels, without ever making a moving robot wait for them."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.policy import Policy
from egopipe.policy.sampling import CapturedSampling

OnModelThread = Callable[..., Awaitable[Any]]
_SECONDS_BETWEEN_LOOKS = 0.5


@asynccontextmanager
async def compiled_when_ready(
    policy: Policy, on_model_thread: OnModelThread, is_idle: Callable[[], bool], float8: bool = False
) -> AsyncIterator[None]:
    """Compile a policy that has warmed up: before the block if that is quick, and otherwise during it.

    float8 always comes first, since it changes the actions.
    """
    sampling = policy.sampling
    calls = await on_model_thread(sampling.region_calls) if isinstance(sampling, CapturedSampling) else None
    if float8 or (calls and calls.are_cached()):
        console.notice(
            "Compiling in float8. The first start takes minutes." if float8 else "Loading kernels."
        )
        await on_model_thread(policy.compile, float8)
        calls = None
    if not calls:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="egopipe-kernels-") as folder:
        task = None
        try:
            command = await on_model_thread(calls.save, Path(folder, "calls.pt"))
            task = asyncio.create_task(_compile_and_switch(command, policy, on_model_thread, is_idle))
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
            _warn(f"{folder}: {error}")
        try:
            yield
        finally:
            if task:
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task


async def _compile_and_switch(
    command: list[str], policy: Policy, on_model_thread: OnModelThread, is_idle: Callable[[], bool]
) -> None:
    console.notice("Compiling faster kernels in the background. Requests are answered meanwhile.")
    # In a session of its own, Ctrl-C reaches only the server, which then ends it.
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT, start_new_session=True
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        lines = output.decode(errors="replace").splitlines()
        _warn(next((line for line in reversed(lines) if "Error" in line), f"status {process.returncode}"))
        return
    if not is_idle():
        console.notice(
            "The kernels are compiled. Loading takes seconds, so it waits until clients have left."
        )
    while not is_idle():
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
    if await on_model_thread(policy.compile):
        console.notice("Requests now run on the compiled kernels.")


def _warn(cause: str) -> None:
    console.warn(f"The kernels could not be compiled ({cause:.300}), so requests run without them.")
