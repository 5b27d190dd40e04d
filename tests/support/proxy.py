"""A loopback proxy before the tests' S3 server, which counts traffic and breaks it on demand.

with s3_proxy() as proxy:
    os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
    proxy.fail("busy", "put", key="chunks", times=3)
    ...
    print(proxy.counts(), proxy.bytes_up, proxy.bytes_down)
"""

import http.client
import math
import socket
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from support.s3 import s3_server

ALWAYS = math.inf
FAULTS = ("busy", "cut upload", "cut download", "lost reply")
"""These pass. The fault "kept empty" is one that no retry sees: the write succeeds, and the file has no bytes."""
_BUSY = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


@dataclass
class Request:
    action: str
    """get, head, list, put, copy, delete, start parts, or finish parts."""
    key: str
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
        self._lock = threading.Lock()

    def fail(self, fault, *actions, key="", times=1, every=1):
        """Break each `every`-th request with one of these actions (default: any) whose key holds `key`."""
        assert fault in (*FAULTS, "kept empty")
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
        return Request("finish parts" if action == "post" else action, key)

    def relay(self):
        self.server.admit(request := self.describe())
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size // 2 if request.fault == "cut upload" else size)
        request.bytes_up = len(body)
        if request.fault == "busy":
            return self.reply(503, [("Content-Length", len(_BUSY))], b"" if self.command == "HEAD" else _BUSY)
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
