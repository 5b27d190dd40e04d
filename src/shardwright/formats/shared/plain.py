"""What formats with few types of their own ask of a field, and how they refuse one."""

import json
from collections.abc import Iterator

import numpy as np
import orjson
import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.records import arrays, features, json_text, media, schemas, values
from shardwright.formats.shared.fields import item_type, walk

TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")


def is_text(arrow_type: pa.DataType) -> bool:
    return pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type)


def is_bytes(arrow_type: pa.DataType) -> bool:
    kinds = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
    return any(is_kind(arrow_type) for is_kind in kinds)


def is_record(arrow_type: pa.DataType) -> bool:
    """A nested mapping or a tuple."""
    return arrays.is_tuple(arrow_type) or (arrays.is_object(arrow_type) and not json_text.is_json_text(arrow_type))


def types_within(arrow_type: pa.DataType) -> Iterator[pa.DataType]:
    """The type, and every type that it is made of."""
    yield arrow_type
    if arrays.is_list(arrow_type):
        yield from types_within(arrow_type.value_type)
    elif is_record(arrow_type):
        for child in arrow_type:
            yield from types_within(child.type)


def is_json(arrow_type: pa.DataType) -> bool:
    """Whether JSON gives its values back as they were."""
    kinds = (
        is_text,
        arrays.is_number,
        pa.types.is_boolean,
        pa.types.is_null,
        arrays.is_list,
        is_record,
        json_text.is_json_text,
    )
    return all(
        any(is_kind(each) for is_kind in kinds) and not arrays.is_tuple(each) for each in types_within(arrow_type)
    )


def json_texts(column: pa.Array) -> list[bytes]:
    """Each value as compact JSON. Only Python's own encoder writes NaN, Infinity and integers past 64 bits."""
    beyond_orjson = arrays.holds(column.type, pa.types.is_floating) or json_text.is_within(column.type)
    return list(map(json_text.dump if beyond_orjson else orjson.dumps, values.to_values(column)))


def refusal(format_name: str, field: str, arrow_type: pa.DataType, advice: str = "") -> DataError:
    return DataError(
        f"field {field!r} is {schemas.describe(arrow_type)}, which {format_name} cannot store{advice}: "
        "convert it in a step, or leave it out with `select`"
    )


def refuse_nulls(format_name: str, field: str, column: pa.Array) -> None:
    if column.null_count:
        raise DataError(
            f"field {field!r} is null in some records, and {format_name} has no null for "
            f"{schemas.describe(column.type)}: fill it in or filter them out in a step"
        )


def about_undeclared_media(format_name: str, schema: pa.Schema) -> list[str]:
    """What datasets calls an image is a struct, and formats that can store a struct have always stored it as one."""
    return [
        f"field {path!r} is stored as its `bytes` and `path`, which {format_name}'s reader does not decode: to store "
        f"it as {family}, set `schema: {{{json.dumps(path)}: {family}}}` on the input, or add a `cast` step"
        for (path, stored), (_, meant) in zip(
            walk(schema, media.is_file), walk(pa.schema(map(features.media_typed, schema)), media.is_file), strict=True
        )
        if (family := media.family_of(meant)) and not media.is_media(stored)
    ]


def token_dtype(option: str | None, largest_token: int | None) -> str | None:
    """`output.dtype`, checked."""
    if option is not None and option not in TOKEN_DTYPES:
        raise RecipeError(f"output.dtype: {option!r} is not a type for tokens: {suggest(option, TOKEN_DTYPES)}")
    if option is not None and (largest_token or 0) > np.iinfo(option).max:
        raise RecipeError(f"output.dtype: {option} does not hold the tokenizer's largest id, {largest_token}")
    return option


def token_field(schema: pa.Schema, dtype: str) -> pa.Field:
    """`input_ids` as lists of `dtype`."""
    found = schema.field(arrays.TOKENS).type if arrays.TOKENS in schema.names else None
    ids = None if found is None else item_type(found)
    if ids is None or not pa.types.is_integer(ids):
        what = "there is no such field" if found is None else f"it is {schemas.describe(found)}"
        raise DataError(f"output.dtype needs lists of integers in the field {arrays.TOKENS!r}, and {what}")
    return pa.field(arrays.TOKENS, pa.list_(pa.from_numpy_dtype(np.dtype(dtype))))
