"""Staged records: files of Arrow blocks, each with its own schema and checksum."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.frozen import frozen
from shardwright.core.records import arrays
from shardwright.core.records.flat_columns import FlatColumn
from shardwright.core.storage import Location
from shardwright.core.storage.mapping import mapped
from shardwright.engine.cache import Cache, DamagedCache, borrowing

_BLOCK_BYTES = 4 << 20
_LARGE_BYTES = 1 << 20
"""A table of this size is a block by itself, since joining it to others would only copy it."""
_ALIGNMENT = 64


class StoredBlock(NamedTuple):
    file: str
    """Relative to the cache."""
    offset: int
    size: int
    rows: int
    checksum: str
    borrowed: int = 0
    """How many bytes of its table are in input files, and not among these."""

    @property
    def table_size(self) -> int:
        return self.size + self.borrowed


class BlockList(Sequence[StoredBlock]):
    """A list of millions of blocks, in a third of the memory."""

    def __init__(self, blocks: Sequence[StoredBlock] = ()) -> None:
        width = max((len(block.file) for block in blocks), default=1)
        types = (f"S{width}", "i8", "i8", "i8", "S32", "i8")
        self.array = np.array(list(blocks), list(zip(StoredBlock._fields, types, strict=True)))

    @classmethod
    def joined(cls, lists: Iterable["BlockList"]) -> "BlockList":
        whole = cls()
        whole.array = np.concatenate([whole.array, *(each.array for each in lists)])
        return whole

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[number] for number in range(len(self))[place]]
        file, offset, size, rows, checksum, borrowed = self.array[place].item()
        return StoredBlock(file.decode(), offset, size, rows, checksum.decode(), borrowed)


class BlockWriter:
    def __init__(self, stream: BinaryIO, file: str) -> None:
        self.blocks: list[StoredBlock] = []
        self.closed = False  # Arrow asks
        self._stream, self._file = stream, file
        self._hasher = digests.Hasher()

    def add(self, table: pa.Table, borrowed: int = 0) -> StoredBlock:
        offset = self._stream.tell()
        self._hasher.reset()
        with pa.ipc.new_stream(self, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        size = self._stream.tell() - offset
        self.blocks.append(StoredBlock(self._file, offset, size, table.num_rows, self._hasher.hexdigest(), borrowed))
        self._stream.write(bytes(-size % _ALIGNMENT))
        return self.blocks[-1]

    def add_bytes(self, data: memoryview, rows: int) -> StoredBlock:
        """A block that is no Arrow table."""
        block = StoredBlock(self._file, self._stream.tell(), len(data), rows, digests.of_bytes(data))
        self._stream.writelines([data, bytes(-len(data) % _ALIGNMENT)])
        return block

    def write(self, data: bytes) -> int:
        """For Arrow, which hands over its buffers without a copy."""
        self._hasher.update(data)
        return self._stream.write(data)


@contextmanager
def writing(cache: Location, file: str) -> Iterator[BlockWriter]:
    """The file gets its name only if the body succeeds."""
    place = cache / file
    with place.scratch() as scratch:
        with open(scratch, "wb", buffering=1 << 18) as stream:
            yield BlockWriter(stream, file)
        place.put(scratch, durable=False)


class LazyFile(ExitStack):
    """`writing`, for a file that is made only if it gets a block."""

    def __init__(self, cache: Location, file: str | None) -> None:
        super().__init__()
        self._root, self._file = cache, file

    @cached_property
    def writer(self) -> BlockWriter:
        assert self._file is not None
        return self.enter_context(writing(self._root, self._file))


def joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, with small neighbours of one schema joined into tables that are worth a block."""
    waiting: list[pa.Table] = []
    waiting_bytes = 0
    for table in chain.from_iterable(map(_large_parts, tables)):
        size = table.get_total_buffer_size()
        large = size >= _LARGE_BYTES
        if waiting and (large or not table.schema.equals(waiting[0].schema, check_metadata=True)):
            yield arrays.stacked(waiting).combine_chunks()
            waiting, waiting_bytes = [], 0
        waiting.append(table)
        waiting_bytes += size
        if large or waiting_bytes >= _BLOCK_BYTES:
            yield arrays.stacked(waiting).combine_chunks()
            waiting, waiting_bytes = [], 0
    if waiting:
        yield arrays.stacked(waiting).combine_chunks()


def _large_parts(table: pa.Table) -> list[pa.Table]:
    batches = table.to_batches()
    if len(batches) > 1 and table.nbytes >= len(batches) * _LARGE_BYTES:
        return [pa.Table.from_batches([batch]) for batch in batches if len(batch)]
    return [table]


@frozen
class LoadedBlock:
    table: pa.Table
    lenders: Collection[borrowing.Lender] = ()

    @cached_property
    def flat_columns(self) -> dict[str, FlatColumn]:
        """Kept with the block, since a shuffle comes back to it for every window."""
        found = zip(self.table.column_names, map(FlatColumn.of, map(arrays.single, self.table.columns)), strict=True)
        return {name: column for name, column in found if column}


class _Recent:
    """The blocks that were used last, up to so many bytes."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self._bytes = most_bytes, 0
        self._kept: OrderedDict[StoredBlock, LoadedBlock] = OrderedDict()

    def get(self, block: StoredBlock, load: Callable[[StoredBlock], LoadedBlock]) -> LoadedBlock:
        # Popping and putting back marks it recent, and is safe where tasks are threads.
        loaded = self._kept.pop(block, None)
        if loaded is None:
            loaded = load(block)
            self._bytes += block.table_size
        self._kept[block] = loaded
        while self._bytes > self.most_bytes and len(self._kept) > 1:
            self._bytes -= self._kept.popitem(last=False)[0].table_size
        return loaded


class BlockReader:
    """Checks each block it loads, and keeps the most recent `keep_bytes` of them. Local ones are mapped."""

    def __init__(self, cache: Location, keep_bytes: int) -> None:
        self._cache, self._recent = cache, _Recent(keep_bytes)
        self._lenders: set[borrowing.Lender] = set()

    @contextmanager
    def watching(self) -> Iterator[Self]:
        """For work whose result is stored. Raises `DamagedCache` if an input file that it used changed meanwhile."""
        own = copy.copy(self)
        own._lenders = set()
        try:
            yield own
        finally:
            for lender in own._lenders:
                lender.check()

    def loaded(self, block: StoredBlock) -> LoadedBlock:
        loaded = self._recent.get(block, self._load)
        self._lenders.update(loaded.lenders)
        return loaded

    def table(self, block: StoredBlock) -> pa.Table:
        return self.loaded(block).table

    def can_keep(self, blocks: Iterable[StoredBlock]) -> bool:
        return sum(block.table_size for block in blocks) <= self._recent.most_bytes

    def _load(self, block: StoredBlock) -> LoadedBlock:
        table = pa.ipc.open_stream(self.checked(block)).read_all()
        return LoadedBlock(*borrowing.filled(table, Cache(self._cache))) if block.borrowed else LoadedBlock(table)

    def is_whole(self, block: StoredBlock) -> bool:
        try:
            (self._load if block.borrowed else self.checked)(block)
        except DamagedCache:
            return False
        return True

    def checked(self, block: StoredBlock) -> pa.Buffer:
        """Its bytes."""
        place = self._cache / block.file
        try:
            if place.is_local:
                data = mapped(place.url, block.offset, block.size)
            else:
                data = pa.py_buffer(place.read(block.offset, block.offset + block.size))
        except FileNotFoundError:
            raise DamagedCache(f"{place} is missing from the cache") from None
        if digests.of_bytes(data) != block.checksum:
            raise DamagedCache(f"{place} fails its checksum")
        return data
