"""A build of many files sees from their listing that it has nothing to do, and misses no change by that."""

import os
import shutil

import pytest

from shardwright.core import manifest
from shardwright.core.storage import locate
from shardwright.engine.gc import collect
from shardwright.engine.inputs import store, unchanged
from support.building import quick_build, tree, write_jsonl
from support.inputs import save


@pytest.fixture
def snapshots_read(tmp_path, monkeypatch):
    """Three files count as many. The list grows whenever a build goes the long way."""
    for name in ("a/1", "a/2", "b/3"):
        write_jsonl(tmp_path / f"raw/{name}.jsonl", [{"n": n, "name": name} for n in range(3)])
    save(tmp_path / "raw/notes.xyz", "not data")
    read, nearest = [], store.nearest
    monkeypatch.setattr(unchanged, "MANY_FILES", 3)
    monkeypatch.setattr(store, "nearest", lambda cache: read.append(cache) or nearest(cache))
    return read


@pytest.mark.parametrize(("inputs", "mode"), [("raw", "versions"), (["raw/a/*", "raw/b/3.jsonl"], "replace")])
def test_it_says_and_returns_what_the_long_way_does(tmp_path, snapshots_read, capsys, monkeypatch, inputs, mode):
    keys = {"inputs": inputs, "splits": {"val": {"fraction": 0.5}, "train": "rest"}, "output": {"mode": mode}}
    keys["exclude"] = {"field": "name", "values": save(tmp_path / "gone.txt", "a/2\nmisspelled\n").name}
    quick_build(tmp_path, **keys)
    collect(locate(tmp_path / "out"), 1, False)
    capsys.readouterr()
    short, said = quick_build(tmp_path, **keys), capsys.readouterr().err
    assert len(snapshots_read) == 1

    monkeypatch.setattr(unchanged, "MANY_FILES", 1000)
    assert (quick_build(tmp_path, **keys), capsys.readouterr().err) == (short, said)
    assert len(snapshots_read) == 2 and "warning" in said and "lines that match none: 2" in said


def rewrite_in_place(raw, _):
    status = (path := raw / "a/1.jsonl").stat()
    path.write_text(path.read_text().replace("0", "7"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_a_chunk(_, version):
    (chunk,) = version.glob("*/*.parquet")
    chunk.chmod(0o644)
    chunk.write_bytes(b"")


CHANGES = {
    "rewritten with the same size and time": rewrite_in_place,
    "added": lambda raw, _: write_jsonl(raw / "c/4.jsonl", [{"n": 9}]),
    "removed": lambda raw, _: (raw / "a/2.jsonl").unlink(),
    "folder renamed": lambda raw, _: (raw / "b").rename(raw / "0"),
    "chunk cut": cut_a_chunk,
    "version deleted": lambda _, version: locate(version).remove(),
    "summary damaged": lambda raw, _: next(raw.parent.glob("out/.work/summaries/*")).write_text("{}"),
}


@pytest.mark.parametrize("inputs", ["raw", "raw/*/*"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(tmp_path, snapshots_read, monkeypatch, inputs, change):
    monkeypatch.setattr(unchanged, "MANY_FILES", 2)
    first = quick_build(tmp_path, inputs=inputs)
    CHANGES[change](tmp_path / "raw", tmp_path / first.path)
    second = quick_build(tmp_path, inputs=inputs)
    assert quick_build(tmp_path, inputs=inputs).path == second.path
    assert len(snapshots_read) == 2
    assert tree(second) == tree(quick_build(tmp_path, inputs=inputs, output={"path": "clean"}))


def test_another_recipe_and_a_repair_go_the_long_way(tmp_path, snapshots_read):
    first = quick_build(tmp_path)
    assert quick_build(tmp_path, shuffle=True).digest != first.digest
    assert quick_build(tmp_path).path == first.path == str((tmp_path / "out/latest").resolve())
    quick_build(tmp_path, repair=True)
    assert len(snapshots_read) == 4


def test_a_changed_attachment_is_seen(tmp_path, snapshots_read):
    for name in ("a/1", "a/2", "b/3"):
        save(tmp_path / f"files/{name}", "old")
    inputs = {"path": "raw", "attach": {"content": "../../files/{name}"}}
    first = quick_build(tmp_path, inputs=inputs)
    assert quick_build(tmp_path, inputs=inputs).digest == first.digest and len(snapshots_read) == 1
    save(tmp_path / "files/b/3", "new")
    assert quick_build(tmp_path, inputs=inputs).digest != first.digest


def test_an_earlier_output_among_the_inputs_is_followed_to_its_latest(tmp_path, snapshots_read):
    def earlier(**keys):
        return quick_build(tmp_path, output={"path": "earlier", "format": "jsonl"}, chunk={"rows": 3}, **keys).path

    plain, _ = earlier(), earlier(shuffle=True)
    inputs = "earlier/v*/*/*/*.jsonl"
    first = quick_build(tmp_path, inputs=inputs)
    assert earlier() == plain  # only `latest` moves, which the glob does not list
    assert quick_build(tmp_path, inputs=inputs).digest != first.digest


def test_a_manifest_can_be_read_without_its_inputs(tmp_path, snapshots_read):
    shutil.copy(tmp_path / "raw/a/1.jsonl", tmp_path / 'raw/\n ],\n "inputs": [\n.jsonl')
    folder = locate(quick_build(tmp_path).path)
    whole = manifest.read(folder)
    assert len(whole.inputs) == 4
    assert manifest.read(folder, with_inputs=False) == whole.model_copy(update={"inputs": []})
