"""Python records to Arrow and back. A value keeps its type and its content, or is refused by name."""

import datetime
import decimal
import json
import os
import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, json_text, media, wrappers
from shardwright.core.records.arrays import BARE, MAX_DEPTH
from shardwright.core.records.objects import all_keys
from shardwright.core.records.offsets import offsets_of
from shardwright.core.records.tensors import pack_arrays, unpack_arrays

ADVICE = "settle it with the input's `schema`, or leave the field out with `fields`"

MAX_SPARE_KEYS = 1000
"""A column for each key costs every record a null for each key that it lacks, so this bounds `spare_keys`."""

ObjectStore = Callable[[Sequence[Any], str, pa.DataType | None], pa.Array | None]
"""Makes a column of a field's outermost mappings, given its name and `like`. None leaves them to a struct."""

_NONE = type(None)
# In order: a bool and numpy's durations are integers, and a datetime is a date.
_KINDS: dict[str, Any] = {
    "boolean": bool | np.bool_,
    "duration": datetime.timedelta | np.timedelta64,
    "number": int | float | np.integer | np.floating,
    "string": str | os.PathLike,
    "bytes": bytes | bytearray | memoryview,
    "image": media.Image,
    "audio": media.Audio,
    "video": media.Video,
    "mapping": Mapping,
    "list": list | range,
    "tuple": tuple,
    "timestamp": datetime.datetime | np.datetime64,
    "date": datetime.date,
    "time": datetime.time,
    "decimal": decimal.Decimal,
}


class Unstorable(DataError):
    """Values that no Arrow column holds exactly. `rows` are the positions of one, or of two that clash."""

    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)

    def placed(self, place: Callable[[int], str]) -> DataError:
        """The error for users. `place` names a row."""
        advice = f": {ADVICE}" if len(self.rows) > 1 or "64-bit" in str(self) else ""
        return DataError(f"{' and '.join(map(place, sorted(self.rows)))}: {self}{advice}")


def to_table(records: Sequence[Any], like: pa.Schema | None = None, objects: ObjectStore | None = None) -> pa.Table:
    """Records as a table. Fields are in order of first appearance; an absent one is null. See `to_array`."""
    types = {field.name: field.type for field in like or ()}
    mappings = {_kind(cls) == "mapping" for cls in set(map(type, records))}
    if False in mappings:
        return pa.Table.from_arrays([to_array(records, BARE, types.get(BARE), objects)], [BARE])
    names, columns = _columns(records, "", types, objects, 0)
    if not names:  # `from_arrays` would forget how many rows there are
        return pa.Table.from_struct_array(arrays.struct_array([], [], [False] * len(records)))
    return pa.Table.from_arrays(columns, names)


def to_records(table: pa.Table) -> list[Any]:
    """The reverse of `to_table`."""
    names = table.column_names
    columns = [field_values(table[number], name) for number, name in enumerate(names)]
    if names == [BARE]:
        return columns[0]
    if not names:
        return [{} for _ in range(table.num_rows)]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def field_values(column: pa.Array | pa.ChunkedArray, field: str) -> list[Any]:
    """`to_values`, with the field and the row of a value that Python has no object for."""
    try:
        return to_values(column)
    except OverflowError:
        row = bisect_left(range(len(column)), True, key=lambda last: _overflows(column[: last + 1]))
        raise Unstorable(
            f"field {field!r} holds a date outside the years 1 to 9999, or a duration of a billion days or more, "
            "which Python cannot hold: build without it (the input's `fields`), or change it under `batch: arrow`",
            [row],
        ) from None


def _overflows(column: pa.Array | pa.ChunkedArray) -> bool:
    try:
        to_values(column)
    except OverflowError:
        return True
    return False


def to_array(
    values: Sequence[Any],
    field: str,
    like: pa.DataType | None = None,
    objects: ObjectStore | None = None,
    depth: int = 0,
) -> pa.Array:
    """One field's values as a column. pyarrow's own inference would round, coerce and drop zones.

    Wherever the type `like` has `any`, so has the column, as long as the values there are still JSON's.
    """
    if like == json_text.ANY and json_text.fits(list(values), MAX_DEPTH + 1):
        return json_text.encode(values)
    found = set(map(type, values))
    classes = found - {_NONE}
    if not classes:
        return pa.nulls(len(values))
    if depth > MAX_DEPTH:
        raise _refusal(values, f"field {field[:60]!r} is nested more than {MAX_DEPTH} levels deep")
    if any(map(wrappers.is_wrapper, classes)):
        return to_array(_unwrapped(values, field), field, like, objects, depth)
    kinds = {_kind(cls) for cls in classes}
    if len(kinds) > 1:
        _one_sort(values, field, lambda value: _kind(type(value)))
    match kinds.pop():
        case "boolean" | "number" | "string" | "bytes" as kind:
            return (_with_nulls if _NONE in found else _flat)(values, classes, kind, field)
        case "image" | "audio" | "video" as family:
            return media.pack(values, media.Pixels.kind if classes == {media.Pixels} else family)
        case "mapping":
            if objects and (column := objects(values, field, like)) is not None:
                return column
            names, children = _columns([each or {} for each in values], field, member_types(like), None, depth + 1)
            return arrays.struct_array(children, names, [value is None for value in values])
        case "list":
            return _lists(values, field, item_type(like), objects, depth)
        case "tuple":
            return _tuples(values, field, depth)
        case "timestamp":
            _one_sort(values, field, lambda value: f"timestamp in zone {getattr(value, 'tzinfo', None)}")
            nanoseconds = next((value for value in values if getattr(value, "nanosecond", 0)), None)
            return _plain(values, field, nanoseconds and pa.timestamp("ns", nanoseconds.tzinfo))
        case "duration":
            exact = any(getattr(value, "nanoseconds", 0) for value in values)
            return _plain(values, field, pa.duration("ns") if exact else None)
        case "time" if any(value is not None and value.tzinfo for value in values):
            raise _refusal(values, f"field {field!r} holds a time of day in a zone", lambda value: value.tzinfo)
        case kind if kind in _KINDS:
            return _plain(values, field)
    return _arrays(values, field)


def to_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """The reverse of `to_array`."""
    if not arrays.holds(column.type, needs_decoding):
        return column.to_pylist()
    if isinstance(column, pa.ChunkedArray):
        return [value for chunk in column.chunks for value in to_values(chunk)]
    if arrays.array_kind(column.type):
        return unpack_arrays(column)
    if media.is_media(column.type):
        return media.unpack(column)
    if json_text.is_json_text(column.type):
        return json_text.decode(column)
    values: list[Any]
    if arrays.is_list(column.type):
        children, lengths = arrays.list_parts(column)
        flat, offsets = to_values(children), offsets_of(lengths).tolist()
        values = [flat[start:stop] for start, stop in pairwise(offsets)]
    else:
        values = list(zip(*map(to_values, column.flatten()), strict=True))
        if not arrays.is_tuple(column.type):
            names = [child.name for child in column.type]
            values = [dict(zip(names, row, strict=True)) for row in values]
    if column.null_count:
        return [value if valid else None for value, valid in zip(values, column.is_valid().to_pylist(), strict=True)]
    return values


def keys_of(mappings: Sequence[Any], field: str) -> list[str]:
    """The keys in order of first appearance, if each can have a column. `field` is empty for whole records."""
    names = all_keys(mappings)
    for name in names:
        if not isinstance(name, str):
            row = next(row for row, each in enumerate(mappings) if name in each)
            raise Unstorable(f"field names must be strings, and {_path(field, repr(name))} is not", [row])
    if len(names) > MAX_SPARE_KEYS and spare_keys(mappings) > MAX_SPARE_KEYS:
        raise Unstorable(too_many_keys(field), [next(row for row, each in enumerate(mappings) if names[-1] in each)])
    return names


def spare_keys(mappings: Collection[Collection[str]]) -> int:
    """How many more keys they have between them than the largest has."""
    return len(set(chain.from_iterable(mappings))) - max(map(len, mappings), default=0)


def too_many_keys(field: str) -> str:
    if not field:
        return (
            f"the records have over {MAX_SPARE_KEYS:,} fields more than any one of them has, which is the limit: "
            "choose some with the input's `fields`, or move them into one nested object with a `map`"
        )
    return (
        f"the objects in field {field!r} have over {MAX_SPARE_KEYS:,} keys more than any one of them has, "
        f"which is too many to give each key a column: {as_any(field)}"
    )


def as_any(field: str) -> str:
    """The advice for a field whose objects a struct does not give back."""
    key = field if field.replace(".", "_").isidentifier() else json.dumps(field, ensure_ascii=False)  # valid YAML
    return f"keep them as they are with `schema: {{{key}: any}}` on the input, or a `cast` step to `any`"


def item_type(like: pa.DataType | None) -> pa.DataType | None:
    return like.value_type if like is not None and arrays.is_list(like) else None


def member_types(like: pa.DataType | None) -> dict[str, pa.DataType]:
    return {child.name: child.type for child in like} if like is not None and pa.types.is_struct(like) else {}


def needs_decoding(arrow_type: pa.DataType) -> bool:
    """Whether it is a struct that stands for something else: an array, a tuple, media or a JSON value."""
    return pa.types.is_struct(arrow_type) and (json_text.is_json_text(arrow_type) or not arrays.is_object(arrow_type))


def _path(field: str, name: str) -> str:
    return f"{field}.{name}" if field else name


def _kind(cls: type) -> str:
    if issubclass(cls, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray))):
        return "array"
    return next((kind for kind, bases in _KINDS.items() if issubclass(cls, bases)), cls.__name__)


def _refusal(values: Sequence[Any], message: str, guilty: Callable[[Any], Any] = lambda _: True) -> Unstorable:
    row = next((row for row, value in enumerate(values) if value is not None and guilty(value)), 0)
    return Unstorable(message, [row])


def _one_sort(values: Sequence[Any], field: str, sort_of: Callable[[Any], str]) -> None:
    first_rows: dict[str, int] = {}
    for row, value in enumerate(values):
        if value is not None:
            first_rows.setdefault(sort_of(value), row)
        if len(first_rows) == 2:
            one, other = first_rows
            raise Unstorable(f"field {field!r} holds both {one} and {other} values", list(first_rows.values()))


def _unwrapped(values: Sequence[Any], field: str) -> list[Any]:
    found: list[Any] = []
    try:
        found.extend(map(wrappers.unwrapped, values))
    except (OSError, ValueError) as error:
        raise Unstorable(f"field {field!r} cannot be stored: {error}", [len(found)]) from None
    return found


def _plain(values: Sequence[Any], field: str, arrow_type: pa.DataType | None = None) -> pa.Array:
    try:
        return pa.array(values, arrow_type)
    except (
        pa.ArrowInvalid,
        pa.ArrowTypeError,
        pa.ArrowNotImplementedError,
        TypeError,
        ValueError,
        OverflowError,
    ) as error:
        raise _refusal(values, f"field {field!r} cannot be stored: {error}") from None


def _flat(values: Sequence[Any], classes: set[type], kind: str, field: str) -> pa.Array:
    """Booleans, numbers, strings or bytes, without nulls. `pa.array` would import pandas, which is slow."""
    if kind == "boolean":
        return arrays.from_numpy(np.array(values, np.bool_))
    if kind == "number":
        return arrays.from_numpy(_numbers(values, classes, field))
    if kind == "bytes":
        return arrays.from_bytes(values if classes == {bytes} else list(map(bytes, values)), text=False)
    texts = values if classes == {str} else list(map(os.fsdecode, values))
    try:
        return arrays.from_texts(texts)
    except UnicodeEncodeError as error:
        raise Unstorable(f"field {field!r} holds a lone surrogate", [texts.index(error.object)]) from None


def _with_nulls(values: Sequence[Any], classes: set[type], kind: str, field: str) -> pa.Array:
    rows = [row for row, value in enumerate(values) if value is not None]
    try:
        return arrays.spread(_flat([values[row] for row in rows], classes, kind, field), rows, len(values))
    except Unstorable as error:
        error.rows = [rows[row] for row in error.rows]
        raise


def _numbers(values: Sequence[Any], classes: set[type], field: str) -> npt.NDArray[Any]:
    if np.longdouble in classes:
        message = f"field {field!r} holds a longdouble, which no stored type holds exactly"
        raise _refusal(values, message, lambda value: type(value) is np.longdouble)
    if len(classes) == 1 and issubclass(cls := next(iter(classes)), np.generic | float):
        return np.fromiter(values, cls if issubclass(cls, np.generic) else np.float64, len(values))
    if not classes <= {int, float}:
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if any(issubclass(cls, float | np.floating) for cls in classes):
        for row, value in enumerate(values):
            if isinstance(value, int) and abs(value) > 2**53 and (abs(value) >= 2**64 or float(value) != value):
                other = next(row for row, value in enumerate(values) if isinstance(value, float))
                message = f"field {field!r} holds floats, and the integer {value}, which is not exact as a float"
                raise Unstorable(message, [row, other])
        return np.fromiter(values, np.float64, len(values))
    for dtype in (np.int64, np.uint64):
        with suppress(OverflowError):
            return np.fromiter(values, dtype, len(values))
    too_wide = [row for row, value in enumerate(values) if not -(2**63) <= value < 2**64]
    negative = [row for row, value in enumerate(values) if value < 0]
    unsigned = [row for row, value in enumerate(values) if value >= 2**63]
    rows = too_wide[:1] or [negative[0], unsigned[0]]
    raise Unstorable(f"field {field!r} holds integers that no 64-bit type holds", rows)


def _columns(
    records: Sequence[Any], field: str, like: Mapping[str, pa.DataType], objects: ObjectStore | None, depth: int
) -> tuple[list[str], list[pa.Array]]:
    names = keys_of(records, field)
    return names, [
        to_array([record.get(name) for record in records], _path(field, name), like.get(name), objects, depth)
        for name in names
    ]


def _lists(
    values: Sequence[Any], field: str, like: pa.DataType | None, objects: ObjectStore | None, depth: int
) -> pa.Array:
    lengths = [0 if value is None else len(value) for value in values]
    try:
        children = to_array(list(chain.from_iterable(filter(None, values))), f"{field}[]", like, objects, depth + 1)
    except Unstorable as error:
        error.rows = np.searchsorted(np.cumsum(lengths), error.rows, side="right").tolist()
        raise
    missing = [value is None for value in values]
    return arrays.list_array(children, lengths, missing if any(missing) else None)


def _tuples(values: Sequence[Any], field: str, depth: int) -> pa.Array:
    _one_sort(values, field, lambda value: f"{len(value)}-tuple")
    length = next(len(value) for value in values if value is not None)
    if length == 0:
        raise _refusal(values, f"field {field!r} is an empty tuple; use a list")
    children = [
        to_array([None if value is None else value[place] for value in values], f"{field}[{place}]", depth=depth + 1)
        for place in range(length)
    ]
    return arrays.struct_array(children, arrays.tuple_names(length), [value is None for value in values])


def _is_dense(array: Any) -> bool:
    return not hasattr(array, "mask") and str(getattr(array, "layout", "torch.strided")) == "torch.strided"


def _arrays(values: Sequence[Any], field: str) -> pa.Array:
    first = next(value for value in values if value is not None)
    kind = arrays.kind_of_value(first)
    if kind is None or not kind.supported:
        what = f"{kind} array" if kind else type(first).__name__
        advice = "turn it into bytes, a numeric array or plain values"
        raise _refusal(values, f"field {field!r} holds a {what}, which cannot be stored: {advice}")
    _one_sort(values, field, lambda value: str(arrays.kind_of_value(value)))
    if not all(map(_is_dense, values)):
        message = f"field {field!r} holds a masked or sparse array: store its values and its mask as dense arrays"
        raise _refusal(values, message, lambda value: not _is_dense(value))
    return pack_arrays(values, kind)
