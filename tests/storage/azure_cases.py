"""Inputs on Azure's own emulator. test_filesystems.py runs this in a network namespace."""

import base64
import os
import socket
import subprocess
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from shardwright.core.storage import locate
from support.building import build_json, quick_build, shardwright, tree, write_jsonl, write_recipe
from support.clusters import wait_until
from support.needs import AZURITE

ACCOUNT, KEY, PORT = "tests", base64.b64encode(b"only for tests").decode(), 10000


def connection(key):
    return f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={key};BlobEndpoint=http://127.0.0.1:{PORT}/{ACCOUNT};"


def is_listening():
    with suppress(OSError), socket.create_connection(("127.0.0.1", PORT)):
        return True
    return False


@pytest.fixture(scope="module")
def container():
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    from azure.storage.blob import BlobServiceClient

    options = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(PORT), *options]
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = connection(KEY)
    with subprocess.Popen(command, env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}) as server:
        try:
            wait_until(is_listening, 120)
            yield BlobServiceClient.from_connection_string(connection(KEY)).create_container("data")
        finally:
            server.kill()


def upload(container, folder, prefix):
    for name, content in tree(folder).items():
        container.upload_blob(f"{prefix}/{name}", content, overwrite=True)


def test_a_build_gives_the_bytes_of_a_local_one_and_redoes_what_changed(container, tmp_path):
    write_jsonl(tmp_path / "raw/a b.jsonl", ({"n": n} for n in range(40_000)))
    write_jsonl(tmp_path / "raw/more/b.jsonl", [{"n": -1}])
    pq.write_table(pa.table({"n": range(100)}), tmp_path / "raw/c.parquet", row_group_size=10)
    upload(container, tmp_path / "raw", "raw")
    container.upload_blob("raw-other/not.jsonl", b'{"n": 7}')
    first = build_json(write_recipe(tmp_path, inputs="az://data/raw", output={"path": "remote"}), "--workers", 2)
    assert tree(first["path"]) == tree(quick_build(tmp_path).path)
    assert quick_build(tmp_path, inputs="az://data/raw", output={"path": "remote"}).pieces_built == 0

    container.upload_blob("raw/more/b.jsonl", b'{"n": -2}\n', overwrite=True)
    second = quick_build(tmp_path, inputs="az://data/raw", output={"path": "remote"})
    assert (second.pieces_built, sw.open(second.path)[-1]) == (1, {"n": -2})
    assert quick_build(tmp_path, inputs="abfs://data/raw/**/*.jsonl").rows == 40_001


def test_a_dataset_opens(container, tmp_path):
    upload(container, quick_build(tmp_path, inputs=[{"n": n} for n in range(5)], chunk={"rows": 2}).path, "shards")
    assert [row["n"] for row in sw.open("az://data/shards")] == list(range(5))


def test_a_stream_never_mixes_two_versions(container):
    container.upload_blob("large", bytes(1 << 20))
    with locate("az://data/large").open() as stream:
        container.upload_blob("large", b"1" * (1 << 20), overwrite=True)
        with pytest.raises(OSError, match="changed while it was being read"):
            stream.read()


def test_a_missing_folder_and_a_wrong_key_are_told_apart(container, tmp_path):
    with pytest.raises(sw.RecipeError, match="there is no file or folder at az://data/absent"):
        quick_build(tmp_path, inputs="az://data/absent")
    wrong = base64.b64encode(b"not the key").decode()
    failed = shardwright(
        "build",
        write_recipe(tmp_path, inputs="az://data/raw"),
        status=1,
        env=os.environ | {"AZURE_STORAGE_CONNECTION_STRING": connection(wrong)},
    )
    [line] = failed.stderr.splitlines()
    assert "az://data/raw" in line and "Authorization" in line and wrong not in line
