"""The websocket connection to the server, in openpi's protocol."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from http import HTTPStatus
from socket import SHUT_RDWR
from threading import Timer
from typing import Any

import msgpack
import numpy as np
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException
from websockets.sync.client import ClientConnection, connect

from egopipe_client.errors import ClientError, Refused, ServerLost

_SECONDS_TO_CLOSE = 0.2


class Link:
    """One connection to the server. Every method may block."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = url if "://" in url else f"ws://{url}"
        self._headers = {"Authorization": f"Api-Key {api_key.strip()}"} if api_key else {}
        self._timeout = timeout
        self._socket: ClientConnection | None = None
        self._closing = ExitStack()

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def open(self) -> dict[str, Any]:
        """Connect, and return the server's metadata."""
        try:
            opened = connect(
                self.url,
                additional_headers=self._headers,
                compression=None,
                max_size=None,
                proxy=None,
                open_timeout=self._timeout,
                close_timeout=_SECONDS_TO_CLOSE,
            )
            self._socket = self._closing.enter_context(opened)
            return _unpack(self._socket.recv(self._timeout))
        except (InvalidURI, ValueError) as error:
            self.close()
            raise ClientError(
                f"{self.url} is not the address of a policy ({error}). Give the one that `egopipe serve` "
                "prints, such as ws://127.0.0.1:8000."
            ) from None
        except (OSError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code == HTTPStatus.UNAUTHORIZED:
                raise Refused(
                    f"{self.url} refused the API key. Give the server's as api_key, or in EGOPIPE_API_KEY."
                ) from None
            raise self._lost(error) from None

    def ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Send a request, and return the server's reply."""
        if (socket := self._socket) is None:
            raise ServerLost(f"The connection to {self.url} is closed.")
        try:
            self._send(socket, msgpack.packb(request, default=_encode_array))
            return _unpack(socket.recv(self._timeout))
        except (OSError, WebSocketException) as error:
            raise self._lost(error) from None

    def close(self) -> None:
        self._socket = None
        self._closing.close()

    def _send(self, socket: ClientConnection, message: bytes) -> None:
        """Send a message within the timeout.

        The websocket's `send` has no timeout, and would block for many minutes after a cable is pulled.
        """

        def give_up() -> None:
            with suppress(OSError):
                socket.socket.shutdown(SHUT_RDWR)

        timer, started = Timer(self._timeout, give_up), time.monotonic()
        timer.daemon = True
        timer.start()
        try:
            socket.send(message)
        except (OSError, WebSocketException):
            if time.monotonic() - started >= self._timeout:
                raise TimeoutError from None
            raise
        finally:
            timer.cancel()

    def _lost(self, error: Exception) -> ServerLost:
        """Close the connection, and return the error to raise.

        Replies carry no id, so a late one on the same connection would be taken for the next request's.
        """
        self.close()
        cause = f"no answer in {self._timeout:g} s" if isinstance(error, TimeoutError) else error
        return ServerLost(f"The server at {self.url} cannot be reached ({cause}).")


def _encode_array(value: Any) -> dict[bytes, Any]:
    """Encode an array for msgpack, as openpi does."""
    array = np.asarray(value)
    if array.dtype.kind not in "biufSU":
        raise ClientError(f"An observation cannot hold {value!r:.60}. Give numbers and text.")
    return {b"shape": array.shape, b"dtype": array.dtype.str, b"data": array.tobytes(), b"__ndarray__": True}


def _decode_array(entries: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in entries:
        return entries
    return np.frombuffer(entries[b"data"], entries[b"dtype"]).reshape(entries[b"shape"])


def _unpack(message: bytes | str) -> dict[str, Any]:
    """Decode a message. The server sends its errors as text."""
    if isinstance(message, str):
        raise Refused(message)
    return msgpack.unpackb(message, object_hook=_decode_array)
