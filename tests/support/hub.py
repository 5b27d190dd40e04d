"""A loopback stand-in for the Hugging Face Hub's datasets and models, for the real client to talk to.

It gives the documented replies of the revision, tree (in pages), paths-info and resolve endpoints, redirects large
files to a second host, and counts requests against a quota, all as the Hub does. The `hub` fixture points this
process and its children at it.
"""

import base64
import hashlib
import json
import math
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

_API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_RESOLVE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_WRITE = re.compile(
    r"/api/repos/create|/api/validate-yaml"
    r"|/api/datasets/(?P<repo>[^/]+/[^/]+)/(?P<action>preupload|commit)/(?P<branch>[^/]+)"
    r"|/datasets/(?P<lfs>[^/]+/[^/]+)\.git/info/lfs/objects/batch"
)
_KEPT_IN_GIT = (".json", ".md", ".txt")


class Hub:
    def __init__(self):
        self.url = self.storage_url = ""
        self.page_size = 3
        self.token = None
        """If set, every repository is private to it."""
        self.gated = set()
        self.quota, self.window_seconds = 300, 300
        """API calls and file requests each have this many in a fixed window. The second host counts nothing."""
        self.requests = []
        """The method, path and status of each request."""
        self.downloads = []
        """The name of each large file that was asked for from its first byte to its last."""
        self.uploads = []
        """The content of each large file that was sent."""
        self.public = set()
        """The repositories that were created as public."""
        self.commits = {}
        self.branches = {}
        self.blobs = {}
        self._faults = []
        self._windows = {}
        self._lock = threading.Lock()

    def commit(self, repo, files, branch="main"):
        """Make a folder, or a mapping of names to bytes, the branch's whole content. Returns the commit."""
        if isinstance(files, Path):
            paths = sorted(path for path in files.rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        sha = _git_id(repr([repo, len(self.commits), [(name, _git_id(files[name])) for name in files]]).encode())
        self.commits[repo, sha] = dict(files)
        self.branches[repo, branch] = sha
        self.blobs.update({hashlib.sha256(data).hexdigest(): data for data in files.values()})
        return sha

    def count(self, path):
        """Whether the quota allows this request, and the headers that tell how much of it is left."""
        bucket, now = "resolvers" if "/resolve/" in path else "api", time.monotonic()
        with self._lock:
            end, used = self._windows.get(bucket, (now, 0))
            end, used = self._windows[bucket] = (end, used + 1) if now < end else (now + self.window_seconds, 1)
        return used <= self.quota, {
            "RateLimit": f'"{bucket}";r={max(self.quota - used, 0)};t={math.ceil(end - now)}',
            "RateLimit-Policy": f'"fixed window";"{bucket}";q={self.quota};w={self.window_seconds}',
        }

    def move_clock(self, seconds):
        self._windows = {bucket: (end - seconds, used) for bucket, (end, used) in self._windows.items()}

    def fetched(self):
        """The file's name in each request for a file that exists, the second host's aside."""
        found = (_RESOLVE.fullmatch(path) for _, path, status in self.requests if status < 400)
        return [unquote(file[3]) for file in found if file]

    def limit_rate(self, part):
        """Answer the next request whose path holds `part` with 429."""
        self._faults.append(("429", part))

    def cut_download(self, part):
        """Hang up halfway through the next whole download whose path holds `part`."""
        self._faults.append(("cut", part))

    def refuse_upload(self, data):
        """Answer the next upload of this content with 400."""
        self._faults.append(("refuse", hashlib.sha256(data).hexdigest()))

    def lose_reply_to_commit(self):
        """Make the next commit, and answer it with 504."""
        self._faults.append(("lose", "/commit/"))

    @property
    def pending_faults(self):
        return list(self._faults)

    def take_fault(self, kind, path):
        with self._lock:
            fault = next((each for each in self._faults if each[0] == kind and each[1] in path), None)
            if fault:
                self._faults.remove(fault)
            return fault is not None

    def environment(self, home):
        """What points a child process's client here, with its login and cache under `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home) / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }


def _git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _entry(name, files):
    if name not in files:
        return {"type": "directory", "oid": _git_id(name.encode()), "size": 0, "path": name}
    data = files[name]
    entry = {"type": "file", "oid": _git_id(data), "size": len(data), "path": name}
    if not name.endswith(_KEPT_IN_GIT):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry


def _names(files):
    folders = {str(parent) for name in files for parent in Path(name).parents} - {"."}
    return sorted(folders | set(files))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.hub = hub = self.server.hub
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        is_allowed, self.quota_headers = (True, {}) if url.path.startswith("/lfs/") else hub.count(url.path)
        if not is_allowed:
            return self.reply(429, b"{}")
        if hub.take_fault("429", self.path):
            return self.reply(429, b"{}", {"RateLimit": '"api";r=0;t=0'})
        if self.command == "PUT" or _WRITE.fullmatch(url.path):
            return self.write(url.path)
        if url.path.startswith("/lfs/"):
            _, _, checksum, name = url.path.split("/", 3)
            return self.send_file(unquote(name), hub.blobs[checksum], {"ETag": f'"{checksum}"'})
        if api := _API.fullmatch(url.path):
            repo, action, revision, name = api.groups()
        elif file := _RESOLVE.fullmatch(url.path):
            action, (repo, revision, name) = "resolve", file.groups()
        else:
            return self.reply(404)
        allowed = hub.token is None or self.headers.get("Authorization") == f"Bearer {hub.token}"
        if not allowed or (repo, "main") not in hub.branches:
            return self.reply(401, headers={"X-Error-Message": "Invalid username or password."})
        revision, name = unquote(revision or "main"), unquote(name or "")
        sha = hub.branches.get((repo, revision), revision)
        if (files := hub.commits.get((repo, sha))) is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "resolve" and repo in hub.gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        if action == "resolve":
            return self.resolve(name, files, sha)
        if action == "tree":
            return self.tree(name, files, url)
        if action == "paths-info":
            asked = parse_qs(self.body.decode())["paths"]
            return self.send_json([_entry(name, files) for name in _names(files) if name in asked])
        siblings = [{"rfilename": name} for name in files]
        return self.send_json({"id": repo, "sha": sha, "private": repo not in hub.public, "siblings": siblings})

    do_HEAD = do_POST = do_PUT = do_GET

    def write(self, path):
        """What creating a repository and committing to it take, with large files going through Git LFS."""
        hub = self.hub
        if self.command == "PUT":
            if hub.take_fault("refuse", path) or hashlib.sha256(self.body).hexdigest() != path.removeprefix("/lfs/"):
                return self.reply(400)
            hub.blobs[path.removeprefix("/lfs/")] = self.body
            hub.uploads.append(self.body)
            return self.reply(200)
        if hub.token is None or self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.reply(401, b"{}")
        if path == "/api/validate-yaml":
            return self.send_json({})
        found, lines = _WRITE.fullmatch(path), list(map(json.loads, self.body.splitlines()))
        repo, branch, asked = found["repo"] or found["lfs"], unquote(found["branch"] or "main"), lines[0]
        if repo is None:
            repo = f"{asked['organization']}/{asked['name']}"
            if (repo, "main") in hub.branches:
                return self.reply(409, json.dumps({"url": f"{hub.url}/datasets/{repo}"}).encode())
            hub.commit(repo, {})
            if asked.get("visibility") != "private":
                hub.public.add(repo)
            return self.send_json({"url": f"{hub.url}/datasets/{repo}"})
        if (repo, branch) not in hub.branches:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if found["lfs"]:
            for each in asked["objects"]:
                if each["oid"] not in hub.blobs:
                    each["actions"] = {"upload": {"href": f"{hub.storage_url}/lfs/{each['oid']}"}}
            return self.send_json({"objects": asked["objects"]})
        files = dict(hub.commits[repo, hub.branches[repo, branch]])
        if found["action"] == "preupload":
            ignored = asked.get("gitIgnore") or files.get(".gitignore", b"").decode()
            for each in asked["files"]:
                each["uploadMode"] = "regular" if each["path"].endswith(_KEPT_IN_GIT) else "lfs"
                each["shouldIgnore"] = any(Path(each["path"]).match(pattern) for pattern in ignored.splitlines())
            return self.send_json(asked)
        if asked["value"].get("parentCommit") not in (None, hub.branches[repo, branch]):
            return self.reply(412, headers={"X-Error-Message": "A commit has happened since."})
        for kind, each in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile":
                del files[each["path"]]
            else:
                files[each["path"]] = hub.blobs[each["oid"]] if kind == "lfsFile" else base64.b64decode(each["content"])
        sha = hub.commit(repo, files, branch)
        if hub.take_fault("lose", path):
            return self.reply(504)
        return self.send_json({"commitOid": sha, "commitUrl": f"{hub.url}/datasets/{repo}/commit/{sha}"})

    def tree(self, folder, files, url):
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        recursive, prefix = query.get("recursive", "").lower() == "true", f"{folder}/" if folder else ""
        names = [name for name in _names(files) if name.startswith(prefix)]
        names = [name for name in names if recursive or "/" not in name.removeprefix(prefix)]
        if folder and not names:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        start = int(query.get("cursor", 0))
        stop = start + self.hub.page_size
        link = f'<{self.hub.url}{url.path}?recursive={recursive}&cursor={stop}>; rel="next"'
        page = [_entry(name, files) for name in names[start:stop]]
        return self.send_json(page, {"Link": link} if stop < len(names) else {})

    def resolve(self, name, files, sha):
        headers = {"X-Repo-Commit": sha}
        if name not in files:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        entry = _entry(name, files)
        if "lfs" not in entry:
            return self.send_file(name, files[name], headers | {"ETag": f'"{entry["oid"]}"'})
        checksum = entry["lfs"]["oid"]
        headers["Location"] = f"{self.hub.storage_url}/lfs/{checksum}/{quote(name)}"
        return self.reply(302, b"", headers | {"X-Linked-Etag": f'"{checksum}"', "X-Linked-Size": entry["size"]})

    def send_file(self, name, data, headers):
        headers["Accept-Ranges"] = "bytes"
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
            if start >= len(data):
                return self.reply(416, headers={"Content-Range": f"bytes */{len(data)}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self.reply(206, data[start:stop], headers)
        whole = self.command == "GET"
        if whole and not name.endswith(_KEPT_IN_GIT):
            self.hub.downloads.append(name)
        return self.reply(200, data, headers, cut=whole and self.hub.take_fault("cut", self.path))

    def send_json(self, value, headers=None):
        self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"} | (headers or {}))

    def reply(self, status, body=b"", headers=None, cut=False):
        self.hub.requests.append((self.command, self.path, status))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **self.quota_headers, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut


@contextmanager
def _listening(hub):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def running_hub():
    hub = Hub()
    with _listening(hub) as hub.url, _listening(hub) as hub.storage_url:
        yield hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with running_hub() as hub:
        for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_ASSETS_CACHE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in hub.environment(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        # The client in this process read the environment when it was imported.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home/token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield hub
