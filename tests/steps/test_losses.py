"""What records cannot carry of a table or a DataFrame is named, on the way into a build and through a function."""

import datetime as dt
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from support.building import quick_build, warnings_in, write_jsonl
from support.steps import run_step

MONTHS = pd.period_range("2024-01", periods=2, freq="M")
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((2, 2, 2)))
UNKNOWN_TYPE = pa.field("x", pa.int64(), metadata={"ARROW:extension:name": "acme.metres"})
TWO = pd.DataFrame({"n": [1, 2]})
IN_PYTHON = [None, "dict", "pandas"]


def unchanged(form):
    return {"map": {"function": lambda given: given, "batch": form}}


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (TWO.assign(month=MONTHS), "'month' holds pandas.period values"),
        (TWO.set_axis(MONTHS).rename_axis("month"), "'month' holds pandas.period values"),
        (TWO.assign(month=pd.Categorical(MONTHS)), "'month' holds pandas.period values"),
        (TWO.assign(x=pd.arrays.ArrowExtensionArray(TENSORS)), "'x' holds arrow.fixed_shape_tensor"),
        (TWO.set_axis(["a", "b"]), "index has no name"),
        (TWO.set_axis(pd.date_range("2024", periods=2)), "index has no name"),
        (pa.table({"x": TENSORS}), "'x' holds arrow.fixed_shape_tensor values, which are read as the list<float64>"),
        (pa.table([[1, 2]], pa.schema([UNKNOWN_TYPE])), "'x' holds acme.metres values, which are read as the int64"),
        (TWO.set_axis(["a", "b"]).rename_axis("id"), None),
        (TWO.set_axis([7, 3]), None),
        (TWO.set_axis(["a", "b"]).rename_axis("n"), "index 'n' has a column's name"),
        (TWO.set_index("n", drop=False), None),
    ],
)
def test_an_input_and_a_result_get_the_same_warning(tmp_path, capfd, data, warning):
    expected = [True] * bool(warning)
    quick_build(tmp_path, inputs=data)
    assert [warning in line for line in warnings_in(capfd)] == expected
    done = run_step({"map": {"function": lambda _: data, "batch": "dict"}}, [{"n": 0}])
    assert [warning in message for _, message in done.scope.warnings] == expected


def test_a_dict_of_columns_gets_it_too():
    columns = {"month": pd.Series(MONTHS), "x": TENSORS, "n": [1, 2], "text": pd.Series(["a", "b"], dtype="string")}
    done = run_step({"map": {"function": lambda _: columns, "batch": "pandas"}}, [{"n": 0}])
    assert [message.split("'")[1] for _, message in done.scope.warnings] == ["month", "x"]


@pytest.mark.parametrize("keys", [{"fields": ["n"]}, {"schema": {"month": "int64"}}])
def test_a_field_that_is_left_out_or_declared_gets_no_warning(tmp_path, capfd, keys):
    quick_build(tmp_path, inputs={"path": TWO.assign(month=MONTHS), **keys})
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("form", IN_PYTHON)
def test_nanoseconds_of_a_time_of_day_are_not_cut_in_silence(form):
    times = pa.array([None, 2000, 3001], pa.time64("ns"))
    table = pa.table({"at": times, "all": pa.array([[], [1, 1000], None], pa.list_(times.type))})
    by_name = pa.array([[("a", 1000)], None, [("a", 0), ("b", 5)]], pa.map_(pa.string(), times.type))
    done = run_step(unchanged(form), table.append_column("by_name", by_name))
    told = [(row, message.split("'")[1]) for row, message in done.scope.warnings]
    assert told == [(2, "at"), (1, "all"), (2, "by_name")]
    assert [each["at"] for each in done.records] == [None, dt.time(microsecond=2), dt.time(microsecond=3)]


@pytest.mark.parametrize("read", [list, lambda rows: rows[1], lambda rows: rows.to_pandas()])
def test_nor_are_they_when_a_dataset_is_opened(tmp_path, recwarn, read):
    rows = sw.open(quick_build(tmp_path, inputs=pa.table({"at": pa.array([2000, 3001], pa.time64("ns"))})))
    assert (rows[0], len(recwarn)) == ({"at": dt.time(microsecond=2)}, 0)
    with pytest.warns(UserWarning, match="field 'at' holds a time of day with nanoseconds"):
        read(rows)


@pytest.mark.parametrize("form", IN_PYTHON)
@pytest.mark.parametrize(
    "column",
    [
        pa.array([0, None, 2**22, 0], pa.date32()),
        pa.array([[], None, [0, 2**63 - 1], [2**63 - 1]], pa.list_(pa.timestamp("us"))),
        pa.array([{"for": 0}, None, {"for": 2**60}, None], pa.struct({"for": pa.duration("s")})),
    ],
)
def test_a_date_that_python_cannot_hold_is_named_with_its_row(form, column):
    with pytest.raises(sw.DataError, match=r"data\.jsonl, row 2: field 'until' holds a date outside the years"):
        run_step(unchanged(form), pa.table({"until": column}))


@pytest.mark.parametrize(
    "beyond_json", [dt.date(2020, 1, 1), (1, 2), b"x", np.zeros(2)], ids=lambda each: type(each).__name__
)
@pytest.mark.parametrize("differ", [False, True])
def test_objects_get_no_nulls_in_silence(tmp_path, capfd, beyond_json, differ):
    def function(record):
        return {"m": [{"a": 1} if differ and record["n"] else {"a": 1, "b": beyond_json}]}

    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": 0}, {"n": 1}])
    quick_build(tmp_path, steps=[{"map": {"function": function}}])
    assert ["objects in field 'm' differ in their keys" in each for each in warnings_in(capfd)] == [True] * differ


def write_labelled(path, columns, features):
    path.parent.mkdir(exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path)


def classes(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def test_a_batch_of_two_files_does_not_mix_their_class_labels(tmp_path):
    for name, own in ("a", classes("cat", "dog")), ("b", classes("dog", "cat")):
        write_labelled(tmp_path / "raw" / f"{name}.parquet", {"label": [0, 1], "n": [1, 2]}, {"label": own})
    joining = {"map": {"function": lambda columns: columns, "batch": "dict", "aligned": True}}
    with pytest.raises(sw.DataError, match=r"field 'label' is .*cat.*dog.* in .*a\.parquet.* but .*b\.parquet"):
        quick_build(tmp_path, steps=[unchanged(None), joining])
    without_labels = {"map": {"function": lambda record: {"n": record["n"]}}}
    assert quick_build(tmp_path, steps=[without_labels, joining]).rows == 4


@pytest.mark.parametrize("before", [[], [unchanged(None)]], ids=["in Arrow", "in Python"])
def test_class_labels_keep_their_names_when_one_leaves_its_object(tmp_path, before):
    own = {"kind": classes("cat", "dog"), "size": classes("small", "large")}
    write_labelled(tmp_path / "raw" / "a.parquet", {"m": [{"kind": 0, "size": 1}]}, {"m": own})
    built = quick_build(tmp_path, steps=[*before, {"rename": {"fields": {"m.kind": "label"}}}])
    stored = pq.read_schema(next(Path(built).rglob("*.parquet"))).metadata[b"huggingface"]
    assert json.loads(stored)["info"]["features"] == {"m": {"size": own["size"]}, "label": own["kind"]}


def test_dedup_compares_a_memoryview_by_its_bytes(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"n": n} for n in (1, 2, 1, 3)])
    steps = [{"map": {"function": lambda record: {"key": memoryview(bytes([record["n"]]))}}}]
    rows = sw.open(quick_build(tmp_path, steps=steps, dedup={"field": "key"}))
    assert [each["key"] for each in rows] == [b"\1", b"\2", b"\3"]


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ([[Decimal("1.5")], [Decimal("1.50")]], "is a decimal of scale 1 in a.parquet, row 1 but a decimal of scale 2"),
        ([[Decimal("1.5")], [Decimal("21.5")]], None),
        ([pa.array([1001, 1002], pa.time64("ns"))], "so `dedup` and splits do not see them"),
    ],
)
def test_keys_that_are_compared_inexactly_get_a_warning(tmp_path, capfd, columns, warning):
    for name, column in zip("ab", columns, strict=False):
        write_labelled(tmp_path / "raw" / f"{name}.parquet", {"key": column}, {})
    quick_build(tmp_path, dedup={"field": "key"})
    assert [warning in each for each in warnings_in(capfd)] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("field", "message"), [("weights", "cannot hold the torch.bfloat16 values"), ("input_ids", "must hold integers")]
)
def test_bfloat16_is_not_packed_as_its_bits(tmp_path, field, message):
    import torch

    record = {"input_ids": [1, 2], field: torch.tensor([1, 2], dtype=torch.bfloat16)}
    with pytest.raises(sw.DataError, match=message):
        quick_build(tmp_path, inputs=[{"path": [record]}], pack={"length": 4})
