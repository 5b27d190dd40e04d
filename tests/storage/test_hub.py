"""Inputs on the Hub, with the real client and a Hub on the loopback interface that has a quota."""

import json
import random
import re
import shutil
import subprocess
from collections import Counter

import huggingface_hub
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.storage import locate
from support.building import COMMAND, build_json, quick_build, tree, write_jsonl, write_recipe

URL = "hf://datasets/owner/name"
CONTENT = random.Random(0).randbytes(600_000)


def numbered(count, start=0):
    return {f"data/{n}.jsonl": b'{"n": %d}\n' % n for n in range(start, start + count)}


def numbers(result):
    return [record["n"] for record in sw.open(result.path)]


def refusals(hub):
    return [status for *_, status in hub.requests].count(429)


def test_a_repository_is_a_folder_that_follows_its_commits(hub):
    files = {"README.md": b"about", "data/a b.bin": CONTENT} | {f"data/more/{n}.txt": b"1" for n in range(5)}
    first = hub.commit("owner/name", files)
    root = locate(URL)
    before = root.walk()
    assert before == {name: (root / name).stat() for name in files}
    assert (root / "data").children() == ["a b.bin", "more"]
    assert sorted((root / "data/more").walk()) == [f"{n}.txt" for n in range(5)]
    for start, stop in [(5, 9), (9, 5), (9000, 9010), (599_990, 700_000), (600_000, 600_001), (7, None)]:
        assert (root / "data/a b.bin").read(start, stop) == CONTENT[start:stop]
    for nothing in (root / "absent", root / "README.md/below"):
        assert (nothing.stat(), nothing.children()) == (None, [])
    assert root.parent == root
    assert root.stat() is (root / "data").stat() is None
    with pytest.raises(FileNotFoundError):
        (root / "absent").read()

    hub.commit("owner/name", files | {"data/a b.bin": CONTENT[::-1]})
    assert [name for name, status in root.walk().items() if status != before[name]] == ["data/a b.bin"]
    assert b"".join((root / "data/a b.bin").blocks()) == CONTENT[::-1]
    assert locate(f"{URL}@{first}/data/a b.bin").read() == CONTENT


@pytest.mark.slow
def test_a_hundred_files_fit_a_quota_of_300_and_give_the_shards_of_a_local_copy(hub, tmp_path):
    hub.page_size = 1000
    for number in range(100):
        write_jsonl(tmp_path / f"raw/data/{number}.jsonl", [{"n": number}])
    hub.commit("owner/name", tmp_path / "raw")
    keys = {"inputs": f"{URL}/data/*.jsonl", "shuffle": True, "output": {"path": "remote"}}
    remote = quick_build(tmp_path, **keys)
    assert tree(remote.path) == tree(quick_build(tmp_path, inputs="raw/data/*.jsonl", shuffle=True).path)
    assert (refusals(hub), len(hub.downloads), set(hub.downloads)) == (0, 100, set(numbered(100)))
    assert len(hub.fetched()) == 100
    assert sum(path.startswith("/api/") for _, path, _ in hub.requests) <= 6

    hub.requests.clear()
    assert quick_build(tmp_path, **keys).path == remote.path
    assert hub.fetched() == []


@pytest.mark.slow
def test_workers_ask_for_a_file_once_however_large_it_is(hub, tmp_path):
    line = json.dumps({"n": 1, "text": "x" * 65_000}).encode() + b"\n"
    pq.write_table(pa.table({"n": range(9)}), tmp_path / "table.parquet", row_group_size=2)
    table = (tmp_path / "table.parquet").read_bytes()
    hub.commit("owner/name", {"large.jsonl": line * 1000, "small.json": b'[{"n": 2}]', "table.parquet": table})
    result = build_json(write_recipe(tmp_path, inputs={"path": URL, "fields": ["n"]}), "--workers", 2)
    assert len(sw.open(result["path"])) == 1010
    # The client asks where a file is, and then gets it: a large one from the second host.
    assert Counter(hub.fetched()) == {"large.jsonl": 1, "small.json": 2, "table.parquet": 1}
    assert sorted(hub.downloads) == ["large.jsonl", "table.parquet"]
    assert sum("/lfs/" in path for _, path, _ in hub.requests) == 2


def test_a_spent_quota_is_waited_out_for_as_long_as_the_hub_says(hub, tmp_path, monkeypatch):
    waits = []

    def sleep(seconds):
        waits.append(seconds)
        hub.move_clock(seconds)

    monkeypatch.setattr("huggingface_hub.utils._http.time", type("Clock", (), {"sleep": sleep}))
    hub.quota = 4
    hub.commit("owner/name", numbered(10))
    assert numbers(quick_build(tmp_path, inputs=URL)) == list(range(10))
    assert len(waits) >= 3
    assert all(200 < seconds <= 301 for seconds in waits)


def test_a_new_commit_costs_only_the_files_that_changed(hub, tmp_path):
    hub.commit("owner/name", numbered(4))
    quick_build(tmp_path, inputs=URL)
    shutil.rmtree(tmp_path / "home/hub")
    hub.commit("owner/name", numbered(5) | {"data/1.jsonl": b'{"n": 7}\n', "README.md": b"New."})
    hub.requests.clear()
    assert numbers(quick_build(tmp_path, inputs=URL)) == [0, 7, 2, 3, 4]
    assert hub.fetched() == ["data/1.jsonl", "data/4.jsonl"]


def test_an_attached_file_is_looked_at_in_the_new_commit(hub, tmp_path):
    keys = {"inputs": {"path": f"{URL}/list.jsonl", "attach": {"body": "{name}.bin"}}}
    files = {"list.jsonl": b'{"name": "a"}\n', "a.bin": b"old"}
    for change, body in [({}, b"old"), ({"README.md": b""}, b"old"), ({"a.bin": b"new"}, b"new")]:
        hub.commit("owner/name", files | change)
        hub.requests.clear()
        assert sw.open(quick_build(tmp_path, **keys).path)[0]["body"] == body
        assert bool(hub.fetched()) == ("README.md" not in change)


def test_a_build_reads_one_commit_whatever_is_pushed_meanwhile(hub, tmp_path, monkeypatch):
    first, count = hub.commit("owner/name", numbered(2)), hub.count

    def push_at_each_request_for_a_file(path):
        if "/resolve/" in path:
            hub.commit("owner/name", dict.fromkeys(numbered(2), b'{"n": 9}\n'))
        return count(path)

    hub.count = push_at_each_request_for_a_file
    monkeypatch.setattr("shardwright.core.storage.hub._SHARE_OF_FREE_DISK", 0)  # so that pieces read from the Hub too
    assert numbers(quick_build(tmp_path, inputs=[f"{URL}/data/0.jsonl", f"{URL}/data/1*"])) == [0, 1]
    assert {path.split("/")[5] for _, path, _ in hub.requests if "/resolve/" in path} == {first}
    assert list((tmp_path / "home/hub").rglob("*.jsonl")) == []


def test_a_pool_of_shots_is_of_the_same_commit_as_the_inputs(hub, tmp_path):
    def files(answer):
        return {f"{n}.jsonl": json.dumps({"context": n, "continuation": answer}).encode() for n in ("pool", "test")}

    hub.commit("owner/name", files("old"))
    count = hub.count

    def push_when_the_pool_is_read(path):
        if path.endswith("/pool.jsonl"):
            hub.commit("owner/name", files("new"))
        return count(path)

    hub.count = push_when_the_pool_is_read
    steps = [{"few_shot": {"task": "language_modeling", "shots": 1, "pool": f"{URL}/pool.jsonl"}}]
    [row] = sw.open(quick_build(tmp_path, inputs=f"{URL}/test.jsonl", steps=steps).path)
    assert (row["prompt"], row["target"]) == ("pool old\ntest", " old")


@pytest.mark.slow
def test_a_killed_build_keeps_its_hashes_and_its_downloads(hub, tmp_path):
    hub.commit("owner/name", numbered(12))
    hub.quota, hub.page_size = 9, 1000
    hub.limit_rate("/data/4.jsonl")  # a second's wait, after which hashes are due to be stored
    hub.limit_rate("/data/4.jsonl")
    command = [*COMMAND, "build", write_recipe(tmp_path, inputs=f"{URL}/data/*"), "--workers", "1"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as build:
        try:
            assert any(re.search(r"Rate limited\. Waiting \d{3}", line) for line in build.stderr)
        finally:
            for process in [*build.children(recursive=True), build]:
                process.kill()
    assert sorted(hub.downloads) == list(numbered(7))

    # Without their copies, the hashed files can be told from those that were only downloaded.
    hub.move_clock(300)
    hub.quota = 300
    for number in range(6):
        next(tmp_path.glob(f"home/hub/*/snapshots/*/data/{number}.jsonl")).unlink()
    hub.requests.clear()
    assert numbers(quick_build(tmp_path, inputs=f"{URL}/data/*")) == list(range(12))
    hashed_again = [path.rpartition("/")[2] for method, path, _ in hub.requests if method == "HEAD"]
    assert hashed_again == [f"{n}.jsonl" for n in range(7, 12)]
    assert list(tmp_path.glob("out/**/scans/*")) == []


def test_a_downloaded_repository_builds_offline(hub, tmp_path, monkeypatch):
    hub.commit("owner/name", numbered(2))
    huggingface_hub.snapshot_download("owner/name", repo_type="dataset", endpoint=hub.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert numbers(quick_build(tmp_path, inputs=f"{URL}/data")) == [0, 1]
    assert hub.requests == []


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_damaged_copy_is_fetched_again(hub, tmp_path, name):
    hub.commit("owner/name", {name: b'{"n": 1}\n'})
    quick_build(tmp_path, inputs=URL)
    next(tmp_path.glob(f"home/hub/*/snapshots/*/{name}")).write_bytes(b'{"n": 2}\n')
    assert numbers(quick_build(tmp_path, inputs=URL, output={"path": "again"})) == [1]


def test_a_file_that_arrives_with_another_hash_is_refused(hub, tmp_path):
    hub.commit("owner/name", numbered(1))
    hub.blobs = dict.fromkeys(hub.blobs, b'{"n": 5}\n')
    with pytest.raises(StorageError, match=r"0\.jsonl: its content does not have the hash"):
        quick_build(tmp_path, inputs=URL)


def test_a_netrc_entry_does_not_stand_in_the_tokens_way(hub, tmp_path, monkeypatch):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password other\n")
    hub.token = "hf_only_for_tests"
    for name, value in {"HOME": tmp_path, "NETRC": tmp_path / ".netrc", "HF_TOKEN": hub.token}.items():
        monkeypatch.setenv(name, str(value))
    huggingface_hub.close_session()
    hub.commit("owner/name", numbered(1))
    assert numbers(quick_build(tmp_path, inputs=URL)) == [0]


def test_the_hubs_refusals_say_what_to_do(hub, tmp_path, monkeypatch):
    hub.commit("owner/name", {"a.txt": b"1"})
    hub.token = "hf_only_for_tests"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert locate(f"{URL}/a.txt").read() == b"1"
    with pytest.raises(StorageError, match="no such revision"):
        locate(f"{URL}@v9").walk()
    with pytest.raises(RecipeError, match="read-only"):
        quick_build(tmp_path, inputs=[{"n": 1}], output={"path": URL})
    for wrong in ("hf://me:hush@datasets/owner/name", f"{URL}?token=hush", "hf://datasets/owner", "hf://buckets/a/b"):
        with pytest.raises(RecipeError, match="write it as hf://datasets/OWNER/NAME") as caught:
            quick_build(tmp_path, inputs=wrong)
        assert "hush" not in str(caught.value)
    hub.gated.add("owner/name")
    with pytest.raises(StorageError, match="gated: accept its terms"):
        quick_build(tmp_path, inputs=URL)
    monkeypatch.setenv("HF_TOKEN", "hf_of_another")
    with pytest.raises(StorageError, match="private and needs HF_TOKEN"):
        locate(f"{URL}/a.txt").stat()
