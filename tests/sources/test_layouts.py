"""Layouts that pass for others. Each is read rightly, or gets advice that leads to the right records."""

import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from shardwright.cli.starter import write_recipe
from shardwright.core.errors import DataError, RecipeError
from shardwright.sources import base, tokens
from shardwright.sources.shared import json_layouts
from support.building import built_from, quick_build, write_jsonl
from support.inputs import advised, discover, read, save, shrink, told, with_bad_as_none

ROWS = [{"text": f'é "{number}"\n', "label": 2**53 + number, "tags": ["a"] * number} for number in range(12)]
FRAME = pd.DataFrame(ROWS)
KEYED = [{"__key__": f"q{number}", **row} for number, row in enumerate(ROWS)]
NAMED = FRAME.set_axis([row["__key__"] for row in KEYED])
DOCUMENTS = {
    **{f"pandas {orient}": (FRAME.to_json(orient=orient), ROWS) for orient in ("columns", "index", "split")},
    **{f"labelled {orient}": (NAMED.to_json(orient=orient), KEYED) for orient in ("columns", "index", "split")},
    "split without an index": (FRAME.to_json(orient="split", index=False, indent=2), ROWS),
    "split with sorted keys": (json.dumps(NAMED.to_dict("split"), sort_keys=True), KEYED),
    "pandas table": (FRAME.to_json(orient="table", index=False), ROWS),
    "filtered frame": (FRAME[1::5].to_json(), [{"__key__": str(n), **ROWS[n]} for n in (1, 6, 11)]),
    "one column": (FRAME[["text"]].to_json(), [{"text": row["text"]} for row in ROWS]),
    "lists": (json.dumps(FRAME.to_dict("list")), ROWS),
    "page": (json.dumps({"next": "https://example.com/?page=2", "results": ROWS[:1]}), ROWS[:1]),
    "nested page": (json.dumps({"took": 3, "hits": {"total": {"value": 12}, "hits": ROWS}}), ROWS),
    "any key": (json.dumps({"version": 1, "yes": ROWS}), ROWS),
    "wrapped strings": (json.dumps({"version": 1, "prompts": ["a", "b c"]}), [{"text": "a"}, {"text": "b c"}]),
    "wrapped table": (json.dumps({"ok": True, "data": NAMED.to_dict("index")}), KEYED),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def initialised(path="raw"):
    return built_from(write_recipe(path))


@pytest.mark.parametrize("case", DOCUMENTS)
def test_many_records_in_one_json_object(tmp_path, monkeypatch, case):
    text, records = DOCUMENTS[case]
    save(tmp_path / "raw/a.json", text)
    assert initialised() == records
    shrink(monkeypatch, run=7)
    assert read("raw") == [json.loads(text)]
    (warning,) = told("raw")
    many, one = advised(warning)
    assert (read("raw", **many), told("raw", **many)) == (records, [])
    assert (read("raw", **one), told("raw", **one)) == ([json.loads(text)], [])


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_a_table_is_told_by_its_start(orient):
    text = pd.DataFrame(ROWS * 100).to_json(orient=orient).encode()
    for most in range(300, len(text), 1999):
        assert json_layouts.look([text], most=most).layout.options == {"orient": orient}


def test_a_table_saved_under_the_suffix_of_lines(tmp_path):
    FRAME.to_json(tmp_path / "a.jsonl.gz")
    (warning,) = told("a.jsonl.gz")
    many, one = advised(warning)
    assert read("a.jsonl.gz", **many) == ROWS
    assert told("a.jsonl.gz", **one) == []


@pytest.mark.parametrize(
    "value",
    [
        {"text": "x", "meta": {"a": 1}},
        {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]},
        {"text": "a long story " * 9, "authors": [{"name": "A"}, {"name": "B"}]},
        {},
    ],
)
def test_an_ordinary_object_gets_no_warning(tmp_path, value):
    assert told(save(tmp_path / "a.json", json.dumps(value))) == []


def test_several_objects_in_a_file_get_no_warning(tmp_path):
    assert told(save(tmp_path / "a.json", json.dumps({"data": ROWS}, indent=1) * 2)) == []


def test_init_tells_pages_from_documents(tmp_path):
    for number in range(6):
        save(tmp_path / f"pages/{number}.json", json.dumps({"page": number, "data": ROWS[6 * number : 6 * number + 6]}))
        save(tmp_path / f"raw/{number}.json", json.dumps({"page": number, "sections": ROWS[1:3]}))
    assert initialised() == [{"page": number, "sections": ROWS[1:3]} for number in range(6)]
    for number in range(3, 6):
        (tmp_path / f"pages/{number}.json").write_text(json.dumps({"page": number, "data": ROWS[:1]}))
    assert initialised("pages") == ROWS + ROWS[:1] * 3


def test_a_bad_cell_costs_only_its_row(tmp_path):
    path = save(tmp_path / "a.json", b'{"a": {"x": 1, "y": "\xff", "\xff": 3, "z": 1e999}, "b": {"w": 5, "x": 2}}')
    records = with_bad_as_none(read(path, orient="columns"))
    assert records == [{"__key__": "x", "a": 1, "b": 2}, None, None, None, {"__key__": "w", "b": 5}]


@pytest.mark.parametrize(
    ("orient", "text", "message"),
    [
        ("columns", '{"a": [1, 2], "b": [1]}', '"a" has 2 and "b" has 1'),
        ("columns", '{"a": [1],\n"b": 1}', 'line 2.*under "b", needs an object or an array'),
        ("columns", "[{}]", "needs an object"),
        ("columns", '{"a": {"0": 1', "cut off"),
        ("index", "5", "needs an object"),
        ("split", '{"columns": ["a"]}', "no key 'data'"),
        ("split", '{"columns": ["a", "a"], "data": []}', "more than one column named 'a'"),
        ("split", '{"columns": ["a"], "index": [0, 1], "data": [[1]]}', "different numbers of values"),
    ],
)
def test_a_table_that_is_none_fails_by_name(tmp_path, orient, text, message):
    with pytest.raises(DataError, match=rf"a\.json.*{message}"):
        read(save(tmp_path / "a.json", text), orient=orient)


def test_columns_are_held_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MAX_RECORD_BYTES", 2000)
    with pytest.raises(DataError, match=r"a\.json has columns of more than"):
        read(save(tmp_path / "a.json", FRAME.to_json()), orient="columns")


def test_an_array_of_strings_is_texts_unless_it_holds_other_values(tmp_path):
    path = save(tmp_path / "a.json", '["one", null, "two"]')
    assert read(path) == [{"text": "one"}, {"text": None}, {"text": "two"}]
    assert with_bad_as_none(read(save(path, '["title", {"a": 1}]'))) == [None, {"a": 1}]


def test_a_line_that_holds_a_string_says_what_to_set(tmp_path):
    path = save(tmp_path / "a.jsonl", '"one"\n"two"\n')
    (options,) = advised(read(path)[0].reason)
    assert read(path, **options) == [{"text": "one"}, {"text": "two"}]


def test_arrays_are_rows_by_columns(tmp_path):
    good, bad = read(save(tmp_path / "a.jsonl", '["x", 1]\n["y"]'), columns=["a", "b"])
    assert (good, bad.reason) == ({"a": "x", "b": 1}, "line 2 holds 1 values for 2 columns")


@pytest.mark.parametrize(
    ("name", "text", "records"),
    [
        ("a.jsonl", '"one"\n"two"', [{"text": "one"}, {"text": "two"}]),
        ("a.jsonl", "[1, 2]\n[3]", [{"input_ids": [1, 2]}, {"input_ids": [3]}]),
        ("a.json", '[["x", 1], ["y", 2]]', [{"column_1": "x", "column_2": 1}, {"column_1": "y", "column_2": 2}]),
        (
            "a.json",
            json.dumps({f"k{n}": "x" for n in range(101)}),
            [{"__key__": f"k{n}", "text": "x"} for n in range(101)],
        ),
    ],
    ids=["strings", "tokens", "rows", "strings by id"],
)
def test_init_names_values_that_are_no_objects(tmp_path, name, text, records):
    save(tmp_path / "raw" / name, text)
    assert initialised() == records


@pytest.mark.parametrize("name", ["a.json", "array.json", "a.jsonl", "a.txt", "a.zip"])
def test_one_record_out_of_a_large_file_gets_a_word(tmp_path, name):
    text = json.dumps({"text": "x" * base.LARGE_RECORD_BYTES})
    if name == "a.zip":
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.json", text)
    else:
        save(tmp_path / name, f"[{text}]" if name == "array.json" else text)
    (warning,) = told(name)
    assert "one record" in warning
    as_one = advised(warning)[-1]
    assert (read(name, **as_one), told(name, **as_one)) == (read(name), [])


PARTITIONED = [
    {"text": "a", "year": 2023, "lang": "en/us=1"},
    {"text": "b", "year": 2024, "lang": "007"},
    {"text": "c", "year": 2024, "lang": None},
]


def test_columns_in_the_names_of_folders():
    pq.write_to_dataset(pa.Table.from_pylist(PARTITIONED), "raw", partition_cols=["year", "lang"])
    (warning,) = told("raw")
    add, leave = advised(warning)
    assert read("raw", **add) == [row | {"year": str(row["year"])} for row in PARTITIONED]
    assert read("raw", **leave) == read("raw") == [{"text": text} for text in "abc"]
    assert told("raw", **add) == told("raw", **leave) == told("raw", fields=["text"]) == []
    assert read("raw/*/*/*.parquet", fields=["year"], schema={"year": "int16"}, **add)[0] == {"year": 2023}
    assert initialised() == PARTITIONED
    assert "adds nothing" in told("raw/year=2024/lang=007", **add)[0]


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", '{"text": "x"}'), ("a.csv", "text\nx"), ("a.txt", "x")])
def test_any_format_may_be_partitioned_and_a_renamed_folder_is_read_again(tmp_path, name, text):
    save(tmp_path / "raw/lang=en" / name, text)
    inputs = {"path": "raw", "hive_partitioning": True, "fields": ["lang", "text"], "schema": {"lang": "string"}}
    assert list(sw.open(quick_build(tmp_path, inputs=inputs).path)) == [{"lang": "en", "text": "x"}]
    (tmp_path / "raw/lang=en").rename("raw/lang=fr")
    assert list(sw.open(quick_build(tmp_path, inputs=inputs).path)) == [{"lang": "fr", "text": "x"}]


def test_a_field_in_the_file_stands_for_its_folder(tmp_path):
    write_jsonl(tmp_path / "raw/lang=en/a.jsonl", [{"lang": "en-GB"}])
    assert told("raw") == []
    assert read("raw", hive_partitioning=True) == [{"lang": "en-GB"}]


def test_metadata_beside_tars(tmp_path, capsys):
    for shard in ("00000", "00001"):
        save(tmp_path / f"raw/{shard}_stats.json", '{"count": 1}')
        pq.write_table(pa.table({"key": [shard], "url": ["u"]}), f"raw/{shard}.parquet")
        with tarfile.open(f"raw/{shard}.tar", "w") as archive:
            member = tarfile.TarInfo(f"{shard}.jpg")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"x"))
    samples = [{"__key__": shard, "jpg": b"x"} for shard in ("00000", "00001")]
    for _ in ("cold", "from the cache"):
        quick_build(tmp_path)
        (options,) = advised(capsys.readouterr().err)
        assert read("raw", **options) == samples
    assert initialised() == samples


@pytest.mark.parametrize("path", ["raw", "raw/**/*"])
@pytest.mark.parametrize(
    ("data", "aside"),
    [("part-{}.jsonl", "stats-0.jsonl"), ("docs/{}.jsonl", "scores/0.jsonl"), ("{}.jsonl.gz", "index.csv")],
)
def test_metadata_beside_lines(tmp_path, path, data, aside):
    for number, row in enumerate(ROWS[:2]):
        line = json.dumps({"id": number} | row).encode()
        save(tmp_path / "raw" / data.format(number), gzip.compress(line) if data.endswith("gz") else line)
    save(tmp_path / "raw" / aside, "id,n\n0,1" if aside.endswith("csv") else '{"id": 0, "n": 1}')
    (warning,) = told(path)
    records = [{"id": number} | row for number, row in enumerate(ROWS[:2])]
    assert read(**{"path": path} | advised(warning)[0]) == records
    assert initialised(path) == records


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_a_table_of_statistics_beside_lines(tmp_path, orient):
    write_jsonl(tmp_path / "raw/a.jsonl", ROWS)
    pd.DataFrame({"mean": [1, 2]}).to_json("raw/summary.json", orient=orient)
    assert initialised() == ROWS


def test_pictures_of_several_kinds_get_no_word(tmp_path):
    save(tmp_path / "raw/1.jpg", "x")
    save(tmp_path / "raw/2.png", "x")
    assert told("raw") == []


def test_two_shapes_in_one_file_get_a_word_and_drift_gets_none(tmp_path):
    (warning,) = told(write_jsonl(tmp_path / "a.jsonl", [*ROWS, {"total": 12}]))
    assert "text, label, tags in a.jsonl; total in a.jsonl" in warning
    assert told("a.jsonl", fields=["text"]) == []
    assert told(write_jsonl(tmp_path / "a.jsonl", [{"a": 1}, {"b": 1}, {"id": 1}, {"a": 1, "b": 1}])) == []


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_tokens_without_a_header(tmp_path, monkeypatch, dtype):
    ids = [5, 6, 7, 50279, 8, 9, 50279, 1000]
    save(tmp_path / "raw/part-0.npy", np.array(ids, dtype).tobytes())
    save(tmp_path / "raw/part-0.csv.gz", gzip.compress(b"0,4,d1\n4,7,d2\n"))
    for path, keys in [("raw", {}), ("raw", {"format": "npy"}), ("raw/*.npy", {}), ("raw/part-0.npy", {})]:
        with pytest.raises(DataError, match=r"part-0\.npy has no header") as refusal:
            discover(path, **keys)
        assert advised(refusal.value) == [{"dtype": dtype}]
        assert (read(path, dtype=dtype, **keys), told(path, dtype=dtype, **keys)) == ([{"input_ids": ids}], [])
    assert [list(row["input_ids"]) for row in initialised()] == [ids]
    assert advised(told("raw", dtype="uint16" if dtype == "uint32" else "uint32")[0]) == [{"dtype": dtype}]
    monkeypatch.setattr(tokens, "ROW_TOKENS", 3)
    built = quick_build(tmp_path, inputs={"path": "raw", "dtype": dtype}, output={"format": "npy"})
    assert np.load(f"{built.path}/shard_train_000000.npy").tolist() == ids


def test_headerless_validation_tokens_stay_out_of_training(tmp_path):
    save(tmp_path / "raw/train.bin", np.array([1, 2, 3], "uint16").tobytes())
    save(tmp_path / "raw/val.bin", np.array([4], "uint16").tobytes())
    with pytest.raises(DataError, match="splits train, val"):
        read("raw", dtype="uint16")
    with pytest.raises(RecipeError, match="no split 'test'"):
        read("raw", dtype="uint16", split="test")
    assert read("raw", dtype="uint16", split="val") == [{"input_ids": [4]}]
    assert [list(row["input_ids"]) for row in initialised()] == [[1, 2, 3]]


def test_a_dtype_that_cannot_be_right_is_refused(tmp_path):
    np.save("a.npy", np.arange(4))
    with pytest.raises(DataError, match=r"a\.npy has a header"):
        read("a.npy", dtype="uint16")
    with pytest.raises(DataError, match=r"a\.bin is cut off"):
        read(save(tmp_path / "a.bin", b"abc"), dtype="uint16")


def test_a_stray_binary_file_beside_data_is_only_reported(tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", ROWS)
    save(tmp_path / "raw/a.bin", b"weights")
    assert discover("raw").passed_over == ["a.bin"]
