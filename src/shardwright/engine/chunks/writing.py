"""Writing chunks into the cache."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa

from shardwright.core.errors import BuildError, DataError
from shardwright.core.records import arrays, canonical, measures, schemas
from shardwright.core.records.arrays import TOKENS
from shardwright.core.storage.sink import Sink
from shardwright.engine.cache import Cache
from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.cache.gathering import Selection, fetch, gather
from shardwright.engine.cache.receipts import Receipt, StoredFile
from shardwright.engine.chunks.packed_rows import packed_rows
from shardwright.engine.plan.model import PlannedChunk, PlannedRows
from shardwright.engine.plan.shapes import ChunkSchemas
from shardwright.executors import report_progress
from shardwright.formats import Format
from shardwright.formats.base import Encoded
from shardwright.recipe.sections import Pack

T = TypeVar("T")


class SchemaMismatch(DataError):
    """A staged value that the unified schema does not hold. The driver finds out where it came from."""


@dataclass(frozen=True)
class ChunkTask:
    planned: PlannedChunk
    rows: PlannedRows
    selection: Selection
    windows: list[int]
    """Edges between the runs of rows that are gathered at once."""


@dataclass(frozen=True)
class ChunkWriter:
    """Writes chunks of records that the pieces stage has staged."""

    cache: Cache
    format: Format
    shapes: ChunkSchemas
    pack: Pack | None
    keep_bytes: int

    @cached_property
    def _reader(self) -> BlockReader:
        return BlockReader(self.cache.root, self.keep_bytes)

    def write(self, chunk: ChunkTask) -> Receipt:
        planned = chunk.planned
        tables: Iterable[pa.Table] = chain.from_iterable(self._window(chunk, *each) for each in pairwise(chunk.windows))
        if self.format.token_stream:
            tables = _trimmed(tables, planned.skip, planned.tokens or 0)
        return _write(self.cache, self.format, planned, tables, self.shapes.stored)

    def _window(self, chunk: ChunkTask, start: int, stop: int) -> Iterator[pa.Table]:
        rows = chunk.rows.between(start, stop)
        selection = replace(chunk.selection, block=rows.block, row=rows.row)
        try:
            if self.pack:
                distinct, document = selection.distinct()
                documents = fetch(self._reader, distinct, self.shapes.gathered)
                yield from packed_rows(documents, document, rows, self.pack, self.shapes.rows)
            else:
                for table in gather(self._reader, selection, self.shapes.gathered, int(rows.size.sum())):
                    yield _as_token_lists(table) if self.format.tokens_only else table
        except DataError as error:
            raise SchemaMismatch(str(error)) from None
        report_progress(stop - start)


def store(cache: Cache, content: Iterable[bytes]) -> StoredFile:
    """Put a file that is no chunk, such as an index, among the chunks."""
    return _filled(cache, lambda sink: sink.writelines(content))[0]


def _filled(cache: Cache, fill: Callable[[Sink], T]) -> tuple[StoredFile, T]:
    """Store what `fill` writes under its checksum, unless it raises. Also returns its result."""
    with (cache.chunks / "new").scratch() as scratch:
        sink = Sink(scratch)
        try:
            result = fill(sink)
            size, checksum = sink.finish()
        finally:
            sink.abandon()
        return StoredFile(checksum, size, (cache.chunks / checksum).put(scratch)), result


def _write(
    cache: Cache, writer: Format, planned: PlannedChunk, tables: Iterable[pa.Table], stored: pa.Schema
) -> Receipt:
    rows, tokens = 0, []

    def as_stored() -> Iterator[pa.Table]:
        nonlocal rows
        for table in tables:
            rows += len(table)
            lengths = measures.token_counts(table)
            tokens.append(int(lengths.sum()) if lengths.min() >= 0 else -1)
            yield _as_stored(table, stored, writer)

    ready = canonical.batches(as_stored(), writer.batch_bytes) if writer.batch_bytes else as_stored()

    def encode(sink: Sink) -> Encoded:
        encoded = writer.write(sink, ready, stored, planned.spec)
        if next(ready, None) is not None or rows != planned.spec.rows:
            raise BuildError(f"chunk {planned.index} of {planned.split} did not get exactly its planned rows")
        return encoded

    chunk, encoded = _filled(cache, encode)
    files = {"": chunk} | {suffix: store(cache, [data]) for suffix, data in encoded.sidecars.items()}
    return Receipt(files, sum(tokens) if min(tokens) >= 0 else None, dict(encoded.details))


def _as_stored(table: pa.Table, stored: pa.Schema, writer: Format) -> pa.Table:
    try:
        return schemas.conform(table, stored).combine_chunks()
    except DataError:
        if not writer.tokens_only:
            raise
    values = arrays.to_numpy(arrays.single(table[TOKENS]).flatten().drop_null())
    raise DataError(
        f"field {TOKENS!r} holds values from {values.min()} to {values.max()}, which do not fit "
        f"{stored.field(TOKENS).type.value_type}: set a wider output.dtype"
    )


def _as_token_lists(table: pa.Table) -> pa.Table:
    return pa.Table.from_arrays([measures.token_lists(table[TOKENS])], [TOKENS])


def _trimmed(tables: Iterable[pa.Table], skip: int, tokens: int) -> Iterator[pa.Table]:
    """The same rows, less the tokens before `skip` and after `skip + tokens`."""
    for table in tables:
        values, lengths = arrays.list_parts(arrays.single(table[TOKENS]))
        offsets = np.clip(arrays.offsets_of(lengths), max(skip, 0), skip + tokens)
        kept = values.slice(min(int(offsets[0]), len(values)), int(offsets[-1] - offsets[0]))
        yield pa.Table.from_arrays([arrays.list_array(kept, np.diff(offsets))], [TOKENS])
        skip -= len(values)
