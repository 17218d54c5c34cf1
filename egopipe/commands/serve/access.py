"""Control who can reach the server: the address that it binds, and the API key that it requires."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from egopipe.base import console
from egopipe.base.errors import InputError


@dataclass(frozen=True)
class Address:
    family: socket.AddressFamily
    endpoint: tuple[Any, ...]  # as `socket.bind` takes it


def checked_key(given: str | None) -> str | None:
    """Return the API key without surrounding spaces, or raise if no client could send it."""
    if given is None:
        return None
    key = given.strip()
    if not re.fullmatch("[ -~]+", key):
        raise InputError(
            "The API key is empty or is not printable ASCII, so no client could send it. Make one with "
            "`openssl rand -hex 16`."
        )
    return key


def is_authorized(authorization_headers: Sequence[str], key: str) -> bool:
    expected = f"Api-Key {key}".encode()
    return any(hmac.compare_digest(each.encode(errors="replace"), expected) for each in authorization_headers)


def is_foreign_page(origins: Sequence[str], hosts: Sequence[str]) -> bool:
    """Return whether a handshake's Origin and Host headers show a web page from another machine.

    A browser lets any page connect, even to loopback. Robots send no Origin, or the server's own address.
    A domain name does not count as that, since its owner can point it at this machine.
    """
    return not all(_is_own_origin(origin, hosts) for origin in origins)


def _is_own_origin(origin: str, hosts: Sequence[str]) -> bool:
    try:
        parts = urlsplit(origin)
    except ValueError:
        return False
    name, is_the_server = parts.hostname or "", parts.netloc in hosts
    try:
        return ipaddress.ip_address(name).is_loopback or is_the_server
    except ValueError:
        return name == "localhost" or (is_the_server and "." not in name.removesuffix(".local"))


def permitted_address(host: str, port: int, *, has_key: bool, allow_anyone: bool) -> Address:
    """Resolve the address to bind, and refuse a non-loopback one without a key or `allow_anyone`.

    `host` is looked up once, so the address that is checked is the one that is bound.
    """
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host!r} is not an address ({error}). Give one of this machine.") from error
    # IPv4 first: that is where openpi's client looks by default.
    family, *_, endpoint = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (has_key or ipaddress.ip_address(endpoint[0]).is_loopback):
        if not allow_anyone:
            raise InputError(
                f"On {host}, other machines could use the model. Set a key in EGOPIPE_API_KEY and give it to "
                "the client as api_key, or pass --allow-anyone on a network that you trust."
            )
        console.warn(f"There is no API key, so anyone who can reach {host} can use the model.")
    return Address(family, endpoint)


@contextmanager
def reserved(address: Address) -> Iterator[socket.socket]:
    """Yield a socket that is bound but not listening. openpi's client takes that as "not ready yet"."""
    with socket.socket(address.family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as bound:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _explained(address.endpoint):
            bound.bind(address.endpoint)
        yield bound


def start_listening(bound: socket.socket) -> str:
    """Start listening, and return the URL.

    Two servers that start together can both bind, so this too can find the port taken.
    """
    host, port = bound.getsockname()[:2]
    with _explained((host, port)):
        bound.listen()
    return f"ws://[{host}]:{port}" if bound.family == socket.AF_INET6 else f"ws://{host}:{port}"


@contextmanager
def _explained(endpoint: tuple[Any, ...]) -> Iterator[None]:
    """Turn a socket error into an `InputError` that names the address."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot listen on {endpoint[0]}, port {endpoint[1]}: {error.strerror}. Choose another with "
            "--port or --host."
        ) from error
