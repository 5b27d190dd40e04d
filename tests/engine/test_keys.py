"""Whatever decides a byte is in a key: each test changes one such thing over a warm cache."""

import gzip
import json

import numpy as np
import pytest

import shardwright as sw
from shardwright.core.usercode import libraries
from shardwright.core.usercode.fingerprint import fingerprint
from shardwright.formats import FORMATS
from support.building import jsonl_chunks, manifest_of, quick_build, tree, write_jsonl

JSONL = {"format": "jsonl"}


def assert_rebuild_is_fresh(folder, before, after, change=lambda: None):
    """A build with the keys `after` differs from the one before it, and equals one that had no cache."""
    old = quick_build(folder, **before)
    change()
    new = quick_build(folder, **after)
    clean = quick_build(folder, **after | {"output": after.get("output", {}) | {"path": "clean"}})
    assert tree(new.path) == tree(clean.path)
    assert new.digest != old.digest


def reading(**options):
    return {"inputs": {"path": "raw"} | options}


def selecting(field):
    return reading(steps=[{"select": {"fields": [field]}}])


def packing(**options):
    return {"pack": {"length": 7} | options}


def sharding(tokens):
    return {"chunk": {"tokens": tokens}, "output": {"format": "npy"}}


def webdataset(**options):
    return {"output": {"format": "webdataset"} | options}


CHANGES = {
    "an input's own steps": (selecting("n"), selecting("group")),
    "an input's fields": (reading(fields=["n"]), reading(fields=["group"])),
    "an input's schema": ({}, reading(schema={"n": "string"})),
    "the schema of data in memory": (reading(path=[{"n": 1}]), reading(path=[{"n": 1}], schema={"n": "string"})),
    "the fields of data in memory": (reading(path=[{"n": 1, "m": 2}]), reading(path=[{"n": 1, "m": 2}], fields=["n"])),
    "a limit within one part": (reading(limit=3), reading(limit=5)),
    "the seed of a whole sample": (reading(sample="all"), reading(sample="all") | {"seed": 1}),
    "the seed of a partial sample": (reading(sample=4), reading(sample=4) | {"seed": 1}),
    "the field of dedup": ({"dedup": {"field": "n"}}, {"dedup": {"field": "group"}}),
    "a split's field": ({}, {"splits": {"val": {"fraction": 0.5, "by": "group"}, "train": "rest"}}),
    "the pad": (packing(pad_id=0), packing(pad_id=1)),
    "the compression": ({"output": {"compression": "zstd"}}, {"output": {"compression": "snappy"}}),
    "the number in a sample's key": (webdataset(), webdataset(start_index=1)),
    "the members of a sample": (webdataset(members={"a.json": ["n"]}), webdataset(members={"b.json": ["n"]})),
    "the size of a token shard": (sharding(2), sharding(1)),
}


@pytest.mark.parametrize(("before", "after"), CHANGES.values(), ids=CHANGES)
def test_a_changed_option_is_never_served_stale(tmp_path, before, after):
    records = [{"n": n, "group": n % 3, "input_ids": [2 * n, 2 * n + 1]} for n in range(12)]
    write_jsonl(tmp_path / "raw" / "a.jsonl", records)
    assert_rebuild_is_fresh(tmp_path, before, after)


def test_one_file_given_twice_has_ids_of_its_own_each_time(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in range(5)])
    draw = {"map": {"function": lambda record, rng: {"x": int(rng.integers(1 << 60))}}}
    result = quick_build(tmp_path, inputs=["raw", "raw"], steps=[draw])
    assert len({record["x"] for record in sw.open(result.path)}) == 10


def test_a_record_that_was_skipped_fails_the_build_once_skipping_is_off(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n{broken\n')
    for given in ("a.jsonl", {"path": "a.jsonl", "sample": "all"}):
        assert quick_build(tmp_path, inputs=given, on_bad_record="skip").rejected == 1
        with pytest.raises(sw.DataError, match="row 2"):
            quick_build(tmp_path, inputs=given)


def test_a_sources_options_are_in_the_key(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.txt").write_text("one\ntwo\n\nthree\n")
    assert_rebuild_is_fresh(tmp_path, reading(by="line"), reading(by="paragraph"))


def test_a_stream_that_was_never_counted_is_counted_for_a_limit(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.jsonl.gz").write_bytes(gzip.compress(b'{"n": 1}\n' * 9))
    assert_rebuild_is_fresh(tmp_path, {}, reading(limit=4))


@pytest.mark.slow
def test_a_question_follows_a_change_to_a_shot_in_another_part_of_its_file(tmp_path):
    def write(last):
        answers = [*"abcde", last]
        write_jsonl(tmp_path / "raw" / "a.jsonl", [{"context": "x" * 2_000_000, "continuation": a} for a in answers])

    write("f")
    keys = {"steps": [{"few_shot": {"task": "language_modeling", "shots": 5}}], **reading(limit=1)}
    assert_rebuild_is_fresh(tmp_path, keys, keys, lambda: write("g"))


def test_a_file_without_records_still_reaches_the_manifest(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    quick_build(tmp_path)
    write_jsonl(tmp_path / "raw" / "b.jsonl", [])
    assert [entry["file"] for entry in manifest_of(quick_build(tmp_path).path)["inputs"]] == ["a.jsonl", "b.jsonl"]


def test_a_new_file_that_widens_the_schema_rewrites_the_old_chunks(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    keys = {"chunk": {"bytes": 8}}
    assert_rebuild_is_fresh(tmp_path, keys, keys, lambda: write_jsonl(tmp_path / "raw" / "b.jsonl", [{"n": 0.5}]))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (sharding(2), [[0, 1], [2, 3], [4, 5]]),
        (packing(length=2) | {"chunk": {"rows": 1}, "output": {"format": "npy"}}, [[0, 1], [2, 3], [4, 5]]),
    ],
)
def test_equal_stretches_of_one_document_are_different_chunks(tmp_path, keys, expected):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"input_ids": list(range(6))}])
    path = quick_build(tmp_path, **keys).path
    assert [np.load(f"{path}/{chunk['file']}").tolist() for chunk in manifest_of(path)["chunks"]] == expected


def test_a_new_encoder_writes_the_chunks_again_from_the_same_pieces(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    quick_build(tmp_path)
    monkeypatch.setattr(FORMATS.get("parquet"), "encoders", lambda self: {"pyarrow": "999"})
    result = quick_build(tmp_path)
    assert (result.pieces_built, result.chunks_built) == (0, 1)
    assert manifest_of(result.path)["encoders"] == {"pyarrow": "999"}


def test_a_new_version_of_a_library_that_a_function_uses_runs_it_again(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 4}])
    steps = [{"map": {"function": lambda record: {"n": float(np.sqrt(record["n"]))}}}]
    assert [quick_build(tmp_path, steps=steps).pieces_built for _ in range(2)] == [1, 0]
    installed = libraries.versions
    monkeypatch.setattr(libraries, "versions", lambda modules: dict.fromkeys(installed(modules), "999"))
    assert quick_build(tmp_path, steps=steps).pieces_built == 1


def test_renaming_a_file_in_a_folder_that_a_step_depends_on_runs_it_again(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    lists = write_jsonl(tmp_path / "lists" / "allowed", ["word"]).parent
    step = {"function": lambda record: {"lists": [path.name for path in lists.iterdir()]}, "depends_on": ["lists"]}
    quick_build(tmp_path, steps=[{"map": step}], output=JSONL)
    (lists / "allowed").rename(lists / "banned")
    result = quick_build(tmp_path, steps=[{"map": step}], output=JSONL)
    assert jsonl_chunks(result.path) == {"train": [[{"lists": ["banned"]}]]}


def test_a_functions_defaults_are_in_its_fingerprint():
    def make(positional, keyword):
        return lambda record, a=positional, *, b=keyword: json.dumps([record, a, b])

    assert len({fingerprint(make(*defaults)) for defaults in [(1, 1), (1, 1), (2, 1), (1, 2)]}) == 3


def test_an_arrays_shape_and_type_are_in_its_fingerprint():
    arrays = [np.zeros((2, 3), np.int32), np.zeros((3, 2), np.int32), np.zeros((2, 3), np.float32)]
    assert len(set(map(fingerprint, arrays))) == 3
