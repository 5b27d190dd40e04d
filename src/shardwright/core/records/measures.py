"""What the plan knows of a record: its size, its tokens, and hashes of its key fields."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from shardwright.core.records import arrays, json_text, media, pictures, signatures
from shardwright.core.records.offsets import offsets_of
from shardwright.core.records.tensors import pack_arrays

Counts = npt.NDArray[np.int64]

_KEY_KINDS = {"s": "text", "b": "bytes", "v": "a number or a date", "l": "a list", "a": "an array", "m": "an object"}
"""By the letter that `_key_bytes` starts with. A list's may be a capital."""


def row_sizes(table: pa.Table) -> Counts:
    """The bytes that each record's values take: text as UTF-8, numbers at their width, nulls nothing."""
    sizes = np.zeros(table.num_rows, np.int64)
    for column in table.columns:
        sizes += value_sizes(arrays.single(column))
    return sizes


def token_type(arrow_type: pa.DataType) -> pa.DataType | None:
    """The type as a list, if it is one or an array: a user's function may return either."""
    if arrays.array_kind(arrow_type):
        return arrow_type[0].type
    return arrow_type if arrays.is_list(arrow_type) else None


def token_lists(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    values = arrays.single(column)
    return values.flatten()[0] if arrays.array_kind(values.type) else values


def lengths(table: pa.Table, field: str) -> Counts:
    """How many values each record has in a list or array field; -1 if it has no such thing."""
    if table.schema.get_field_index(field) < 0 or token_type(table[field].type) is None:
        return np.full(table.num_rows, -1)
    return _unless_null(lists := token_lists(table[field]), _list_lengths(lists), -1)


def token_counts(table: pa.Table) -> Counts:
    """The length of each record's `input_ids`; -1 unless that is one flat list, as a question's choices are not."""
    lists = token_type(table[arrays.TOKENS].type) if arrays.TOKENS in table.column_names else None
    flat = lists is not None and not pa.types.is_nested(lists.value_type)
    return lengths(table, arrays.TOKENS) if flat else np.full(table.num_rows, -1)


def total_tokens(data: pa.Table | list[Any]) -> int:
    """Of some records together. Python records are looked through only if the first has `input_ids`."""
    if not isinstance(data, list):
        return int(token_counts(data).clip(0).sum())
    if not (data and isinstance(data[0], Mapping) and arrays.TOKENS in data[0]):
        return 0
    return sum(_flat_length(each.get(arrays.TOKENS)) for each in data if isinstance(each, Mapping))


def _flat_length(value: Any) -> int:
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], int | np.integer) else 0
    return math.prod(value.shape) if arrays.kind_of_value(value) else 0


def key_hashes(values: Sequence[Any]) -> npt.NDArray[np.uint64]:
    """128 bits for each value, zeros for None. Splits and appends rely on these: they never change."""
    digest = xxhash.xxh3_128_digest
    hashes = [bytes(16) if value is None else digest(_key_bytes(value)) for value in values]
    return np.frombuffer(b"".join(hashes), ">u8").astype(np.uint64).reshape(-1, 2)


def key_kinds(values: Sequence[Any]) -> dict[str, int]:
    """Each kind of value, with the first position that has it. Values of two kinds never have the same hash."""
    types: list[Any] = list(map(type, values))
    if Decimal in types:  # 1.5 and 1.50 have different hashes
        types = [each.as_tuple().exponent if type(each) is Decimal else type(each) for each in values]
    firsts = sorted(map(types.index, set(types) - {type(None)}), reverse=True)
    return {_key_kind(values[first]): first for first in firsts}


def _key_kind(value: Any) -> str:
    if isinstance(value, Decimal) and value.is_finite() and (scale := -int(value.as_tuple().exponent)):
        return f"a decimal of scale {scale}"
    return _KEY_KINDS[chr(_key_bytes(value)[0]).lower()]


def _key_bytes(value: Any) -> bytes:
    """Equal for values that are equal once their files' schemas are unified, unless `key_kinds` differ."""
    if isinstance(value, str):
        return b"s" + value.encode("utf-8", "surrogatepass")
    if isinstance(value, bytes | memoryview):
        return b"b" + bytes(value)
    if isinstance(value, np.generic):
        return _key_bytes(value.item())
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, media.Media) and value.bytes:  # whatever its name
        return _key_bytes(pictures.as_file(value.bytes))
    if isinstance(value, Mapping):
        return b"m" + _key_bytes(sorted((name, each) for name, each in value.items() if each is not None))
    if kind := arrays.kind_of_value(value):
        flat = arrays.to_numpy(pack_arrays([value], kind).field(0).values)
        return b"a" + repr((kind.dtype, tuple(value.shape))).encode() + flat.tobytes()
    if isinstance(value, list | tuple):
        if set(map(type, value)) == {int}:  # tokens: the same bytes as below, several times faster
            return b"l" + repr(list(value)).encode()
        items = [_key_bytes(each) for each in value]
        if all(item[:1] == b"v" for item in items):
            return b"l[" + b", ".join(item[1:] for item in items) + b"]"
        return b"L" + b"".join(b"%d:%b" % (len(item), item) for item in items)
    return b"v" + str(value).encode()


def _list_lengths(lists: pa.Array) -> Counts:
    if pa.types.is_fixed_size_list(lists.type):
        return np.full(len(lists), lists.type.list_size)
    return np.diff(arrays.to_numpy(lists.offsets)).astype(np.int64) if len(lists) else np.empty(0, np.int64)


def _unless_null(values: pa.Array, counts: Counts, instead: int = 0) -> Counts:
    return np.where(arrays.to_numpy(values.is_valid()), counts, instead) if values.null_count else counts


def value_sizes(values: pa.Array) -> Counts:
    """`row_sizes` for one column."""
    kind = values.type
    if len(values) == 0 or pa.types.is_null(kind) or pa.types.is_union(kind):  # the plan refuses a union
        return np.zeros(len(values), np.int64)
    if pa.types.is_map(kind):
        return value_sizes(arrays.entries(values))
    if arrays.array_kind(kind):
        return value_sizes(values.flatten()[0])
    if arrays.media_kind(kind) == media.Pixels.kind:  # which LitData stores decoded
        return np.array([signatures.decoded_size(each or b"") for each in media.contents_of(values).to_pylist()])
    if json_text.is_json_text(kind) and kind.num_fields > 1:  # `varying` has noted what a struct would take
        return _unless_null(values, arrays.to_numpy(values.field(1)))
    if pa.types.is_struct(kind):
        return sum(map(value_sizes, values.flatten()), np.zeros(len(values), np.int64))
    if arrays.is_list(kind):
        counts, children = _unless_null(values, _list_lengths(values)), values.flatten()
        if _is_fixed_width(children.type) and not children.null_count:
            return counts * _width(children.type)
        return np.diff(offsets_of(value_sizes(children))[offsets_of(counts)])
    if _is_fixed_width(kind):
        return _unless_null(values, np.full(len(values), _width(kind)))
    large = pa.types.is_large_string(kind) or pa.types.is_large_binary(kind)
    offsets = np.frombuffer(values.buffers()[1], np.int64 if large else np.int32, values.offset + len(values) + 1)
    return _unless_null(values, np.diff(offsets[values.offset :]).astype(np.int64))


def _is_fixed_width(kind: pa.DataType) -> bool:
    primitive = pa.types.is_primitive(kind) and not pa.types.is_null(kind)
    return primitive or pa.types.is_decimal(kind) or pa.types.is_fixed_size_binary(kind)


def _width(kind: pa.DataType) -> int:
    return max(kind.bit_width // 8, 1)
