"""A real S3 server on loopback, started once in each test process.

`from support.s3 import bucket` gives a fixture: the URL of a new bucket, with the environment set so that
this process and its children reach it over HTTP. `secure_bucket` is the same over HTTPS.
"""

import atexit
import functools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session
import pytest

from support.needs import need, program

ACCESS_KEY = "AKIDONLYFORTESTS"
SECRET_KEY = "secret/only+for-tests"
# Ends the server when its standard input closes, so also when the tests are killed.
_GUARD = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"'


def free_ports(count):
    """Below the range that the kernel hands out, so that no outgoing connection takes one meanwhile."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            with suppress(OSError):
                port = random.SystemRandom().randrange(15000, 32000)
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
                ports.append(port)
    return ports


def _make_certificates(folder):
    def issue(name, subject, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", *key, "-out", f"{name}.pem", "-subj", subject, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    issue("ca", "/CN=Test CA", "-addext", "keyUsage=critical,keyCertSign")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    issue("server", "/CN=127.0.0.1", "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)


class S3Server:
    def __init__(self):
        need("s3")
        weed = program("weed")
        self.folder = Path(tempfile.mkdtemp(prefix="weed-"))
        _make_certificates(self.folder)
        self.ca = str(self.folder / "ca.pem")
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip([*names, "s3.port.https"], free_ports(9), strict=True))
        self.port = ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.secure_endpoint = f"https://127.0.0.1:{ports['s3.port.https']}"
        options = ports | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 5000,  # each bucket takes several
            "volume.preStopSeconds": 0,
            "filer.localSocket": self.folder / "f.sock",
            "s3": "true",
            "s3.localSocket": self.folder / "s.sock",
            "s3.port.iceberg": 0,
            "s3.cert.file": self.folder / "server.pem",
            "s3.key.file": self.folder / "server.key",
        }
        with open(self.folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", _GUARD, "sh", weed, "server", *(f"-{k}={v}" for k, v in options.items())],
                env=os.environ | self.environment(),
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        atexit.register(self.stop)
        self.client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            region_name="us-east-1",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(signature_version="s3v4", retries={"total_max_attempts": 1}),
        )
        self._wait_until_ready()

    def _wait_until_ready(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                # After its first write, a young server stalls the next for a quarter of a minute.
                for _ in range(2):
                    self.client.put_object(Bucket=self.new_bucket()[5:], Key="ready", Body=b"1")
                return
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                running = self._process.poll() is None and time.monotonic() < deadline
                assert running, (self.folder / "log").read_text()[-3000:]
                time.sleep(0.2)

    def environment(self, *, secure=False):
        endpoint = self.secure_endpoint if secure else self.endpoint
        return {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        } | ({"AWS_CA_BUNDLE": self.ca, "SSL_CERT_FILE": self.ca} if secure else {})

    def new_bucket(self, suffix=""):
        name = f"test-{uuid.uuid4().hex[:12]}{suffix}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def bucket_names(self):
        return [entry["Name"] for entry in self.client.list_buckets()["Buckets"]]

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


@functools.cache
def s3_server():
    return S3Server()


def _use_new_bucket(monkeypatch, *, secure):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_server().environment(secure=secure).items():
        monkeypatch.setenv(name, value)
    return s3_server().new_bucket()


@pytest.fixture
def bucket(monkeypatch):
    return _use_new_bucket(monkeypatch, secure=False)


@pytest.fixture
def secure_bucket(monkeypatch):
    return _use_new_bucket(monkeypatch, secure=True)


def upload(folder, url):
    """Copy a local folder's files below an S3 URL, without the code under test."""
    name, _, prefix = url.removeprefix("s3://").partition("/")
    for path in Path(folder).rglob("*"):
        if path.is_file():
            key = f"{prefix}/{path.relative_to(folder)}"
            s3_server().client.put_object(Bucket=name, Key=key, Body=path.read_bytes())


def download(url):
    """Every file's bytes below an S3 URL, by relative path."""
    name, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
    client = s3_server().client
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=name, Prefix=prefix)
    keys = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
    return {key.removeprefix(prefix): client.get_object(Bucket=name, Key=key)["Body"].read() for key in keys}
