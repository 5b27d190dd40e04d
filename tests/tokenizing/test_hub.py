"""Tokenizers by name, with the real client and a Hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shardwright.core import digests
from support.tokenizing import ROOT, SMALL

pytestmark = pytest.mark.slow

COMMIT = "c0ffee" + "0" * 34
FILES = {"tokenizer.json": SMALL.read_bytes(), "tokenizer_config.json": b'{"chat_template": "{{ messages }}"}'}
PROGRAM = """
import json, sys
from shardwright.core.errors import ShardwrightError
from support.steps import prepare
results = []
for step in json.loads(sys.argv[1]):
    try:
        results.append(prepare(step).fingerprint)
    except ShardwrightError as error:
        results.append(f"{type(error).__name__}: {error}")
print(json.dumps([results, sorted({"huggingface_hub", "tokenizers", "gigatoken"} & set(sys.modules))]))
"""


class Models(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        model, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        status, body, headers = 404, b"", {}
        if model not in ("/me/small", "/me/weights"):
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif revision not in ("main", COMMIT):
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif model == "/me/weights" or name not in FILES:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        else:
            status, body = 200, FILES[name]
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    def prepared(*steps, **more):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", PROGRAM, json.dumps(steps)]
        return json.loads(subprocess.check_output(command, cwd=ROOT / "tests", env=environment | more))

    with ThreadingHTTPServer(("127.0.0.1", 0), Models) as server:
        server.requests, server.prepared = [], prepared
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_cached_commit_needs_no_request_no_client_and_no_engine(hub):
    steps = [{name: {"tokenizer": "me/small", "revision": COMMIT}} for name in ("tokenize", "chat")]
    first, _ = hub.prepared(*steps)
    assert first[0] == digests.of_bytes(SMALL.read_bytes())
    hub.requests.clear()
    assert hub.prepared(*steps) == [first, []]
    assert hub.requests == []


def test_offline_a_cached_copy_serves_and_anything_else_is_named(hub):
    steps = [{name: {"tokenizer": "me/small"}} for name in ("tokenize", "chat")]
    first, _ = hub.prepared(*steps)
    offline, _ = hub.prepared(*steps, {"tokenize": {"tokenizer": "me/other"}}, HF_HUB_OFFLINE="1")
    message = "StorageError: tokenizer 'me/other' is not a file and not cached, and the Hub cannot be reached"
    assert offline == [*first, message]


def test_a_wrong_name_is_one_clear_error(hub):
    wrong = [{"tokenizer": "me/smal"}, {"tokenizer": "me/small", "revision": "v9"}, {"tokenizer": "me/weights"}]
    (name, revision, file), _ = hub.prepared(*({"tokenize": options} for options in wrong))
    assert name.startswith("RecipeError: tokenizer 'me/smal' is neither a file nor a model")
    assert revision == "RecipeError: tokenizer 'me/small' has no revision 'v9' on the Hub"
    assert file.startswith("RecipeError: tokenizer 'me/weights' has no tokenizer.json on the Hub")
