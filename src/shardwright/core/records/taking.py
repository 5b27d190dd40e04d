"""Taking some rows of a column or a table, more quickly than Arrow's own `take` does."""

from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records.arrays import from_numpy, is_number, single, to_numpy

_SLICE_BYTES = 1 << 16


def take(values: pa.Array, indices: pa.Array) -> pa.Array:
    """`values.take(indices)`, for indices without nulls."""
    kind = values.type
    if values.null_count == 0 and pa.types.is_struct(kind):
        children = [take(child, indices) for child in values.flatten()]
        return pa.Array.from_buffers(kind, len(indices), [None], children=children)
    if is_list_of_numbers(values):
        # Arrow takes lists number by number, but byte strings with one copy each: several times faster.
        return from_byte_strings(as_byte_strings(values).take(indices), kind)
    return values.take(indices)


def take_rows(table: pa.Table, positions: npt.NDArray[Any]) -> pa.Table:
    """`take` for each column."""
    indices = from_numpy(positions)
    if table.num_columns == 0:
        return table.take(indices)
    return pa.Table.from_arrays([take(single(column), indices) for column in table.columns], schema=table.schema)


def is_list_of_numbers(column: pa.Array) -> bool:
    """With some numbers, and no null in or among the lists."""
    if column.null_count or not pa.types.is_list(column.type):
        return False
    items = column.values
    return is_number(items.type) and items.null_count == 0 and len(items) > 0


def as_byte_strings(lists: pa.Array) -> pa.Array:
    """The bytes of each list of numbers, without a copy."""
    numbers = lists.values
    ends = (to_numpy(lists.offsets).astype(np.int64) + numbers.offset) * numbers.type.byte_width
    return pa.Array.from_buffers(pa.large_binary(), len(lists), [None, pa.py_buffer(ends), numbers.buffers()[1]])


def from_byte_strings(strings: pa.Array, list_type: pa.DataType) -> pa.Array:
    """The reverse of `as_byte_strings`, for a column that is no slice."""
    _, ends, data = strings.buffers()
    offsets = np.frombuffer(ends, np.int64, len(strings) + 1) // list_type.value_type.byte_width
    numbers = pa.Array.from_buffers(list_type.value_type, int(offsets[-1]), [None, data])
    buffers = [None, pa.py_buffer(offsets.astype(np.int32))]
    return pa.Array.from_buffers(list_type, len(strings), buffers, children=[numbers])


def long_runs(rows: npt.NDArray[Any], size: int) -> list[tuple[int, int]] | None:
    """The places in `rows` between which they count up by one, if slices that long are quicker than `take`.

    The rows take about `size` bytes.
    """
    edges = np.flatnonzero(np.diff(rows, prepend=-2, append=-2) != 1)
    return list(pairwise(edges.tolist())) if len(rows) and len(edges) - 2 <= size // _SLICE_BYTES else None
