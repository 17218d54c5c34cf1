"""A server on loopback that answers as the Hugging Face Hub does, for the one dataset `lab/demo`."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.requests, self.served = [], []  # every path asked for; the name and offset of each download
        self.refused, self.cut_once = set(), set()

    def publish(self, folder, branch="main"):
        files = {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def downloaded(self):
        """The names served since the last call."""
        names, self.served = sorted(name for name, _ in self.served), []
        return names


@contextmanager
def serving():
    with StandInHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        asked = re.fullmatch(r"(?:/api)?/datasets/lab/demo/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not asked:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = map(unquote, asked.groups())
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "resolve":
            return self._send_file(name, files[name], commit)
        if kind == "tree":
            answer = [{"type": "file", "path": n, "size": len(data), "oid": "0"} for n, data in files.items()]
        else:
            siblings = [{"rfilename": n, "size": len(data)} for n, data in files.items()]
            answer = {"id": "lab/demo", "sha": commit, "siblings": siblings[:1000]}
        return self._send(200, json.dumps(answer).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def _send_file(self, name, data, commit):
        hub, headers = self.server, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if self.command == "HEAD":
            return self._send(200, data, headers)
        if name in hub.refused:
            return self._send(403, b"", {})
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        hub.served.append((name, start))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        stop = len(data) // 2 if name in hub.cut_once else None
        hub.cut_once.discard(name)
        return self._send(206 if start else 200, data[start:], headers, stop)

    def _send(self, status, body, headers, stop=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:stop])

    def log_message(self, *_):
        pass
