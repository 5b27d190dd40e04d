"""Schemas that drift, unified without loss."""

import base64
from collections.abc import Iterable

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, json_text, media
from shardwright.core.records.values import ADVICE, to_array, to_values

_TIME_UNITS = ["s", "ms", "us", "ns"]


class _Clash(Exception):
    """Carries the field's path and the two types."""


def unify(schemas: Iterable[tuple[pa.Schema, str]]) -> pa.Schema:
    """The schema that holds all of these, each given with the place it came from, for messages."""
    merged = pa.schema([])
    seen: list[tuple[pa.Schema, str]] = []
    for schema, place in schemas:
        if seen and schema.equals(seen[-1][0], check_metadata=True):
            continue
        try:
            merged = pa.schema(_merge_fields(merged, schema, ""))
        except _Clash as clash:
            field, one, other = clash.args
            earlier = next((where for each, where in seen if _clashes(each, schema)), "earlier records")
            raise DataError(f"field {field!r} is {one} in {earlier} but {other} in {place}: {ADVICE}") from None
        seen.append((schema, place))
    return merged


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table under a wider schema. Raises `DataError` rather than change a value."""
    if table.schema.equals(schema, check_metadata=True):
        return table
    if not schema.names:  # `from_arrays` would forget how many rows there are
        return table
    columns, present = [], set(table.column_names)
    for field in schema:
        if field.name not in present:
            columns.append(pa.nulls(table.num_rows, field.type))
        else:
            chunks = [widen(chunk, field.type, field.name) for chunk in table[field.name].chunks]
            columns.append(pa.chunked_array(chunks, field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def concat(tables: list[pa.Table], place: str) -> pa.Table:
    schema = unify((table.schema, place) for table in tables)
    batches = [batch for table in tables for batch in conform(table, schema).to_batches()]
    return pa.Table.from_batches(batches, schema)


def widen(values: pa.Array, target: pa.DataType, field: str) -> pa.Array:
    """The same values in a type that `unify` chose."""
    if values.type == target:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), target)
    if target == json_text.ANY:
        return _as_json_text(values, field)
    if json_text.is_json_text(values.type):
        return widen(to_array(to_values(values), field, target), target, field)
    missing = arrays.nulls_of(values)
    if pa.types.is_struct(target):
        present = dict(zip((child.name for child in values.type), values.flatten(), strict=True))
        children = [
            widen(present.get(child.name, pa.nulls(len(values))), child.type, f"{field}.{child.name}")
            for child in target
        ]
        return arrays.cast(arrays.struct_array(children, [child.name for child in target], missing), target)
    if arrays.is_list(target):
        children, lengths = arrays.list_parts(values)
        return arrays.cast(
            arrays.list_array(widen(children, target.value_type, f"{field}[]"), lengths, missing), target
        )
    try:
        if pa.types.is_integer(values.type) and pa.types.is_floating(target):
            return _exact_floats(values, target)
        return values.cast(target)
    except pa.ArrowInvalid as error:
        raise DataError(f"field {field!r} is {target} elsewhere, and {error}: {ADVICE}") from None


def plain(schema: pa.Schema) -> pa.Schema:
    """The schema without what says nothing of the values: encodings, nullability, foreign metadata."""
    return pa.schema([pa.field(field.name, _plain_type(field.type), metadata=_feature(field)) for field in schema])


def to_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def describe(arrow_type: pa.DataType) -> str:
    """A type as people read it."""
    if kind := arrays.array_kind(arrow_type):
        return f"{kind} array"
    if family := media.family_of(arrow_type):
        return family
    if json_text.is_json_text(arrow_type):
        return "any" if arrow_type == json_text.ANY else "object"
    if arrays.is_list(arrow_type):
        return f"list<{describe(arrow_type.value_type)}>"
    if arrays.is_tuple(arrow_type):
        return f"tuple<{', '.join(describe(child.type) for child in arrow_type)}>"
    if pa.types.is_struct(arrow_type):
        return f"struct<{', '.join(f'{child.name}: {describe(child.type)}' for child in arrow_type)}>"
    return f"float{arrow_type.bit_width}" if pa.types.is_floating(arrow_type) else str(arrow_type)


def _as_json_text(values: pa.Array, field: str) -> pa.Array:
    if json_text.is_json_text(values.type) and not json_text.nonfinite(values).any():
        return json_text.of_texts(json_text.texts_of(values))
    given = to_values(values)
    if not json_text.fits(given, arrays.MAX_DEPTH + 1):
        raise DataError(
            f"field {field!r} holds NaN, infinity, bytes, a time, a tuple or an array, which JSON has no word for: "
            "add a `drop_nonfinite` step, change the value in a step, or write parquet"
        )
    return json_text.encode(given)


def _exact_floats(integers: pa.Array, target: pa.DataType) -> pa.Array:
    # Arrow's safe cast refuses everything past 2**53, even what is exact.
    floats = integers.cast(target, safe=False)
    if not floats.cast(integers.type).equals(integers):
        pairs = zip(integers.to_pylist(), floats.to_pylist(), strict=True)
        raise pa.ArrowInvalid(f"the integer {next(a for a, b in pairs if a != b)} is not exact as a float")
    return floats


def _feature(field: pa.Field) -> dict[bytes, bytes] | None:
    feature = (field.metadata or {}).get(arrays.FEATURE)
    return {arrays.FEATURE: feature} if feature else None


def _plain_type(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(arrow_type) or pa.types.is_run_end_encoded(arrow_type):
        return _plain_type(arrow_type.value_type)
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _plain_type(arrow_type.storage_type)
    if pa.types.is_struct(arrow_type):
        return pa.struct([(child.name, _plain_type(child.type)) for child in arrow_type])
    if pa.types.is_map(arrow_type):
        given = [arrow_type.key_type, arrow_type.item_type]
        return arrow_type if (wanted := list(map(_plain_type, given))) == given else pa.map_(*wanted)
    if arrays.is_list(arrow_type) or arrays.is_list_view(arrow_type):
        values = _plain_type(arrow_type.value_type)
        if pa.types.is_large_list(arrow_type) or pa.types.is_large_list_view(arrow_type):
            return pa.large_list(values)
        return pa.list_(values, getattr(arrow_type, "list_size", -1))
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(arrow_type, arrow_type)


def _clashes(one: pa.Schema, other: pa.Schema) -> bool:
    try:
        _merge_fields(one, other, "")
    except _Clash:
        return True
    return False


def _merge_fields(ones: Iterable[pa.Field], others: Iterable[pa.Field], prefix: str) -> list[pa.Field]:
    merged = {field.name: field for field in ones}
    for other in others:
        one = merged.get(other.name)
        if one is None or pa.types.is_null(one.type):
            merged[other.name] = other
        elif not pa.types.is_null(other.type):
            features = _feature(one), _feature(other)
            if all(features) and features[0] != features[1]:  # such as class labels with other names
                raise _Clash(one.name, *(each[arrays.FEATURE].decode() for each in features if each))
            wide = _merge(one.type, other.type, prefix + one.name)
            merged[one.name] = pa.field(one.name, wide, metadata=features[0] or features[1])
    return list(merged.values())


def _merge(one: pa.DataType, other: pa.DataType, field: str) -> pa.DataType:
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    pair = (one, other)
    if any(map(json_text.is_json_text, pair)) and all(map(arrays.is_object, pair)):
        return json_text.ANY
    if all(map(arrays.is_list, pair)):
        values = _merge(one.value_type, other.value_type, f"{field}[]")
        return pa.large_list(values) if any(map(pa.types.is_large_list, pair)) else pa.list_(values)
    if families := {family for each in pair if (family := media.family_of(each))}:
        if len(families) == 1 and all(map(media.is_file, pair)):
            return media.type_of(*families)
    elif all(map(pa.types.is_struct, pair)) and not any(map(arrays.array_kind, pair)):
        tuples = [arrays.is_tuple(each) for each in pair]
        if not any(tuples) or (all(tuples) and one.num_fields == other.num_fields):
            return pa.struct(_merge_fields(one, other, f"{field}."))
    if all(map(pa.types.is_integer, pair)):
        return _merge_integers(one, other)
    if all(map(arrays.is_number, pair)):
        return max(pair, key=lambda each: each.bit_width) if all(map(pa.types.is_floating, pair)) else pa.float64()
    if all(map(pa.types.is_timestamp, pair)) and one.tz == other.tz:
        return max(pair, key=lambda each: _TIME_UNITS.index(each.unit))
    if all(map(pa.types.is_decimal, pair)):
        scale = max(each.scale for each in pair)
        precision = max(each.precision - each.scale for each in pair) + scale
        if precision <= 76:
            return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    for small, large in ((pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())):
        if set(pair) == {small, large}:
            return large
    raise _Clash(field, describe(one), describe(other))


def _merge_integers(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if pa.types.is_signed_integer(one) == pa.types.is_signed_integer(other):
        return max(one, other, key=lambda each: each.bit_width)
    # No type holds both ranges beside uint64; `widen` then checks the values themselves.
    return pa.uint64() if pa.uint64() in (one, other) else pa.int64()
