"""Parquet and Arrow files."""

import datetime
import decimal
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from shardwright import sources
from shardwright.cli.starter import write_recipe
from shardwright.core.errors import DataError
from shardwright.core.records import arrays
from support.building import built_from, quick_build
from support.inputs import discover, read, scan, shrink, told

TABLE = pa.table(
    {
        "n": pa.array([2**53 + number if number % 5 else None for number in range(200)]),
        "kind": pa.array([f"kind {number % 3}" for number in range(200)]).dictionary_encode(),
        "nested": [{"xs": [0.5] * (number % 3)} for number in range(200)],
        "when": [datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)] * 200,
        "price": [decimal.Decimal("1.10")] * 200,
        "view": pa.array(["v"] * 200, pa.string_view()),
    }
)


def write(folder, form, table, rows):
    if form == "parquet":
        pq.write_table(table, folder / "a.parquet", row_group_size=rows)
        return folder / "a.parquet"
    new = pa.ipc.new_file if form == "file" else pa.ipc.new_stream
    with new(folder / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table, rows)
    return folder / "a.arrow"


def blocks(path, **keys):
    (file,) = discover(path, **keys).files
    return [block for part in sources.scan(file).parts for block in sources.read(file, part)]


forms = pytest.mark.parametrize("form", ["parquet", "file", "stream"])


@forms
@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("table", [TABLE, TABLE.drop_columns("kind")], ids=["dictionary", "plain"])
def test_small_groups_are_joined_and_huge_ones_sliced(tmp_path, monkeypatch, form, rows, table):
    shrink(monkeypatch, part=1400 if rows == 3 else 400)
    path = write(tmp_path, form, table, rows)
    assert 1 < len(scan(path).parts) < 60
    assert read(path) == table.to_pylist()


@forms
def test_types_are_plain_and_features_are_kept(tmp_path, form):
    label = {"_type": "ClassLabel", "names": ["no", "yes"]}
    metadata = {"huggingface": json.dumps({"info": {"features": {"n": label}}}), "pandas": "{}"}
    (block,) = blocks(write(tmp_path, form, TABLE.replace_schema_metadata(metadata), 200))
    assert (block["kind"].type, block["view"].type) == (pa.string(), pa.string())
    assert json.loads(block.schema.field("n").metadata[arrays.FEATURE]) == label
    assert not block.schema.metadata


@forms
def test_fields_come_in_the_order_asked(tmp_path, form):
    path = write(tmp_path, form, TABLE, 200)
    assert list(read(path, fields=["view", "absent", "n"])[0].items()) == [("view", "v"), ("absent", None), ("n", None)]
    assert "did you mean 'view'" in read(path, fields=["veiw"])[0].reason


@forms
def test_a_file_without_rows_has_no_records(tmp_path, form):
    assert read(write(tmp_path, form, TABLE[:0], 1)) == []


@forms
def test_a_cut_anywhere_fails_by_name(tmp_path, form):
    path = write(tmp_path, form, TABLE.select(["n"])[:6], 2)
    whole = path.read_bytes()
    for length in range(0, len(whole), 4):
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match=f"{path.name} is cut off"):
            read(path)


def test_a_damaged_length_fails_by_name(tmp_path):
    path = write(tmp_path, "stream", pa.table({"n": [0] * 1000}), 1000)
    path.write_bytes(path.read_bytes().replace((8000).to_bytes(8, "little"), (2**60).to_bytes(8, "little")))
    with pytest.raises(DataError, match=r"a\.arrow is corrupt"):
        read(path)


@forms
def test_repeated_column_names_are_refused(tmp_path, form):
    with pytest.raises(DataError, match="more than one column named 'a'"):
        read(write(tmp_path, form, pa.table([[1], [2]], names=["a", "a"]), 1))


NEAR, FAR = datetime.datetime(2024, 1, 1), [datetime.datetime(9999, 12, 31), datetime.datetime(1600, 5, 1, 0, 0, 0, 7)]


def as_spark(path, columns, **metadata):
    table = pa.table(columns, metadata={f"org.apache.spark.{key}": value for key, value in metadata.items()})
    with pq.ParquetWriter(path, table.schema, use_deprecated_int96_timestamps=True, store_schema=False) as writer:
        writer.write_table(table, 1)
        writer.add_key_value_metadata(table.schema.metadata or {})
    return path


def test_sparks_timestamps_reach_any_year(tmp_path, monkeypatch):
    shrink(monkeypatch, part=20)
    columns = {
        "to": [NEAR, *FAR],
        "from": [NEAR, None, NEAR],
        "nested": [None, {"times": FAR}, {"times": []}],
        "map": pa.array([[], [("a", FAR[0])], None], pa.map_(pa.string(), pa.timestamp("us"))),
    }
    path = as_spark(tmp_path / "a.parquet", columns)
    assert (read(path), told(path)) == (pa.table(columns).to_pylist(), [])
    assert {(block["to"].type.unit, block["from"].type.unit) for block in blocks(path)} == {("us", "ns")}


def test_sparks_nanoseconds_are_kept_or_their_loss_is_told(tmp_path):
    fine = pa.array([1, 2], pa.timestamp("ns"))
    path = as_spark(tmp_path / "a.parquet", {"fine": fine, "far": FAR})
    (warning,) = told(path)
    assert warning.startswith("column 'fine' loses its nanoseconds")
    assert told(path, fields=["fine"]) == []
    assert blocks(path, fields=["fine"])[0]["fine"].combine_chunks() == fine


def test_far_years_in_only_some_of_sparks_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw").mkdir()
    as_spark("raw/a.parquet", {"to": [NEAR]})
    as_spark("raw/b.parquet", {"to": FAR})
    records = [{"to": each} for each in (NEAR, *FAR)]
    with pytest.raises(DataError, match=r"'to'.*`schema`"):
        quick_build(tmp_path)
    assert (
        list(sw.open(quick_build(tmp_path, inputs={"path": "raw", "schema": {"to": "timestamp[us]"}}).path)) == records
    )
    assert built_from(write_recipe("raw")) == records


@pytest.mark.parametrize(
    ("metadata", "warned"),
    [
        ({"version": "2.4.8"}, ["day", "time"]),
        ({"version": "3.0.1"}, ["time"]),
        ({"version": "3.5.0", "legacyDateTime": ""}, ["day"]),
        ({"version": "3.5.0"}, []),
    ],
)
def test_sparks_old_calendar_gets_a_word(tmp_path, metadata, warned):
    columns = {"day": [datetime.date(1500, 1, 1)], "time": [datetime.datetime(1500, 1, 1)], "late": [NEAR]}
    warnings = told(as_spark(tmp_path / "a.parquet", columns, **metadata))
    assert [warning.split("'")[1] for warning in warnings] == warned


def list_views(items, large=False):
    """Out of order and overlapping, as a list's offsets never are."""
    kind, width = (pa.LargeListViewArray, pa.int64()) if large else (pa.ListViewArray, pa.int32())
    places, sizes = pa.array([2, 0, 1, 1], width), pa.array([2, 3, 1, 0], width)
    return kind.from_arrays(places, sizes, items, mask=pa.array([False, False, True, False]))


def maps_of(items):
    return pa.MapArray.from_arrays([0, 2, None, 3, 4], pa.array(list("abcd"), pa.string_view()), items)


NUMBERS = pa.array([1, None, 3, 4])
VIEWED = pa.array(["a", "longer than twelve bytes", None, ""], pa.string_view())
RUNS = pa.RunEndEncodedArray.from_arrays([1, 3, 4], VIEWED[:3])
ENCODED = {
    "list views": (list_views(NUMBERS), pa.list_(pa.int64())),
    "large list views": (list_views(VIEWED, large=True), pa.large_list(pa.string())),
    "views of views": (list_views(list_views(NUMBERS)), pa.list_(pa.list_(pa.int64()))),
    "runs": (RUNS, pa.string()),
    "runs in a struct": (pa.StructArray.from_arrays([RUNS], ["a"]), pa.struct({"a": pa.string()})),
    "runs in a list": (pa.ListArray.from_arrays([0, 2, 2, 3, 4], RUNS), pa.list_(pa.string())),
    "texts in a map": (maps_of(VIEWED), pa.map_(pa.string(), pa.string())),
    "dictionary in a map": (maps_of(NUMBERS.dictionary_encode()), pa.map_(pa.string(), pa.int64())),
    "nulls in a map": (maps_of(pa.nulls(4)), pa.map_(pa.string(), pa.null())),
    "list views in a map": (maps_of(list_views(NUMBERS)), pa.map_(pa.string(), pa.list_(pa.int64()))),
}


@pytest.mark.parametrize("name", ENCODED)
def test_an_encoded_column_gives_the_shards_of_its_plain_values(tmp_path, name):
    column, plain_type = ENCODED[name]
    encoded, plain = pa.table({"x": column}), pa.table({"x": pa.array(column.to_pylist(), plain_type)})

    def shards(label, given):
        (tmp_path / label).mkdir()
        built = quick_build(tmp_path / label, inputs=given, chunk={"bytes": 20})
        assert list(sw.open(built)) == plain.to_pylist()
        return [path.read_bytes() for path in sorted(Path(built).glob("*.parquet"))]

    file = str(write(tmp_path, "stream", encoded, 3))
    assert shards("plain", plain) == shards("memory", encoded) == shards("file", file)


@pytest.mark.parametrize("format", ["parquet", "litdata"])
def test_a_union_is_refused_by_name(tmp_path, format):
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    with pytest.raises(DataError, match=r"inputs\[0\]: field 'either' holds an Arrow union"):
        quick_build(tmp_path, inputs=pa.table({"either": union}), output={"path": "out", "format": format})


def test_a_decimal_that_parquet_lacks_is_refused_by_name(tmp_path):
    hundreds = pa.table({"price": pa.array([decimal.Decimal(100)], pa.decimal128(4, -2))})
    with pytest.raises(DataError, match=r"field 'price' holds decimal128\(4, -2\) values, which parquet cannot"):
        quick_build(tmp_path, inputs=hundreds)


@forms
def test_what_only_the_metadata_says_gets_a_word(tmp_path, form):
    frame = pd.DataFrame({"month": pd.period_range("2024-01", periods=2, freq="M")}, pd.RangeIndex(7, 9, name="id"))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((2, 2, 2)))
    path = write(tmp_path, form, pa.Table.from_pandas(frame).append_column("tensor", tensors), 2)
    month, tensor, index = told(path)
    assert "pandas.period values, which are read as the int64" in month
    assert "arrow.fixed_shape_tensor" in tensor
    assert "index 'id'" in index
    assert told(path, fields=["month"], schema={"month": "int64"}) == []
    path = write(tmp_path, form, pa.Table.from_pandas(frame.reset_index()), 2)
    assert read(path, fields=["id"]) == [{"id": 7}, {"id": 8}]


@forms
def test_repeated_names_in_a_struct_are_refused(tmp_path, form):
    twice = pa.StructArray.from_arrays([pa.array([1]), pa.array([2])], ["a", "a"])
    with pytest.raises(DataError, match=r"more than one column named 's\.a'"):
        read(write(tmp_path, form, pa.table({"s": twice}), 1))
