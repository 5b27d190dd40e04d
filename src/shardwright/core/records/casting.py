"""Values cast to a declared type. Only a float type rounds; any other change of value is refused."""

import datetime
import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.progress import listed
from shardwright.core.records import (
    arrays,
    class_labels,
    features,
    json_text,
    media,
    schemas,
    values,
    varying,
    wrappers,
)
from shardwright.core.records.json_text import ANY
from shardwright.core.records.type_names import JSON, is_record, parse_type

_NUMBER = re.compile(r"[+-]?([0-9]++\.?[0-9]*+|\.[0-9]++)(e[+-]?[0-9]{1,4})?|[+-]?(nan|inf|infinity)", re.IGNORECASE)
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_ARROW_REFUSALS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)

Converter = Callable[[Any], Any]


class Misfit(DataError):
    """Values that their declared type does not hold. `reasons` has each one's position."""

    def __init__(self, message: str, reasons: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = dict(reasons or {})


def cast_column(column: pa.Array | pa.ChunkedArray, spec: Any, field: str, feature: Any = None) -> pa.Array:
    """A column in the declared type. Arrays and tensors given a number type keep their shapes.

    Here and below, `feature` is the one that the field has had so far.
    """
    target, column = parse_type(spec), arrays.single(column)
    try:
        return _in_arrow(column, target)
    except _ARROW_REFUSALS:
        return cast_values(values.to_values(column), target, field, feature)


def cast_values(given: Sequence[Any], spec: Any, field: str, feature: Any = None) -> pa.Array:
    """Python values as a column of the declared type."""
    target = parse_type(spec)
    converted = convert_values(given, target, field, feature)
    return varying.exact(converted, _column(converted, target, field))


def convert_values(given: Sequence[Any], target: pa.DataType, field: str, feature: Any = None) -> list[Any]:
    """Python values as those that the declared type holds."""
    convert = _converter(target, feature)
    converted, reasons = [], {}
    for row, value in enumerate(given):
        try:
            converted.append(None if value is None else convert(value))
        except RecipeError:  # such as a library that is missing, which is no fault of the value
            raise
        except (ValueError, TypeError, ArithmeticError, RecursionError):
            reasons[row] = f"field {field!r} holds {reprlib.repr(value)}, which {_why_not(value, target)}"
    if reasons:
        raise Misfit(next(iter(reasons.values())), reasons)
    return converted


def cast_field(name: str, column: pa.Array, target: pa.DataType, feature: Any = None) -> pa.Field:
    """The field for a column that was cast, with the names of its classes or the settings of its media."""
    return features.with_feature(pa.field(name, column.type), _feature(target, feature))


def needs_a_field(target: pa.DataType) -> bool:
    """Whether Python values alone would lose something of it: the names of classes, or that a path is to be read."""
    return arrays.holds(target, lambda each: media.is_media(each) or class_labels.names_of(each))


def _feature(target: pa.DataType, earlier: Any) -> Any:
    if names := class_labels.names_of(target):
        return {"names": names, "_type": "ClassLabel"}
    if arrays.is_list(target):
        return [_feature(target.value_type, _inner(earlier, "feature"))]
    if is_record(target):
        return {child.name: _feature(child.type, _inner(earlier, child.name)) for child in target}
    return earlier if media.is_media(target) else None


def _inner(feature: Any, key: str) -> Any:
    return feature.get(key) if isinstance(feature, dict) else None


def _why_not(value: Any, target: pa.DataType) -> str:
    if isinstance(value, str) and (names := class_labels.names_of(target)):
        return f"is not among the names of its `class_label`: {listed(list(names))}"
    if arrays.holds(target, class_labels.names_of):
        return "does not fit the names of its `class_label`"
    name = "json" if target == JSON else schemas.describe(target)
    is_name = isinstance(value, str) and media.is_media(target)
    return f"does not fit {name}" + (": `attach` reads the files that records name" if is_name else "")


def _in_arrow(column: pa.Array, target: pa.DataType) -> pa.Array:
    """The casts that need no Python for each value."""
    if column.type == target:
        return column
    if pa.types.is_list(target) and (kind := arrays.array_kind(column.type)) and kind.is_native:
        data, shapes = column.flatten()
        if np.all(arrays.list_parts(shapes.drop_null())[1] == 1) and arrays.is_number(target.value_type):  # vectors
            return _in_arrow(data, target)
    if pa.types.is_list(target) and arrays.is_list(column.type):
        children, lengths = arrays.list_parts(column)
        return arrays.list_array(_in_arrow(children, target.value_type), lengths, arrays.nulls_of(column))
    if arrays.is_number(target) and (kind := arrays.array_kind(column.type)) and kind.is_native:
        data, shapes = column.flatten()
        names = [str(kind._replace(dtype=schemas.describe(target))), "shape"]
        return arrays.struct_array([_in_arrow(data, pa.list_(target)), shapes], names, arrays.nulls_of(column))
    if arrays.is_number(target) and arrays.is_number(column.type):
        cast = column.cast(target)
        if pa.types.is_floating(target):
            before, after = arrays.to_numpy(column.drop_null()), arrays.to_numpy(cast.drop_null())
            same = np.isinf(before) == np.isinf(after) if before.dtype.kind == "f" else before == after
            if not same.all():
                raise pa.ArrowInvalid("a value changed")
        return cast
    if pa.types.is_timestamp(target) and pa.types.is_timestamp(column.type) and bool(target.tz) == bool(column.type.tz):
        return column.cast(target)
    raise pa.ArrowNotImplementedError


def _column(converted: Sequence[Any], target: pa.DataType, field: str) -> pa.Array:
    if target == ANY:
        return json_text.encode(converted)
    missing = [value is None for value in converted]
    if kind := arrays.media_kind(target):
        return media.pack(converted, kind)
    if class_labels.names_of(target):
        return values.to_array(converted, field).cast(pa.int64())
    if pa.types.is_struct(target):
        declared = {child.name: child.type for child in target}
        records = [value or {} for value in converted]
        names = list(dict.fromkeys([*values.keys_of(records, field), *declared]))
        children = [
            _column(column, declared[name], f"{field}.{name}")
            if name in declared
            else values.to_array(column, f"{field}.{name}")
            for name in names
            for column in [[record.get(name) for record in records]]
        ]
        return arrays.struct_array(children, names, missing)
    if arrays.is_list(target):
        items = _column(list(chain.from_iterable(filter(None, converted))), target.value_type, f"{field}[]")
        return arrays.list_array(items, [len(value or ()) for value in converted], missing)
    if arrays.is_number(target) and any(map(arrays.kind_of_value, converted)):
        return values.to_array(converted, field)
    return pa.array(converted, pa.string() if target == JSON else target)


def _converter(target: pa.DataType, feature: Any) -> Converter:
    if target == JSON:
        return _json_text
    if target == ANY:
        return _json_value
    if kind := arrays.media_kind(target):
        return partial(_media, media.CLASSES[kind])
    if names := class_labels.names_of(target):
        number_of = class_labels.numbering(names, tuple(_inner(feature, "names") or ()))
        return lambda value: number_of(_plain(value))
    if pa.types.is_struct(target):
        return _to_record({child.name: _converter(child.type, _inner(feature, child.name)) for child in target})
    if arrays.is_list(target):
        return _to_list(_converter(target.value_type, _inner(feature, "feature")))
    if arrays.is_number(target):
        return _to_number(np.dtype(schemas.describe(target)))
    if pa.types.is_decimal(target):
        return lambda value: pa.scalar(_decimal(value), target).as_py()
    if pa.types.is_timestamp(target) or pa.types.is_date(target):
        return lambda value: _moment(value, target)
    simple = {pa.string(): _text, pa.large_string(): _text, pa.binary(): _bytes, pa.bool_(): _truth}
    if target not in simple:
        raise RecipeError(f"nothing can be cast to {target}")
    return simple[target]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _nested(value: Any, *kinds: Any) -> Any:
    """A list or mapping, which a table's cell may spell in JSON."""
    if isinstance(value, str):
        value = json.loads(value)
    elif arrays.kind_of_value(value):
        value = value.tolist()
    if not isinstance(value, kinds):
        raise TypeError
    return value


def _to_list(convert: Converter) -> Converter:
    return lambda value: [None if item is None else convert(item) for item in _nested(value, list, tuple)]


def _to_record(converters: Mapping[str, Converter]) -> Converter:
    return lambda value: {
        name: converters[name](item) if item is not None and name in converters else item
        for name, item in _nested(value, Mapping).items()
    }


def _to_number(dtype: np.dtype[Any]) -> Converter:
    bounds = None if dtype.kind == "f" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))

    def convert(value: Any) -> Any:
        if type(value) is int and bounds and bounds[0] <= value <= bounds[1]:
            return value
        if kind := arrays.kind_of_value(value):
            return _retyped(value.float() if kind.dtype == "bfloat16" else value, dtype)
        if bounds is None:
            return _float(_plain(value), dtype)
        number = Decimal(value) if isinstance(value, float) else _decimal(value)
        if not bounds[0] <= number <= bounds[1] or number != int(number):
            raise ValueError
        return int(number)

    return convert


def _retyped(array: Any, dtype: np.dtype[Any]) -> Any:
    column = values.to_array([array], "")
    try:
        return values.to_values(_in_arrow(column, pa.from_numpy_dtype(dtype)))[0]
    except _ARROW_REFUSALS:
        raise ValueError from None


def _float(value: Any, dtype: np.dtype[Any]) -> float:
    exact = value if isinstance(value, float) else _decimal(value)
    rounded = float(exact)
    if dtype.itemsize < 8:
        with np.errstate(over="ignore"):
            rounded = float(dtype.type(rounded))
    whole = isinstance(value, int) or (isinstance(value, str) and value.strip().lstrip("+-").isdigit())
    if (whole or math.isinf(rounded)) and rounded != exact:
        raise ValueError
    return rounded


def _decimal(value: Any) -> Decimal:
    value = _plain(value)
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        return Decimal(value)
    if not isinstance(value, int | float | Decimal):
        raise TypeError
    return Decimal(repr(value) if isinstance(value, float) else value)


def _text(value: Any) -> str:
    value = _plain(value)
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, Decimal | datetime.date | datetime.time):
        return _spelled(value)
    raise TypeError


def _bytes(value: Any) -> bytes:
    value = value.bytes if isinstance(value, media.Media) else value
    return value.encode() if isinstance(value, str) else bytes(memoryview(value))


def _media(cls: type[media.Media], value: Any) -> media.Media:
    """From a file's bytes, the struct of datasets, a data URL or pixels. No file is read here."""
    try:
        value = wrappers.unwrapped(value)
    except OSError as error:
        raise (ValueError() if error.errno is None else error) from None  # Pillow's own have no number
    if isinstance(value, str):
        return cls(bytes=media.of_data_url(value))
    if isinstance(value, Mapping) and set(value) <= set(media.FILE.names):
        path, data = value.get("path"), value.get("bytes")
        return media.linked(cls.kind, path) if data is None and isinstance(path, str) else cls(path, _bytes(data))
    return media.Image(array=value) if cls is media.Image and arrays.kind_of_value(value) else cls(bytes=_bytes(value))


def _truth(value: Any) -> bool:
    if (truth := _TRUTHS.get(_text(value).strip().lower())) is None:
        raise ValueError
    return truth


def _moment(value: Any, target: pa.DataType) -> Any:
    """Arrow's parser takes ISO 8601 alone, and refuses to drop a zone or a fraction, or to invent a zone."""
    if not isinstance(value, str | datetime.date):
        raise TypeError
    return pa.scalar(_text(value).strip()).cast(target).as_py()


def _json_value(value: Any) -> Any:
    if not json_text.fits(value):
        raise ValueError
    return value


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_spelled)


def _spelled(value: Any) -> Any:
    if isinstance(value, np.generic) or arrays.kind_of_value(value):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return f"{value:f}"
    raise TypeError
