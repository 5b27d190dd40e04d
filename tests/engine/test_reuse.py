import json
import os
from pathlib import Path

import pytest

import shardwright as sw
from shardwright import sources
from shardwright.core.storage import locate
from shardwright.engine.gc import collect
from support.building import jsonl_chunks, quick_build, tree, write_jsonl
from support.corpus import documents, token_keys, write_corpus


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The corpus, built once. Calling this gives the files whose records the filter has seen since."""
    write_corpus(tmp_path)
    log = tmp_path / "calls"
    monkeypatch.setenv("CALLS", str(log))

    def since():
        seen = {line.partition("/")[0] for line in log.read_text().splitlines()}
        log.write_text("")
        return seen

    quick_build(tmp_path, **token_keys())
    assert len(since()) == 6
    return since


def built(result):
    return result.pieces_built, result.chunks_built


def assert_equals_a_clean_build(folder, result, keys):
    clean = quick_build(folder, **keys | {"output": keys["output"] | {"path": "clean"}})
    assert tree(result.path) == tree(clean.path)


def test_a_second_run_builds_nothing_on_any_number_of_workers(tmp_path, calls):
    (tmp_path / "raw" / "part-1.jsonl").touch()
    result = quick_build(tmp_path, **token_keys(), run={"workers": 3, "memory": "1MB"})
    assert (built(result), result.pieces_reused, calls()) == ((0, 0), 6, set())
    assert result.chunks_reused == len(list(Path(result.path).glob("*.npy")))


def test_one_added_file_is_the_only_one_opened(tmp_path, calls, monkeypatch):
    from shardwright.core.storage import LocalPath

    opened, real_open = set(), LocalPath.open
    monkeypatch.setattr(LocalPath, "open", lambda self: opened.add(self.name) or real_open(self))
    write_jsonl(tmp_path / "raw" / "part-10.jsonl", documents("added", 30))
    result = quick_build(tmp_path, **token_keys())
    assert (result.pieces_built, result.pieces_reused, calls()) == (1, 6, {"added"})
    assert {name for name in opened if name.endswith(".jsonl")} == {"part-10.jsonl"}
    assert_equals_a_clean_build(tmp_path, result, token_keys())


@pytest.mark.parametrize(
    "change",
    [
        {"chunk": {"tokens": 1500}},
        {"seed": 7},
        {"shuffle": False},
        {"splits": {"val": {"fraction": 0.2}, "train": "rest"}},
        {"output": {"format": "parquet"}},
        {"output": {"format": "npy", "dtype": "uint32"}},
        {"pack": {"length": 50, "pad_id": 1}},
    ],
)
def test_a_new_arrangement_tokenizes_nothing_and_is_not_stale(tmp_path, calls, change):
    result = quick_build(tmp_path, **token_keys(**change))
    assert (result.pieces_built, calls()) == (0, set())
    assert_equals_a_clean_build(tmp_path, result, token_keys(**change))


def test_unshuffled_growth_keeps_the_full_chunks(tmp_path, calls):
    before = quick_build(tmp_path, **token_keys(shuffle=False))
    write_jsonl(tmp_path / "raw" / "part-9.jsonl", documents("added", 3))
    after = quick_build(tmp_path, **token_keys(shuffle=False))
    assert after.chunks_reused == before.chunks_built - 1
    assert os.path.samefile(*(Path(each.path) / "shard_val_000000.npy" for each in (before, after)))


def test_new_names_reuse_every_chunk(tmp_path, calls):
    result = quick_build(tmp_path, **token_keys(output={"format": "npy", "filename": "{index}.npy", "start_index": 5}))
    assert built(result) == (0, 0)
    assert (Path(result.path) / "5.npy").exists()


def edit_in_place(folder):
    """The same size and the same modification time, as `rsync -t` or `touch -r` would leave."""
    path = folder / "raw" / "part-3.jsonl"
    before = path.stat()
    with open(path, "r+b") as stream:
        stream.write(path.read_bytes().replace(b"river", b"stone"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_tokenizer(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][10:]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("change", "pieces"),
    [
        (edit_in_place, 1),
        (lambda folder: (folder / "raw" / "part-3.jsonl").unlink(), 0),
        (lambda folder: (folder / "raw" / "part-3.jsonl").rename(folder / "raw" / "part-33.jsonl"), 1),
        (change_tokenizer, 6),
        (lambda folder: (code := folder / "cleaning.py").write_text(code.read_text().replace("> 30", "> 60")), 6),
    ],
)
def test_nothing_stale_is_served(tmp_path, calls, change, pieces):
    before = quick_build(tmp_path, **token_keys())
    change(tmp_path)
    after = quick_build(tmp_path, **token_keys())
    assert (after.pieces_built, after.digest != before.digest) == (pieces, True)
    assert_equals_a_clean_build(tmp_path, after, token_keys())


@pytest.mark.parametrize("chunk", [{"rows": 2}, {"bytes": 100}])
def test_a_step_that_draws_follows_the_seed_and_options_follow_the_recipe(tmp_path, chunk):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"a": n, "b": "1"} for n in range(4)])
    draw = {"map": {"function": lambda record, rng: {"x": int(rng.integers(1 << 30))}}}
    variants = [
        {"steps": [draw], "seed": 1},
        {"steps": [draw], "seed": 2},
        {"steps": [{"select": {"fields": ["a"]}}]},
        {"steps": [{"select": {"fields": ["b"]}}]},
        {"inputs": {"path": "raw", "schema": {"a": "string"}}},
        {"inputs": {"path": "raw", "limit": 3}},
        {"inputs": {"path": "raw", "limit": 1}},
        {},
    ]
    assert len({quick_build(tmp_path, chunk=chunk, **keys).digest for keys in variants}) == len(variants)


def test_a_huge_file_is_many_pieces_and_growth_redoes_only_its_end(tmp_path):
    path = write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n, "text": "x" * 9000} for n in range(2000)])
    keys = {"steps": [{"select": {"fields": ["n"]}}], "output": {"format": "jsonl"}}
    assert quick_build(tmp_path, **keys).pieces_built == 3
    with open(path, "a") as stream:
        stream.write('{"n": 2000}\n')
    grown = quick_build(tmp_path, **keys)
    assert (grown.pieces_built, grown.pieces_reused) == (1, 2)
    assert jsonl_chunks(grown.path)["train"] == [[{"n": n} for n in range(2001)]]


@pytest.mark.parametrize("rows", [10, 1000])
def test_one_new_record_in_a_file_that_sorts_first_costs_one_call(tmp_path, rows):
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"n": n, "note": None} for n in range(100)])
    log = tmp_path / "calls"

    def logged(record):
        with open(log, "a") as stream:
            stream.write(".")
        return record

    keys = {"steps": [{"map": {"function": logged}}], "chunk": {"rows": rows}}
    quick_build(tmp_path, **keys)
    assert len(log.read_text()) == 100
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": -1, "note": None}])
    result = quick_build(tmp_path, **keys)
    assert (len(log.read_text()), [record["n"] for record in sw.open(result.path)]) == (101, list(range(-1, 100)))


@pytest.mark.parametrize("format_name", ["parquet", "litdata"])
def test_a_schema_that_drifts_is_unified_before_any_chunk_is_written(tmp_path, format_name):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1, "note": "x"}] * 3)
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"n": 0.5, "note": "y"}] * 3)
    result = quick_build(tmp_path, chunk={"rows": 3}, output={"format": format_name})
    assert (built(result), [repr(row["n"]) for row in sw.open(result.path)]) == ((2, 2), ["1.0"] * 3 + ["0.5"] * 3)


def test_hashes_outlast_a_build_that_fails_while_hashing_until_gc(tmp_path, monkeypatch):
    def scan(file):
        hashed.append(file.name)
        return real_scan(file)

    def fail():
        hashed.clear()
        with pytest.raises(sw.DataError):
            quick_build(tmp_path)
        return hashed

    hashed, real_scan = [], sources.scan
    monkeypatch.setattr(sources, "scan", scan)
    write_jsonl(tmp_path / "raw/a.jsonl", [{"n": 1}])
    quick_build(tmp_path)
    write_jsonl(tmp_path / "raw/b.jsonl", [{"n": 2}])
    (tmp_path / "raw/c.parquet").write_bytes(b"cut off")
    assert fail() == ["b.jsonl", "c.parquet"]
    assert fail() == ["c.parquet"]
    write_jsonl(tmp_path / "raw/b.jsonl", [{"n": 3}])
    assert fail() == ["b.jsonl", "c.parquet"]
    collect(locate(tmp_path / "out"), 1, False)
    assert fail() == ["b.jsonl", "c.parquet"]
