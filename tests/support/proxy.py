"""A loopback proxy before the tests' S3 server, which counts traffic, breaks it on demand, and adds the rules of
AWS and of older MinIO that the server does not have.

with s3_proxy() as proxy:
    os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
    proxy.fail("busy", "put", key="chunks", times=3)
    ...
    print(proxy.counts(), proxy.bytes_up, proxy.bytes_down)
"""

import base64
import hashlib
import http.client
import math
import re
import socket
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree

import pytest

from support.s3 import s3_server

ALWAYS = math.inf
FAULTS = ("busy", "cut upload", "cut download", "lost reply")
"""These pass. The fault "kept empty" is one that no retry sees: the write succeeds, and the file has no bytes.
Under "stall" no reply ever comes."""


@dataclass
class Request:
    action: str
    """get, head, list, put, copy, delete, start parts, or finish parts."""
    key: str
    client: str = ""
    """Its AWS_SDK_UA_APP_ID."""
    bytes_up: int = 0
    bytes_down: int = 0
    fault: str | None = None


@dataclass
class Rule:
    fault: str
    actions: tuple[str, ...]
    key: str
    times: float
    every: int
    seen: int = 0


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.rules = []
        self.policy = ""
        """The prefix that the credentials are good for, as under an IAM policy for `team/docs/*`."""
        self.may_list_all = False
        """Many policies limit reading and writing to a prefix, but not listing."""
        self._lock = threading.Lock()

    def fail(self, fault, *actions, key="", times=1, every=1):
        """Break each `every`-th request with one of these actions (default: any) whose key holds `key`."""
        assert fault in (*FAULTS, "kept empty", "stall")
        self.rules.append(Rule(fault, actions, key, times, every))

    def reset(self):
        self.requests, self.rules = [], []

    def counts(self):
        return Counter(request.action for request in self.requests)

    def faults(self):
        return Counter(request.fault for request in self.requests if request.fault)

    @property
    def bytes_up(self):
        return sum(request.bytes_up for request in self.requests)

    @property
    def bytes_down(self):
        return sum(request.bytes_down for request in self.requests)

    def admit(self, request):
        with self._lock:
            self.requests.append(request)
            for rule in self.rules:
                if rule.times and rule.key in request.key and request.action in (rule.actions or [request.action]):
                    rule.seen += 1
                    if rule.seen % rule.every == 0:
                        rule.times -= 1
                        request.fault = rule.fault
                        return


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with closing(self.upstream), suppress(ConnectionError):  # tests kill clients
            super().handle()

    def describe(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        marks = {"list-type": "list", "uploads": "start parts", "delete": "delete"}
        action = next((marks[name] for name in query if name in marks), self.command.lower())
        if "x-amz-copy-source" in self.headers:
            action = "copy"
        key = unquote(url.path).lstrip("/").partition("/")[2] or query.get("prefix", [""])[0]
        app = re.search(r" app/(\S+)", self.headers.get("User-Agent", ""))
        return Request("finish parts" if action == "post" else action, key, app[1] if app else "")

    def refusal(self, request, body):
        """The status and code with which a stricter store would answer, if it would."""
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        is_batch, checksum = "delete" in query, self.headers.get("Content-MD5")
        keys = [each.text for each in ElementTree.fromstring(body).findall(".//{*}Key")] if is_batch else [request.key]
        if source := self.headers.get("x-amz-copy-source"):
            keys.append(unquote(source).lstrip("/").partition("/")[2])
        # AWS tells that a key is missing only to those who may list that very key, so the same rule gives its 403.
        is_open = request.action == "list" and self.server.may_list_all
        if not (is_open or all(key.startswith(self.server.policy) for key in keys)):
            return 403, "AccessDenied"
        if url.path.split("/")[1].endswith("--x-s3"):  # a directory bucket
            is_bad_listing = request.action == "list" and (request.key[-1:] not in ("", "/") or "start-after" in query)
            return (400, "InvalidRequest") if is_bad_listing or (checksum and not is_batch) else None
        if is_batch and checksum != base64.b64encode(hashlib.md5(body).digest()).decode():
            return 400, "MissingContentMD5"
        return None

    def refuse(self, status, code):
        error = f"<Error><Code>{code}</Code><Message>The proxy says no.</Message></Error>".encode()
        self.reply(status, [("Content-Length", len(error))], b"" if self.command == "HEAD" else error)

    def relay(self):
        self.server.admit(request := self.describe())
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size // 2 if request.fault == "cut upload" else size)
        request.bytes_up = len(body)
        if request.fault == "busy":
            return self.refuse(503, "SlowDown")
        if request.fault == "stall":
            self.rfile.read(1)  # until the client gives up
            return self.hang_up()
        if len(body) == size and (refusal := self.refusal(request, body)):
            return self.refuse(*refusal)
        # The Host header passes unchanged, since the signature covers it.
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        self.upstream.request(self.command, self.path, body, headers)
        if request.fault == "cut upload" or len(body) < size:
            return self.hang_up()
        response = self.upstream.getresponse()
        content = response.read()
        if request.fault == "kept empty":
            bucket = urlsplit(self.path).path.split("/")[1]
            s3_server().client.put_object(Bucket=bucket, Key=request.key, Body=b"")
        if request.fault == "lost reply":
            return self.hang_up()
        passed = [pair for pair in response.getheaders() if pair[0].lower() not in ("transfer-encoding", "connection")]
        if response.getheader("Content-Length") is None:
            passed.append(("Content-Length", len(content)))
        if request.fault == "cut download":
            content, self.close_connection = content[: len(content) // 2], True
        request.bytes_down = len(content)
        return self.reply(response.status, passed, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def s3_proxy():
    with Proxy(s3_server().port) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Puts the proxy between this process, or its children, and `bucket`."""
    with s3_proxy() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server
