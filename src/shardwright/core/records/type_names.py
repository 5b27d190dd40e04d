"""Types as a recipe spells them: `int32`, `list<string>`, `decimal(38, 0)`, `{id: string}`."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

from shardwright.core.errors import RecipeError, suggest
from shardwright.core.records import class_labels, media
from shardwright.core.records.json_text import ANY

JSON = pa.json_()
"""Any value, kept as JSON text. The column that results is a plain string."""

_NAMED = {
    "string": pa.string(),
    "bytes": pa.binary(),
    "bool": pa.bool_(),
    "json": JSON,
    "any": ANY,
    **{family: media.type_of(family) for family in ("image", "audio", "video")},
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "decimal": pa.decimal128(38, 0),
    **{f"{sign}int{bits}": pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": pa.type_for_alias(f"float{bits}") for bits in (16, 32, 64)},
}
_ALIASES = {
    "str": "string",
    "binary": "bytes",
    "boolean": "bool",
    "int": "int64",
    "float": "float64",
    "double": "float64",
}
_LIST = re.compile(r"list[<\[](.+)[>\]]")
_DECIMAL = re.compile(r"decimal\((\d{1,2})(?:, *(\d{1,2}))?\)")
_TIMESTAMP = re.compile(r"timestamp\[(s|ms|us|ns)(?:, *(?:tz=)?([\w/+:-]+))?\]")
_PATH_STEP = re.compile(r"\[\]|\.[^.\[]+")


def parse_type(spec: Any) -> pa.DataType:
    """A name, `[type]` for a list, or a mapping for those of a nested record's fields that it names."""
    if isinstance(spec, pa.DataType):
        return spec
    if _is_class_label(spec):
        return class_labels.type_of(spec[class_labels.KEY])
    if isinstance(spec, Mapping) and spec:
        return pa.struct([(str(name), parse_type(each)) for name, each in spec.items()])
    if isinstance(spec, list | tuple) and len(spec) == 1:
        return pa.list_(parse_type(spec[0]))
    if not isinstance(spec, str):
        raise RecipeError(f"{spec!r} is not a type: write a name such as int64, [int64] or {{id: int64}}")
    name = spec.strip()
    if name == class_labels.KEY:
        raise RecipeError(f"`{name}` needs the classes' names, as in {{{name}: [cat, dog]}}")
    if (known := _NAMED.get(_ALIASES.get(name, name))) is not None:
        return known
    if match := _LIST.fullmatch(name):
        return pa.list_(parse_type(match[1]))
    if match := _TIMESTAMP.fullmatch(name):
        return pa.timestamp(match[1], match[2])
    if (match := _DECIMAL.fullmatch(name)) and 0 < int(match[1]) <= 76:
        return (pa.decimal128 if int(match[1]) <= 38 else pa.decimal256)(int(match[1]), int(match[2] or 0))
    raise RecipeError(f"unknown type {spec!r}: {suggest(name, [*_NAMED, 'list<string>', 'decimal(38, 0)'])}")


def _is_class_label(spec: Any) -> bool:
    """`{class_label: [int64]}` is a record with a list in a field of that name."""
    names = spec.get(class_labels.KEY) if isinstance(spec, Mapping) and len(spec) == 1 else None
    if not isinstance(names, list | tuple) or len(names) != 1:
        return isinstance(names, list | tuple) and bool(names)
    try:
        parse_type(names)
    except RecipeError:
        return True
    return False


def parse_schema(specs: Mapping[str, Any]) -> dict[str, pa.DataType]:
    return {name: parse_type(spec) for name, spec in specs.items()}


def by_field(declared: Mapping[str, pa.DataType], fields: Collection[str]) -> dict[str, pa.DataType]:
    """The declared types of these fields. A key may be a path into one, as messages spell it: `turns[].id`."""
    found: dict[str, pa.DataType] = {}
    fields = fields if isinstance(fields, set) else set(fields)
    for key, target in declared.items():
        if (name := field_of(key, fields)) is not None:
            for step in reversed(_PATH_STEP.findall(key, len(name))):
                target = pa.list_(target) if step == "[]" else pa.struct([(step[1:], target)])
            found[name] = _joined(found.get(name), target, name)
    return found


def field_of(key: str, fields: set[str]) -> str | None:
    """The one of these fields that a key of a schema applies to, if any."""
    name = key if key in fields else re.split(r"\.|\[\]", key)[0]
    return name if name in fields else None


def is_record(declared: pa.DataType) -> bool:
    """Whether it declares the fields of a nested record. Some types that are one value are structs too."""
    return pa.types.is_struct(declared) and not (
        declared == ANY or media.is_media(declared) or class_labels.names_of(declared)
    )


def _joined(one: pa.DataType | None, other: pa.DataType, field: str) -> pa.DataType:
    if one is None or one == other:
        return other
    if pa.types.is_list(one) and pa.types.is_list(other):
        return pa.list_(_joined(one.value_type, other.value_type, field))
    if is_record(one) and is_record(other):
        children = {child.name: child.type for child in one}
        return pa.struct(
            children | {child.name: _joined(children.get(child.name), child.type, field) for child in other}
        )
    raise RecipeError(f"the schema gives field {field!r} two types that contradict each other")
