"""LitData's `json` leaf: a tag byte, then a scalar, a flat list or a mapping in binary, or else JSON text.

Of the leaves that need no pickle it alone has a null, so it holds all our plain values.
"""

import json
import struct
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, json_text, values, varying
from shardwright.core.records.offsets import offsets_of
from shardwright.formats.shared import cells, plain
from shardwright.formats.shared.cells import Cells, Mask, Spans

TEXT, STRINGS, INTEGERS, FLOATS, BOOLEANS, MAPPING, RECORDS, STRING, INTEGER, FLOAT, BOOLEAN, NULL = range(12)
_LIST_TAGS = {STRING: STRINGS, INTEGER: INTEGERS, FLOAT: FLOATS, BOOLEAN: BOOLEANS}
_ITEM_TAGS = {many: one for one, many in _LIST_TAGS.items()}
_RECORD_TAGS = {0x10: NULL, 0x11: STRING, 0x12: INTEGER, 0x13: FLOAT, 0x14: BOOLEAN}
_NUMBERS = {INTEGER: "q", FLOAT: "d", BOOLEAN: "?"}  # as both struct and numpy spell them
_LEGACY = 0x21  # older releases wrote bare JSON text, which starts with a printable character


def encode(column: pa.Array, field: str) -> Cells:
    """Which form a value takes depends on that value alone, never on its neighbours."""
    rows, present = len(column), ~arrays.nulls_of(column)
    if tag := _scalar_tag(column.type):
        parts = [cells.repeated(bytes([tag]), rows), *_scalars(column, tag)]
    elif plain.is_record(column.type):
        parts = [cells.repeated(struct.pack("<BI", MAPPING, column.type.num_fields), rows)]
        for name, child in zip(column.type.names, column.flatten(), strict=True):
            parts += [cells.repeated(_sized(name.encode()), rows), encode(child, f"{field}.{name}")]
    elif arrays.is_list(column.type) and (tag := _scalar_tag(column.type.value_type)):
        parts = _flat_lists(column, tag, field)
    else:
        parts = [_texts(column, present, field)]
    return cells.choose(present, cells.join(parts), cells.repeated(bytes([NULL]), rows))


def _scalar_tag(arrow_type: pa.DataType) -> int | None:
    if pa.types.is_integer(arrow_type):
        return None if arrow_type == pa.uint64() else INTEGER
    kinds = {STRING: plain.is_text, FLOAT: pa.types.is_floating, BOOLEAN: pa.types.is_boolean}
    return next((tag for tag, is_kind in kinds.items() if is_kind(arrow_type)), None)


def _scalars(column: pa.Array, tag: int) -> list[Cells]:
    if tag == STRING:
        text = cells.of_column(column)
        return [cells.of_numbers(cells.sizes(text), "<u4"), text]
    with np.errstate(invalid="ignore"):  # what lies under a null may be any bits
        return [cells.of_numbers(arrays.to_numpy(column), _NUMBERS[tag])]


def _flat_lists(column: pa.Array, tag: int, field: str) -> list[Cells]:
    items, lengths = arrays.list_parts(column)
    parts = [cells.repeated(bytes([_LIST_TAGS[tag]]), len(column)), cells.of_numbers(lengths, "<u4")]
    parts.append(cells.merge(cells.join(_scalars(items, tag)), lengths))
    if not items.null_count:
        return parts
    holes = np.diff(offsets_of(arrays.nulls_of(items))[offsets_of(lengths)]) > 0
    return [cells.choose(holes, _texts(column, holes, field), cells.join(parts))]


def _texts(column: pa.Array, wanted: Mask, field: str) -> Cells:
    if not _finite(column.filter(arrays.from_numpy(wanted))):
        raise DataError(
            f"field {field!r} holds NaN or infinity in a nested list or beside a null, where litdata "
            "cannot store it: make the field a numpy array, or drop such records with `drop_nonfinite`"
        )
    dump: Any = json_text.dump if json_text.is_within(column.type) else orjson.dumps
    return cells.of_values([bytes([TEXT]) + _sized(dump(value)) for value in values.to_values(column)])


def _finite(column: pa.Array) -> bool:
    if arrays.is_list(column.type):
        return _finite(column.flatten())
    if pa.types.is_struct(column.type):
        return all(map(_finite, column.flatten()))
    return not pa.types.is_floating(column.type) or np.isfinite(arrays.to_numpy(column.drop_null())).all()


def _sized(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def decode(leaves: Spans, field: str, target: pa.DataType | None) -> pa.Array:
    """`target` is the field's type in our manifest, if there is one."""
    rest = Spans(leaves.data, leaves.starts, leaves.stops)
    tags = rest.take_numbers(np.uint8)
    tag = int(tags[0]) if (tags == tags[0]).all() else None
    if tag in _NUMBERS:
        return rest.numbers(_NUMBERS[tag])
    if tag in (STRING, INTEGERS, FLOATS):
        counts = rest.take_sizes()
        if (counts * (1 if tag == STRING else 8) != rest.sizes).any():
            raise ValueError(f"a value of field {field!r} has the wrong size")
        if tag == STRING:
            return rest.text()
        return arrays.list_array(arrays.from_numpy(rest.runs(_NUMBERS[_ITEM_TAGS[tag]])[0]), counts)
    parsed = [_Parser(blob).whole() for blob in leaves.values()]
    return varying.to_array(parsed, field) if target is None else values.to_array(parsed, field, target)


class _Parser:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def whole(self) -> Any:
        if self.data[0] >= _LEGACY:
            return json.loads(self.data)
        value = self.value(self.number("B"))
        if self.position != len(self.data):
            raise ValueError("a value is followed by stray bytes")
        return value

    def value(self, tag: int) -> Any:
        if tag == NULL:
            return None
        if tag in _NUMBERS:
            return self.number(_NUMBERS[tag])
        count = self.number("I")
        if tag in (STRING, TEXT):
            self.position += count
            text = self.data[self.position - count : self.position].decode()
            return text if tag == STRING else json.loads(text)
        if tag in _ITEM_TAGS:
            return [self.value(_ITEM_TAGS[tag]) for _ in range(count)]
        if tag == MAPPING:
            return {self.value(STRING): self.value(self.number("B")) for _ in range(count)}
        if tag == RECORDS and (names := self.value(STRINGS)):
            return [{name: self.value(_RECORD_TAGS[self.number("B")]) for name in names} for _ in range(count)]
        raise ValueError(f"a value has the unknown tag {tag}")

    def number(self, code: str) -> Any:
        (number,) = struct.unpack_from(f"<{code}", self.data, self.position)
        self.position += struct.calcsize(code)
        return number
