"""Members for images, sounds and videos. Readers pick a decoder by the suffix, so it follows each file's content."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, media
from shardwright.core.records.offsets import offsets_of
from shardwright.formats.shared import cells, plain
from shardwright.formats.shared.cells import Cells, Mask

ANY_SUFFIX = "*"
"""Ends a member's name in place of the file's own suffix."""

ADDED_BYTES = 12
"""The most that a file's suffix, and its place in a list, add to the name."""


def holds(arrow_type: pa.DataType) -> bool:
    return media.is_media(arrow_type.value_type if arrays.is_list(arrow_type) else arrow_type)


def is_named(name: str, found: str, arrow_type: pa.DataType) -> bool:
    """Whether a member that was `found` is one of those that `name` stands for."""
    stem, dot, suffix = name.rpartition(".")
    place = r"\d+\." if arrays.is_list(arrow_type) else ""
    return bool(re.fullmatch(re.escape(stem + dot) + place + (r"[^.]+" if suffix == ANY_SUFFIX else suffix), found))


def encode(name: str, column: pa.Array, field: str) -> Iterator[tuple[Any, list[Cells], Mask]]:
    """As `MemberRule.encode`. A list has a member for each of its files: `pages.0.png`, `pages.1.jpg`."""
    stem, dot, suffix = name.rpartition(".")
    if not arrays.is_list(column.type):
        names = [
            stem + dot + (each.suffix if each and suffix == ANY_SUFFIX else suffix) for each in media.unpack(column)
        ]
        yield np.array(names, "S"), [cells.of_column(media.contents_of(column))], ~arrays.nulls_of(column)
        return
    files, lengths = arrays.list_parts(column)
    plain.refuse_nulls("webdataset", field, column)
    plain.refuse_nulls("webdataset", f"{field}[]", files)
    starts = offsets_of(lengths)[:-1]
    for place in range(lengths.max()):
        rows = np.flatnonzero(lengths > place)
        own = arrays.spread(files.take(arrays.from_numpy(starts[rows] + place)), rows.tolist(), len(column))
        yield from encode(f"{stem}{dot}{place}.{suffix}", own, field)


def decode(name: str, samples: Sequence[Mapping[str, bytes]], arrow_type: pa.DataType) -> pa.Array:
    found = [[data for each, data in sample.items() if is_named(name, each, arrow_type)] for sample in samples]
    files = arrays.from_bytes([file for each in found for file in each], text=False)
    if arrays.is_list(arrow_type):
        return arrays.list_array(media.of_contents(files, arrow_type.value_type), list(map(len, found)))
    return media.of_contents(
        arrays.spread(files, [row for row, each in enumerate(found) if each], len(found)), arrow_type
    )
