"""Inputs behind URLs read as the same files do on a disk."""

import gzip
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.core.storage import locate
from support.inputs import discover, read, save, shrink

RECORDS = [{"n": number} for number in range(40)]


@pytest.fixture
def raw(tmp_path, monkeypatch):
    shrink(monkeypatch, run=64, part=200)
    lines = "".join(f'{{"n": {record["n"]}}}\n' for record in RECORDS)
    save(tmp_path / "raw/data/1 a.jsonl", lines)
    save(tmp_path / "raw/data/2.jsonl.gz", gzip.compress(lines.encode()))
    save(tmp_path / "raw/data/3.csv", "n\n" + "".join(f"{record['n']}\n" for record in RECORDS))
    table = pa.Table.from_pylist(RECORDS)
    pq.write_table(table, tmp_path / "raw/data/4.parquet", row_group_size=20)
    with pa.ipc.new_stream(tmp_path / "raw/data/10.arrow", table.schema) as writer:
        writer.write_table(table, 20)
    return tmp_path / "raw"


def check(root):
    assert read(root) == RECORDS * 5
    assert [file.name for file in discover(f"{root}/**/*.jsonl*").files] == ["data/1 a.jsonl", "data/2.jsonl.gz"]


@pytest.mark.slow
def test_http_names_hold_no_query_or_credentials(raw):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=raw)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            for path in sorted((raw / "data").iterdir()):
                url = f"http://me:word@127.0.0.1:{server.server_port}/data/{path.name.replace(' ', '%20')}?sig=a/b*"
                assert [file.name for file in discover(url).files] == [path.name]
                assert read(url) == RECORDS
        finally:
            server.shutdown()


@pytest.mark.slow
def test_s3_folders_and_globs(raw, bucket):
    for path in (raw / "data").iterdir():
        locate(f"{bucket}/raw/data/{path.name}").write(path.read_bytes())
    check(f"{bucket}/raw")


def test_hub_folders_and_globs(raw, hub):
    hub.commit("owner/name", raw)
    check("hf://datasets/owner/name")
