"""The flat arrays at the bottom of a column's lists and structs, and the bytes that hold their values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays

_OFFSET_TYPES = {pa.string(): np.int32, pa.binary(): np.int32, pa.large_string(): np.int64, pa.large_binary(): np.int64}


class Leaf(NamedTuple):
    """Numbers, text or bytes without nulls."""

    type: pa.DataType
    data: pa.Buffer
    """Its values, with nothing before or after them."""
    offsets: npt.NDArray[Any] | None
    """Where in `data` each value starts, and where the last one ends. None for numbers."""

    @classmethod
    def of(cls, values: pa.Array) -> "Leaf | None":
        """Without a copy. None for any other array."""
        kind = values.type
        if values.null_count or not len(values):
            return None
        if arrays.is_number(kind):
            width = kind.byte_width
            return cls(kind, values.buffers()[1].slice(values.offset * width, len(values) * width), None)
        if isinstance(kind, pa.BaseExtensionType) or kind not in _OFFSET_TYPES:
            return None
        _, stored, data = values.buffers()
        offsets = np.frombuffer(stored, _OFFSET_TYPES[kind], values.offset + len(values) + 1)[values.offset :]
        start, stop = int(offsets[0]), int(offsets[-1])
        return cls(kind, data.slice(start, stop - start), offsets - start) if stop > start else None

    def array(self) -> pa.Array:
        if self.offsets is None:
            return pa.Array.from_buffers(self.type, self.data.size // self.type.byte_width, [None, self.data])
        offsets = pa.py_buffer(np.asarray(self.offsets, _OFFSET_TYPES[self.type]))
        return pa.Array.from_buffers(self.type, len(self.offsets) - 1, [None, offsets, self.data])


def changed(table: pa.Table, change: Callable[[pa.Array], pa.Array]) -> pa.Table:
    """The table with `change` applied to each flat array in turn. A list or struct with nulls is given to it whole."""
    if not table.num_columns:
        return table
    columns = [_changed(arrays.single(column), change) for column in table.columns]
    fields = [field.with_type(column.type) for field, column in zip(table.schema, columns, strict=True)]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, table.schema.metadata))


def trimmed(table: pa.Table) -> pa.Table:
    """The same rows, in buffers that end with them. Most of their values are not copied.

    Arrow pads a slice that it stores with the bytes that follow it, and those may be of a record that is excluded.
    """
    parts = [changed(pa.Table.from_batches([batch]), _trim) for batch in table.to_batches()]
    return arrays.stacked(parts) if parts else table


def trimmed_column(column: pa.ChunkedArray) -> pa.Array:
    """`trimmed` for one column, as one array. A column in several chunks is copied."""
    return _changed(column.chunk(0), _trim) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def _trim(values: pa.Array) -> pa.Array:
    return leaf.array() if (leaf := Leaf.of(values)) else pa.concat_arrays([values])


def _changed(values: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    kind = values.type
    if values.null_count or not len(values) or not (pa.types.is_struct(kind) or arrays.is_list(kind)):
        return change(values)
    if pa.types.is_struct(kind):
        children = [_changed(child, change) for child in values.flatten()]
        kind = pa.struct([field.with_type(child.type) for field, child in zip(kind, children, strict=True)])
        return pa.Array.from_buffers(kind, len(values), [None], children=children)
    items = _changed(values.flatten(), change)
    field = kind.value_field.with_type(items.type)
    if pa.types.is_fixed_size_list(kind):
        return pa.Array.from_buffers(pa.list_(field, kind.list_size), len(values), [None], children=[items])
    offsets = arrays.to_numpy(values.offsets)
    kind = pa.large_list(field) if pa.types.is_large_list(kind) else pa.list_(field)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(offsets - offsets[0])], children=[items])
