"""Tables whose memory depends on their values alone.

Arrow and Parquet writers let batch boundaries, the values under nulls and metadata reach the file.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, measures, schemas

_ROW_OVERHEAD = 8


def plain(table: pa.Table) -> pa.Table:
    """The table under `schemas.plain`."""
    schema = schemas.plain(table.schema)
    return table if table.schema.equals(schema, check_metadata=True) else arrays.cast_table(table, schema)


def batches(tables: Iterable[pa.Table], batch_bytes: int) -> Iterator[pa.Table]:
    """The same rows, in fresh tables that each end with the row that fills `batch_bytes`."""
    waiting: list[pa.Table] = []
    room = batch_bytes
    for table in tables:
        ends = np.cumsum(measures.row_sizes(table) + _ROW_OVERHEAD)
        start = used = 0
        while (last := int(np.searchsorted(ends, used + room))) < len(ends):
            yield _fresh([*waiting, table.slice(start, last + 1 - start)])
            waiting, room, start, used = [], batch_bytes, last + 1, int(ends[last])
        if start < len(ends):
            waiting.append(table.slice(start))
            room -= int(ends[-1]) - used
    if waiting:
        yield _fresh(waiting)


def _fresh(tables: list[pa.Table]) -> pa.Table:
    joined = pa.concat_tables(tables)
    columns = [_scrubbed(pa.concat_arrays(column.chunks)) for column in joined.columns]
    return pa.Table.from_arrays(columns, schema=joined.schema)


def _scrubbed(values: pa.Array) -> pa.Array:
    """Zeros and empty lists under every null. `values` starts its buffers and fills them."""
    kind = values.type
    if pa.types.is_null(kind):
        return values
    if values.null_count:
        # Arrow's `take` writes nothing of its own for a null index, at any depth.
        places = arrays.from_numpy(np.arange(len(values)))
        validity = arrays.from_numpy(arrays.to_numpy(values.is_valid())).buffers()[1]
        values = values.take(pa.Array.from_buffers(pa.int64(), len(values), [validity, places.buffers()[1]]))
    if pa.types.is_struct(kind):
        children, own = [values.field(place) for place in range(kind.num_fields)], 1
    elif arrays.is_list(kind):
        children, own = [values.values], 1 if pa.types.is_fixed_size_list(kind) else 2
    else:
        return values
    return pa.Array.from_buffers(kind, len(values), values.buffers()[:own], children=list(map(_scrubbed, children)))
