"""A field's values as each record had them, before a table gave all records one type."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardwright.core.records import arrays, json_text
from shardwright.core.records.batch import INFERRED, Batch, known_schema, lifted


class WholeFloat(float):
    """A number such as 2.0 in a struct. It may have been 2, beside another record's 0.5."""


def own_values(batch: Batch, name: str) -> list[Any]:
    """`Batch.column` without the nulls that stand for other records' keys, and with datasets' `Json` decoded."""
    batch = lifted(batch, [name])
    column = batch.column(name)
    # Records that a function has passed on are Python values, with the table's nulls still in them.
    schema = known_schema(batch)
    if schema is None or schema.metadata == INFERRED or name not in schema.names:
        return column
    field = schema.field(name)
    shape = _shape(field.type, json.loads((field.metadata or {}).get(arrays.FEATURE, b"{}")))
    return [_restored(value, shape) for value in column] if shape else column


def _shape(arrow_type: pa.DataType, feature: dict[str, Any]) -> Any:
    """The type as dicts and lists, which are quicker to walk. A leaf is the function that restores it, or None."""
    if json_text.is_json_text(arrow_type):
        return None
    if feature.get("_type") == "Json":
        return _decoded
    if pa.types.is_struct(arrow_type):
        return {child.name: _shape(child.type, feature.get(child.name, {})) for child in arrow_type}
    if arrays.is_list(arrow_type):
        return [_shape(arrow_type.value_type, feature.get("feature", {}))]
    return _marked if pa.types.is_floating(arrow_type) else None


def _restored(value: Any, shape: Any) -> Any:
    if isinstance(value, dict) and isinstance(shape, dict):
        return {key: _restored(each, shape.get(key)) for key, each in value.items() if each is not None}
    if isinstance(value, list) and isinstance(shape, list):
        return [_restored(each, shape[0]) for each in value]
    return shape(value) if callable(shape) else value


def _decoded(value: Any) -> Any:
    with suppress(TypeError, ValueError):  # an earlier step has decoded it
        return json.loads(value)
    return value


def _marked(value: Any) -> Any:
    return WholeFloat(value) if isinstance(value, float) and value.is_integer() else value
