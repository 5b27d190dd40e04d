"""Writing a published chunk again, without the rows that hold some records. No step runs, and no input is read."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.faults import fault
from shardwright.core.frozen import frozen
from shardwright.core.manifest import ChunkEntry, FileEntry
from shardwright.core.origins import ChunkOrigins
from shardwright.core.records import arrays
from shardwright.core.records.arrays import TOKENS
from shardwright.core.records.batch import taken
from shardwright.core.records.offsets import Numbers
from shardwright.core.storage import Location
from shardwright.engine.cache import Cache
from shardwright.engine.cache.receipts import Receipt, StoredFile
from shardwright.engine.chunks.writing import store, write_chunk
from shardwright.engine.plan.model import PlannedChunk
from shardwright.formats import Format
from shardwright.formats.base import Shard

Mask = npt.NDArray[np.bool_]


class PublishedChunk(NamedTuple):
    number: int
    """As in its name."""
    entry: ChunkEntry
    origins: FileEntry


@frozen
class Rewritten:
    lost: Numbers
    """The file, row and span of each segment that it no longer holds."""
    planned: PlannedChunk | None = None
    receipt: Receipt | None = None
    origins: StoredFile | None = None
    """These three are None if nothing is left of it."""


@frozen
class ChunkRewriter:
    cache: Cache
    folder: Location
    format: Format
    schema: pa.Schema
    listed: Mapping[int, Numbers]
    """The rows to take out, in order, by their file's place in the manifest."""

    def rewrite(self, chunk: PublishedChunk) -> Rewritten | None:
        """None if it holds none of the records."""
        before = ChunkOrigins.read(self.folder, chunk.origins)
        # Rows go whole, since a packed row has one length, and what was computed for it covers all its records.
        stays = ~np.isin(before.chunk_row, before.chunk_row[self._holding(before)])
        if stays.all():
            return None
        lost = np.column_stack([before.file, before.row, before.span])[~stays]
        starts, stops = _runs(before, stays, chunk.entry.tokens or 0)
        if not (len(starts) if self.format.token_stream else stays.any()):
            return Rewritten(lost)

        entry, after = chunk.entry, _without(before, stays)
        if what := fault(self.folder / entry.file, entry.file_bytes, entry.sha256):
            raise DataError(f"{self.folder / entry.file} {what}: build with --repair and the earlier list first")
        shard = Shard(self.folder / entry.file, entry.rows, entry.details or {}, self.schema)
        rows = int(after.chunk_row[-1]) + 1 - after.rows_before
        if self.format.token_stream:
            written, tables = 1, self._tokens(shard, starts, stops)
        else:
            written, tables = rows, self._rows(shard, np.unique(before.chunk_row[stays]))
        tokens = None if entry.tokens is None else int((stops - starts).sum())
        planned = PlannedChunk("", entry.split, chunk.number, 0, written, rows, 0, tokens, entry.file_bytes)
        receipt = write_chunk(self.cache, self.format, planned, tables, self.schema).finish()
        return Rewritten(lost, planned, receipt, store(self.cache, [after.to_bytes()]))

    def _holding(self, origins: ChunkOrigins) -> Mask:
        """The segments that are made of a listed record, or of a batch that had one."""
        found = np.zeros(len(origins.file), bool)
        for file in self.listed.keys() & set(np.unique(origins.file).tolist()):
            own = origins.file == file
            first, span = origins.row[own], origins.span[own]
            start, stop = np.searchsorted(self.listed[file], [first, first + span])
            found[own] = (start < stop) | (span == 0)
        return found

    def _rows(self, shard: Shard, kept: Numbers) -> Iterator[pa.Table]:
        stop = 0
        for table in self.format.read(shard):
            start, stop = stop, stop + len(table)
            if len(own := kept[slice(*np.searchsorted(kept, [start, stop]))]):
                yield taken(table, own - start)

    def _tokens(self, shard: Shard, starts: Numbers, stops: Numbers) -> Iterator[pa.Table]:
        (table,) = self.format.read(shard)
        tokens = arrays.single(table[TOKENS]).flatten()
        kept = pa.concat_arrays([tokens[start:stop] for start, stop in zip(starts, stops, strict=True)])
        yield pa.Table.from_arrays([arrays.list_array(kept, [len(kept)])], [TOKENS])


def _runs(origins: ChunkOrigins, stays: Mask, tokens: int) -> tuple[Numbers, Numbers]:
    """The starts and stops of the stretches of the chunk's tokens that stay."""
    edges = np.flatnonzero(np.diff(stays, prepend=False, append=False))
    starts, stops = np.append(origins.starts, tokens).clip(0, tokens)[edges].reshape(-1, 2).T
    return starts[starts < stops], stops[starts < stops]


def _without(origins: ChunkOrigins, stays: Mask) -> ChunkOrigins:
    columns = {each.name: getattr(origins, each.name)[stays] for each in fields(origins) if each.name != "skip"}
    columns["chunk_row"] = np.unique(columns["chunk_row"], return_inverse=True)[1]
    return ChunkOrigins(**columns, skip=origins.skip if stays[0] else 0)
