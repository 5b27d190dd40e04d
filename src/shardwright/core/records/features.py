"""Hugging Face features, without importing datasets.

A feature that says more than its Arrow type, such as class names or that bytes are an image,
travels through a build as JSON in its field's metadata.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, json_text, schemas

Data = TypeVar("Data", pa.Table, pa.Schema)

_KEY = b"huggingface"
_LISTS = ("List", "LargeList")
_ARRAY_RANKS = {f"Array{rank}D": rank for rank in range(2, 6)}
_VALUE_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_VALUE_NAMES |= {"date32[day]": "date32", "date64[ms]": "date64"}


def with_features(data: Data, features: Mapping[str, Any] | None = None) -> Data:
    """A table or schema in plain types, with each feature on its field.

    `features` overrides those in the schema's metadata, as `dataset_info.json` does.
    """
    schema = data if isinstance(data, pa.Schema) else data.schema
    declared = {**_declared(schema), **(features or {})}
    fields = []
    for field in schemas.plain(schema):
        feature = _modern(declared.get(field.name))
        if _is_special(feature) and _is_special(feature := _fitted(feature, field.type)):
            field = field.with_metadata({arrays.FEATURE: json.dumps(feature, separators=(",", ":"))})
        fields.append(field)
    plain = pa.schema(fields)
    return plain if isinstance(data, pa.Schema) else recast(data, plain)


def recast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table under exactly this schema, metadata included. Only columns of another type are touched."""
    if table.schema.equals(schema, check_metadata=True) or not schema.names:
        return table
    columns = [
        _from_json_type(column, field).cast(field.type) for column, field in zip(table.columns, schema, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def with_json_type(table: pa.Table, annotated: pa.Schema) -> pa.Table:
    """The table with Arrow's JSON type in place of `any`, as `annotated` has it. `recast` is the reverse."""
    if not any(json_text.is_within(field.type) for field in table.schema):
        return table

    def convert(column: pa.Array, *_: Any) -> pa.Array:
        return pa.ExtensionArray.from_storage(pa.json_(), json_text.texts_of(column))

    columns = [
        arrays.rebuilt(arrays.single(column), column.type, "", json_text.is_json_text, convert)
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=annotated)


def _from_json_type(column: pa.ChunkedArray, field: pa.Field) -> pa.Array | pa.ChunkedArray:
    if column.type == field.type or not json_text.is_within(field.type):
        return column
    return arrays.rebuilt(
        arrays.single(column), field.type, "", json_text.is_json_text, lambda texts, *_: json_text.of_texts(texts)
    )


def to_huggingface(schema: pa.Schema) -> pa.Schema:
    """The reverse: `datasets.Dataset(table.cast(to_huggingface(table.schema)))` has the features back.

    Import datasets first, so that Arrow knows its array types.
    """
    return pa.ipc.read_schema(annotated(schema).serialize())


def annotated(schema: pa.Schema) -> pa.Schema:
    """The schema for a file that datasets will open. Its types are Arrow's own, whatever is imported."""
    features = describe(schema)
    fields = [_tagged(field.remove_metadata(), features[field.name]) for field in schema]
    return pa.schema(fields, {_KEY: json.dumps({"info": {"features": features}})})


def describe(schema: pa.Schema) -> dict[str, Any]:
    """Every field's feature as datasets stores it. Raises `DataError` for a type that it has none for."""
    features = {}
    for field in schema:
        stored = (field.metadata or {}).get(arrays.FEATURE)
        features[field.name] = _fitted(json.loads(stored) if stored else None, field.type)
        if unknown := next((leaf for leaf in _leaves(features[field.name]) if leaf["_type"] is None), None):
            raise DataError(
                f"field {field.name!r} holds {unknown['dtype']} values, for which datasets has no type: "
                "change it in a step, or leave it out with `select`"
            )
    return features


def _declared(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(json.loads((schema.metadata or {})[_KEY])["info"]["features"])
    except (KeyError, TypeError, ValueError):  # none that datasets could read either
        return {}


def _kind(feature: Any) -> str | None:
    """None for a struct, whose keys are field names: one of them may be `_type`."""
    kind = feature.get("_type") if isinstance(feature, dict) else None
    return kind if isinstance(kind, str) else None


def _modern(feature: Any) -> Any:
    """One spelling for what releases of datasets have spelt in several ways."""
    if isinstance(feature, list) and feature:
        return {"feature": _modern(feature[0]), "_type": "List"}
    if not isinstance(feature, dict):
        return None
    kind = _kind(feature)
    if kind is None:
        return {name: _modern(child) for name, child in feature.items()}
    if kind not in (*_LISTS, "Sequence"):
        return {key: feature[key] for key in sorted(feature) if feature[key] is not None and key != "id"}
    inner = _modern(feature.get("feature"))
    if kind == "Sequence" and inner and _kind(inner) is None:  # stored as a struct of lists
        return {name: {"feature": child, "_type": "List"} for name, child in inner.items()}
    return {"feature": inner, "_type": "List"}


def _leaves(feature: Any) -> list[dict[str, Any]]:
    if not feature:
        return []
    if _kind(feature) in _LISTS:
        return _leaves(feature["feature"])
    if _kind(feature) or feature.get("_type", "") is None:
        return [feature]
    return [leaf for child in feature.values() for leaf in _leaves(child)]


def _is_special(feature: Any) -> bool:
    return any(leaf["_type"] not in ("Value", None) for leaf in _leaves(feature))


def _fitted(feature: Any, arrow_type: pa.DataType) -> Any:
    """The type's feature, with whatever of `feature` still describes it after the steps."""
    kind = _kind(feature)
    if json_text.is_json_text(arrow_type):
        return {"_type": "Json"}
    if kind not in (None, "Value", *_LISTS) and _fits(feature, arrow_type):
        return feature
    if pa.types.is_struct(arrow_type):
        children = feature if feature and kind is None else {}
        return {child.name: _fitted(children.get(child.name), child.type) for child in arrow_type}
    if arrays.is_list(arrow_type):
        inner = _fitted(feature["feature"] if kind in _LISTS else None, arrow_type.value_type)
        length = {"length": arrow_type.list_size} if pa.types.is_fixed_size_list(arrow_type) else {}
        return {"feature": inner, **length, "_type": _LISTS[pa.types.is_large_list(arrow_type)]}
    unknown = pa.types.is_nested(arrow_type) or str(arrow_type).startswith(
        ("decimal32", "decimal64", "month", "day_time", "run_end")
    )
    return {"dtype": _value_name(arrow_type), "_type": None if unknown else "Value"}


def _value_name(arrow_type: pa.DataType) -> str:
    return _VALUE_NAMES.get(str(arrow_type), str(arrow_type))


def _fits(feature: dict[str, Any], arrow_type: pa.DataType) -> bool:
    kind = feature["_type"]
    if kind in _ARRAY_RANKS:
        for _ in range(_ARRAY_RANKS[kind]):
            if not pa.types.is_list(arrow_type):
                return False
            arrow_type = arrow_type.value_type
        return _value_name(arrow_type) == _VALUE_NAMES.get(feature["dtype"], feature["dtype"])
    texts = pa.list_(pa.string())
    known = {
        "ClassLabel": pa.int64(),
        "Json": pa.string(),
        "Translation": pa.struct([(name, pa.string()) for name in sorted(feature.get("languages", ()))]),
        "TranslationVariableLanguages": pa.struct([("language", texts), ("translation", texts)]),
    }
    # Every other feature is some kind of file: an image, a sound, a video, a PDF.
    return arrow_type == known.get(kind, pa.struct([("bytes", pa.binary()), ("path", pa.string())]))


def _tagged(field: pa.Field, feature: Any) -> pa.Field:
    """The field with the marks from which an Arrow reader makes the extension types that datasets expects."""
    kind = _kind(feature)
    if kind in _ARRAY_RANKS:
        name = f"datasets.features.features.{kind}ExtensionType"
        settings = json.dumps([feature["shape"], feature["dtype"]])
        return field.with_metadata({"ARROW:extension:name": name, "ARROW:extension:metadata": settings})
    if kind == "Json":
        if json_text.is_json_text(field.type):
            return field.with_type(pa.json_())
        return field.with_metadata({"ARROW:extension:name": "arrow.json", "ARROW:extension:metadata": ""})
    if kind is None:
        return field.with_type(pa.struct([_tagged(child, feature[child.name]) for child in field.type]))
    if kind in _LISTS:
        values = _tagged(pa.field("item", field.type.value_type), feature["feature"])
        large = kind == "LargeList"
        return field.with_type(pa.large_list(values) if large else pa.list_(values, feature.get("length", -1)))
    return field
