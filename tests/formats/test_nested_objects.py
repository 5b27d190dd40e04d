"""Objects whose keys vary: `jsonl` gives them back as they were, and so does every format for the type `any`."""

import json
import resource
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

import shardwright as sw
from shardwright.core.errors import DataError
from support import mosaic
from support.building import TOKENIZER, jsonl_chunks, manifest_of, quick_build, shardwright, write_jsonl, write_recipe

OBJECTS = [
    {"city": "Oslo", "days": 2},
    {"days": 2.5, "city": "Bergen"},
    {"b": None, "a": [{"x": 1}, {"y": {}}, {}]},
    {},
    None,
    {"days": "two", "id": 10**30},
]
RECORDS = [{"n": n, "text": "é", "args": each, "calls": [each, {"n": n}]} for n, each in enumerate(OBJECTS)]
JSONL = {"format": "jsonl"}
COLUMNAR = ["parquet", "hf", "litdata", "mds", "webdataset"]


def spelt(records):
    """Unlike `==`, this tells 2 from 2.0, and one order of keys from another."""
    return [json.dumps(record) for record in records]


def lines_of(result):
    return [record for chunk in jsonl_chunks(result.path)["train"] for record in chunk]


def write_files(folder, records, in_each):
    for start in range(0, len(records), in_each):
        write_jsonl(folder / f"raw/{start:05d}.jsonl", records[start : start + in_each])


def counts(number):
    return [{"counts": {f"w{n}": 1}} for n in range(number)]


def same(given):
    return given


@pytest.mark.parametrize("in_each", [1, 2, 6])
def test_jsonl_gives_objects_back_however_they_fall_into_files(in_each, tmp_path):
    write_files(tmp_path, RECORDS, in_each)
    result = quick_build(tmp_path, output=JSONL)
    assert spelt(lines_of(result)) == spelt(sw.open(result.path)) == spelt(RECORDS)
    assert manifest_of(result.path)["schema"] == {"n": "int64", "text": "string", "args": "any", "calls": "list<any>"}
    again = quick_build(tmp_path, inputs="out", output={"path": "again"})
    assert spelt(sw.open(again.path)) == spelt(RECORDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"inputs": {"path": "raw", "schema": {"n": "int8"}}},
        {"inputs": {"path": "raw", "schema": {"args.city": "string"}}},
        {"inputs": {"path": "raw", "sample": 5}},
        {"steps": [{"cast": {"fields": {"n": "int8"}}}, {"map": {"function": same}}]},
        {"steps": [{"drop_nonfinite": {}}]},
        {"steps": [{"tokenize": {"tokenizer": str(TOKENIZER)}}]},
        *(
            {"steps": [{"cast": {"fields": {"n": "int8"}}}, {"map": {"function": same, "batch": form}}]}
            for form in ("dict", "pandas", "arrow", "datasets")
        ),
        {"shuffle": True, "chunk": {"rows": 2}},
    ],
)
@pytest.mark.parametrize("in_each", [1, 5])
def test_objects_pass_through_what_works_in_arrow(keys, in_each, tmp_path):
    records = [{"n": n, "text": "é", "args": each} for n, each in enumerate([*OBJECTS[:2], {"a": [1]}, {"b": 1}, None])]
    write_files(tmp_path, records, in_each)
    found = sorted(lines_of(quick_build(tmp_path, output=JSONL, **keys)), key=lambda record: record["n"])
    assert spelt(record["args"] for record in found) == spelt(record["args"] for record in records)


def test_a_dotted_name_reaches_into_objects_that_are_kept_as_text(tmp_path):
    write_files(tmp_path, [{"n": n, "m": {"url": f"u{n // 2}", f"k{n}": n}} for n in range(4)], 4)
    for schema in ({"n": "int8"}, {"m": "any"}):
        result = quick_build(tmp_path, inputs={"path": "raw", "schema": schema}, dedup={"field": "m.url"}, output=JSONL)
        assert [record["m"] for record in lines_of(result)] == [{"url": "u0", "k0": 0}, {"url": "u1", "k2": 2}]


@pytest.mark.parametrize("in_each", [1, 4])
def test_objects_with_the_same_keys_are_still_unified_and_cut_by_the_size_of_their_values(in_each, tmp_path):
    records = [{"m": {"a": 1, "b": "xy"}}, {"m": {"b": "zz", "a": 0.5}}, {"m": {"a": 3, "b": "é"}, "late": None}, {}]
    write_files(tmp_path, records, in_each)
    result = quick_build(tmp_path, chunk={"bytes": 20}, output=JSONL)
    assert [path.read_text() for path in sorted(Path(result.path).glob("train/*"))] == [
        '{"m":{"a":1.0,"b":"xy"},"late":null}\n{"m":{"a":0.5,"b":"zz"},"late":null}\n',
        '{"m":{"a":3.0,"b":"é"},"late":null}\n{"m":null,"late":null}\n',
    ]


def test_a_file_of_records_without_fields_keeps_its_rows(tmp_path):
    write_files(tmp_path, [{"a": 1}, {}, {}, {"a": 2}], 1)
    assert [record["a"] for record in lines_of(quick_build(tmp_path, output=JSONL))] == [1, None, None, 2]


def test_an_append_may_bring_other_keys(tmp_path):
    records = [{"m": {"a": 1, "b": 2}}, {"m": {"a": 1.5}}, {"m": {"c": 3}}]
    for number, record in enumerate(records):
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [record])
        result = quick_build(tmp_path, output=JSONL | {"mode": "append"})
    assert spelt(lines_of(result)) == spelt(sw.open(result.path)) == spelt(records)


@pytest.mark.parametrize("value", [float("nan"), b"bytes", np.zeros(2), (1, 2)])
def test_what_json_lacks_is_refused_in_objects_that_vary(value, tmp_path):
    with pytest.raises(DataError, match="field 'm'"):
        quick_build(tmp_path, inputs=[{"m": {"a": value}}, {"m": {"b": 1}}], output=JSONL)
    with pytest.raises(DataError, match=r"row 1.*does not fit any"):
        quick_build(tmp_path, inputs=[{"m": {"a": value}}], steps=[{"cast": {"fields": {"m": "any"}}}])


def test_drop_nonfinite_looks_into_objects_that_vary(tmp_path):
    records = [{"m": {"a": "NaN"}}, {"m": {"b": [float("-inf")]}}, {"m": {"c": 1}}, {"m": {"d": float("nan")}}]
    assert lines_of(quick_build(tmp_path, inputs=records, steps=[{"drop_nonfinite": {}}], output=JSONL)) == records[::2]


@pytest.mark.parametrize("format", [*COLUMNAR, "jsonl"])
def test_any_comes_back_from_every_format(format, tmp_path):
    scalars = [1, "1", 1.0, None, [True], "null"]
    records = [each | {"x": x, "in": {"k": 1, "v": x}} for each, x in zip(RECORDS, scalars, strict=True)]
    write_files(tmp_path, records, 4)
    inputs = {"path": "raw", "schema": {"args": "any", "calls": "list<any>", "x": "any", "in.v": "any"}}
    result = quick_build(tmp_path, inputs=inputs, steps=[{"map": {"function": same}}], output={"format": format})
    assert spelt(sw.open(result.path)) == spelt(records)
    assert spelt([sw.open(result.path)[2]]) == spelt(records[2:3])
    assert spelt(lines_of(quick_build(tmp_path, inputs="out", output=JSONL | {"path": "back"}))) == spelt(records)


@pytest.mark.parametrize("form", ["dict", "pandas", "arrow", "datasets"])
def test_any_stays_any_through_a_batch_function(form, tmp_path):
    steps = [{"cast": {"fields": {"args": "any", "calls": ["any"]}}}, {"map": {"function": same, "batch": form}}]
    assert spelt(sw.open(quick_build(tmp_path, inputs=RECORDS, steps=steps).path)) == spelt(RECORDS)


@pytest.mark.slow
def test_each_formats_own_reader_gives_the_values_of_any(tmp_path):
    from litdata import StreamingDataset

    records = RECORDS[:5]  # datasets' JSON parser stops at 64 bits
    steps = [{"cast": {"fields": {"args": "any", "calls": ["any"]}}}]
    outputs = {name: {"path": name, "format": name, "origins": True} for name in COLUMNAR}
    paths = {
        name: Path(quick_build(tmp_path, inputs=records, steps=steps, output=output).path)
        for name, output in outputs.items()
    }
    (file,) = paths["parquet"].glob("train/*")
    assert pq.ParquetFile(file).schema.column(2).logical_type.type == "JSON"
    assert pq.read_table(file)["args"].to_pylist()[3:] == ["{}", None]
    assert spelt(datasets.Dataset.from_parquet(str(file), cache_dir=str(tmp_path / "cache"))) == spelt(records)
    assert spelt(datasets.load_from_disk(paths["hf"])) == spelt(records)
    assert spelt(StreamingDataset(str(paths["litdata"]))[:]) == spelt(records)
    assert mosaic.read(paths["mds"]) == [records]
    tars = webdataset.WebDataset([str(each) for each in paths["webdataset"].glob("*.tar")], shardshuffle=False)
    assert spelt(sample["json"] for sample in tars.decode()) == spelt(records)


@pytest.mark.slow
@pytest.mark.parametrize("in_each", [1, 2])
def test_columns_for_objects_that_vary_come_with_a_warning(in_each, tmp_path):
    write_files(tmp_path, [{"m": {"a": 1}}, {"m": {"b": "x"}}], in_each)
    done = shardwright("build", write_recipe(tmp_path))
    assert "schema: {m: any}" in " ".join(done.stderr.split())
    table = pq.read_table(tmp_path / "out/latest/train")
    assert table.equals(pa.table({"m": [{"a": 1, "b": None}, {"a": None, "b": "x"}]}))


def test_columns_for_values_that_clash_are_refused_with_both_rows(tmp_path):
    write_files(tmp_path, [{"m": None}, {"m": None}, {"m": {"a": 1}}, {"m": {"a": "x"}}], 2)
    with pytest.raises(DataError, match=r"2\.jsonl, row 1 and .*2\.jsonl, row 2: field 'm\.a' holds both number"):
        quick_build(tmp_path)


def test_parquet_names_the_remedy_for_empty_objects(tmp_path):
    write_files(tmp_path, [{"m": [{"e": {}}]}], 1)
    with pytest.raises(DataError, match=r"only empty objects.*`schema: \{\"m\[\]\.e\": any\}`"):
        quick_build(tmp_path)
    result = quick_build(tmp_path, inputs={"path": "raw", "schema": {"m[].e": "any"}})
    assert list(sw.open(result.path)) == [{"m": [{"e": {}}]}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("records", "in_each"),
    [
        (counts(1200), 1200),
        (counts(1200), 20),
        ([{"counts": {f"a{n % 40}": {f"b{n // 40}": 1}}} for n in range(1600)], 1600),
    ],
    ids=["in one batch", "over many files", "over two levels"],
)
def test_keys_that_explode_are_refused_by_name_and_the_remedy_works(records, in_each, tmp_path):
    write_files(tmp_path, records, in_each)
    with pytest.raises(DataError, match=r"\.jsonl.*field 'counts' have over 1,000 keys.*`schema: \{counts: any\}`"):
        quick_build(tmp_path)
    assert lines_of(quick_build(tmp_path, output=JSONL | {"path": "lines"})) == records
    assert list(sw.open(quick_build(tmp_path, inputs={"path": "raw", "schema": {"counts": "any"}}).path)) == records


@pytest.mark.parametrize("in_each", [1200, 20])
def test_fields_that_explode_are_refused(in_each, tmp_path):
    write_files(tmp_path, [record["counts"] for record in counts(1200)], in_each)
    with pytest.raises(DataError, match=r"\.jsonl.*over 1,000 fields.*`fields`"):
        quick_build(tmp_path, output=JSONL)


def test_keys_may_explode_in_a_field_that_is_not_written(tmp_path):
    write_files(tmp_path, [record | {"input_ids": [1, 2]} for record in counts(1200)], 1200)
    assert len(sw.open(quick_build(tmp_path, pack={"length": 4}).path)) == 600


@pytest.mark.slow
def test_many_keys_take_little_memory(tmp_path):
    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    records = counts(30_000)
    raw = write_jsonl(tmp_path / "raw/a.jsonl", records)
    shardwright("build", write_recipe(tmp_path, output=JSONL), preexec_fn=capped)
    assert (tmp_path / "out/latest/train/shard-00000.jsonl").read_text() == raw.read_text().replace(" ", "")
    assert "counts" in shardwright("build", write_recipe(tmp_path), status=1, preexec_fn=capped).stderr


@pytest.mark.parametrize("format", ["parquet", "hf"])
def test_lists_with_a_member_that_is_always_null_read_back(tmp_path, format):
    rows = [{"turns": [{"text": "a", "name": None}] * n, "holes": [None] * n} for n in (3, 0, 5)]
    rows.append({"turns": None, "holes": None})
    result = quick_build(tmp_path, inputs=rows, output={"format": format})
    assert list(sw.open(result)) == rows and sw.open(result)[2] == rows[2]
    steps = [{"map": {"function": dict}}, {"map": {"function": lambda batch: batch, "batch": "arrow"}}]
    for number, source in enumerate([result.path, f"{result.path}/**/*-00000.*"]):
        assert list(sw.open(quick_build(tmp_path, inputs=source, steps=steps, output={"path": str(number)}))) == rows
