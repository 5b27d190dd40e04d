"""Files on web servers of every degree of helpfulness."""

import base64
import random
import re
import threading
import time
import traceback
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.storage import locate
from support.building import quick_build, tree, write_jsonl
from support.s3 import free_ports, s3_server

pytestmark = pytest.mark.usefixtures("short_pauses")

CONTENT = random.Random(0).randbytes(700_000)


class Site(ThreadingHTTPServer):
    """Serves `content` at any path that does not hold "missing"."""

    ranges, length, validator, longest_range = True, True, "etag", 10**9

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.file = locate(f"http://{self.host}/data.bin")
        self.asked, self.faults = [], []
        self.publish(CONTENT)

    def publish(self, content):
        self.content, self.modified = content, time.time()

    def handle_error(self, *_):  # a client that has what it wants hangs up
        pass


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        site, status = self.server, 200
        site.asked.append((self.path, self.headers.get("Authorization")))
        fault = site.faults.pop() if site.faults else None
        if isinstance(fault, int) or "missing" in self.path:
            self.send_error(fault or 404)
            return
        body = site.content
        headers = {
            "etag": {"ETag": f'"{site.modified}"'},
            "weak etag": {"ETag": 'W/"always the same"'},
            "date": {"Last-Modified": self.date_time_string(site.modified)},
            "none": {},
        }[site.validator]
        if site.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start = int(asked[1])
            body = body[start : int(asked[2] or len(body)) + 1][: site.longest_range]
            status, span = (206, f"{start}-{start + len(body) - 1}") if body else (416, "*")
            headers["Content-Range"] = f"bytes {span}/{len(site.content)}"
        self.send_response(status)
        for name, value in (headers | ({"Content-Length": len(body)} if site.length else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)


@pytest.fixture
def site():
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("content", [CONTENT, b""], ids=["full", "empty"])
@pytest.mark.parametrize(
    "manners", [{}, {"longest_range": 100_000}, {"ranges": False}, {"ranges": False, "length": False}], ids=str
)
def test_any_server_gives_the_same_bytes(site, manners, content):
    vars(site).update(manners)
    site.publish(content)
    assert site.file.stat().size == len(content)
    for start, stop in [(0, None), (0, 1), (5, 400_000), (600_000, None), (699_999, 800_000), (800_000, None)]:
        assert site.file.read(start, stop) == content[start:stop]
    with site.file.open() as stream:
        assert stream.read() == content
        stream.seek(300_000)
        assert stream.read(9) == content[300_000:300_009]


@pytest.mark.slow
@pytest.mark.parametrize("validator", ["etag", "weak etag", "date", "none"])
def test_a_stamp_changes_exactly_when_the_file_does(site, validator):
    site.validator = validator
    before = site.file.stat().stamp
    assert site.file.stat().stamp == before
    site.publish(CONTENT[::-1])
    assert site.file.stat().stamp != before


def test_a_missing_file_is_told_apart_from_a_refusal(site):
    missing = site.file.with_name("missing")
    assert (missing.stat(), missing.children(), missing.walk()) == (None, [], {})
    with pytest.raises(FileNotFoundError, match=str(missing)):
        missing.open()
    site.faults = [403]
    with pytest.raises(StorageError, match="answered 403 Forbidden"):
        site.file.stat()


def test_passing_faults_are_tried_again_and_lasting_ones_end(site):
    site.faults = [503, "cut", 429]
    assert site.file.read() == CONTENT
    site.faults = ["cut"] * 8
    with pytest.raises(StorageError, match=r"broke off \(tried 8 times\)"):
        site.file.read()


def test_credentials_reach_the_server_and_no_message(site):
    password, query = "p%40ss" + "word", "?sig=to%2F" + "ken"
    file = locate(f"http://user:{password}@{site.host}/a b/first{query}").with_name("100%#é")
    assert file.read() == CONTENT
    login = base64.b64encode(b"user:p@ssword").decode()
    assert site.asked == [(f"/a%20b/100%25%23%C3%A9{query}", f"Basic {login}")]

    site.faults = [401]
    dead = locate(file.url.replace(site.host, f"127.0.0.1:{free_ports(1)[0]}"))
    for failing in (file, file.with_name("missing"), dead):
        with pytest.raises(OSError, match="a b") as caught:
            failing.read()
        assert not re.search("ssword|sig=", "".join(traceback.format_exception(caught.value)))


@pytest.mark.slow
def test_a_build_reads_from_a_plain_file_server(tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", ({"n": n} for n in range(50)))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            folder = f"http://127.0.0.1:{server.server_port}/raw"
            assert locate(folder).stat() is None
            remote = quick_build(tmp_path, inputs=f"{folder}/a.jsonl?sig=1", output={"path": "remote"})
        finally:
            server.shutdown()
    assert tree(remote.path) == tree(quick_build(tmp_path, inputs="raw/a.jsonl").path)


def test_the_web_is_read_only(site):
    with pytest.raises(RecipeError, match="read-only"):
        site.file.write(b"1")


@pytest.mark.slow
def test_a_signed_url_is_a_file(bucket):
    (locate(bucket) / "a b+c.jsonl").write(CONTENT)
    place = {"Bucket": bucket.removeprefix("s3://"), "Key": "a b+c.jsonl"}
    file = locate(s3_server().client.generate_presigned_url("get_object", place))
    assert (file.stat().size, file.read(5, 9), b"".join(file.blocks())) == (len(CONTENT), CONTENT[5:9], CONTENT)
    assert file.name.endswith(".jsonl")
