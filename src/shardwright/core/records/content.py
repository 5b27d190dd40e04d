"""A digest of a table's values, whatever chunks, slices and padding hold them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.records import arrays


def measure(table: pa.Table) -> tuple[str, int]:
    """The digest, and how many bytes of values went into it."""
    hasher, size = digests.Hasher(b"%d" % table.num_rows), 0
    for field, column in zip(table.schema, table.columns, strict=True):
        hasher.update(repr((field.name, str(field.type), field.metadata)).encode())
        for piece in _pieces(arrays.single(column)):
            hasher.update(piece)
            size += piece.nbytes if isinstance(piece, np.ndarray) else len(piece)
    return hasher.hexdigest(), size


def strings(values: pa.Array) -> Iterator[pa.Array]:
    """Each column of strings within a column, without its nulls."""
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        yield values.drop_null()
    elif arrays.is_list(values.type):
        yield from strings(values.flatten())
    elif pa.types.is_struct(values.type):
        for child in values.flatten():
            yield from strings(child)


def _pieces(values: pa.Array) -> Iterator[Any]:
    arrow_type = values.type
    yield b"%d/%d" % (values.null_count, len(values))
    if values.null_count == len(values):
        return
    if values.null_count:
        yield np.packbits(arrays.to_numpy(values.is_valid()))
        values = values.drop_null()
    if pa.types.is_struct(arrow_type):
        for child in values.flatten():
            yield from _pieces(child)
    elif arrays.is_list(arrow_type):
        children, lengths = arrays.list_parts(values)
        yield lengths
        yield from _pieces(children)
    elif pa.types.is_boolean(arrow_type):
        yield arrays.to_numpy(values).view(np.uint8)
    elif arrow_type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        width = np.dtype(np.int32 if arrow_type in (pa.string(), pa.binary()) else np.int64)
        offsets = np.frombuffer(values.buffers()[1], width, len(values) + 1, values.offset * width.itemsize)
        yield np.diff(offsets)
        yield values.buffers()[2][int(offsets[0]) : int(offsets[-1])] if offsets[-1] > offsets[0] else b""
    elif pa.types.is_nested(arrow_type):  # maps and unions, which are rare enough to go through Python
        yield ascii(values.to_pylist()).encode()
    else:
        yield values.buffers()[1].slice(values.offset * arrow_type.byte_width, len(values) * arrow_type.byte_width)
