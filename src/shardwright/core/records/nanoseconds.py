"""Times of day that are finer than Python's, which end at microseconds. pyarrow cuts them in silence."""

import pyarrow as pa

from shardwright.core.records import arrays

_FINE_TIME = pa.time64("ns")


def can_be_in(arrow_type: pa.DataType) -> bool:
    return arrays.has_part(arrow_type, _FINE_TIME.equals)


def rows_with(column: pa.Array | pa.ChunkedArray) -> list[int]:
    """The rows that lose something on the way to Python."""
    if not (can_be_in(column.type) and _are_in(whole := arrays.single(column))):
        return []
    return [row for row in range(len(whole)) if _are_in(whole[row : row + 1])]


def describe(field: str) -> str:
    return f"field {field!r} holds a time of day with nanoseconds, which Python's times drop"


def _are_in(column: pa.Array) -> bool:
    kind = column.type
    if kind == _FINE_TIME:
        return bool((arrays.to_numpy(column.drop_null().view(pa.int64())) % 1000).any())
    if pa.types.is_map(kind):
        return _are_in(arrays.entries(column))
    if pa.types.is_struct(kind):
        return any(map(_are_in, column.flatten()))
    return arrays.is_list(kind) and _are_in(column.flatten())
