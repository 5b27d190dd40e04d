"""`metadata.url` works wherever a field is named."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from support.building import TOKENIZER, jsonl_chunks, quick_build, write_jsonl

RECORDS = [{"n": n, "meta": {"url": f"u{n % 4}", "page": {"text": "the river", "x": n / 2}}} for n in range(12)]


@pytest.fixture(params=["jsonl", "parquet"])
def build(request, tmp_path):
    def run(records=RECORDS, given=None, **keys):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path := tmp_path / "a.parquet")
        return quick_build(tmp_path, inputs={"path": path.name} | (given or {}), **keys).path

    return run


def test_dedup_and_splits(build):
    assert list(sw.open(build(dedup={"field": "meta.url"}))) == RECORDS[:4]

    def held_out(records, by):
        path = build(records, splits={"val": {"fraction": 0.5, "by": by}, "train": "rest"}, output={"format": "jsonl"})
        return [record["n"] for record in jsonl_chunks(path)["val"][0]]

    assert held_out(RECORDS, "meta.url") == held_out([{"n": n, "url": f"u{n % 4}"} for n in range(12)], "url")


def test_a_top_level_field_with_that_very_name_wins(build):
    records = [record | {"meta.url": record["n"] % 2} for record in RECORDS]
    assert len(sw.open(build(records, dedup={"field": "meta.url"}))) == 2


def test_select_rename_and_an_inputs_fields(build):
    flat = {"meta.page.x": 0.5, "n": 1}
    assert sw.open(build(steps=[{"select": {"fields": list(flat)}}]))[1] == flat
    assert sw.open(build(given={"fields": list(flat)}))[1] == flat
    renamed = sw.open(build(steps=[{"rename": {"fields": {"meta.url": "url", "meta.page.text": "text"}}}]))[1]
    assert renamed == {"n": 1, "meta": {"page": {"x": 0.5}}, "url": "u1", "text": "the river"}


def test_tokenize_replaces_the_nested_text_and_dedup_still_sees_it(build, tmp_path):
    shutil.copy(TOKENIZER, tmp_path)
    steps = [{"tokenize": {"tokenizer": "tokenizer.json", "field": "meta.page.text"}}]
    (row,) = sw.open(build(steps=steps, dedup={"field": "meta.page.text"}))
    assert (row["meta"], len(row["input_ids"]) > 0) == ({"url": "u0", "page": {"x": 0.0}}, True)


def test_drop_nonfinite_looks_only_there_and_changes_nothing(tmp_path):
    records = [{"m": {"a": a, "b": float("inf")}} for a in (1.0, float("nan"))]
    result = quick_build(tmp_path, inputs={"path": records}, steps=[{"drop_nonfinite": {"fields": "m.a"}}])
    assert list(sw.open(result.path)) == records[:1]


def test_attach(build, tmp_path):
    (tmp_path / "u0.bin").write_bytes(b"page")
    path = build(RECORDS[:1], given={"attach": {"body": "{meta.url}.bin"}, "fields": ["n", "body"]})
    assert list(sw.open(path)) == [{"n": 0, "body": b"page"}]


def test_a_mistyped_name_is_a_bad_record(build):
    with pytest.raises(sw.DataError, match=r"row 1: .*'meta\.uri', which is missing"):
        build(dedup={"field": "meta.uri"})
