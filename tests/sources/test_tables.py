"""Parquet and Arrow files."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright import sources
from shardwright.core.errors import DataError
from shardwright.core.records import arrays
from support.inputs import discover, read, scan, shrink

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
