"""Remembering which fields changed when Python records became a table between two steps.

A table gives a record null for a field that it lacks, and a float for an integer, but only if a neighbour in its
batch has that field or a float there. A later function would take that for the record's own value.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import repeat
from operator import contains, methodcaller
from typing import Any

import pyarrow as pa

_KEY = b"shardwright.widened"
_LACKING, _INTEGERS = b"lacking", b"integers"
_WARNINGS = {
    _LACKING: "some records lack the field {name!r}, and after an input's `schema` or a step such as `tokenize` the "
    "function gets None there for some of those: run the function first, or list the field in the input's `fields`",
    _INTEGERS: "field {name!r} holds integers and floats, and after an input's `schema` or a step such as `tokenize` "
    "the function gets floats for some of the integers: run the function first, or give the field a type in `schema`",
}


def marked(table: pa.Table, records: pa.Table | Sequence[Any], declared: Collection[str] = ()) -> pa.Table:
    """The table that was made of `records`, with a note on each field that changed. Staging drops the notes.

    The `declared` fields have the type that the user asked for.
    """
    if isinstance(records, pa.Table) or not all(issubclass(cls, Mapping) for cls in set(map(type, records))):
        return table

    def noted(field: pa.Field, column: pa.ChunkedArray) -> pa.Field:
        if column.null_count and not all(map(contains, records, repeat(field.name))):
            return field.with_metadata((field.metadata or {}) | {_KEY: _LACKING})
        is_inferred_float = pa.types.is_floating(field.type) and field.name not in declared
        if is_inferred_float and int in map(type, map(methodcaller("get", field.name), records)):
            return field.with_metadata((field.metadata or {}) | {_KEY: _INTEGERS})
        return field

    schema = pa.schema(map(noted, table.schema, table.columns))
    return pa.Table.from_arrays(table.columns, schema=schema) if table.num_columns else table


def warnings(data: pa.Table | Sequence[Any]) -> dict[str, str]:
    """For each field that `marked` has noted, what to tell a user whose function reads it."""
    notes = ((field.name, (field.metadata or {}).get(_KEY)) for field in getattr(data, "schema", ()))
    return {name: _WARNINGS[note].format(name=name) for name, note in notes if note}
