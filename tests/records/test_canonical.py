"""A writer's batches depend on the rows alone, and not on the tables that they came in."""

import datetime
import decimal
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.core.records import canonical

ROWS = 120
VALUES = {
    pa.int8(): lambda n: n - 60,
    pa.float32(): lambda n: n / 4,
    pa.bool_(): lambda n: n % 3 == 0,
    pa.string(): lambda n: "é" * (n % 7),
    pa.large_binary(): lambda n: bytes([n]) * (n % 5),
    pa.binary(3): lambda n: bytes([n]) * 3,
    pa.date32(): lambda n: datetime.date.fromordinal(700_000 + n),
    pa.decimal128(5, 1): decimal.Decimal,
    pa.null(): lambda n: None,
    pa.list_(pa.uint16()): lambda n: [n] * (n % 4),
    pa.large_list(pa.string()): lambda n: ["", None if n == 50 else str(n)][: n % 3],
    pa.list_(pa.list_(pa.int8(), 3)): lambda n: [[n, 1, 2]] * (n // 40),
    pa.map_(pa.string(), pa.int8()): lambda n: [("k", n)] * (n % 2),
    pa.struct({"a": pa.string(), "b": pa.list_(pa.bool_())}): lambda n: {"a": "x" * (n // 30), "b": [True] * (n % 3)},
}


def written(batches, schema):
    arrow, parquet = pa.BufferOutputStream(), pa.BufferOutputStream()
    with pa.ipc.new_stream(arrow, schema) as one, pq.ParquetWriter(parquet, schema) as other:
        for batch in batches:
            one.write_table(batch)
            other.write_table(batch)
    return arrow.getvalue().to_pybytes(), parquet.getvalue().to_pybytes()


@pytest.mark.parametrize("null_rows", [(), (0, 61)], ids=["full", "nulls"])
@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_slices_are_written_as_fresh_tables_of_the_same_rows_are(kind, null_rows):
    values = [None if n in null_rows else VALUES[kind](n) for n in range(ROWS)]
    table, chance = pa.table({"x": pa.array(values, kind)}), np.random.default_rng(0)
    lengths = [len(batch) for batch in canonical.batches([table], 150)]
    assert len(lengths) > 5
    fresh = [pa.table({"x": pa.array(values[a:b], kind)}) for a, b in pairwise(np.cumsum([0, *lengths]))]
    expected = written((one for each in fresh for one in canonical.batches([each], 10**6)), table.schema)
    for cuts in (0, 3, 60):
        edges = [0, *sorted(chance.integers(ROWS, size=cuts)), ROWS]
        assert written(canonical.batches((table[a:b] for a, b in pairwise(edges)), 150), table.schema) == expected


def test_a_batch_ends_with_the_row_that_fills_it():
    batching = canonical.Batching(100)
    # Each row counts 8 bytes more than its values.
    given = [[42, 42, 42, 41], [], [0, 500, 2], [81], [0]]
    assert [batching.ends(np.array(sizes, np.int64)) for sizes in given] == [[2], [], [1, 2], [], [1]]


def test_a_batch_within_one_table_shares_its_text():
    table = pa.table({"x": ["a" * 92] * 3})
    start = table["x"].chunk(0).buffers()[2].address
    assert [each["x"].chunk(0).buffers()[2].address - start for each in canonical.batches([table], 100)] == [0, 92, 184]
