import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records import values
from support.building import manifest_of, quick_build
from support.steps import make_step, run_step

both_forms = pytest.mark.parametrize("form", [list, values.to_table], ids=["records", "table"])
RECORDS = [{"a": 1, "b": "x", "c": None}, {"a": 2, "b": "y", "c": 0.5}]


@both_forms
def test_select_keeps_fields_in_the_order_given(form):
    table = run_step({"select": {"fields": ["c", "a"]}}, form(RECORDS)).table
    assert (table.column_names, table.to_pydict()) == (["c", "a"], {"c": [None, 0.5], "a": [1, 2]})


def test_a_field_that_is_left_out_need_not_be_storable():
    assert run_step({"select": {"fields": "a"}}, [{"a": 1, "b": 1}, {"a": 2, "b": "x"}]).table.num_rows == 2


@both_forms
def test_rename_keeps_the_order_and_can_swap(form):
    table = run_step({"rename": {"fields": {"a": "b", "b": "a"}}}, form(RECORDS)).table
    assert (table.column_names, table["b"].to_pylist()) == (["b", "a", "c"], [1, 2])


@both_forms
def test_rename_never_overwrites_a_field(form):
    with pytest.raises(DataError, match="row 0: rename: the record has a field 'b' already"):
        run_step({"rename": {"fields": {"a": "b"}}}, form(RECORDS))


@both_forms
@pytest.mark.parametrize(
    ("name", "fields"),
    [("select", ["txt"]), ("rename", {"txt": "b"}), ("cast", {"txt": "string"}), ("drop_nonfinite", "txt")],
)
def test_a_mistyped_field_is_an_error_with_a_suggestion(form, name, fields):
    with pytest.raises(DataError, match=f"row 0: {name}: the record has no field 'txt': did you mean 'text'"):
        run_step({name: {"fields": fields}}, form([{"text": "x"}]))


def test_only_the_records_that_lack_a_field_are_skipped():
    done = run_step({"select": {"fields": "a"}}, [{"a": None}, {"b": 1}, 7, {"a": 1}], skip=True)
    assert (done.rows, [row for row, _ in done.rejected]) == ([0, 3], [1, 2])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"select": {"fields": ["a", "a"]}}, "listed twice"),
        ({"select": {"fields": []}}, "select.fields"),
        ({"rename": {"fields": {"a": "c", "b": "c"}}}, "two fields would be named 'c'"),
        ({"cast": {"fields": {"a": "flaot32"}}}, "did you mean 'float32'"),
    ],
)
def test_wrong_options_are_refused(given, message):
    with pytest.raises(RecipeError, match=message):
        make_step(given)


@both_forms
def test_cast_reaches_into_lists_records_and_arrays(form):
    record = {"n": 1, "turns": [{"id": 7, "text": "x"}], "x": np.ones((2, 2)), "kept": "as it is"}
    done = run_step({"cast": {"fields": {"x": "float16", "n": pa.uint8(), "turns[].id": "string"}}}, form([record]))
    assert done.table.column_names == list(record)
    assert done.table["n"].type == pa.uint8()
    assert repr(done.records) == repr([record | {"turns": [{"id": "7", "text": "x"}], "x": np.ones((2, 2), "float16")}])


def test_cast_settles_a_field_of_mixed_types():
    assert run_step({"cast": {"fields": {"a": "string"}}}, [{"a": 1}, {"a": "x"}]).records == [{"a": "1"}, {"a": "x"}]


@both_forms
def test_a_value_that_does_not_fit_is_a_bad_record(form):
    data = form([{"a": 1, "b": 1}, {"a": 300, "b": 1}, {"a": 1, "b": -1}, {"a": 300, "b": -1}, {"a": None, "b": 2}])
    done = run_step({"cast": {"fields": {"a": "int8", "b": "uint8"}}}, data, skip=True)
    assert (done.rows, [row for row, _ in done.rejected]) == ([0, 4], [1, 2, 3])
    assert done.rejected[0][1] == "cast: field 'a' holds 300, which does not fit int8"


@both_forms
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "holding",
    [
        lambda x: x,
        lambda x: [[], None, [1.0, None, x]],
        lambda x: {"deep": ("text", {"x": x})},
        lambda x: np.array([[1, 65504], [x, 0]], "float16"),
        lambda x: [np.array([x], "float32")],
        lambda x: np.array([complex(1, x)]),
    ],
)
def test_drop_nonfinite_looks_at_any_depth(form, bad, holding):
    data = form([{"a": value} for value in (holding(bad), holding(1.0), None, holding(bad), holding(2.0))])
    assert run_step({"drop_nonfinite": {}}, data, batch_rows=3).rows == [1, 2, 4]


@both_forms
def test_drop_nonfinite_looks_only_at_its_fields(form):
    data = form([{"a": 1.0, "b": math.nan}, {"a": math.nan, "b": 1.0}])
    assert run_step({"drop_nonfinite": {"fields": "a"}}, data).rows == [0]


def test_drop_nonfinite_names_the_first_records_and_with_report_publishes_all(tmp_path, capfd):
    records = [{"a": math.inf if n % 2 else 1.0, "b": [math.nan if n == 1 else 1.0]} for n in range(14)]
    (tmp_path / "raw").mkdir()
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "raw" / "x.parquet")
    plain = quick_build(tmp_path, steps=["drop_nonfinite"], output={"path": "plain"})
    said = capfd.readouterr().err
    assert "dropped 7 records: x.parquet, row 2 (NaN or an infinity in a, b); x.parquet, row 4 (" in said
    assert "row 10 (NaN or an infinity in a) and 2 more. The step's `report: true`" in said
    assert (plain.rejected, manifest_of(plain.path)["files"]) == (0, [])

    reporting = {"drop_nonfinite": {"report": True, "checkpoint": True}}
    quick_build(tmp_path, steps=[reporting], run={"work": "cache"})
    keys = {"steps": [reporting, {"select": {"fields": "a"}}], "run": {"work": "cache"}}  # from the checkpoint
    quick_build(tmp_path, output={"path": "grown", "mode": "append"}, **keys)
    pq.write_table(pa.Table.from_pylist(records[:2]), tmp_path / "raw" / "y.parquet")
    quick_build(tmp_path, output={"path": "grown", "mode": "append"}, **keys)
    lines = [json.loads(line) for line in (tmp_path / "grown" / "dropped.jsonl").read_text().splitlines()]
    places = [*(("x.parquet", row) for row in range(2, 15, 2)), ("y.parquet", 2)]
    assert [(line["file"], line["row"]) for line in lines] == places
    assert lines[1] == {
        "input": 0,
        "file": "x.parquet",
        "row": 4,
        "step": "drop_nonfinite",
        "reason": "NaN or an infinity in a",
    }


def test_drop_nonfinite_ignores_what_lies_under_a_null():
    hidden = pa.StructArray.from_arrays([pa.array([math.nan, 1.0, 1.0])], ["x"], mask=pa.array([True, False, False]))
    fixed = pa.array([[1.0], None, [1.0]], pa.list_(pa.float32(), 1))
    mapping = pa.array([[("k", 1.0)], None, [("k", math.inf)]], pa.map_(pa.string(), pa.float64()))
    assert run_step({"drop_nonfinite": {}}, pa.table({"a": hidden, "b": fixed, "c": mapping})).rows == [0, 1]


@pytest.mark.slow
def test_drop_nonfinite_knows_bfloat16():
    import torch

    tensors = [torch.tensor([1.0, value], dtype=torch.bfloat16) for value in (3e38, math.nan, -math.inf, 0.0)]
    assert run_step({"drop_nonfinite": {}}, tensors).rows == [0, 3]
