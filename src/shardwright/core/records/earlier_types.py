"""Giving fields back the Arrow types that they had before their values passed through Python."""

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, schemas, values, varying


def with_earlier_types(table: pa.Table, earlier: pa.Schema) -> pa.Table:
    """Undo what passing through Python did: float32 stays float32, and a class label a class label."""
    known, fields, columns = {field.name: field for field in earlier}, list(table.schema), table.columns
    if known.keys().isdisjoint(table.column_names):
        return table
    for number, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if name in known and (restored := _restored(column, known[name])) is not None:
            fields[number], columns[number] = known[name].with_type(restored.type), restored
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _restored(column: pa.ChunkedArray, before: pa.Field) -> pa.Array | pa.ChunkedArray | None:
    now = varying.struct_type(column.type)
    if now == before.type:
        return column
    if not _same_kind(now, before.type) or set(varying.varieties(column.type)) & varying.WITHOUT_STRUCT:
        return None
    wide = pa.chunked_array([schemas.widen(chunk, now, before.name) for chunk in column.chunks], now)
    try:
        restored = arrays.cast(wide, before.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None  # the function made values that the old type does not hold
    if not _same_values(restored, wide):
        return None
    return restored if now == column.type else varying.exact(values.to_values(column), arrays.single(restored))


def _same_values(narrow: pa.ChunkedArray, wide: pa.ChunkedArray) -> bool:
    return all(map(_same_leaves, narrow.chunks, wide.chunks))


def _same_leaves(narrow: pa.Array, wide: pa.Array) -> bool:
    """Arrow's safe cast checks all but the rounding of floats."""
    if arrays.is_list(wide.type):
        return _same_leaves(narrow.flatten(), wide.flatten())
    if pa.types.is_struct(wide.type):
        return all(map(_same_leaves, narrow.flatten(), wide.flatten()))
    if pa.types.is_floating(wide.type):
        return np.array_equal(arrays.to_numpy(narrow.drop_null()), arrays.to_numpy(wide.drop_null()), equal_nan=True)
    return True


def _same_kind(now: pa.DataType, before: pa.DataType) -> bool:
    if now == before or pa.types.is_null(now):
        return True
    if arrays.is_list(now) and arrays.is_list(before):
        return _same_kind(now.value_type, before.value_type)
    if pa.types.is_struct(now) and pa.types.is_struct(before):
        return now.names == before.names and all(_same_kind(a.type, b.type) for a, b in zip(now, before, strict=True))
    if pa.types.is_timestamp(now) and pa.types.is_timestamp(before):
        return now.tz == before.tz
    # Only the types that plain Python values get: a numpy scalar's type is its author's choice.
    kinds = {
        pa.int64(): pa.types.is_integer,
        pa.float64(): pa.types.is_floating,
        pa.string(): pa.types.is_large_string,
        pa.binary(): pa.types.is_large_binary,
    }
    return now in kinds and kinds[now](before)
