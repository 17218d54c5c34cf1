"""Bring a server's policy onto compiled kernels, without ever making a moving robot wait for them."""

import asyncio
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.policy import Policy
from egopipe.policy.compiling import RegionCalls
from egopipe.policy.sampling import CapturedSampling

OnModelThread = Callable[..., Awaitable[Any]]
_SECONDS_BETWEEN_LOOKS = 0.5


@asynccontextmanager
async def compiled_when_ready(
    policy: Policy, on_model_thread: OnModelThread, is_idle: Callable[[], bool], float8: bool = False
) -> AsyncIterator[None]:
    """Compile a policy that has warmed up: before the block if its kernels are cached, or else during it.

    float8 always comes first, since it changes the actions.
    """
    if float8:
        console.notice("Compiling in float8. The first start takes minutes.")
        await on_model_thread(policy.compile, True)
    if float8 or not (calls := await on_model_thread(_switch_if_cached, policy)):
        yield
        return
    task = asyncio.create_task(_compile_and_switch(calls, policy, on_model_thread, is_idle))
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def _switch_if_cached(policy: Policy) -> RegionCalls | None:
    """Switch to the compiled kernels if all are cached. Otherwise return what is to be compiled, if any."""
    calls = policy.sampling.region_calls() if isinstance(policy.sampling, CapturedSampling) else None
    if calls and not calls.are_cached():
        return calls
    if calls and policy.compile():
        console.notice("Requests run on compiled kernels.")
    return None


async def _compile_and_switch(
    calls: RegionCalls | None, policy: Policy, on_model_thread: OnModelThread, is_idle: Callable[[], bool]
) -> None:
    async def when_idle(function: Callable[..., Any], *arguments: Any) -> Any:
        while not is_idle():
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return await on_model_thread(function, *arguments)

    console.notice("Compiling faster kernels in the background. They are used once no client is connected.")
    try:
        while calls:  # again if clients have brought new shapes meanwhile
            with tempfile.TemporaryDirectory(prefix="egopipe-kernels-") as folder:
                output = await _output_of(await on_model_thread(calls.save, Path(folder, "calls.pt")))
            if not calls.are_cached():
                errors = [line for line in output.splitlines() if "Error" in line]
                raise RuntimeError(errors[-1] if errors else "the compiler's process was ended")
            for key in calls.calls:  # one at a time, so that a client that comes now waits for no more
                await when_idle(calls.load, key)
            calls = await when_idle(_switch_if_cached, policy)
    except (OSError, RuntimeError) as error:
        console.warn(f"The kernels could not be compiled ({error!s:.300}), so requests run without them.")


async def _output_of(command: list[str]) -> str:
    """Run a command in a process group of its own, which Ctrl-C does not reach. Cancelling ends all of that.

    In a session of its own it could not be niced, as Linux shares the CPU equally among sessions.
    """
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT, process_group=0
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    return output.decode(errors="replace")
