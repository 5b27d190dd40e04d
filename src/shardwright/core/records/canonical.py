"""Tables whose memory depends on their values alone.

Arrow and Parquet writers let batch boundaries, the values under nulls and metadata reach the file.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, leaves, measures, schemas
from shardwright.core.records.offsets import Numbers, offsets_of

_ROW_OVERHEAD = 8


def plain(table: pa.Table) -> pa.Table:
    """The table under `schemas.plain`."""
    schema = schemas.plain(table.schema)
    return table if table.schema.equals(schema, check_metadata=True) else arrays.cast_table(table, schema)


class Batching:
    """Divides a stream of rows into batches, each of which ends with the row that fills `batch_bytes`."""

    def __init__(self, batch_bytes: int) -> None:
        self._room = self._batch_bytes = batch_bytes

    def ends(self, sizes: Numbers) -> list[int]:
        """Where batches end among the next rows, which have these sizes. Each row must be given once, in order."""
        offsets, ends, used = offsets_of(sizes + _ROW_OVERHEAD), [], 0
        while (end := int(np.searchsorted(offsets, used + self._room))) < len(offsets):
            ends.append(end)
            self._room, used = self._batch_bytes, int(offsets[end])
        self._room -= int(offsets[-1]) - used
        return ends


def batches(tables: Iterable[pa.Table], batch_bytes: int) -> Iterator[pa.Table]:
    """The same rows, in the batches of `Batching`. The values of a batch that lies within one table are not copied."""
    batching = Batching(batch_bytes)
    waiting: list[pa.Table] = []
    for table in tables:
        start = 0
        for end in batching.ends(measures.row_sizes(table)):
            yield _canonical([*waiting, table[start:end]])
            waiting, start = [], end
        if start < len(table):
            waiting.append(table[start:])
    if waiting:
        yield _canonical(waiting)


def _canonical(tables: list[pa.Table]) -> pa.Table:
    joined = pa.concat_tables(tables)
    columns = [_scrubbed(leaves.trimmed_column(column)) for column in joined.columns]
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
