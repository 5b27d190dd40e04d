"""Remembering which fields changed when Python records became a table between two steps.

A table gives a record null for a field that it lacks, and a float for an integer, but only if a neighbour in its
batch has that field or a float there. A later step would take that for the record's own value.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain, repeat
from operator import contains, methodcaller
from typing import Any

import pyarrow as pa

from shardwright.core.records.batch import Batch, warn_all

_KEY = b"shardwright.widened"
LACKING, INTEGERS = b"lacking", b"integers"
_WARNINGS = {
    LACKING: "some records lack the field {name!r}, and after an input's `schema` or a step such as `tokenize` "
    "this step gets a null there for some of those: run this step first, or list the field in the input's `fields`",
    INTEGERS: "field {name!r} holds integers and floats, and after an input's `schema` or a step such as `tokenize` "
    "this step gets floats for some of the integers: run this step first, or give the field a type in `schema`",
}


def marked(table: pa.Table, records: pa.Table | Sequence[Any], declared: Collection[str] = ()) -> pa.Table:
    """The table that was made of `records`, with a note on each field that changed. Staging drops the notes.

    The `declared` fields have the type that the user asked for.
    """
    if isinstance(records, pa.Table) or not all(issubclass(cls, Mapping) for cls in set(map(type, records))):
        return table

    def noted(field: pa.Field, column: pa.ChunkedArray) -> pa.Field:
        notes = []
        if column.null_count and not all(map(contains, records, repeat(field.name))):
            notes.append(LACKING)
        given = map(methodcaller("get", field.name), records)
        if field.name not in declared and _has_widened_integers(field.type, given):
            notes.append(INTEGERS)
        return field.with_metadata((field.metadata or {}) | {_KEY: b" ".join(notes)}) if notes else field

    schema = pa.schema(map(noted, table.schema, table.columns))
    return pa.Table.from_arrays(table.columns, schema=schema) if table.num_columns else table


def _has_widened_integers(arrow_type: pa.DataType, values: Iterable[Any]) -> bool:
    if pa.types.is_list(arrow_type):
        lists = (each for each in values if isinstance(each, list | tuple))
        return _has_widened_integers(arrow_type.value_type, chain.from_iterable(lists))
    return pa.types.is_floating(arrow_type) and int in map(type, values)


def warn(batch: Batch, reads: Callable[[str], bool], *kinds: bytes) -> None:
    """Of the fields that a step `reads`, and that `marked` has noted with one of these kinds of change."""
    for field in getattr(batch.data, "schema", ()):
        for note in (field.metadata or {}).get(_KEY, b"").split():
            if note in kinds and reads(field.name):
                warn_all(batch, _WARNINGS[note].format(name=field.name))
