"""The websocket server. Connections run on an event loop, and the model on a single other thread."""

import asyncio
import errno
import logging
import math
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from egopipe.base import console
from egopipe.commands.serve.access import is_authorized, is_foreign_page, start_listening
from egopipe.commands.serve.kernels import compiled_when_ready
from egopipe.commands.serve.messages import pack
from egopipe.commands.serve.responder import Responder, milliseconds_since
from egopipe.policy.safety import FrozenCameraDetector

MEGABYTE = 1_000_000
# A message must be read to its end to keep the connection. Past this many times the limit, it is closed.
_OVERSIZE_READ = 4
_SECONDS_TO_CLOSE = 2
_SECONDS_BETWEEN_SHORTAGES = 60
_SECONDS_TO_COME_BACK = 30  # a client that has just left may be reconnecting in mid-motion
_MOST_REMEMBERED = 128  # kinds of message that a connection has logged

# websockets would log a traceback for every port scan and every client that hangs up.
_SILENT = logging.Logger("egopipe.commands.serve", level=logging.CRITICAL + 1)


class PolicyServer:
    def __init__(
        self, responder: Responder, api_key: str | None, max_message_mb: int, float8: bool = False
    ) -> None:
        self._responder, self._api_key, self._float8 = responder, api_key, float8
        self._clients, self._last_left = 0, -math.inf
        self._max_bytes = max_message_mb * MEGABYTE
        # One thread: requests are answered in the order of their arrival, and memory is that of one.
        self._model_thread = ThreadPoolExecutor(1, "egopipe-policy")
        self._last_shortage = -math.inf

    @asynccontextmanager
    async def running(self, bound: socket.socket) -> AsyncIterator[str]:
        """Warm up, and only then accept connections. Yields the URL."""
        async with AsyncExitStack() as stack:
            stack.enter_context(self._model_thread)
            await self._on_model_thread(self._responder.warm_up)
            await stack.enter_async_context(
                compiled_when_ready(self._responder.policy, self._on_model_thread, self.is_idle, self._float8)
            )
            url = start_listening(bound)
            asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
            async with serve(
                self._attend,
                sock=bound,
                backlog=1,  # asyncio repeats a failed accept this often, and sets a timer for each failure
                process_request=self._before_upgrade,
                compression=None,
                max_size=_OVERSIZE_READ * self._max_bytes,
                max_queue=1,
                close_timeout=_SECONDS_TO_CLOSE,
                logger=_SILENT,
            ):
                bound.listen()  # the kernel's queue, which that option shortened as well
                yield url

    def is_idle(self) -> bool:
        """Return whether no client is connected, and none is about to reconnect."""
        return not self._clients and time.monotonic() - self._last_left >= _SECONDS_TO_COME_BACK

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Warn once per shortage of file descriptors, and pass other errors to asyncio's handler.

        asyncio retries the failed accept every second, and would log each failure.
        """
        error = context.get("exception")
        if not (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)):
            loop.default_exception_handler(context)
            return
        if loop.time() - self._last_shortage > _SECONDS_BETWEEN_SHORTAGES:
            with suppress(OSError):
                console.warn(
                    "The server is out of file descriptors, so new clients wait until connections close. "
                    "Close idle ones, or raise `ulimit -n`."
                )
        self._last_shortage = loop.time()

    def _before_upgrade(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer a health check, or refuse an unauthorized client. None lets the handshake proceed."""
        if request.path.partition("?")[0] == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if self._api_key and not is_authorized(request.headers.get_all("Authorization"), self._api_key):
            _log(connection, "Refused", "The API key is missing or wrong.")
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send `Authorization: Api-Key KEY`.\n")
        if not self._api_key and is_foreign_page(*map(request.headers.get_all, ("Origin", "Host"))):
            _log(connection, "Refused", "It is a web page from elsewhere. Set an API key to let one in.")
            return connection.respond(
                HTTPStatus.FORBIDDEN, "Without an API key, no foreign Origin is served.\n"
            )
        return None

    async def _on_model_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._model_thread.submit(function, *arguments))

    async def _attend(self, connection: ServerConnection) -> None:
        self._clients += 1
        try:
            await self._converse(connection)
        finally:
            self._clients -= 1
            self._last_left = time.monotonic()

    async def _converse(self, connection: ServerConnection) -> None:
        """Send the metadata, and then answer each message until the connection closes."""
        previous: dict[str, float] = {}
        watch = self._responder.new_watch()
        logged: set[str] = set()

        def log_once(verb: str, text: str) -> None:
            """Log a message unless one with the same text before its first colon was logged.

            A control loop repeats its mistake at 50 Hz, and the numbers after the colon change.
            """
            if (opening := text.partition(":")[0]) not in logged:
                if len(logged) > _MOST_REMEMBERED:
                    logged.clear()
                logged.add(opening)
                _log(connection, verb, text)

        with suppress(ConnectionClosed):
            await connection.send(pack(self._responder.metadata))
            async for message in connection:
                started = time.perf_counter()
                reply = await self._reply_to(message, watch)
                if isinstance(reply, str):
                    # openpi closes here. Its client does not reconnect, so that would stop the robot.
                    log_once("Refused", reply)
                    await connection.send(reply)
                    continue
                for text in reply["warnings"]:
                    log_once("Warned" if "actions" in reply else "Refused", text)
                reply["server_timing"] = {"infer_ms": milliseconds_since(started), **previous}
                await connection.send(pack(reply))
                previous = {"prev_total_ms": milliseconds_since(started)}

    async def _reply_to(self, message: bytes | str, watch: FrozenCameraDetector) -> dict[str, Any] | str:
        if len(message) > self._max_bytes:
            return (
                f"The message has {len(message) / MEGABYTE:.1f} MB, and the limit is "
                f"{self._max_bytes // MEGABYTE}. Send smaller images as uint8, or raise --max-message-mb."
            )
        return await self._on_model_thread(self._responder.respond, message, watch)


def _log(connection: ServerConnection, verb: str, text: str) -> None:
    host = connection.remote_address[0] if connection.remote_address else "a client"
    with suppress(OSError):  # a closed terminal must not cost the client its reply
        console.notice(f"{verb} {host}: {text}")
