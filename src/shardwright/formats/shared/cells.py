"""Rows of bytes, put together and taken apart a whole column at a time.

LitData, MDS and tar all store a record as a few byte strings end to end. A column of *cells* is an
Arrow array with one byte string for each row, so that Arrow's kernels do the work of a row loop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays
from shardwright.core.records.offsets import offsets_of

Cells: TypeAlias = pa.LargeBinaryArray
Integers = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

BLOCK_BYTES = 4 << 20

# Above this size it is cheaper to write a row's cells one by one than to copy them together.
_LARGE_ROW_BYTES = 32 << 10


def cut(data: Any, offsets: npt.ArrayLike) -> Cells:
    """A buffer cut at the offsets, without a copy."""
    ends = np.ascontiguousarray(offsets, np.int64)
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, buffers)


def of_values(values: Sequence[bytes]) -> Cells:
    return cut(b"".join(values), offsets_of(np.fromiter(map(len, values), np.int64, len(values))))


def repeated(value: bytes, count: int) -> Cells:
    return cut(value * count, np.arange(count + 1) * len(value))


def of_numbers(numbers: npt.NDArray[Any], dtype: npt.DTypeLike) -> Cells:
    """One cell for each number, or for each row of a matrix."""
    data = np.ascontiguousarray(numbers, dtype)
    return cut(data.reshape(-1).view(np.uint8), np.arange(len(data) + 1) * data[:1].nbytes)


def of_runs(numbers: npt.NDArray[Any], lengths: Integers) -> Cells:
    """One cell for each run of numbers."""
    return cut(np.ascontiguousarray(numbers).view(np.uint8), offsets_of(lengths) * numbers.itemsize)


def of_column(column: pa.Array) -> Cells:
    """Strings or bytes as they are. A null is an empty cell."""
    cells = column.cast(pa.large_binary())
    return only(cut(_data(cells), _offsets(cells)), ~arrays.nulls_of(column))


def buffers(cells: Cells) -> Iterator[pa.Buffer]:
    """Each cell where it lies. Indexing the array, or looping over it, would copy each."""
    data = _data(cells)
    return (data[start:stop] for start, stop in pairwise(_offsets(cells).tolist()))


def sizes(cells: Cells) -> Integers:
    return np.diff(_offsets(cells))


def total_sizes(columns: Sequence[Cells]) -> Integers:
    return np.sum([sizes(cells) for cells in columns], axis=0)


def choose(mask: Mask, cells: Cells, others: Cells) -> Cells:
    import pyarrow.compute as pc

    return cells if mask.all() else pc.if_else(arrays.from_numpy(mask), cells, others)


def only(cells: Cells, mask: Mask) -> Cells:
    """The cells that the mask picks, and empty ones for the rest."""
    return choose(mask, cells, repeated(b"", len(cells)))


def join(columns: Sequence[Cells]) -> Cells:
    """Each row's cells end to end."""
    import pyarrow.compute as pc

    if len(columns) == 1:
        return columns[0]
    return pc.binary_join_element_wise(*columns, repeated(b"", len(columns[0])))


def merge(cells: Cells, lengths: Integers) -> Cells:
    """Each run of consecutive cells as one."""
    return cut(_data(cells), _offsets(cells)[offsets_of(lengths)])


def blocks(offsets: Integers) -> Iterator[tuple[int, int]]:
    """Ranges of rows of about `BLOCK_BYTES`, given where each row starts and the last one ends."""
    starts = np.flatnonzero(np.diff(offsets[:-1] // BLOCK_BYTES, prepend=-1))
    return pairwise([*starts.tolist(), len(offsets) - 1])


def row_bytes(columns: Sequence[Cells]) -> Iterator[pa.Buffer]:
    """All rows end to end, in pieces."""
    offsets = offsets_of(total_sizes(columns))
    for start, stop in blocks(offsets):
        block = [cells[start:stop] for cells in columns]
        if offsets[stop] - offsets[start] >= _LARGE_ROW_BYTES * (stop - start):
            for row in zip(*map(buffers, block), strict=True):
                yield from row
        else:
            rows = join(block)
            ends = _offsets(rows)
            yield _data(rows)[ends[0] : ends[-1]]


def _offsets(cells: Cells) -> Integers:
    return np.frombuffer(cells.buffers()[1], np.int64, len(cells) + 1, cells.offset * 8)


def _data(cells: Cells) -> pa.Buffer:
    return cells.buffers()[2] or pa.py_buffer(b"")


@dataclass
class Spans:
    """A stretch of one buffer for each row, read from the front. Raises `ValueError` past its end."""

    data: npt.NDArray[np.uint8]
    starts: Integers
    stops: Integers

    @classmethod
    def between(cls, data: Any, offsets: Integers) -> "Spans":
        return cls(np.frombuffer(data, np.uint8), offsets[:-1], offsets[1:])

    @property
    def sizes(self) -> Integers:
        return self.stops - self.starts

    def take(self, sizes: Any) -> "Spans":
        """Split off so many bytes from each row."""
        front = Spans(self.data, self.starts, self.starts + sizes)
        if (front.stops > self.stops).any() or (front.sizes < 0).any():
            raise ValueError("a value runs past the end of its row")
        self.starts = front.stops
        return front

    def take_numbers(self, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        """Split off one number from each row."""
        width = np.dtype(dtype).itemsize
        return self.data[self.take(width).starts[:, None] + np.arange(width)].view(dtype)[:, 0]

    def take_sizes(self) -> Integers:
        return self.take_numbers("<u4").astype(np.int64)

    def finish(self) -> None:
        if self.sizes.any():
            raise ValueError("a row holds more bytes than its values")

    def numbers(self, dtype: npt.DTypeLike) -> pa.Array:
        numbers = self.take_numbers(dtype)
        self.finish()
        return arrays.from_numpy(numbers)

    def cells(self) -> Cells:
        if (self.starts[1:] == self.stops[:-1]).all():
            return cut(self.data, np.append(self.starts, self.stops[-1]))
        with_gaps = cut(self.data, np.stack([self.starts, self.stops], axis=1).reshape(-1))
        return with_gaps.take(arrays.from_numpy(np.arange(0, len(with_gaps), 2)))

    def binary(self) -> pa.Array:
        return self.cells().cast(pa.binary())

    def text(self) -> pa.Array:
        return self.cells().cast(pa.string())

    def values(self) -> list[bytes]:
        return self.cells().to_pylist()

    def runs(self, dtype: npt.DTypeLike) -> tuple[npt.NDArray[Any], Integers]:
        """All rows' numbers, and how many each has."""
        lengths, spare = np.divmod(self.sizes, np.dtype(dtype).itemsize)
        if spare.any():
            raise ValueError(f"a value is not a whole number of {np.dtype(dtype).name} items")
        cells = self.cells()
        ends = _offsets(cells)
        numbers = np.frombuffer(_data(cells)[ends[0] : ends[-1]], dtype)
        return np.require(numbers, np.dtype(dtype).newbyteorder("="), "A"), lengths
