"""Dotted field names, such as `metadata.url`. At each level, a field that has the very name wins."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from shardwright.core.records import arrays, features, json_text, values, varying

_ABSENT = object()


def roots(names: Iterable[str]) -> set[str]:
    """Every top-level field in which one of these may be."""
    return {root for name in names for root in (name, *(outer for outer, _ in _ways_in(name)))}


def lifted(data: pa.Table | list[Any], names: Collection[str]) -> pa.Table | list[Any]:
    """The records with each nested field that is named moved to the top level, under its dotted name.

    An object that this leaves empty goes. The records that were given stay as they are.
    """
    for name in (name for name in names if "." in name):
        if isinstance(data, list):
            data = [_lifted_in_record(record, name) for record in data]
        elif name not in data.column_names:
            data = _lifted_in_table(data, name)
    return data


def lifted_schema(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    empty = lifted(pa.Table.from_arrays([pa.nulls(0, each) for each in schema.types], schema=schema), names)
    assert isinstance(empty, pa.Table)
    return empty.schema


def replaced(record: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """A copy of a record that has the field, with another value there."""
    if name in record:
        return {**record, name: value}
    outer, inner = next(way for way in _ways_in(name) if _popped(record.get(way[0]), way[1])[0] is not _ABSENT)
    return {**record, outer: replaced(record[outer], inner, value)}


def _ways_in(name: str) -> Iterator[tuple[str, str]]:
    return ((name[:at], name[at + 1 :]) for at, letter in enumerate(name) if letter == ".")


def _lifted_in_record(record: Any, name: str) -> Any:
    if not isinstance(record, Mapping) or name in record:
        return record
    value, rest = _popped(record, name)
    return record if value is _ABSENT else {**rest, name: value}


def _popped(record: Any, name: str) -> tuple[Any, Any]:
    """The value, and the record without it."""
    if not isinstance(record, Mapping):
        return _ABSENT, record
    if name in record:
        return record[name], {key: value for key, value in record.items() if key != name}
    for outer, inner in _ways_in(name):
        value, rest = _popped(record.get(outer), inner)
        if value is not _ABSENT:
            return value, {key: rest if key == outer else each for key, each in record.items() if rest or key != outer}
    return _ABSENT, record


def _lifted_in_table(table: pa.Table, name: str) -> pa.Table:
    for outer, inner in _ways_in(name):
        if outer in table.column_names and (found := _split(arrays.single(table[outer]), inner)):
            place, (own, rest) = table.column_names.index(outer), found
            feature = features.of_field(table.field(place))  # a struct's is a mapping of its fields' own
            own_feature, _ = _popped(feature, inner)
            table = table.append_column(features.with_feature(pa.field(name, own.type), own_feature), own)
            if rest is None:
                return table.remove_column(place)
            return table.set_column(place, features.with_feature(pa.field(outer, rest.type), feature), rest)
    return table


def _split(column: pa.Array, name: str) -> tuple[pa.Array, pa.Array | None] | None:
    """A struct's field, and what is left of the struct, if anything."""
    if json_text.is_json_text(column.type):
        return _split_text(column, name)
    if not pa.types.is_struct(column.type) or arrays.array_kind(column.type):
        return None
    inner = pa.Table.from_arrays(column.flatten(), column.type.names)
    if name not in inner.column_names:
        inner = _lifted_in_table(inner, name)
        if name not in inner.column_names:
            return None
    rest = inner.drop_columns([name, *(column.type.names[2:] if arrays.media_kind(column.type) else ())])
    children = list(map(arrays.single, rest.columns))
    left = arrays.struct_array(children, rest.column_names, arrays.nulls_of(column)) if children else None
    return arrays.single(inner[name]), left


def _split_text(column: pa.Array, name: str) -> tuple[pa.Array, pa.Array | None] | None:
    """The same for objects that are kept as JSON text."""
    popped = [_popped(each, name) for each in json_text.decode(column)]
    if all(value is _ABSENT for value, _ in popped):
        return None
    own, rests = [None if value is _ABSENT else value for value, _ in popped], [rest for _, rest in popped]
    try:
        found = varying.to_array(own, name)
    except values.Unstorable:  # no one type holds them, so they stay JSON
        found = json_text.encode(own)
    return found, varying.to_array(rests, name, column.type) if any(each not in (None, {}) for each in rests) else None
