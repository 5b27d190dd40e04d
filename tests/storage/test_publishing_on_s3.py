"""Publishing on a store that misbehaves, and between builds that overtake each other."""

import json
from contextlib import nullcontext

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import lease, locate, s3_client
from shardwright.engine.output import destination_of, folders
from support.building import quick_build
from support.proxy import ALWAYS
from support.s3 import download

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_pauses")]


def build(folder, bucket, numbers, mode, **keys):
    output = {"path": f"{bucket}/out", "mode": mode, "format": "litdata"}
    return quick_build(folder, inputs=[{"n": n} for n in numbers], output=output, chunk={"rows": 1}, **keys)


def whole_numbers(bucket):
    verify(locate(f"{bucket}/out"), 1)
    return [row["n"] for row in sw.open(f"{bucket}/out")]


@pytest.mark.parametrize(
    ("mode", "key"),
    [
        ("versions", "/chunks/"),
        ("versions", ".bin"),
        ("versions", "manifest.json"),
        ("replace", "index.json"),
        ("append", "/staging/"),
        ("append", ".bin"),
        ("append", "out/manifest.json"),
    ],
)
def test_an_upload_that_the_store_keeps_empty_is_never_published(tmp_path, bucket, proxy, mode, key):
    run = {"work": "cache"} if key == "/staging/" else {}  # only files from a cache elsewhere are staged
    proxy.fail("kept empty", "put", "copy", key=key)
    with pytest.raises(sw.ShardwrightError, match=r"the store kept 0 of the [\d,]+ bytes written to"):
        build(tmp_path, bucket, [1], mode, run=run)
    with pytest.raises(sw.DataError):
        sw.open(f"{bucket}/out")
    build(tmp_path, bucket, [1], mode)
    assert whole_numbers(bucket) == [1]


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_conditions_is_refused_before_any_work(tmp_path, bucket, monkeypatch, header):
    client = s3_client.client()
    request = client.request

    def without_condition(operation, **parameters):  # a proxy cannot drop it, since the signature covers it
        parameters.pop(header.replace("-", ""), None)
        return request(operation, **parameters)

    monkeypatch.setattr(client, "request", without_condition)
    with pytest.raises(sw.ShardwrightError, match=rf"does not honour conditional writes \({header}\)"):
        build(tmp_path, bucket, [1], "append")
    assert not locate(bucket).walk()


def test_an_append_that_broke_off_is_finished_by_the_next_build_from_any_machine(tmp_path, bucket, proxy):
    build(tmp_path, bucket, [0], "append")
    proxy.fail("busy", "put", key="out/index.json", times=ALWAYS)
    with pytest.raises(sw.ShardwrightError, match="SlowDown"):
        build(tmp_path, bucket, [1, 2], "append", run={"work": "first"})
    proxy.reset()
    locate(tmp_path / "first").remove()
    build(tmp_path, bucket, [3], "append")
    assert whole_numbers(bucket) == [0, 1, 2, 3]
    assert not locate(f"{bucket}/out.work/staging").walk()


@pytest.mark.parametrize(("lost", "expected"), [(None, [0, 1, 2, 3]), ("chunks", [0, 3]), ("record", [0, 3])])
def test_an_append_is_finished_from_the_outputs_own_cache_or_not_at_all(tmp_path, bucket, proxy, lost, expected):
    build(tmp_path, bucket, [0], "append")
    proxy.fail("busy", "put", key="out/index.json", times=ALWAYS)
    with pytest.raises(sw.ShardwrightError, match="SlowDown"):
        build(tmp_path, bucket, [1, 2], "append")
    proxy.reset()
    if lost == "chunks":
        for name in (chunks := locate(f"{bucket}/out.work/chunks")).children():
            (chunks / name).write(b"")
    if lost == "record":
        (record := locate(f"{bucket}/out.work/append")).write(record.read(0, 100))
    build(tmp_path, bucket, [3], "append", run={"work": "other"})
    assert whole_numbers(bucket) == expected
    assert len([name for name in locate(f"{bucket}/out").walk() if name.endswith(".bin")]) == len(expected)


@pytest.mark.parametrize(("key", "every"), [("out.work/chunks/", 2), ("out.work/append", 1)], ids=["index", "record"])
def test_an_append_changes_nothing_if_what_it_rests_on_is_kept_empty(tmp_path, bucket, proxy, key, every):
    before = download(build(tmp_path, bucket, [0], "append").path)
    proxy.fail("kept empty", "put", key=key, every=every)
    with pytest.raises(sw.ShardwrightError, match="build again"):
        build(tmp_path, bucket, [1], "append")
    assert download(f"{bucket}/out") == before
    build(tmp_path, bucket, [1], "append")
    assert whole_numbers(bucket) == [0, 1]


def while_stalled(monkeypatch, is_the_request, rival):
    """Run `rival` just before the first such request, as if every lease had expired."""
    monkeypatch.setattr(lease, "hold", lambda *_: nullcontext())
    call, rivals = s3_client.S3Client.call, [rival]

    def stalling(self, operation, **parameters):
        if rivals and is_the_request(operation, parameters.get("Key", "")):
            rivals.pop()()
        return call(self, operation, **parameters)

    monkeypatch.setattr(s3_client.S3Client, "call", stalling)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("key", ["out.work/results", "out.work/journal", "out/index", "out/manifest"])
def test_a_replace_that_stalls_cannot_undo_a_later_one(tmp_path, bucket, monkeypatch, key, first):
    if not first:
        build(tmp_path, bucket, [0], "replace")
    while_stalled(
        monkeypatch,
        lambda operation, name: operation == "put_object" and name.startswith(key),
        lambda: build(tmp_path, bucket, [2, 3], "replace", run={"work": "other"}),
    )
    with pytest.raises(sw.BuildError, match="a newer build has published"):
        build(tmp_path, bucket, [1], "replace")
    assert whole_numbers(bucket) == [2, 3]


def test_a_replace_that_is_overtaken_starts_no_more_copies(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(folders, "_REQUESTS_AT_ONCE", 1)
    while_stalled(
        monkeypatch,
        lambda operation, name: operation == "copy_object",
        lambda: build(tmp_path, bucket, [0, 2], "replace", run={"work": "other"}),
    )
    with pytest.raises(sw.BuildError, match="a newer build has published"):
        build(tmp_path, bucket, [0, 1], "replace")  # the copy that was on its way has the same bytes in both
    assert whole_numbers(bucket) == [0, 2]


def test_an_append_builds_on_one_that_came_between_its_first_look_and_its_turn(tmp_path, bucket, monkeypatch):
    while_stalled(
        monkeypatch, lambda _, name: name.endswith("leases/gc"), lambda: build(tmp_path, bucket, [0], "append")
    )
    build(tmp_path, bucket, [1], "append")
    assert whole_numbers(bucket) == [0, 1]


@pytest.mark.parametrize("mode", ["replace", "append"])
def test_a_repair_that_finds_nothing_to_mend_does_not_wait_for_its_own_lease(tmp_path, bucket, monkeypatch, mode):
    hold = lease.hold
    monkeypatch.setattr(lease, "hold", lambda place, _=None: hold(place, lambda: pytest.fail("it waits")))
    assert build(tmp_path, bucket, [1], mode).digest == build(tmp_path, bucket, [1], mode, repair=True).digest


@pytest.mark.parametrize(
    ("key", "expected"),
    [("out.work/append", [0, 2]), ("out/chunk", [0, 1, 2]), ("out/index", [0, 1, 2]), ("out/manifest", [0, 1, 2])],
)
def test_an_append_that_stalls_before_any_write_cannot_undo_a_later_one(tmp_path, bucket, monkeypatch, key, expected):
    build(tmp_path, bucket, [0], "append")
    while_stalled(
        monkeypatch,
        lambda operation, name: operation in ("put_object", "copy_object") and name.startswith(key),
        lambda: build(tmp_path, bucket, [2], "append", run={"work": "other"}),
    )
    with nullcontext() if 1 in expected else pytest.raises(sw.BuildError, match="in the meantime"):
        build(tmp_path, bucket, [1], "append")
    assert whole_numbers(bucket) == expected
    assert len(json.loads(locate(f"{bucket}/out/index.json").read())["chunks"]) == len(expected)


def test_versions_are_ordered_by_when_they_were_latest(tmp_path, bucket):
    paths = [build(tmp_path, bucket, [n], "versions").path for n in (0, 1, 2, 0, 3)]
    versions = destination_of(locate(f"{bucket}/out"), "versions").versions()
    assert list(map(str, versions)) == paths[:0:-1]


def test_a_users_own_latest_file_is_left_alone(tmp_path, bucket):
    (latest := locate(f"{bucket}/out/latest")).write(b"run-7")
    with pytest.raises(sw.RecipeError, match="latest is not Shardwright's"):
        build(tmp_path, bucket, [1], "versions")
    assert latest.read() == b"run-7"
