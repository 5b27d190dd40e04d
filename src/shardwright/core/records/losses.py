"""What a table or a DataFrame says beside its values, which records do not carry."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.records import schemas

_PLAIN_EXTENSIONS = ("arrow.json", "arrow.uuid", "datasets.", "pandas.interval")
"""Extension types whose stored values say all that there is to say, or whose feature is kept."""


def of(data: Any) -> Iterator[tuple[str | None, str]]:
    """A warning for each loss in a table, a DataFrame or a dict of columns, after the field that it is about."""
    columns: list[tuple[Any, Any]] = []
    if isinstance(data, Mapping):
        columns += data.items()
    elif (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        levels = [data.index.get_level_values(number) for number in range(data.index.nlevels)]
        columns += [*data.items(), *((level.name, level) for level in levels)]
        for level in levels:
            if level.name in data.columns and not level.equals(pandas.Index(data[[level.name]].iloc[:, 0])):
                advice = "keep it with `rename_axis('another name')`, or confirm this with `reset_index(drop=True)`"
                cause = f"the DataFrame's index {level.name!r} has a column's name, so it is left out"
                yield level.name, f"{cause}: {advice}"
        # An index of integers is taken for row numbers.
        if len(data) and any(level.name is None and level.inferred_type != "integer" for level in levels):
            advice = "keep it with `rename_axis('name')`, or confirm this with `reset_index(drop=True)`"
            yield None, f"the DataFrame's index has no name, so it is left out: {advice}"
    fields = [(name, _arrow_type(column)) for name, column in columns if isinstance(name, str)]
    schema = data.schema if isinstance(data, pa.Table | pa.RecordBatch) else pa.schema(fields)
    yield from ((name, f"{loss}: convert it to a plain type") for name, loss in of_schema(schema))


def _arrow_type(column: Any) -> pa.DataType:
    """Null for a column that has no type of Arrow's or pandas' own."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column.type
    if hasattr(column, "to_frame") and not isinstance(column.dtype, np.dtype):
        with suppress(pa.ArrowException):  # storing the column will say why
            return pa.array(column.array[:0]).type
    return pa.null()


def of_schema(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Each field that has an extension type, and what becomes of it."""
    for field in schema:
        if kind := _extension(field):
            plain = schemas.describe(schemas.plain(pa.schema([field]))[0].type)
            yield (
                field.name,
                f"column {field.name!r} holds {kind} values, which are read as the {plain} that stores them",
            )


def _extension(field: pa.Field) -> str | None:
    """The first such type in a field. pyarrow leaves the name of one that it does not know in the metadata."""
    unknown = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    if name := getattr(field.type, "extension_name", unknown):
        return None if name.startswith(_PLAIN_EXTENSIONS) else name
    if pa.types.is_dictionary(field.type):
        return _extension(field.with_type(field.type.value_type))
    return next(filter(None, (_extension(field.type.field(at)) for at in range(field.type.num_fields))), None)
