"""Putting a sample's copied records in the order of their draws."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import offsets_of
from shardwright.engine.cache import Cache, DamagedCache, checksummed
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.gathering import address_of, addresses_of
from shardwright.engine.cache.ledger import ledger_file
from shardwright.engine.chain import KeyedPart
from shardwright.engine.inputs.drawing import draws_of
from shardwright.engine.partitions import Workspace, sorting
from shardwright.engine.partitions.rows import Mapped, Rows, rows_of, stacked
from shardwright.engine.scattering import scatter


@frozen
class Copied:
    """The records that were copied from one group of parts, as numbers."""

    key: str
    parts: Sequence[KeyedPart]
    blocks: Sequence[StoredBlock]
    first_block: int
    seed: int

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    def load(self, cache: Cache) -> Rows:
        if (found := checksummed.read(cache.root / ledger_file(self.key))) is None:
            raise DamagedCache(f"the ledger of a sample in {cache.pieces} is missing or damaged")
        return rows_of(
            **found.arrays,
            file=np.repeat([part.file or 0 for part in self.parts], [part.expected_rows for part in self.parts]),
            address=addresses_of(self.blocks, np.arange(self.rows)) + address_of(self.first_block, 0),
            draw=draws_of(found.arrays["id"], self.seed),
        )


class SampleOrder:
    """Each record's `id`, `file`, `row`, `size` and `address`. It is quick to go through from the front."""

    def __init__(self, space: Workspace, copies: Sequence[Copied]) -> None:
        self._space = space
        self._partitions = sorting.sort(space, "sample", copies, "draw", sorting.ANY_HASH)
        self._starts = offsets_of([each.rows for each in self._partitions]).tolist()
        self._load = lru_cache(1)(lambda number: self._partitions[number].load(space.build.cache))

    def between(self, start: int, stop: int) -> Rows:
        numbers = range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop))
        return stacked([self._load(n)[max(start - self._starts[n], 0) : stop - self._starts[n]] for n in numbers])

    def scattered(self, staged: Sequence[StoredBlock], length: int, schema: pa.Schema) -> list[list[StoredBlock]]:
        """For each `length` records of the sample, blocks that hold just those."""
        wanted = [
            Mapped(partition, partial(_in_buckets, start, length))
            for partition, start in zip(self._partitions, self._starts, strict=False)
        ]
        return scatter(self._space, staged, wanted, -(-self._starts[-1] // length), schema)


def _in_buckets(start: int, length: int, rows: Rows) -> Rows:
    return rows_of(address=rows["address"], bucket=((start + np.arange(len(rows))) // length).astype(np.int32))
