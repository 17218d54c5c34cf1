"""A server on loopback that answers as the Hugging Face Hub does, for the dataset `lab/demo` and uploads.

`models` also holds the uploaded datasets, as `datasets/owner/name`.
"""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_REPOSITORY_PATH = (
    r"(?:/api(?:/models)?)?/((?:datasets/)?[^/]+/[^/]+)"
    r"(?:/(resolve|revision|tree|refs)(?:/([^/]+)(?:/(.+))?)?)?"
)


@dataclass
class ModelRepository:
    private: bool
    commits: list = field(default_factory=lambda: [{".gitattributes": b""}])
    tags: dict = field(default_factory=dict)

    @property
    def head(self):
        return f"{len(self.commits):040x}"


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.requests, self.served = [], []  # every path asked for; the name and offset of each download
        self.refused, self.cut_once = set(), set()
        self.busy, self.delay = [], 0  # the status and headers of the next answers; the seconds before each
        self.models, self.large_files, self.token = {}, {}, "hf_stand_in"

    def publish(self, folder, branch="main"):
        files = {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def downloaded(self):
        """Return the names of the files served since the last call."""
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
        time.sleep(hub.delay)
        if hub.busy:
            status, headers = hub.busy.pop(0)
            return self._send(status, b"", headers)
        asked = re.fullmatch(r"(?:/api)?/datasets/lab/demo/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not asked:
            return self._get_model(path)
        kind, revision, name = map(unquote, asked.groups())
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "resolve" and name not in files:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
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

    def do_PUT(self):
        data = self._body()
        self.server.large_files[hashlib.sha256(data).hexdigest()] = data
        self._send(200, b"", {})

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self._body()
        if not self._is_logged_in():
            return self._send(401, b"", {})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            name = f"datasets/{name}" if asked.get("type") == "dataset" else name
            status = 409 if name in hub.models else 200
            is_private = asked.get("private") or asked.get("visibility") == "private"
            hub.models.setdefault(name, ModelRepository(is_private))
            return self._send_json({"url": f"{hub.url}/{name}"}, status)
        if path == "/api/validate-yaml":
            return self._send_json({})
        if path.endswith("/preupload/main"):
            modes = {
                each["path"]: "lfs" if each["path"].endswith((".ckpt", ".safetensors", ".mp4")) else "regular"
                for each in json.loads(body)["files"]
            }
            files = [
                {"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()
            ]
            return self._send_json({"files": files})
        if path.endswith(".git/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/large"}}}
            return self._send_json({"objects": [each | upload for each in json.loads(body)["objects"]]})
        if tagged := re.fullmatch("/api/(.*)/tag/(.*)", path):
            taken = hub.models[tagged[1]].tags.setdefault(json.loads(body)["tag"], tagged[2]) != tagged[2]
            return self._send_json({}, 409 if taken else 200)
        return self._commit(re.fullmatch("/api/(?:models/)?(.*)/commit/main", path)[1], body)

    def do_DELETE(self):
        name, tag = re.fullmatch("/api/(.*)/tag/(.*)", self.path).groups()
        if self.server.models[name].tags.pop(tag, None):
            return self._send_json({})
        return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})

    def _commit(self, name, body):
        hub = self.server
        repository = hub.models[name]
        files = dict(repository.commits[-1])
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = hub.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        repository.commits.append(files)
        self._send_json(
            {"commitUrl": f"{hub.url}/{name}/commit/{repository.head}", "commitOid": repository.head}
        )

    def _get_model(self, path):
        asked = re.fullmatch(_REPOSITORY_PATH, path)
        repository = asked and self.server.models.get(asked[1])
        if not repository or (repository.private and not self._is_logged_in()):
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        name, kind, revision, file = asked.groups()
        if kind == "refs":
            tags = [{"name": tag, "ref": tag, "targetCommit": at} for tag, at in repository.tags.items()]
            return self._send_json({"branches": [], "converts": [], "tags": tags})
        commit = repository.head if revision in (None, "main") else repository.tags.get(revision, revision)
        files = repository.commits[int(commit, 16) - 1]
        if kind == "tree":
            return self._send_json(
                [{"type": "file", "path": n, "size": len(data), "oid": "0"} for n, data in files.items()]
            )
        if file is None:
            siblings = [
                {"rfilename": n, "blobId": hashlib.sha1(data).hexdigest()} for n, data in files.items()
            ]
            return self._send_json(
                {"id": name, "sha": commit, "private": repository.private, "siblings": siblings}
            )
        if file not in files:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._send_file(file, files[file], commit)

    def _is_logged_in(self):
        return self.headers.get("Authorization") == f"Bearer {self.server.token}"

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _send_json(self, answer, status=200):
        self._send(status, json.dumps(answer).encode(), {"Content-Type": "application/json"})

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
        if self.command != "HEAD":
            self.wfile.write(body[:stop])

    def log_message(self, *_):
        pass
