import datetime as dt
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.core.errors import DataError
from shardwright.core.records import values
from shardwright.core.records.batch import Batch
from support.steps import batch_of


def there_and_back(records):
    table = values.to_table(records)
    table.validate(full=True)
    return values.to_records(table)


LEAVES = [
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(0, 2**64 - 1),
    st.floats(),
    st.text(),
    st.binary(),
    st.dates(),
    st.times().map(lambda time: time.replace(fold=0)),
    st.datetimes().map(lambda moment: moment.replace(fold=0)),
]
TYPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        inner.map(lambda each: st.lists(st.none() | each, max_size=3))
        | st.tuples(inner, inner).map(lambda pair: st.tuples(pair[0], st.none() | pair[1]))
        | st.tuples(inner, inner).map(lambda pair: st.tuples(*pair).map(lambda two: {"x": two[0], "y": two[1]}))
    ),
    max_leaves=4,
)


@pytest.mark.slow
@given(TYPES.flatmap(lambda each: st.lists(st.none() | each, min_size=1, max_size=5)), st.integers(0, 4))
def test_any_column_of_one_type_comes_back_and_so_does_any_slice(column, start):
    records = [{"field": value} for value in column]
    assert repr(there_and_back(records)) == repr(records)
    assert repr(values.to_records(values.to_table(records)[start:])) == repr(records[start:])


@pytest.mark.parametrize(
    "value",
    [
        Decimal("1.50"),
        dt.timedelta(days=2, microseconds=1),
        pd.Timedelta(1, "ns"),
        pd.Timestamp("2020-01-01 00:00:00.000000001", tz="Europe/Paris"),
        dt.datetime(2020, 1, 1, tzinfo=dt.UTC),
        "2020-01-01",
        {"shape": 1},
        {"numpy.int8": 1, "shape": "round"},
    ],
    ids=repr,
)
def test_a_rare_value_comes_back(value):
    assert there_and_back([{"a": value}, {"a": None}]) == [{"a": value}, {"a": None}]


def test_lookalikes_become_the_plain_type():
    record = {"path": Path("a/b"), "view": memoryview(b"abcd")[::2], "range": range(2), "wait": np.timedelta64(3, "s")}
    assert there_and_back([record]) == [{"path": "a/b", "view": b"ac", "range": [0, 1], "wait": dt.timedelta(0, 3)}]


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", "float32", "bool"])
def test_numpy_scalars_keep_their_width(dtype):
    table = values.to_table([{"a": np.dtype(dtype).type(1)}, {"a": None}])
    assert table["a"].type == pa.from_numpy_dtype(dtype)
    assert table["a"].to_pylist() == [1, None]


SHAPES = [(), (0,), (3,), (2, 0, 2), (2, 3)]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", ">i4", "float16", "float32", "complex64"])
def test_arrays_keep_their_dtype_and_their_shapes(dtype):
    arrays = [np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T for shape in SHAPES]
    back = there_and_back([{"deep": [(array, None)]} for array in arrays])
    for array, record in zip(arrays, back, strict=True):
        found = record["deep"][0][0]
        assert (found.dtype.name, found.shape, found.tolist()) == (array.dtype.name, array.shape, array.tolist())
        assert found.flags.writeable


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "bfloat16", "float32", "complex64"])
def test_bare_tensors_keep_their_dtype_and_their_shapes(dtype):
    import torch

    tensors = [torch.arange(np.prod(shape, dtype=int)).reshape(shape).to(getattr(torch, dtype)) for shape in SHAPES]
    for tensor, found in zip(tensors, there_and_back(tensors), strict=True):
        assert found.dtype == tensor.dtype
        assert torch.equal(found, tensor)


def test_a_mapped_array_beside_a_plain_one_is_one_kind(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    back = there_and_back([np.load(tmp_path / "a.npy", mmap_mode="r"), np.zeros(1)])
    assert [each.tolist() for each in back] == [[1, 1], [0]]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, "1"], "row 0 and data.jsonl, row 1: field 'a' holds both number and string"),
        ([1, True], "both number and boolean"),
        ([0.5, 2**53 + 1], "9007199254740993, which is not exact"),
        ([1, 2**64], "row 1: field 'a' holds integers that no 64-bit type"),
        ([0, -1, None, 2**63], "row 1 and data.jsonl, row 3: .*no 64-bit type"),
        ([["a"], [], ["b", "\ud800"]], r"row 2: field 'a\[\]' holds a lone surrogate"),
        ([{1: 2}], "names must be strings"),
        ([(1,), (1, 2)], "both 1-tuple and 2-tuple"),
        ([dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)], "zone"),
        ([dt.time(1), dt.time(1, tzinfo=dt.UTC)], "row 1: field 'a' holds a time of day in a zone"),
        ([np.zeros(1, "float32"), np.zeros(1)], "both numpy.float32 and numpy.float64"),
        ([np.zeros(1), np.ma.masked_array([1.0], [True])], "row 1: field 'a' holds a masked"),
        ([np.array(["text"])], "cannot be stored"),
        ([np.longdouble(1)], "longdouble"),
        ([Decimal("Infinity")], "cannot be stored"),
        ([None, {1, 2}], "row 1: field 'a' holds a set"),
    ],
)
def test_what_no_column_holds_exactly_is_refused_by_field_and_row(column, message):
    with pytest.raises(DataError, match=message):
        batch_of([{"a": value} for value in column]).table()


def test_a_record_that_holds_itself_is_refused():
    record = {}
    record["self"] = record
    with pytest.raises(DataError, match="nested more than"):
        values.to_table([record])


def test_a_field_gets_its_type_back_only_if_its_values_still_fit():
    types = {"same": pa.float32(), "finer": pa.float32(), "small": pa.list_(pa.int8()), "large": pa.int8()}
    batch = batch_of(pa.table({"same": [0.5], "finer": [0.5], "small": [[1]], "large": [1]}, pa.schema(types)))
    table = batch.with_data([{"same": 0.25, "finer": 0.1, "small": [2], "large": 300}]).table()
    assert table.schema.types == [pa.float32(), pa.float64(), pa.list_(pa.int8()), pa.int64()]
    assert table.to_pylist() == [{"same": 0.25, "finer": 0.1, "small": [2], "large": 300}]


def test_batches_of_both_forms_join_under_one_schema():
    joined = Batch.concat([batch_of(pa.table({"a": [1]})), batch_of([{"a": 0.5, "b": "x"}], first_row=1)])
    assert joined.records() == [{"a": 1.0, "b": None}, {"a": 0.5, "b": "x"}]
    assert joined.origins.row.tolist() == [0, 1]


def test_ordinary_records_convert_without_importing_pandas():
    program = """
import sys, numpy as np
from shardwright.core.records import values
record = {"s": "a", "b": b"a", "i": [1, None], "f": 0.5, "t": True, "n": np.int8(1), "a": np.ones(2), "d": {"x": [[]]}}
assert len(values.to_records(values.to_table([record, {}]))) == 2
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_nulls_of_pandas_are_stored_as_nulls():
    day = dt.datetime(2020, 1, 2)
    records = [{"when": pd.NaT, "counts": [pd.NA, 1], "none": pd.NA}, {"when": day, "counts": pd.NA, "none": pd.NaT}]
    wanted = [{"when": None, "counts": [None, 1], "none": None}, {"when": day, "counts": None, "none": None}]
    assert there_and_back(records) == wanted


@pytest.mark.parametrize(
    ("records", "names"),
    [
        ([{"b": 1, "a": 1}, {"a": 1, "b": 1}, {"a": 1}], ["b", "a"]),
        ([{"b": 1, "a": 1}, {"c": 1, "a": 1}], ["b", "a", "c"]),
        ([{}, {"z": 1}, {"y": 1, "z": 1}], ["z", "y"]),
    ],
)
def test_fields_are_in_the_order_of_their_first_appearance(records, names):
    assert values.to_table(records).column_names == batch_of(records).field_names() == names
