"""Single rows of any format, quickly.

Some formats seek straight to a row. Others decode a row group, or a whole chunk, to return one row.
`RandomAccess` adds up, for each chunk, the time spent on rows that nobody asked for. When that sum passes
the estimated time to decode the whole chunk, it does so, and keeps the result as plain Arrow in the shard
cache, where every worker maps it. So no pattern of access takes much more than twice as long as it must.
"""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from shardwright import __version__
from shardwright.core import digests
from shardwright.loaders.cache import Held, NoRoom
from shardwright.loaders.chunks import LocalShard, PinnedChunk
from shardwright.loaders.split import PinnedSplit

_MOST_OPEN = 64
# Each of the workers that share a cache keeps at most this part of it from eviction.
_CACHE_SHARE = 16
_SEEK_SECONDS = 0.0003
_SECONDS_PER_BYTE = 1e-8
_LEAST_WASTE_SECONDS = 0.02
_FILE = "rows.arrows"


def read_tables(
    split: PinnedSplit, chunk: PinnedChunk, local: LocalShard, start: int = 0, stop: int | None = None
) -> Iterator[pa.Table]:
    """Rows through the format's reader. No table gets out that may come from a replaced file."""
    tables = split.format.read(local.shard, start, stop)
    while True:
        with chunk.failing_if_changed():
            table = next(tables, None)
        if table is None:
            return
        yield table


class _Decoded:
    def __init__(self, held: Held) -> None:
        self._held = held
        self._tables = []
        with pa.memory_map(str(held.folder / _FILE)) as file:
            while file.tell() < file.size():
                self._tables.append(pa.ipc.open_stream(file).read_all())
        self._starts = [0, *accumulate(table.num_rows for table in self._tables)]

    def read(self, start: int, stop: int) -> list[pa.Table]:
        numbers = range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1))
        return [self._tables[n][max(start - self._starts[n], 0) : stop - self._starts[n]] for n in numbers]


class _OpenChunk:
    """What this process keeps of a chunk that it read lately."""

    def __init__(self, split: PinnedSplit, number: int) -> None:
        self._split, self._chunk = split, split.chunks[number]
        shard, stamps = self._chunk.shard, [file.stamp for file in self._chunk.files]
        self._key = digests.of_json(__version__, self._chunk.key, stamps, repr(shard.details), str(shard.schema))
        self._local: LocalShard | None = None
        self.decoded: _Decoded | None = None
        with suppress(OSError):
            if split.cache.has(self._key):
                self.decode()

    def read(self, start: int, stop: int | None) -> Iterator[pa.Table]:
        local = self._local = self._local or self._chunk.local(self._split.cache)
        return read_tables(self._split, self._chunk, local, start, stop)

    def decode(self) -> None:
        # Without a cache that can take the copy, rows still come from the chunk itself.
        with suppress(NoRoom, OSError):
            self.decoded = _Decoded(self._split.cache.hold(self._key, self._chunk.size, self._write, spare=()))
            self._local = None

    def _write(self, folder: Path) -> None:
        with pa.OSFile(str(folder / _FILE), "wb") as file:
            for table in self.read(0, None):
                # A stream for each, since other writers' tables may differ in schema.
                with pa.ipc.new_stream(file, table.schema) as stream:
                    stream.write_table(table)
                if file.tell() > self._split.cache.limit:
                    raise NoRoom


class RandomAccess:
    def __init__(self, split: PinnedSplit) -> None:
        self._split = split
        largest = max((chunk.size for chunk in split.chunks), default=0) or 1
        capacity = max(min(_MOST_OPEN, split.cache.limit // (_CACHE_SHARE * largest)), 1)
        self._opened = lru_cache(capacity)(partial(_OpenChunk, split))
        self._wasted: dict[int, float] = defaultdict(float)

    def __reduce__(self) -> tuple[type["RandomAccess"], tuple[PinnedSplit]]:
        return RandomAccess, (self._split,)

    def read(self, number: int, start: int, stop: int) -> list[pa.Table]:
        """Rows `start` to `stop` of one chunk."""
        opened = self._opened(number)
        worth = max(self._split.chunks[number].size * _SECONDS_PER_BYTE, _LEAST_WASTE_SECONDS)
        if opened.decoded is None and self._wasted[number] > worth:
            began = time.thread_time()
            opened.decode()
            # The copy may not fit, or be evicted. The next try then waits for as much waste as this one took.
            self._wasted[number] = began - time.thread_time()
        if opened.decoded is not None:
            return opened.decoded.read(start, stop)
        reader = opened.read(start, stop)
        began = time.thread_time()
        tables = list(reader)
        needed = _SEEK_SECONDS + sum(table.nbytes for table in tables) * _SECONDS_PER_BYTE
        self._wasted[number] += max(time.thread_time() - began - needed, 0)
        return tables
