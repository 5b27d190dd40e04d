import numpy as np
import pyarrow as pa
import pytest

from shardwright.core.records.flat_columns import FlatColumn

# A view holds a value of up to 12 bytes itself, and points to a longer one.
SIZES = {"short": [0, 1, 3], "long": [13, 200], "both": [0, 1, 3, 6, 12, 13, 200]}
VALUES = {
    pa.string(): lambda chance, size: "".join(chance.choice(list("abcé"), size)),
    pa.large_string(): lambda chance, size: "".join(chance.choice(list("abcé"), size)),
    pa.binary(): lambda chance, size: chance.bytes(size),
    pa.large_binary(): lambda chance, size: chance.bytes(size),
    pa.list_(pa.uint16()): lambda chance, size: chance.integers(0, 50_000, size).tolist(),
    pa.list_(pa.float64()): lambda chance, size: chance.random(size).tolist(),
    pa.int32(): lambda chance, size: size,
}


@pytest.mark.parametrize("sizes", [["short"], ["long", "long"], ["short", "long", "both", "short", "long"]])
@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_rows_picked_from_many_slices_are_those_that_arrow_takes(kind, sizes):
    chance = np.random.default_rng(0)
    columns = [
        pa.array([VALUES[kind](chance, int(size)) for size in chance.choice(SIZES[each], 40)], kind)[5:35]
        for each in sizes
    ]
    rows = [np.sort(chance.choice(30, 20, replace=False)) for _ in columns]
    joined = FlatColumn.joined([FlatColumn.of(column).take(own) for column, own in zip(columns, rows, strict=True)])
    expected = pa.concat_arrays([column.take(own) for column, own in zip(columns, rows, strict=True)])
    for places in [chance.integers(0, len(expected), 50), *np.arange(len(expected))[:, None]]:
        found = joined.take(places).array()
        found.validate(full=True)
        assert found == expected.take(places)


@pytest.mark.parametrize("values", [["a", None], [[1, None]], [[1], None], [["a"]], [{"a": 1}], [True]])
def test_other_columns_are_left_to_arrow(values):
    assert FlatColumn.of(pa.array(values)) is None
