"""The layout that LitData and MDS share: a count, N+1 offsets (all uint32), then N rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records import arrays
from shardwright.core.records.offsets import offsets_of
from shardwright.core.storage import Location
from shardwright.formats.base import ChunkSpec, Shard, Stretch
from shardwright.formats.shared import cells, codecs
from shardwright.formats.shared.cells import Cells, Integers, Spans
from shardwright.formats.shared.shards import check_rows, naming_damage, read_range, size_of
from shardwright.formats.shared.spool import spooled

MAX_BYTES = 2**32 - 1
_TOO_LARGE = "the format's offsets have 32 bits, so a chunk must stay under 4 GiB: make `chunk` smaller"


def check_plan(chunk: ChunkSpec) -> None:
    size = header_bytes(chunk.rows) + (chunk.size or 0)
    if size > MAX_BYTES:
        raise RecipeError(f"chunk {chunk.index} of {chunk.split} would take {size:,} bytes, but {_TOO_LARGE}")


def checked_size(size: int) -> int:
    """Refuse a chunk that turns out too large only as it is written, which the plan could not foresee."""
    if size > MAX_BYTES:
        raise DataError(f"a chunk takes {size:,} bytes or more, but {_TOO_LARGE}")
    return size


def header_bytes(rows: int) -> int:
    return 4 * (rows + 2)


def header(row_sizes: Integers, gap: int = 0) -> bytes:
    """`gap` is the size of what stands between the header and the first row."""
    offsets = offsets_of(row_sizes) + header_bytes(len(row_sizes)) + gap
    checked_size(offsets[-1])
    return np.append(len(row_sizes), offsets).astype("<u4").tobytes()


@contextmanager
def measured(blocks: Iterable[Sequence[Cells]]) -> Iterator[tuple[Integers, Iterator[Any]]]:
    """Every row's size, and then the rows' bytes. Each block holds the columns of some rows."""
    sizes = []

    def tables() -> Iterator[pa.Table]:
        total = 0
        for columns in blocks:
            sizes.append(cells.total_sizes(columns))
            total += int(sizes[-1].sum())
            checked_size(total)
            yield pa.Table.from_arrays(columns, [""] * len(columns))

    with spooled(tables()) as again:
        columns = ([arrays.single(column) for column in table.columns] for table in again)
        yield np.concatenate(sizes), (data for each in columns for data in cells.row_bytes(each))


@contextmanager
def opened(shard: Shard, kind: str) -> Iterator[Location]:
    """The shard or, if its details name a `compression` of the whole file, a copy of the `bytes` within."""
    compression, size = shard.details.get("compression"), shard.details.get("bytes", 0)
    with naming_damage(shard.location, kind), codecs.decompressed(shard.location, compression, size) as file:
        yield file


def in_one_piece(shard: Shard) -> list[Stretch]:
    """The one stretch of a shard that is compressed whole; none for any other."""
    return [Stretch(0, shard.rows, shard.details["bytes"])] if shard.rows and "compression" in shard.details else []


def row_range(shard: Shard, count: int, start: int, stop: int | None) -> tuple[int, int]:
    """The rows to read of a chunk that says it has `count`."""
    check_rows(shard, count)
    stop = count if stop is None else min(stop, count)
    return min(start, stop), stop


def read_words(file: Location, position: int, count: int) -> Integers:
    return np.frombuffer(read_range(file, position, position + 4 * count), "<u4").astype(np.int64)


def read_offsets(file: Location, position: int, start: int, stop: int) -> Integers:
    """Where rows `start` to `stop` begin and the last one ends, from the table at `position`."""
    offsets = read_words(file, position + 4 * start, stop - start + 1)
    if (np.diff(offsets) < 0).any():
        raise ValueError("its offsets are out of order")
    return offsets


def read(shard: Shard, file: Location, start: int, stop: int | None) -> Iterator[Spans]:
    """`file` is the shard, or its decompressed copy."""
    count = int(read_words(file, 0, 1)[0])
    start, stop = row_range(shard, count, start, stop)
    size, expected = size_of(file), read_words(file, 4 + 4 * count, 1)[0]
    if size != expected:
        raise ValueError(f"it has {size:,} bytes, and its header says {expected:,}")
    offsets = read_offsets(file, 4, start, stop)
    if offsets[0] < header_bytes(count):
        raise ValueError("a row starts inside the header")
    for first, last in cells.blocks(offsets):
        ends = offsets[first : last + 1]
        yield Spans.between(read_range(file, int(ends[0]), int(ends[-1])), ends - ends[0])
