"""Megatron's indexed datasets: bare tokens in a `.bin`, and where each sequence lies in an `.idx`."""

import os
import struct
import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.manifest import sidecar_name
from shardwright.core.records import arrays
from shardwright.core.records.offsets import offsets_of
from shardwright.core.storage import Location
from shardwright.core.storage.locks import Descriptor
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Shard, Stretch
from shardwright.formats.shared import naming
from shardwright.formats.shared.shards import check_rows, naming_damage, read_range, size_of
from shardwright.formats.shared.tokens import TokenFormat, TokenSpan, stored_dtype, write_tokens

if TYPE_CHECKING:
    from shardwright.recipe.sections import Output

_MAGIC = b"MMIDIDX\x00\x00"
# Magic, version, dtype code, sequences, document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
_TABLE_BYTES = 4 << 20
_BLOCK_DOCUMENTS = 128
_REMEMBERED_BLOCKS = 2048


class Megatron(TokenFormat):
    name = "megatron"
    suffix = ".bin"
    sidecars = (".idx",)
    dtypes = ("uint8", "uint16", "int32", "int64")
    wide = "int32"

    def __init__(self, output: "Output", largest_token: int | None = None) -> None:
        super().__init__(output, largest_token)
        if output.filename and not output.filename.endswith(self.suffix):
            raise RecipeError("output.filename: Megatron opens only files whose names end in .bin")

    @property
    def filename(self) -> str:
        # Megatron caches its sample order by path.
        return "shard-{index:05d}-{digest}.bin"

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        dtype, lengths = stored_dtype(schema), write_tokens(sink, tables, chunk)
        header = _HEADER.pack(_MAGIC, 1, _CODES[dtype.name], len(lengths), len(lengths) + 1)
        pointers = offsets_of(lengths)[:-1] * dtype.itemsize
        boundaries = np.arange(len(lengths) + 1, dtype="<i8")
        columns = (lengths.astype("<i4"), pointers.astype("<i8"), boundaries)
        return Encoded(sidecars={".idx": b"".join([header, *(column.data for column in columns)])})

    @classmethod
    def recognises(cls, file: Location) -> bool:
        with suppress(FileNotFoundError, IsADirectoryError):
            return _index_of(file).read(0, len(_MAGIC)) == _MAGIC
        return False

    @classmethod
    def find(cls, folder: Location, names: Sequence[str]) -> list[Shard] | None:
        indexed = [sidecar_name(name, cls.suffix) for name in names if name.endswith(".idx")]
        if not any(cls.recognises(folder / name) for name in indexed[:3]):
            return None
        # Half a pair is listed too, so that reading it names the half that is missing.
        files = {name for name in (*indexed, *names) if name.endswith(cls.suffix) and name[0] != "."}
        return [Shard(folder / name) for name in naming.in_natural_order(files)]

    @classmethod
    def _declared_span(cls, file: Location) -> TokenSpan:
        index = _Index.open(file)
        last = index.token_offsets(max(index.rows - 1, 0), index.rows)
        return TokenSpan(0, int(last[-1]), index.dtype)

    @classmethod
    def document_index(cls, shard: Shard, descriptor: Descriptor) -> "_Documents":
        size, header = os.fstat(descriptor.number).st_size, os.pread(descriptor.number, _HEADER.size, 0)
        return _Documents(_Index.of(_index_of(shard.location), size, header), descriptor, ours=bool(shard.files))

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        index = _Index.open(shard.location)
        check_rows(shard, index.rows)
        return [
            Stretch(row, row + len(offsets) - 1, int(offsets[-1] - offsets[0]) * index.dtype.itemsize)
            for row, offsets in index.runs(0, index.rows, size)
        ]

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        index, span = _Index.open(shard.location), cls.token_span(shard)
        check_rows(shard, index.rows)
        for _, offsets in index.runs(start, index.rows if stop is None else min(stop, index.rows), _TABLE_BYTES):
            tokens = cls._read_tokens(shard, span, int(offsets[0]), int(offsets[-1]))
            yield pa.Table.from_arrays([arrays.list_array(tokens, np.diff(offsets))], [arrays.TOKENS])


def _index_of(file: Location) -> Location:
    return file.with_name(sidecar_name(file.name, ".idx"))


@frozen
class _Index:
    """An `.idx` file, read a window at a time: one can describe a billion sequences."""

    location: Location
    rows: int
    boundaries: int
    dtype: np.dtype[Any]

    @classmethod
    def open(cls, file: Location) -> "_Index":
        location = _index_of(file)
        with naming_damage(location, "Megatron index"):
            return cls.of(location, size_of(location), read_range(location, 0, _HEADER.size))

    @classmethod
    def of(cls, location: Location, size: int, header: Any) -> "_Index":
        with naming_damage(location, "Megatron index"):
            magic, version, code, rows, boundaries = _HEADER.unpack(header)
            dtype = next((name for name, each in _CODES.items() if each == code), None)
            if (magic, version) != (_MAGIC, 1) or dtype is None:
                raise ValueError("its header is not that of integer tokens in version 1")
            expected = _HEADER.size + 12 * rows + 8 * boundaries
            if size not in (expected, expected + rows):  # a multimodal index adds a byte for each sequence
                raise ValueError(f"it has {size} bytes, and its {rows} sequences need {expected}")
        return cls(location, rows, boundaries, np.dtype(dtype))

    def token_offsets(self, start: int, stop: int) -> npt.NDArray[np.int64]:
        """Where each of these sequences starts, in tokens, and where the last one ends."""
        before = max(start - 1, 0)  # the sequence before, to check that this window carries on from it
        lengths = self._column(_HEADER.size, "<i4", before, stop)
        pointers = self._column(_HEADER.size + 4 * self.rows, "<i8", before, stop)
        offsets = offsets_of(lengths) + (pointers[0] // self.dtype.itemsize if before else 0)
        if offsets[0] < 0 or np.any(lengths < 0) or np.any(pointers != offsets[:-1] * self.dtype.itemsize):
            raise DataError(f"{self.location} is damaged: its lengths and offsets disagree")
        return offsets[start - before :]

    def runs(self, start: int, stop: int, size: int) -> Iterator[tuple[int, npt.NDArray[np.int64]]]:
        """These sequences in runs of about `size` bytes: each run's first row, and its `token_offsets`."""
        for window in range(start, stop, 1 << 20):
            offsets = self.token_offsets(window, min(window + (1 << 20), stop))
            row = 0
            while row < len(offsets) - 1:
                end = np.searchsorted(offsets, offsets[row] + size // self.dtype.itemsize, "right") - 1
                end = max(int(end), row + 1)
                yield window + row, offsets[row : end + 1]
                row = end

    def _column(self, place: int, dtype: str, start: int, stop: int) -> npt.NDArray[Any]:
        width = np.dtype(dtype).itemsize
        return np.frombuffer(read_range(self.location, place + start * width, place + stop * width), dtype)


class _Documents:
    """Finds documents by a binary search of the file: first for a block of them, then within that block.

    It remembers where the blocks that it looked at begin, so most later searches take a single read.
    """

    def __init__(self, index: _Index, descriptor: Descriptor, ours: bool) -> None:
        self._index, self._file, self._width = index, descriptor, index.dtype.itemsize
        self._pointers_at = _HEADER.size + 4 * index.rows
        self._count = index.boundaries - 1  # the last boundary begins no document
        # Each of our documents is one sequence. Another writer's may have several, or none.
        self._ours = ours
        self._blocks = array("q", [0, -(-self._count // _BLOCK_DOCUMENTS)])
        self._first_bytes = array("q", [-1, sys.maxsize])

    def starts(self, start: int, stop: int) -> list[int]:
        width, read = self._width, self._sequence_bytes if self._ours else self._document_bytes
        found: list[int] = []
        low, high = start * width, stop * width
        try:
            known = bisect_left(self._first_bytes, low)
            block, after = self._blocks[known - 1], self._blocks[known]
            while after - block > 1:
                middle = (block + after) // 2
                byte = next(iter(read(middle * _BLOCK_DOCUMENTS, 1)), sys.maxsize)
                self._remember(middle, byte)
                block, after = (middle, after) if byte < low else (block, middle)
            for first in range(block * _BLOCK_DOCUMENTS, self._count, _BLOCK_DOCUMENTS):
                places = read(first, _BLOCK_DOCUMENTS)
                for byte in places[bisect_left(places, low) :]:
                    if byte >= high:
                        return found
                    found.append(byte // width)
        except (IndexError, TypeError, ValueError):
            raise DataError(f"{self._index.location} is damaged: its documents and sequences disagree") from None
        return found

    def _remember(self, block: int, first_byte: int) -> None:
        if len(self._blocks) < _REMEMBERED_BLOCKS:
            place = bisect_left(self._blocks, block)
            self._blocks.insert(place, block)
            self._first_bytes.insert(place, first_byte)

    def _sequence_bytes(self, first: int, count: int) -> Sequence[int]:
        """Where so many sequences begin in the `.bin`, or as many as there are."""
        left = self._index.rows - first
        if first < 0 or left < 0:
            raise IndexError(first)
        size = 8 * (count if count < left else left)
        return memoryview(os.pread(self._file.number, size, self._pointers_at + 8 * first)).cast("q")

    def _document_bytes(self, first: int, count: int) -> Sequence[int]:
        """The same for documents. Empty ones at the end have no sequence to begin with, and are left out."""
        rows, size = self._index.rows, 8 * min(count, self._count - first)
        sequences = np.frombuffer(os.pread(self._file.number, size, self._pointers_at + 8 * (rows + first)), "<i8")
        base, last = int(sequences[0]), int(sequences[-1])
        pointers = np.asarray(self._sequence_bytes(base, max(last + 1 - base, 0)))
        return cast(Sequence[int], pointers[sequences[: sequences.searchsorted(rows)] - base].data)
