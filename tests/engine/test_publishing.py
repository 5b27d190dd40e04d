import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from shardwright.engine.build import open_build
from shardwright.engine.chunks import chunks
from shardwright.engine.gc import collect
from shardwright.engine.inputs import raw_inputs, store
from shardwright.engine.output.versions import Versions
from shardwright.engine.pieces import pieces
from shardwright.engine.plan import chunk_plan
from shardwright.engine.publish import index
from shardwright.formats import FORMATS
from support.building import jsonl_chunks, manifest_of, quick_build, quick_recipe, tree, write_jsonl


def add(folder, name, numbers):
    write_jsonl(folder / "raw" / f"{name}.jsonl", [{"n": n, "input_ids": [n, n]} for n in numbers])


def numbers_in(path, split="train"):
    return [[record["n"] for record in chunk] for chunk in jsonl_chunks(path)[split]]


@contextmanager
def paused_before_index(folder, pin=None, **keys):
    with ThreadPoolExecutor(1) as threads, open_build(quick_recipe(folder, threads, **keys)) as builder:
        snapshot = raw_inputs(builder, pin)
        pieces(builder, snapshot)
        chunk_plan(builder, snapshot)
        chunks(builder, snapshot)
        yield builder, snapshot


def test_versions_are_read_only_and_latest_follows_the_inputs_even_back(tmp_path):
    add(tmp_path, "a", range(3))
    first = quick_build(tmp_path)
    add(tmp_path, "b", range(3))
    second = quick_build(tmp_path)
    latest = tmp_path / "out" / "latest"
    assert os.readlink(latest) == f"versions/{Path(second.path).name}"
    (tmp_path / "raw" / "b.jsonl").unlink()
    assert (quick_build(tmp_path).path, str(latest.resolve())) == (first.path, first.path)
    assert Path(second.path).exists()
    modes = [path.stat().st_mode for path in (Path(first.path), *Path(first.path).rglob("*"))]
    assert not any(mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) for mode in modes)


@pytest.mark.parametrize("mode", ["versions", "replace"])
def test_an_old_slow_build_never_takes_the_place_of_a_newer_one(tmp_path, mode):
    add(tmp_path, "a", range(3))
    keys = {"output": {"mode": mode}}
    with paused_before_index(tmp_path, **keys) as (builder, snapshot):
        add(tmp_path, "b", range(3))
        quick_build(tmp_path, **keys)
        if mode == "versions":
            assert index(builder, snapshot).manifest.rows == 3
        else:
            with pytest.raises(sw.BuildError, match="a newer build has published"):
                index(builder, snapshot)
    assert len(sw.open(tmp_path / "out")) == 6


@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_older_build_moves_latest_for_a_newer_one_that_broke_off_while_doing_so(tmp_path, request, on_s3):
    def break_off(*_):
        raise KeyboardInterrupt

    keys = {"output": {"path": f"{request.getfixturevalue('bucket') if on_s3 else tmp_path}/out"}}
    add(tmp_path, "a", range(3))
    quick_build(tmp_path, **keys)
    add(tmp_path, "b", range(3))
    with paused_before_index(tmp_path, **keys) as (builder, snapshot):
        add(tmp_path, "c", range(3))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Versions, "_with_first", break_off)
            quick_build(tmp_path, **keys)
        assert len(sw.open(keys["output"]["path"])) == 3
        assert index(builder, snapshot).manifest.rows == 6
    assert len(sw.open(keys["output"]["path"])) == 9


def test_a_build_with_nothing_to_do_still_outranks_an_older_one(tmp_path):
    add(tmp_path, "a", range(3))
    for mode in ("versions", "replace"):
        keys = {"output": {"mode": mode, "path": mode}}
        quick_build(tmp_path, **keys)
        with paused_before_index(tmp_path, **keys, seed=1) as (builder, snapshot):
            quick_build(tmp_path, **keys)
            try:
                index(builder, snapshot)
            except sw.BuildError:
                assert mode == "replace"
        assert manifest_of(tmp_path / mode / ("latest" if mode == "versions" else ""))["recipe"]["seed"] == 0


def test_later_stages_use_their_own_snapshot_and_refuse_another_recipes(tmp_path):
    add(tmp_path, "a", range(3))
    with paused_before_index(tmp_path, pin="run") as (builder, snapshot):
        add(tmp_path, "b", range(3))
        quick_build(tmp_path)
        assert store.resume(builder.prepared, "run").id == snapshot.id != store.resume(builder.prepared).id
        quick_build(tmp_path, seed=1)
        with pytest.raises(sw.BuildError, match="materialize raw_inputs again"):
            store.resume(builder.prepared)


def test_index_does_not_publish_a_chunk_damaged_since_it_was_written(tmp_path):
    add(tmp_path, "a", range(3))
    with paused_before_index(tmp_path) as (builder, snapshot):
        (chunk,) = (tmp_path / "out" / ".work" / "chunks").iterdir()
        chunk.write_bytes(bytes(chunk.stat().st_size))
        with pytest.raises(sw.BuildError, match="chunks missing: chunk 0 of train"):
            index(builder, snapshot)


def test_replace_drops_its_own_old_files_and_keeps_the_users(tmp_path):
    add(tmp_path, "a", range(6))
    output = {"mode": "replace", "format": "jsonl"}
    quick_build(tmp_path, chunk={"rows": 2}, output=output)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    result = quick_build(tmp_path, chunk={"rows": 6}, output=output)
    assert result.path == str(tmp_path / "out")
    assert set(tree(result.path)) == {"manifest.json", "notes.txt", manifest_of(result.path)["chunks"][0]["file"]}


@pytest.mark.parametrize("mode", ["replace", "append"])
@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_that_we_did_not_write_is_never_touched(tmp_path, mode, name):
    add(tmp_path, "a", range(3))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"format_version": 1}')
    with pytest.raises(sw.RecipeError, match="did not write"):
        quick_build(tmp_path, output={"mode": mode})
    assert (list(tree(tmp_path / "out")), (tmp_path / "out.work").exists()) == ([name], False)


@pytest.mark.parametrize("mode", ["versions", "replace"])
def test_the_builds_own_output_is_never_an_input(tmp_path, mode):
    add(tmp_path, "a", range(3))
    for seed in (1, 2):
        keys = {"inputs": "raw/**/*.jsonl", "output": {"path": "raw/out", "format": "jsonl", "mode": mode}}
        assert quick_build(tmp_path, seed=seed, **keys).rows == 3


def test_append_adds_chunks_and_keeps_the_published_ones(tmp_path):
    keys = {
        "output": {"mode": "append", "format": "jsonl"},
        "chunk": {"rows": 3},
        "splits": {"val": {"rows": 2}, "train": "rest"},
        "dedup": {"field": "n"},
        "on_bad_record": "skip",
    }
    add(tmp_path, "m", range(6))
    (tmp_path / "raw" / "n.jsonl").write_text("{broken\n")
    before = tree(quick_build(tmp_path, **keys).path)
    add(tmp_path, "a", [9, 0, 5, 8, 7, 9, 6])
    (tmp_path / "raw" / "b.jsonl").write_text("{broken too\n")
    for path in (tmp_path / "out.work").iterdir():  # the output alone must be enough
        locate(path).remove()
    result = quick_build(tmp_path, **keys)
    assert (numbers_in(result.path, "val"), numbers_in(result.path)) == ([[0, 1]], [[2, 3, 4], [5], [9, 8, 7], [6]])
    assert (result.rows, result.rejected, result.chunks_built, result.chunks_reused) == (10, 2, 2, 3)
    after = tree(result.path)
    assert all(after[name] == data for name, data in before.items() if name not in ("manifest.json", "rejected.jsonl"))
    assert [json.loads(line)["file"] for line in after["rejected.jsonl"].splitlines()] == ["n.jsonl", "b.jsonl"]
    assert [(each["inputs"], each["chunks"]) for each in manifest_of(result.path)["history"]] == [(2, 3), (2, 2)]

    assert (quick_build(tmp_path, **keys).chunks_built, tree(result.path)) == (0, after)
    add(tmp_path, "z", [1, 9])
    assert quick_build(tmp_path, **keys).rows == 10
    verify(locate(result.path), 1)


@pytest.mark.parametrize("format_name", FORMATS.builtin)
def test_every_format_appends(tmp_path, format_name):
    keys = {"output": {"mode": "append", "format": format_name}, "chunk": {"rows": 2}}
    add(tmp_path, "b", range(3))
    quick_build(tmp_path, **keys)
    add(tmp_path, "a", range(3, 6))
    result = quick_build(tmp_path, **keys)
    assert [int(token) for row in sw.open(result.path) for token in row["input_ids"]] == sorted([*range(6)] * 2)
    verify(locate(result.path), 1)


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (lambda folder: add(folder, "a", [7]), {}, r"a\.jsonl: changed since.*new file"),
        (lambda folder: (folder / "raw" / "a.jsonl").unlink(), {}, r"a\.jsonl: removed since"),
        (lambda folder: None, {"seed": 3}, r"another recipe \(seed changed\)"),
        (lambda folder: (folder / "f.py").write_text("def f(r): return dict(r)"), {}, "the steps' code"),
        (lambda folder: write_jsonl(folder / "raw" / "c.jsonl", [{"n": 1, "new": 2}]), {}, "field 'new'.*one schema"),
        (lambda folder: None, {"chunk": {"count": 2}}, "cannot append"),
    ],
)
def test_append_refuses_what_would_rewrite_the_past(tmp_path, change, keys, message):
    add(tmp_path, "a", range(3))
    add(tmp_path, "b", range(3))
    (tmp_path / "f.py").write_text("def f(r): return r")
    common = {"output": {"mode": "append"}, "steps": [{"map": {"function": "f:f"}}]}
    before = tree(quick_build(tmp_path, **common).path)
    change(tmp_path)
    with pytest.raises(sw.ShardwrightError, match=message):
        quick_build(tmp_path, **common, **keys)
    assert tree(tmp_path / "out") == before


def test_an_append_that_another_overtook_is_not_published(tmp_path):
    keys = {"output": {"mode": "append"}}
    add(tmp_path, "b", range(3))
    with paused_before_index(tmp_path, **keys) as (builder, snapshot):
        add(tmp_path, "a", range(3))
        quick_build(tmp_path, **keys)
        with pytest.raises(sw.BuildError, match=r"appended .* in the meantime"):
            index(builder, snapshot)


@pytest.mark.parametrize("run", [{}, {"work": "elsewhere"}])
def test_gc_frees_old_versions_and_keeps_what_the_next_build_uses(tmp_path, run):
    out = locate(tmp_path / "out")
    for size in (30, 20, 10):
        add(tmp_path, "a", range(size))
        add(tmp_path, "b", range(5))
        latest = quick_build(tmp_path, run=run, chunk={"bytes": 100})
    before = tree(tmp_path)
    assert collect(out, keep=1, dry_run=True)[-1].startswith("would remove 2 versions")
    assert tree(tmp_path) == before
    assert collect(out, keep=2, dry_run=False)[-1].startswith("removed 1 version ")
    collect(out, keep=1, dry_run=False)
    cache = tmp_path / run.get("work", "out/.work")
    assert [str(path) for path in (tmp_path / "out" / "versions").iterdir()] == [latest.path]
    assert len(list(cache.glob("pieces/*.blocks"))) == 2
    assert {path.name for path in cache.glob("chunks/*")} == {c["sha256"] for c in manifest_of(latest.path)["chunks"]}
    add(tmp_path, "c", range(1))
    result = quick_build(tmp_path, run=run, chunk={"bytes": 100})
    assert (result.pieces_built, result.chunks_built) == (1, 1)


def test_gc_spares_a_running_build_and_an_unfinished_backfill(tmp_path):
    add(tmp_path, "a", range(3))
    quick_build(tmp_path)
    out = locate(tmp_path / "out")
    with paused_before_index(tmp_path, pin="backfill", shuffle=True, chunk={"rows": 1}) as (builder, snapshot):
        before = tree(tmp_path)
        assert "is running" in collect(out, keep=1, dry_run=False)[0]
        assert before.items() <= tree(tmp_path).items()
    add(tmp_path, "a", range(5))
    quick_build(tmp_path)
    collect(out, keep=1, dry_run=False)
    assert index(builder, snapshot).manifest.rows == 3


def test_gc_refuses_a_folder_that_is_no_output(tmp_path):
    (tmp_path / "versions" / "1.0").mkdir(parents=True)
    with pytest.raises(sw.DataError, match="not an output"):
        collect(locate(tmp_path), keep=1, dry_run=False)
