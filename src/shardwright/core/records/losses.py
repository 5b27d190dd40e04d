"""What a table or a DataFrame says beside its values, which records do not carry."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardwright.core.records import schemas

_PLAIN_EXTENSIONS = ("arrow.json", "arrow.uuid", "datasets.", "pandas.interval")
"""Extension types whose stored values say all that there is to say, or whose feature is kept."""


def of(data: Any) -> Iterator[tuple[str | None, str]]:
    """A warning for each loss in a user's table or DataFrame, after the field that it is about."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        yield from ((name, f"{loss}: convert it to a plain type") for name, loss in of_schema(data.schema))
    elif isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        from shardwright.core.records import frames

        yield from frames.losses(data)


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
    return next(filter(None, (_extension(field.type.field(at)) for at in range(field.type.num_fields))), None)
