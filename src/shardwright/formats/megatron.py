"""Megatron's indexed datasets: bare tokens in a `.bin`, and where each sequence lies in an `.idx`."""

import os
import struct
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.manifest import sidecar_name
from shardwright.core.records import arrays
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
_BLOCK_DOCUMENTS = 256
_REMEMBERED_BLOCKS = 1024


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
        pointers = arrays.offsets_of(lengths)[:-1] * dtype.itemsize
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
        return _Documents(_Index.open(shard.location), descriptor, ours=bool(shard.files))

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


@dataclass(frozen=True)
class _Index:
    """An `.idx` file, read a window at a time: one can describe a billion sequences."""

    location: Location
    rows: int
    boundaries: int
    dtype: np.dtype[Any]

    @classmethod
    def open(cls, file: Location) -> "_Index":
        location = _index_of(file)
        size = size_of(location)
        with naming_damage(location, "Megatron index"):
            magic, version, code, rows, boundaries = _HEADER.unpack(read_range(location, 0, _HEADER.size))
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
        offsets = arrays.offsets_of(lengths) + (pointers[0] // self.dtype.itemsize if before else 0)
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
    """Finds documents by a binary search of the file: first for a block of them, then within that block."""

    def __init__(self, index: _Index, descriptor: Descriptor, ours: bool) -> None:
        self._location, self._width = index.location, index.dtype.itemsize
        # Each of our documents is one sequence. Another writer's may have several, or none.
        self._read = partial(_sequence_bytes if ours else _document_bytes, index, descriptor)
        self._blocks = range(0, index.boundaries - 1, _BLOCK_DOCUMENTS)  # the last boundary begins no document
        self._byte_of = lru_cache(_REMEMBERED_BLOCKS)(partial(_first_byte, self._read))

    def starts(self, start: int, stop: int) -> list[int]:
        width, blocks = self._width, self._blocks
        found: list[int] = []
        low, high = start * width, stop * width
        try:
            block = blocks[(bisect_left(blocks, low, key=self._byte_of) or 1) - 1]
            while block < blocks.stop:
                places = self._read(block, _BLOCK_DOCUMENTS)
                for byte in places[bisect_left(places, low) :]:
                    if byte >= high:
                        return found
                    found.append(byte // width)
                block += _BLOCK_DOCUMENTS
        except (IndexError, TypeError, ValueError):
            raise DataError(f"{self._location} is damaged: its documents and sequences disagree") from None
        return found


def _sequence_bytes(index: _Index, file: Descriptor, first: int, count: int) -> Sequence[int]:
    """Where so many sequences begin in the `.bin`, or as many as there are."""
    if not 0 <= first <= index.rows:
        raise IndexError(first)
    size = 8 * min(count, index.rows - first)
    return memoryview(os.pread(file.number, size, _HEADER.size + 4 * index.rows + 8 * first)).cast("q")


def _document_bytes(index: _Index, file: Descriptor, first: int, count: int) -> Sequence[int]:
    """The same for documents. Empty ones at the end have no sequence to begin with, and are left out."""
    size = 8 * min(count, index.boundaries - 1 - first)
    sequences = np.frombuffer(os.pread(file.number, size, _HEADER.size + 12 * index.rows + 8 * first), "<i8")
    base, last = int(sequences[0]), int(sequences[-1])
    pointers = np.asarray(_sequence_bytes(index, file, base, max(last + 1 - base, 0)))
    return cast(Sequence[int], pointers[sequences[: sequences.searchsorted(index.rows)] - base].data)


def _first_byte(read: Callable[[int, int], Sequence[int]], document: int) -> int:
    return next(iter(read(document, 1)), sys.maxsize)
