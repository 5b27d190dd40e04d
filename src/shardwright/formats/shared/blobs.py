"""Other writers' bytes, read with suspicion: indexes, pickles and images."""

import json
import pickle
import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, media, schemas
from shardwright.core.records.offsets import offsets_of
from shardwright.core.storage import Location
from shardwright.formats.base import Shard
from shardwright.formats.shared import naming

_PIXELS = {"I": "<i4", "F": "<f4", "I;16": "<u2"} | dict.fromkeys(
    ("L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB", "HSV"), "u1"
)


def read_index(file: Location, key: str) -> dict[str, Any] | None:
    """A JSON index, if it is one that has this key. One that has it and does not parse is damaged."""
    data = file.read()
    try:
        index = json.loads(data)
    except (ValueError, RecursionError) as error:
        if f'"{key}"'.encode() in data:
            raise DataError(f"{file} is cut off or damaged: {error}") from None
        return None
    return index if isinstance(index, dict) and key in index else None


def listed_file(folder: Location, name: str) -> Location:
    """A file that an index in `folder` lists."""
    inner = name.removeprefix("./")
    if not naming.stays_inside(inner):
        raise DataError(f"it lists {name!r}, which is not a path inside its folder")
    return folder / inner


def unpickled(blobs: Sequence[bytes], field: str, allowed: bool) -> list[Any]:
    if not allowed:
        raise DataError(
            f"field {field!r} is pickled, and unpickling can run any code: "
            "if you trust this dataset, give the input `allow_pickle: true`"
        )
    try:
        return [pickle.loads(blob) for blob in blobs]
    except Exception as error:
        raise DataError(f"field {field!r} cannot be unpickled: {type(error).__name__}: {error}") from None


def pixels(blob: bytes) -> Any:
    """A Pillow image as LitData and MDS both store it, raw, as the array that `numpy.asarray` gives."""
    width, height, mode_size = struct.unpack_from("<3I", blob)
    mode = blob[12 : 12 + mode_size].decode()
    if mode not in _PIXELS:
        raise DataError(f"it holds a raw image in Pillow's mode {mode[:8]!r}, which no array stands for")
    image = np.frombuffer(blob, _PIXELS[mode], offset=12 + mode_size).reshape(height, width, -1)
    return image[..., 0] if image.shape[2] == 1 else image


def blob_list(blob: bytes) -> list[bytes]:
    """A count, as many sizes, and then that many files, as LitData and MDS both store several images."""
    (count,) = struct.unpack_from("<I", blob)
    offsets = np.cumsum([4 + 4 * count, *struct.unpack_from(f"<{count}I", blob, 4)]).tolist()
    if offsets[-1] != len(blob):
        raise ValueError("a list of images has the wrong size")
    return [blob[start:stop] for start, stop in pairwise(offsets)]


def of_media_lists(column: pa.Array) -> list[bytes]:
    """Lists of media that hold no null, each as `blob_list` reads it."""
    items, lengths = arrays.list_parts(column)
    files = media.contents_of(items).to_pylist()
    lists = (files[start:stop] for start, stop in pairwise(offsets_of(lengths).tolist()))
    return [b"".join([struct.pack(f"<{len(each) + 1}I", len(each), *map(len, each)), *each]) for each in lists]


def media_lists(stored: Sequence[bytes], item_type: pa.DataType) -> pa.Array:
    """The reverse of `of_media_lists`."""
    lists = list(map(blob_list, stored))
    files = arrays.from_bytes([file for each in lists for file in each], text=False)
    return arrays.list_array(media.of_contents(files, item_type), list(map(len, lists)))


def as_stored(table: pa.Table, shard: Shard) -> pa.Table:
    """The table in the types that our manifest states, if there is one."""
    return table if shard.schema is None else schemas.conform(table, shard.schema)
