"""Columns that hold their values as JSON text, because no Arrow type would give them back as they were.

Like an array, such a column is a struct known by its field names. A recipe calls this type `any`:

    struct<shardwright.json: string>

`varying` adds two notes after the text, which the plan reads and no format stores.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays

TEXT = "shardwright.json"
ANY = pa.struct([(TEXT, pa.string())])


def is_json_text(arrow_type: pa.DataType) -> bool:
    return pa.types.is_struct(arrow_type) and arrow_type.num_fields > 0 and arrow_type[0].name == TEXT


def is_within(arrow_type: pa.DataType) -> bool:
    """Whether the type is JSON text, or holds some at any depth."""
    return arrays.holds(arrow_type, is_json_text)


def size_of(value: Any, levels: int = arrays.MAX_DEPTH) -> int:
    """The bytes that the value would take in Arrow. Raises `ValueError` unless `decode` would give it back."""
    if isinstance(value, str):
        return len(value.encode())
    if value is None or isinstance(value, bool):
        return 0 if value is None else 1
    if isinstance(value, (int, float)):
        return 8
    if levels and isinstance(value, list):
        return sum([size_of(each, levels - 1) for each in value])
    if levels and isinstance(value, (dict, Mapping)):
        try:
            "".join(value).encode()
        except TypeError:
            raise ValueError("a key is not a string") from None
        return sum([size_of(each, levels - 1) for each in value.values()])
    if isinstance(value, np.generic) and (value.dtype.kind in "biu" or value.dtype.char in "ef"):
        return value.itemsize
    raise ValueError("it is not a JSON value")


def fits(value: Any, levels: int = arrays.MAX_DEPTH) -> bool:
    """Whether `any` takes it. Unlike `size_of`, this refuses NaN and infinity, which other parsers do not read."""
    try:
        size_of(value, levels)
        json.dumps(value, allow_nan=False, default=_native)
    except ValueError:
        return False
    return True


def nonfinite(column: pa.Array) -> npt.NDArray[np.bool_]:
    """Which values hold NaN or an infinity. Only the text that `varying` makes can."""
    import pyarrow.compute as pc

    found = arrays.to_numpy(pc.match_substring_regex(texts_of(column), "NaN|Infinity").fill_null(False)).copy()
    found[found] = [not fits(value) for value in decode(column.filter(arrays.from_numpy(found)))]
    return found


def dump(value: Any) -> bytes:
    """Compact JSON. Python's own encoder, unlike orjson, keeps integers of any size."""
    return _ENCODER.encode(value).encode()


def encode(values: Sequence[Any]) -> pa.Array:
    """Values that `size_of` accepts, as a column of the type `any`."""
    texts = arrays.from_bytes([b"" if value is None else dump(value) for value in values], text=True)
    return arrays.struct_array([texts], [TEXT], [value is None for value in values])


def decode(column: pa.Array) -> list[Any]:
    """The reverse of `encode`."""
    return json.loads(f"[{','.join(text or 'null' for text in texts_of(column).to_pylist())}]")


def texts_of(column: pa.Array) -> pa.Array:
    return column.flatten()[0]


def of_texts(texts: pa.Array) -> pa.Array:
    """The reverse of `texts_of`."""
    return arrays.struct_array([texts], [TEXT], arrays.nulls_of(texts))


def _native(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else dict(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False, default=_native)
