"""MDS's column encodings."""

import decimal
import json
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, media, values, varying
from shardwright.core.records.arrays import ArrayKind
from shardwright.formats.shared import blobs, cells, plain
from shardwright.formats.shared.cells import Cells, Spans
from shardwright.formats.shared.ndarrays import Flat, dtype_name

# An array that states its own dtype does so by these codes.
_DTYPES = {8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32", 33: "int32"}
_DTYPES |= {34: "float32", 64: "uint64", 65: "int64", 66: "float64"}
_NUMBERS = {dtype: dtype for dtype in _DTYPES.values()} | {"int": "int64"}
_MAX_RANK = 63
_UINT32_EXTENTS = 2  # a shape's first byte is its rank times 4, plus the log of each extent's width

# The reader gives these to Pillow, which goes by the content, so they take any kind of image file.
_IMAGE, _IMAGES = "png", "list[png]"
_LIST_HEAD = bytes(4)  # reserved

_ONE_BY_ONE = {
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda blob: decimal.Decimal(blob.decode()),
    "pil": blobs.pixels,
    "jpeg_array": blobs.blob_list,
    "jpegarray": blobs.blob_list,
    "list[jpeg]": lambda blob: blobs.blob_list(blob[4:]),
    "list[png]": lambda blob: blobs.blob_list(blob[4:]),
    "list[pil]": lambda blob: list(map(blobs.pixels, blobs.blob_list(blob[4:]))),
}


def encoding_of(field: pa.Field, has_nulls: bool) -> str:
    """Each shard names its own encodings, so only one that holds a null needs JSON for a plain value."""
    kind = arrays.array_kind(field.type)
    if kind and kind.dtype in _NUMBERS:
        return f"ndarray:{kind.dtype}"
    if media.family_of(field.type) == "image":
        return _IMAGE
    if arrays.is_list(field.type) and media.family_of(field.type.value_type) == "image":
        return _IMAGES
    if plain.is_bytes(field.type) or media.is_media(field.type):
        return "bytes"
    if pa.types.is_decimal(field.type):
        return "str_decimal"
    if not plain.is_json(field.type):
        holds_blobs = any(arrays.array_kind(each) or plain.is_bytes(each) for each in plain.types_within(field.type))
        advice = " (it takes arrays and bytes as top-level fields)" if holds_blobs and not kind else ""
        raise plain.refusal("mds", field.name, field.type, advice)
    if plain.is_text(field.type) and not has_nulls:
        return "str"
    if arrays.is_number(field.type) and not has_nulls:
        return "int" if field.type == pa.int64() else dtype_name(field.type)
    return "json"


def fixed_size(encoding: str) -> int | None:
    return np.dtype(_NUMBERS[encoding]).itemsize if encoding in _NUMBERS else None


def encode(column: pa.Array, encoding: str, field: str) -> list[Cells]:
    if encoding == "json":
        return [cells.of_values(plain.json_texts(column))]
    plain.refuse_nulls("mds", field, column)
    if encoding in _NUMBERS:
        return [cells.of_numbers(arrays.to_numpy(column), _NUMBERS[encoding])]
    if encoding == _IMAGES:
        plain.refuse_nulls("mds", f"{field}[]", column.flatten())
        return [cells.repeated(_LIST_HEAD, len(column)), cells.of_values(blobs.of_media_lists(column))]
    if media.is_media(column.type):
        return [cells.of_column(media.contents_of(column))]
    if encoding in ("str", "bytes"):
        return [cells.of_column(column)]
    if encoding == "str_decimal":
        return [cells.of_column(column.cast(pa.string()))]
    flat = Flat.of_column(column, field)
    if flat.ranks.max() > _MAX_RANK:
        raise DataError(f"field {field!r} holds an array of rank {flat.ranks.max()}, and mds allows {_MAX_RANK}")
    return [cells.of_numbers(flat.ranks * 4 + _UINT32_EXTENTS, "u1"), flat.shape_cells("<u4"), flat.data_cells()]


def decode(stored: Spans, encoding: str, field: str, target: pa.DataType | None, allow_pickle: bool) -> pa.Array:
    """`target` is the field's type in our manifest, if there is one."""
    if target is not None and encoding == _IMAGES:
        stored.take(len(_LIST_HEAD))
        return blobs.media_lists(stored.values(), target.value_type)
    if target is not None and media.is_media(target):
        return media.of_contents(stored.binary(), target)
    if encoding in _NUMBERS:
        return stored.numbers(_NUMBERS[encoding])
    if encoding == "str":
        return stored.text()
    if encoding in ("bytes", "jpeg", "png"):
        return stored.binary()
    if encoding.partition(":")[0] == "ndarray":
        return _arrays(stored, field, *encoding.split(":")[1:]).column(target)
    if encoding == "pkl":
        return varying.to_array(blobs.unpickled(stored.values(), field, allow_pickle), field)
    if encoding in _ONE_BY_ONE:
        decoder: Any = _ONE_BY_ONE[encoding]
        decoded = list(map(decoder, stored.values()))
        return varying.to_array(decoded, field) if target is None else values.to_array(decoded, field, target)
    raise DataError(f"field {field!r} has the encoding {encoding!r}, which cannot be read")


def _arrays(stored: Spans, field: str, dtype: str = "", shape: str = "") -> Flat:
    if not dtype:
        dtype, *others = sorted(_DTYPES[code] for code in set(stored.take_numbers("u1").tolist()))
        if others:
            raise DataError(f"field {field!r} holds both {dtype} and {others[0]} arrays")
    kind, rows = ArrayKind("numpy", _NUMBERS[dtype]), len(stored.starts)
    if shape:
        fixed = [int(extent) for extent in shape.split(",")]
        return Flat.of_spans(kind, stored, np.tile(fixed, rows), np.full(rows, len(fixed)))
    ranks, logs = np.divmod(stored.take_numbers("u1").astype(np.int64), 4)
    raw, _ = stored.take(ranks << logs).runs("u1")
    # Extents differ in width from row to row, so each is put together from its bytes.
    widths = np.repeat(1 << logs, ranks)
    extents = np.zeros((len(widths), 8), np.uint8)
    extents[np.arange(8) < widths[:, None]] = raw
    return Flat.of_spans(kind, stored, extents.view("<i8")[:, 0], ranks)
