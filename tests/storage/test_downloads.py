"""A remote input is downloaded once, and its copy is gone when it is no longer needed."""

import gzip
import random
import subprocess
import sys
import tempfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from shardwright import sources
from shardwright.core.storage import locate
from shardwright.engine.gc import collect
from shardwright.engine.inputs import downloads
from support import killing
from support.building import quick_build, write_jsonl, write_recipe
from support.inputs import save
from support.s3 import upload

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def temporary_files(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


def downloaded(proxy):
    found = Counter()
    for each in proxy.requests:
        name = each.key.partition("raw/")[2]
        # A request for one byte asks for a file's stamp, and one for a manifest gets a refusal.
        if each.action == "get" and each.bytes_down > 1 and name and not name.endswith("manifest.json"):
            found[name] += each.bytes_down
    return found


def sizes(folder):
    return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def copies(folder):
    return list(folder.rglob("*downloads*/*"))


@pytest.mark.parametrize("cache_on_s3", [False, True])
def test_each_byte_is_downloaded_once(tmp_path, bucket, proxy, cache_on_s3):
    chance, raw = random.Random(0), tmp_path / "raw"
    records = [{"text": chance.randbytes(500).hex()} for _ in range(700)]
    plain = write_jsonl(raw / "text/a.jsonl", records)
    save(raw / "text/b.jsonl.gz", gzip.compress(plain.read_bytes()))
    pq.write_table(pa.Table.from_pylist(records), raw / "text/c.parquet")
    write_jsonl(raw / "table.jsonl", [{"name": "1.bin"}])
    for name in ("media/1.jpg", "files/1.bin"):
        save(raw / name, chance.randbytes(300_000))
    save(raw / "media/1.txt", "a caption")
    save(tmp_path / "gone.txt", records[0]["text"])
    upload(raw, f"{bucket}/raw")

    def build(root, out):
        table = {"path": f"{root}/table.jsonl", "attach": {"content": "files/{name}"}}
        inputs, exclude = [f"{root}/text", f"{root}/media", table], {"field": "text", "values": "gone.txt"}
        return quick_build(tmp_path, inputs=inputs, exclude=exclude, output={"path": out})

    remote = build(f"{bucket}/raw", f"{bucket}/out" if cache_on_s3 else "out")
    assert downloaded(proxy) == sizes(raw)
    assert remote.digest == build("raw", "local").digest
    assert not copies(tmp_path)


@pytest.mark.parametrize("cache_on_s3", [False, True])
def test_a_failed_build_leaves_its_copies_to_the_next_or_to_gc(tmp_path, bucket, proxy, cache_on_s3):
    for name in "abc":
        write_jsonl(tmp_path / f"raw/{name}.jsonl", [{"text": name}])
    upload(tmp_path / "raw", f"{bucket}/raw")
    out = f"{bucket}/out" if cache_on_s3 else str(tmp_path / "out")
    keys = {"inputs": f"{bucket}/raw", "output": {"path": out}}

    def fail():
        with pytest.raises(sw.DataError):
            quick_build(tmp_path, steps=[{"select": {"fields": ["absent"]}}], **keys)

    fail()
    (damaged,) = (path for path in copies(tmp_path) if b'"b"' in path.read_bytes())
    damaged.write_bytes(damaged.read_bytes().replace(b'"b"', b'"x"'))
    locate(f"{bucket}/raw/c.jsonl").write(b'{"text": "new"}\n')
    proxy.reset()
    assert [each["text"] for each in sw.open(quick_build(tmp_path, **keys))] == ["a", "b", "new"]
    assert downloaded(proxy).keys() == {"b.jsonl", "c.jsonl"}

    locate(f"{bucket}/raw/c.jsonl").write(b'{"text": "newer"}\n')
    fail()
    assert copies(tmp_path)
    collect(locate(out), 1, False)
    assert not copies(tmp_path)


def test_without_room_no_copy_is_made(tmp_path, bucket, proxy, monkeypatch):
    monkeypatch.setattr(downloads, "SHARE_OF_FREE_DISK", -1)
    upload(write_jsonl(tmp_path / "raw/a.jsonl", [{"n": 1}]).parent, f"{bucket}/raw")
    assert list(sw.open(quick_build(tmp_path, inputs=f"{bucket}/raw"))) == [{"n": 1}]
    assert downloaded(proxy) == {"a.jsonl": 2 * len('{"n": 1}\n')}


def test_a_kill_while_hashing_loses_neither_hashes_nor_copies(tmp_path, bucket, proxy, monkeypatch):
    for number in range(6):
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [{"n": number}])
    upload(tmp_path / "raw", f"{bucket}/raw")
    proxy.fail("busy", "get", key="raw/2.jsonl", times=5)  # over a second, after which hashes are due to be stored
    proxy.fail("stall", "get", key="raw/3.jsonl")
    recipe = write_recipe(tmp_path, inputs=f"{bucket}/raw")
    command = [sys.executable, killing.__file__, "/scans/", "1", "after", "build", recipe, "--workers", "1"]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == -9

    hashed, scan = [], sources.scan
    monkeypatch.setattr(sources, "scan", lambda file: hashed.append(file.name) or scan(file))
    proxy.reset()
    assert [each["n"] for each in sw.open(quick_build(tmp_path, inputs=f"{bucket}/raw"))] == list(range(6))
    assert "0.jsonl" not in hashed and "5.jsonl" in hashed
    assert "0.jsonl" not in downloaded(proxy)
