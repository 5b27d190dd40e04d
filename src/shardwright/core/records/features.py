"""Hugging Face features, without importing datasets.

A feature that says more than its Arrow type, such as class names or that bytes are an image,
travels through a build as JSON in its field's metadata.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, json_text, media, schemas

Data = TypeVar("Data", pa.Table, pa.Schema)

_KEY = b"huggingface"
_MEDIA = {"Image": "image", "Audio": "audio", "Video": "video"}
_NO_FILES = ("Value", "ClassLabel", "Json", "Translation", "TranslationVariableLanguages", None)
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
    plain = pa.schema(with_feature(field, declared.get(field.name)) for field in schemas.plain(schema))
    return plain if isinstance(data, pa.Schema) else recast(data, plain)


def with_feature(field: pa.Field, feature: Any) -> pa.Field:
    """The field with whatever of this feature fits its type, if that says more than the type does."""
    if _is_special(feature := _modern(feature)) and _is_special(feature := _fitted(feature, field.type)):
        return field.with_metadata({arrays.FEATURE: json.dumps(feature, separators=(",", ":"))})
    return field


def of_field(field: pa.Field) -> Any:
    """The feature that travels with the field, if any."""
    return json.loads((field.metadata or {}).get(arrays.FEATURE, b"null"))


def file_kinds(field: pa.Field) -> set[str]:
    """The features of the files in a field, such as `Image` and `Pdf`."""
    if not arrays.holds(field.type, media.is_file):
        return set()
    return {leaf["_type"] for leaf in _leaves(_fitted(of_field(field), field.type))} - {*_NO_FILES, *_ARRAY_RANKS}


def media_typed(field: pa.Field) -> pa.Field:
    """The field with a media type wherever its feature says that a file is an image, a sound or a video."""

    def retyped(arrow_type: pa.DataType, feature: Any) -> pa.DataType:
        if _kind(feature) in _MEDIA and not media.is_media(arrow_type):
            return media.type_of(_MEDIA[feature["_type"]])
        if media.is_file(arrow_type) or not arrays.holds(arrow_type, media.is_file):
            return arrow_type
        if arrays.is_list(arrow_type):
            return pa.list_(retyped(arrow_type.value_type, feature["feature"]))
        return pa.struct([(child.name, retyped(child.type, feature[child.name])) for child in arrow_type])

    return field.with_type(retyped(field.type, _fitted(of_field(field), field.type)))


def with_file_kind(field: pa.Field, kinds: Collection[str]) -> pa.Field:
    """A field of files that has lost its feature gets it back, if only one of `kinds` can be it."""
    if len(kinds) > 1 or file_kinds(field) or not media.is_file(field.type):
        return field
    return with_feature(field.with_type(media.FILE), {"_type": min(kinds)})


def recast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table under exactly this schema, metadata included. Only columns of another type are touched."""
    if table.schema.equals(schema, check_metadata=True) or not schema.names:
        return table
    columns = [
        arrays.cast(_in_own_types(column, field), field.type)
        for column, field in zip(table.columns, schema, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def has_own_type(field: pa.Field) -> bool:
    """Whether it holds `any` or media, which datasets stores in other types than we do."""
    return arrays.holds(field.type, _is_own_type)


def _is_own_type(arrow_type: pa.DataType) -> bool:
    return json_text.is_json_text(arrow_type) or media.is_media(arrow_type)


def in_types_of(annotated: pa.Schema, table: pa.Table) -> pa.Table:
    """The table with `any` and media as `annotated` has them. `recast` is the reverse."""
    if not any(map(has_own_type, table.schema)):
        return table

    def convert(column: pa.Array, *_: Any) -> pa.Array:
        if media.is_media(column.type):
            return arrays.struct_array([column.field(0), column.field(1)], media.FILE.names, arrays.nulls_of(column))
        return pa.ExtensionArray.from_storage(pa.json_(), json_text.texts_of(column))

    columns = [
        arrays.rebuilt(arrays.single(column), column.type, "", _is_own_type, convert) for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=annotated)


def _in_own_types(column: pa.ChunkedArray, field: pa.Field) -> pa.Array | pa.ChunkedArray:
    def convert(stored: pa.Array, target: pa.DataType, path: str) -> pa.Array:
        return schemas.widen(stored, target, path) if media.is_media(target) else json_text.of_texts(stored)

    if column.type == field.type or not has_own_type(field):
        return column
    return arrays.rebuilt(arrays.single(column), field.type, field.name, _is_own_type, convert)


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
        features[field.name] = _fitted(of_field(field), field.type)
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
    if family := media.family_of(arrow_type):
        return feature if _MEDIA.get(kind or "") == family else {"_type": family.title()}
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
    return arrow_type == known.get(kind, media.FILE)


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
    if media.is_media(field.type):
        return field.with_type(media.FILE)
    if kind is None:
        return field.with_type(pa.struct([_tagged(child, feature[child.name]) for child in field.type]))
    if kind in _LISTS:
        values = _tagged(pa.field("item", field.type.value_type), feature["feature"])
        large = kind == "LargeList"
        return field.with_type(pa.large_list(values) if large else pa.list_(values, feature.get("length", -1)))
    return field
