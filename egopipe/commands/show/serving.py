"""Serve a results folder on loopback, and render each episode's page when it is asked for."""

import json
import secrets
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from egopipe.base.errors import EgopipeError
from egopipe.report.site.renewal import SCRIPT

_TYPES = {".html": "text/html; charset=utf-8", ".js": "text/javascript; charset=utf-8"}


class SiteServer(ThreadingHTTPServer):
    """Serves the pages under `root`, at an address that other users of the machine cannot guess.

    `episodes` maps a path under `root` to the function that renders that page. `serves` tells `site.js` which
    episodes those are.
    """

    def __init__(
        self, root: Path, episodes: Mapping[str, Callable[[], str]], serves: list[dict[str, str]], port: int
    ) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.root, self.episodes, self.serves = root.resolve(), episodes, serves
        self.prefix = f"/{secrets.token_urlsafe(12)}/"
        self._rendering = threading.Lock()  # one page at a time, as each may take much memory

    def url(self, path: str) -> str:
        return f"http://127.0.0.1:{self.server_port}{self.prefix}{quote(path)}"

    def content(self, path: str) -> bytes | None:
        """Return the page or the script at a path under the results, or None if there is none."""
        if path in self.episodes:
            with self._rendering:
                return self.episodes[path]().encode()
        # A folder of the results may be a link to another disk, so the path is judged as it is written.
        file = self.root / path
        is_inside = file.is_relative_to(self.root) and ".." not in Path(path).parts
        try:
            is_site = (file.suffix == ".html" or path == SCRIPT) and not file.is_symlink()
            content = file.read_bytes() if is_inside and is_site else None
        except (OSError, ValueError):
            return None
        if content and path == SCRIPT:
            return f'"use strict"; window.egopipeServes = {json.dumps(self.serves)};\n'.encode() + content
        return content


class _Handler(BaseHTTPRequestHandler):
    server: SiteServer

    def do_GET(self) -> None:
        # Any port, since a tunnel may forward another. A foreign name is a web page that rebinds its DNS.
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")
        if not is_local or origin not in (None, f"http://{host}"):
            return self.send_error(HTTPStatus.FORBIDDEN, explain="Only this machine's own pages may ask")
        address = urlsplit(self.path).path
        if not secrets.compare_digest(
            address[: len(self.server.prefix)].encode(), self.server.prefix.encode()
        ):
            return self.send_error(
                HTTPStatus.NOT_FOUND, explain="Use the address that `egopipe show` printed"
            )
        path = unquote(address.removeprefix(self.server.prefix)) or "index.html"
        try:
            content = self.server.content(path)
        except (EgopipeError, OSError) as error:
            return self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, explain=str(error))
        if content is None:
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _TYPES.get(Path(path).suffix, "text/plain"))
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.end_headers()
        self.wfile.write(content)
        return None

    def log_message(self, *_: Any) -> None:
        """Print no line for each request."""
