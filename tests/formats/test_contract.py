"""What every registered format owes the engine, the sources and the loaders."""

import datetime
import decimal
import io
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from shardwright.core.errors import DataError, RecipeError, StorageError
from shardwright.core.records import arrays, values
from shardwright.core.storage import LocalPath, Location, locate
from shardwright.formats import FORMATS, Format
from shardwright.formats.finding import find_dataset
from support.building import tree
from support.exact import exactly
from support.shards import documents, input_tables, read_back, records_in, save, writer

ALL = FORMATS.names()
FOR_RECORDS = [name for name in ALL if not FORMATS.get(name).tokens_only]
WITH_OWN_INDEX = [name for name in ALL if FORMATS.get(name).find.__func__ is not Format.find.__func__]
COMPRESSIONS = [
    ("parquet", "snappy"),
    ("parquet", "gzip"),
    ("jsonl", "gzip"),
    ("jsonl", "zstd"),
    ("litdata", "zstd"),
    ("mds", "zstd"),
    ("webdataset", "gzip"),
]
VARIANTS = [pytest.param(name, {}, id=name) for name in ALL] + [
    pytest.param(name, {"compression": codec}, id=f"{name}-{codec}") for name, codec in COMPRESSIONS
]
ROWS = 50


def sample(name, first=0):
    numbers = range(first, first + ROWS)
    table = documents(*([number, *range(number % 7)] for number in numbers))
    if FORMATS.get(name).tokens_only:
        return table
    return table.append_column("text", pa.array([f"é {number} " * (number % 5) for number in numbers]))


def expected(name, table):
    """The rows that a chunk of this table reads back as."""
    if FORMATS.get(name).token_stream:
        return [{arrays.TOKENS: table[arrays.TOKENS].combine_chunks().flatten().to_pylist()}]
    return table.to_pylist()


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_splits_and_chunks_read_back_in_order_with_the_stored_schema(name, options, tmp_path):
    chunks = {"val": [sample(name)], "train": [sample(name, 100), sample(name, 200)]}
    dataset = save(tmp_path, name, chunks, **options)
    before = tree(tmp_path)

    assert dataset.format.name == name
    assert list(dataset.splits) == ["val", "train"]
    for split, tables in chunks.items():
        rows = [row for table in tables for row in expected(name, table)]
        assert read_back(dataset, split) == rows
        assert records_in(input_tables(tmp_path, split=split)) == rows
        for shard in dataset.shards(split):
            assert all(table.schema == shard.schema for table in dataset.format.read(shard))
    assert tree(tmp_path) == before


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_bytes_do_not_depend_on_batch_boundaries(name, options, tmp_path):
    for rows in (1, 7, ROWS):
        save(tmp_path / str(rows), name, [sample(name)], batch_rows=rows, **options)
    assert tree(tmp_path / "1") == tree(tmp_path / "7") == tree(tmp_path / str(ROWS))


@pytest.mark.parametrize("name", [name for name in ALL if not writer(name).positional])
def test_a_chunks_place_does_not_reach_its_bytes(name, tmp_path):
    table = sample(name)
    dataset = save(tmp_path, name, {"val": [table], "train": [table, table]})
    assert len({chunk.sha256 for chunk in dataset.manifest.chunks}) == 1


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_any_range_of_rows_can_be_read(name, options, tmp_path):
    dataset = save(tmp_path, name, [sample(name)], **options)
    (shard,), rows = dataset.shards("train"), expected(name, sample(name))
    for start, stop in [(0, 0), (0, 1), (1, None), (3, 4), (10, 33), (49, 50), (20, 20), (45, 99), (50, None)]:
        assert records_in(dataset.format.read(shard, start, stop)) == rows[start:stop], (start, stop)


@pytest.mark.parametrize(("name", "options"), VARIANTS)
@pytest.mark.parametrize("size", [100, 10**9])
def test_stretches_cover_every_row_once(name, options, size, tmp_path):
    dataset = save(tmp_path, name, [sample(name)], **options)
    (shard,), rows = dataset.shards("train"), []
    for start, stop, _, hint in dataset.format.divide(shard, size):
        assert start == len(rows) < stop
        rows += records_in(dataset.format.read(replace(shard, details={**shard.details, **(hint or {})}), start, stop))
    assert rows == expected(name, sample(name))


DAMAGE = {
    "emptied": lambda path, data: path.write_bytes(b""),
    "halved": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "overwritten": lambda path, data: path.write_bytes(b"\xfe" * (len(data) - 1)),
    "deleted": lambda path, data: path.unlink(),
}


@pytest.mark.parametrize(("name", "options"), VARIANTS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_fails_by_name(name, options, damage, tmp_path):
    dataset = save(tmp_path, name, [sample(name), sample(name, 100)], **options)
    path = Path(dataset.shards("train")[1].location.url)
    DAMAGE[damage](path, path.read_bytes())
    with pytest.raises(DataError, match=re.escape(path.name)):
        read_back(dataset)
    with pytest.raises(DataError, match=re.escape(path.name)):
        input_tables(tmp_path)


@pytest.mark.parametrize("name", ALL)
def test_one_changed_bit_keeps_a_shard_from_being_an_input(name, tmp_path):
    path = Path(save(tmp_path, name, [sample(name)]).shards("train")[0].location.url)
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=f"{re.escape(path.name)}.*checksum"):
        input_tables(tmp_path)


@pytest.mark.parametrize("name", WITH_OWN_INDEX)
def test_the_formats_own_index_suffices_without_our_manifest(name, tmp_path):
    chunks = {"val": [sample(name)], "train": [sample(name, 100), sample(name, 200)]}
    save(tmp_path, name, chunks)
    (tmp_path / "manifest.json").unlink()
    dataset = find_dataset(locate(tmp_path))

    assert (dataset.format.name, dataset.manifest) == (name, None)
    assert {split: len(shards) for split, shards in dataset.splits.items()} == {"val": 1, "train": 2}
    assert len(read_back(dataset, "train")) == 2 * len(expected(name, sample(name)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_a_dataset_on_an_object_store_is_an_input(name, options, tmp_path, bucket):
    save(tmp_path, name, {"val": [sample(name)], "train": [sample(name, 100)]}, **options)
    for file, data in tree(tmp_path).items():
        (locate(bucket) / "out/versions/one" / file).write(data)
    (locate(bucket) / "out/latest").write(b'{"version": "one"}')

    assert records_in(input_tables(f"{bucket}/out", split="val")) == expected(name, sample(name))
    if FORMATS.get(name).layout != "flat":
        assert records_in(input_tables(f"{bucket}/out/latest/train")) == expected(name, sample(name, 100))
    assert find_dataset(locate(bucket) / "absent") is None


@dataclass(frozen=True)
class Failing(Location):
    """A store that gives a file's first bytes and then fails."""

    def stat(self):
        return LocalPath(self.url).stat()

    def open(self):
        data = Path(self.url).read_bytes()

        class Stream(io.BytesIO):
            def read(self, size=-1):
                if not 0 <= size < 16 - self.tell():
                    raise StorageError("the store is down")
                return super().read(size)

            def readinto(self, buffer):
                return io.BytesIO(self.read(len(buffer))).readinto(buffer)

        return Stream(data)

    def read(self, start=0, stop=None):
        raise StorageError("the store is down")

    children = walk = write = scratch = put = copy_from = update = remove = None


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_a_failing_store_is_not_taken_for_a_damaged_shard(name, options, tmp_path):
    dataset = save(tmp_path, name, [sample(name)], **options)
    (shard,) = dataset.shards("train")
    with pytest.raises(StorageError, match="the store is down"):
        list(dataset.format.read(replace(shard, location=Failing(shard.location.url))))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("option", ["compression", "dtype"])
def test_an_unknown_setting_is_refused_before_any_work(name, option):
    with pytest.raises(RecipeError, match=f"output.{option}"):
        writer(name, **{option: "nonesuch"})


def tensors():
    import torch

    return [torch.arange(6.0).reshape(2, 3), torch.ones(4, 1)]


def bfloat16_tensors():
    return [tensor.bfloat16() for tensor in tensors()]


def grid(dtype, *shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


BERLIN_WINTER = datetime.timezone(datetime.timedelta(hours=1))
VALUES = {
    "text": ["", 'naïve \U0001f600 \x00\u2028\n"\\', "2024-01-01"],
    "text with nulls": ["a", None, ""],
    "booleans": [True, False],
    "booleans with nulls": [True, None, False],
    "large integers": [-(2**63), 2**63 - 1, 2**53 + 1],
    "unsigned integers": [2**64 - 1, 0],
    "integers with nulls": [1, None, 2**53 + 1],
    "floats": [0.1, -0.0, 1.0, 5e-324, 1.7976931348623157e308],
    "floats that are not finite": [float("nan"), float("inf"), -float("inf")],
    "float32": [np.float32(0.1), np.float32(3)],
    "float16": [np.float16(0.1), np.float16(3)],
    "int8": [np.int8(-128), np.int8(127)],
    "only nulls": [None, None],
    "bytes": [b"", b"\x00\xff\n", b"\x80pickle?"],
    "bytes with nulls": [b"a", None, b""],
    "lists": [[1, 2, 2**53 + 1], [], [3]],
    "lists with nulls": [[1, None], None, []],
    "empty lists": [[], []],
    "nested lists": [[["a"], []], [], [["b", "c"]]],
    "lists of floats": [[0.1, 2.0], []],
    "lists of bytes": [[b"a", b""], []],
    "mappings": [{"a": 1, "b": {"c": "x"}}, {"a": None, "b": None}, None],
    "empty mappings": [{}, {}],
    "mappings with odd keys": [{"_type": "x", "a.b": 1, "": 2}],
    "lists of mappings": [[{"role": "user", "n": 1}], []],
    "tuples": [(1, "a"), (2, "b")],
    "timestamps": [datetime.datetime(2024, 2, 29, 1, 2, 3, 456789), None],
    "timestamps with a zone": [datetime.datetime(2024, 1, 1, tzinfo=BERLIN_WINTER)],
    "dates": [datetime.date(1, 1, 1), datetime.date(2024, 2, 29)],
    "times": [datetime.time(1, 2, 3, 4)],
    "durations": [datetime.timedelta(days=-1, microseconds=1)],
    "decimals": [decimal.Decimal("1.10"), decimal.Decimal("-12345678901234567890.25")],
    "arrays of one shape": [grid("float32", 2, 3), grid("float32", 2, 3) + 1],
    "arrays of many shapes": [grid("uint8", 2, 3, 1), grid("uint8", 1, 1, 4)],
    "arrays of many ranks": [grid("int64", 2), grid("int64", 2, 2), grid("int64")],
    "arrays of rank 0": [grid("float64"), None, np.array(1.5)],
    "arrays of rank 1": [grid("uint16", 3), grid("uint16", 0)],
    "arrays of rank 6": [grid("int8", 1, 2, 1, 2, 1, 2)],
    "empty arrays": [grid("float32", 0, 4), grid("float32", 2, 4), grid("float32", 3, 0)],
    "arrays with nulls": [None, grid("float16", 2, 2), None],
    "boolean arrays": [grid("bool", 3, 3), grid("bool", 1, 2)],
    "complex arrays": [grid("complex64", 2, 2) * 1j],
    "arrays with NaN": [np.array([np.nan, np.inf], np.float32)],
    "arrays in mappings": [{"mel": grid("float32", 2, 2), "n": 1}, {"mel": grid("float32", 1, 2), "n": 2}],
    "arrays in lists": [[grid("int32", 2, 1), grid("int32", 1, 3)], []],
    "arrays in tuples": [(grid("float32", 2), 1), (grid("float32", 3), 0)],
    "tensors": tensors,
    "bfloat16 tensors": bfloat16_tensors,
    "timestamps in seconds": pa.array([0, 86_399], pa.timestamp("s")),
    "timestamps in nanoseconds": pa.array([1, 10**18 + 1], pa.timestamp("ns", "UTC")),
    "lists of fixed size": pa.array([[1.5, 2.5], None, [3.5, None]], pa.list_(pa.float32(), 2)),
    "large text": pa.array(["a", ""], pa.large_string()),
    "large lists": pa.array([[1], []], pa.large_list(pa.int32())),
    "bytes of fixed size": pa.array([b"ab", b"cd"], pa.binary(2)),
    "maps": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
}
# Refusing is allowed, but a format that refused everything would be of no use.
NEVER_REFUSED = {"text", "booleans", "large integers", "floats", "lists", "nested lists", "lists of mappings"}
ONLY_REFUSED = {"parquet": {"empty mappings"}, "hf": {"maps", "arrays of many ranks"}}


@pytest.mark.parametrize("name", FOR_RECORDS)
@pytest.mark.parametrize("case", VALUES)
def test_a_value_comes_back_with_its_type_or_is_refused_by_field_name(name, case, tmp_path):
    column = VALUES[case]() if callable(VALUES[case]) else VALUES[case]
    column = column if isinstance(column, pa.Array) else values.to_array(column, "payload")
    table = pa.table({"payload": column, "row": range(len(column))})
    try:
        dataset = save(tmp_path, name, [table])
    except DataError as refusal:
        assert "payload" in str(refusal)
        assert case not in NEVER_REFUSED
        assert case in ONLY_REFUSED.get(name, VALUES)
        return
    (shard,) = dataset.shards("train")
    assert shard.schema.field("payload").type == column.type
    assert all(each.schema == shard.schema for each in dataset.format.read(shard))
    assert exactly(read_back(dataset)) == exactly(values.to_records(table))


@pytest.mark.parametrize("name", FOR_RECORDS)
@pytest.mark.parametrize("case", ["text", "lists", "tuples", "arrays of many shapes", "tensors"])
def test_a_bare_value_comes_back_bare_or_is_refused(name, case, tmp_path):
    records = VALUES[case]() if callable(VALUES[case]) else VALUES[case]
    try:
        dataset = save(tmp_path, name, [values.to_table(records)])
    except DataError as refusal:
        assert arrays.BARE in str(refusal)
        assert name not in ONLY_REFUSED
        return
    assert exactly(read_back(dataset)) == exactly(records)
