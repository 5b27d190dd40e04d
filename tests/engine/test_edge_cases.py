"""Publishing and appending where little or nothing is there to write."""

import shutil

import pytest

import shardwright as sw
from support.building import jsonl_chunks, manifest_of, quick_build, tree, write_jsonl

APPEND = {"mode": "append", "format": "jsonl"}
REPLACE = {"mode": "replace", "format": "jsonl"}


def test_a_name_that_replace_has_given_up_is_the_users_to_take(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}, {"n": 2}])
    halves = quick_build(tmp_path, chunk={"rows": 1}, output=REPLACE)
    given_up = tmp_path / "out" / manifest_of(halves.path)["chunks"][1]["file"]
    quick_build(tmp_path, chunk={"rows": 2}, output=REPLACE)
    given_up.write_text("mine")
    quick_build(tmp_path, chunk={"rows": 3}, output=REPLACE)
    assert given_up.read_text() == "mine"


@pytest.mark.parametrize("chunk", [{"rows": 2}, {"bytes": 100}])
def test_an_append_of_no_records_is_noted_and_the_next_one_works(tmp_path, chunk):
    for name, records in {"a": [{"n": 1}], "b": [], "c": [{"n": 2}]}.items():
        write_jsonl(tmp_path / "raw" / f"{name}.jsonl", records)
        result = quick_build(tmp_path, chunk=chunk, output=APPEND)
    assert jsonl_chunks(result.path) == {"train": [[{"n": 1}], [{"n": 2}]]}
    assert [append["chunks"] for append in manifest_of(result.path)["history"]] == [1, 0, 1]


def test_appends_from_memory_dedup_against_each_other_without_the_cache(tmp_path):
    keys = {"dedup": {"field": "n"}, "output": APPEND}
    quick_build(tmp_path, inputs=[{"n": 1}], **keys)
    shutil.rmtree(tmp_path / "out.work")
    result = quick_build(tmp_path, inputs=[{"n": 1}, {"n": 2}], **keys)
    assert jsonl_chunks(result.path) == {"train": [[{"n": 1}], [{"n": 2}]]}


def test_an_append_with_a_new_field_is_refused_and_changes_nothing(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 1}])
    before = tree(quick_build(tmp_path, output=APPEND).path)
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"n": 2, "note": "new"}])
    with pytest.raises(sw.DataError, match="'note'"):
        quick_build(tmp_path, output=APPEND)
    assert tree(tmp_path / "out") == before


@pytest.mark.parametrize(("text", "rejected"), [("", 0), ("{broken\n{broken\n", 2)])
def test_a_sample_with_no_good_record_adds_nothing(tmp_path, text, rejected):
    (tmp_path / "a.jsonl").write_text(text)
    write_jsonl(tmp_path / "b.jsonl", [{"n": 1}])
    result = quick_build(tmp_path, inputs=[{"path": "a.jsonl", "sample": 3}, "b.jsonl"], on_bad_record="skip")
    assert (list(sw.open(result.path)), result.rejected) == ([{"n": 1}], rejected)
