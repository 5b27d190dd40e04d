"""Readers: each travels to a worker with a part, and gives it the part's records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import field
from functools import partial
from itertools import pairwise

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core import ids
from shardwright.core.frozen import frozen
from shardwright.core.records import leaves
from shardwright.core.records.batch import Batch, Origins, Scope, taken
from shardwright.engine.cache.borrowing import Lender
from shardwright.engine.chain import Chain, KeyedPart
from shardwright.engine.exclusions import EXCLUDED
from shardwright.engine.inputs import reading
from shardwright.engine.inputs.dividing import keyed_parts
from shardwright.engine.inputs.downloads import Downloads
from shardwright.engine.inputs.snapshot import ScannedFile, Snapshot
from shardwright.engine.prepared import PreparedRecipe
from shardwright.sources.base import BadRecord, Block, row_count

NumberedBlocks = Iterator[tuple[npt.NDArray[np.int64], Block]]
"""Blocks of records, each with their rows in the file."""


@frozen
class PartReader(ABC):
    part: KeyedPart
    lender: Lender | None = field(default=None, kw_only=True)
    """Its file, if blocks may borrow from that."""

    @property
    def files(self) -> list[int]:
        """Those that its records come from, in ascending order."""
        return [self.part.file or 0]

    @abstractmethod
    def batches(self, scope: Scope) -> Iterator[Batch]:
        """The part's records. Those that cannot be parsed are rejected through `scope`."""


@frozen
class FileReader(PartReader):
    """Reads a part of a file, or of data in memory."""

    file_id: np.uint64
    blocks: Callable[[], NumberedBlocks]

    def batches(self, scope: Scope) -> Iterator[Batch]:
        assert self.part.file is not None
        for rows, block in self.blocks():
            if isinstance(block, BadRecord):
                scope.reject(self.part.file, int(rows[0]), block.reason)
                continue
            origins = Origins(ids.child(self.file_id, rows), np.full(len(rows), self.part.file), rows)
            yield without_excluded(Batch(block, origins, scope), self._listed(rows))

    def blanked_blocks(self) -> NumberedBlocks:
        """For a copy that has a place for every row: an `Excluded` stands in for each listed record."""
        for rows, block in self.blocks():
            if isinstance(block, BadRecord):
                yield rows, block
                continue
            for gap, stop in pairwise([-1, *self._listed(rows), len(rows)]):
                if gap >= 0:
                    yield rows[gap : gap + 1], Excluded(EXCLUDED)
                if gap + 1 < stop:
                    yield rows[gap + 1 : stop], _detached(block[gap + 1 : stop])

    def _listed(self, rows: npt.NDArray[np.int64]) -> list[int]:
        return np.flatnonzero(np.isin(rows, self.part.excluded)).tolist() if self.part.excluded else []


class Excluded(BadRecord):
    """Takes up the row of a listed record, and holds nothing of it."""


def without_excluded(batch: Batch, positions: list[int]) -> Batch:
    if positions:
        batch.scope.dropped_all(batch.origins.take(positions), EXCLUDED)
    return batch.without(positions)


class FileReaders:
    """Makes the readers of a snapshot's files, in the driver."""

    def __init__(self, prepared: PreparedRecipe, snapshot: Snapshot) -> None:
        self._prepared, self._files = prepared, snapshot.files
        self._downloads = Downloads.of(prepared.cache)
        self._in_memory = reading.FromMemory(prepared.recipe.inputs)

    def of_part(self, part: KeyedPart) -> FileReader:
        assert part.file is not None
        each, chain = self._files[part.file], self._prepared.chains[part.input]
        if each.file:
            return file_reader(chain, each, part, self._downloads)
        where = each.scan.parts[part.number].where
        start, stop = where if part.chosen is None else (int(part.chosen[0]), int(part.chosen[-1]) + 1)
        blocks = partial(_numbered, self._in_memory.rows(each.input, start, stop), start, part.chosen)
        return FileReader(part, chain.file_id(each.name), blocks)

    def of_whole_file(self, number: int) -> list[PartReader]:
        """Readers for all of a file's records, even those that `limit` or `sample` leave out."""
        each = self._files[number]
        return list(map(self.of_part, keyed_parts(self._prepared.chains[each.input].reading_key, [(number, each)])))


def file_reader(chain: Chain, scanned: ScannedFile, part: KeyedPart, downloads: Downloads) -> FileReader:
    blocks = partial(_numbered, reading.from_file(scanned, part.number, downloads), part.first_row, part.chosen)
    return FileReader(part, chain.file_id(scanned.name), blocks, lender=scanned.lender)


def _numbered(read: reading.Read, first_row: int, chosen: npt.NDArray[np.int64] | None) -> NumberedBlocks:
    stop = first_row
    with read() as blocks:
        for block in blocks:
            start, stop = stop, stop + row_count(block)
            rows = np.arange(start, stop) if chosen is None else chosen[slice(*np.searchsorted(chosen, [start, stop]))]
            if len(rows):
                yield rows, _detached(block) if len(rows) == stop - start else taken(block, rows - start)
            if chosen is not None and stop > chosen[-1]:
                return


def _detached(block: Block) -> Block:
    if isinstance(block, pa.Table) and block.get_total_buffer_size() > block.nbytes:
        return leaves.trimmed(block)
    return block
