"""Writing chunks into the cache."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import BuildError, DataError
from shardwright.core.records import arrays, canonical, measures, schemas
from shardwright.core.records.arrays import TOKENS
from shardwright.core.storage import Location
from shardwright.core.storage.sink import Sink
from shardwright.engine.cache import Cache
from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.cache.gathering import Selection, fetch, gather
from shardwright.engine.cache.receipts import Receipt, StoredFile
from shardwright.engine.chain import Pipeline
from shardwright.engine.chunks.packed_rows import packed_rows
from shardwright.engine.pieces.readers import Feed, LastPart
from shardwright.engine.pieces.running import run
from shardwright.engine.plan.model import PlannedChunk, PlannedRows
from shardwright.engine.plan.shapes import ChunkSchemas
from shardwright.executors import report_progress
from shardwright.formats import Format
from shardwright.recipe.sections import Pack


class SchemaMismatch(DataError):
    """A staged value that the unified schema does not hold. The driver finds out where it came from."""


@dataclass(frozen=True)
class StagedChunk:
    planned: PlannedChunk
    rows: PlannedRows
    selection: Selection
    windows: list[int]
    """Edges between the runs of rows that are gathered at once."""


@dataclass(frozen=True)
class FromStaged:
    """Writes chunks of records that the pieces stage has staged."""

    cache: Cache
    format: Format
    shapes: ChunkSchemas
    pack: Pack | None
    keep_bytes: int

    @cached_property
    def _reader(self) -> BlockReader:
        return BlockReader(self.cache.root, self.keep_bytes)

    def write(self, chunks: list[StagedChunk]) -> None:
        for chunk in chunks:
            planned = chunk.planned
            tables: Iterable[pa.Table] = chain.from_iterable(
                self._window(chunk, *each) for each in pairwise(chunk.windows)
            )
            if self.format.token_stream:
                tables = _trimmed(tables, planned.skip, planned.tokens or 0)
            _write(self.cache, self.format, planned, tables, self.shapes.stored).save(self.cache, planned.key)

    def _window(self, chunk: StagedChunk, start: int, stop: int) -> Iterator[pa.Table]:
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


@dataclass(frozen=True)
class OnePassChunk:
    planned: PlannedChunk
    feeds: list[Feed]


@dataclass(frozen=True)
class FromInputs:
    """Writes chunks straight from the inputs, running the steps on the way.

    No one knows the schema beforehand, so each chunk is written with that of its first records.
    Where that turns out wrong, its receipt says so, and it is written again once all are known.
    """

    cache: Cache
    format: Format
    pipeline: Pipeline
    published: pa.Schema | None
    found: Sequence[tuple[pa.Schema, str]] = ()
    """On the second try: each schema that the chunks found, and where."""

    def write(self, chunks: list[OnePassChunk]) -> None:
        last_part: LastPart = {}
        for chunk in chunks:
            self._write_one(chunk, last_part).save(self.cache, chunk.planned.key)

    def _write_one(self, chunk: OnePassChunk, last_part: LastPart) -> Receipt:
        batches = (batch for feed in chunk.feeds for batch in run(self.pipeline, feed, last_part)[0])
        placed = ((canonical.plain(batch.table()), f"the records from {batch.place(0)}") for batch in batches)
        if self.found:
            schema = schemas.unify(self.found)
            tables = (conform_among(table, place, schema, self.found) for table, place in placed)
            return self._encode(chunk, tables, schema)
        first, first_place = next(placed)
        seen = [(first.schema, first_place)]

        def fitting() -> Iterator[pa.Table]:
            yield first
            for table, place in placed:
                if not table.schema.equals(first.schema, check_metadata=True):
                    seen.append((table.schema, place))
                    if not schemas.unify(seen).equals(first.schema, check_metadata=True):
                        raise _Drift
                yield conform_among(table, place, first.schema, seen)

        try:
            if _has_untyped_field(pa.struct(first.schema)):
                raise _Drift
            return replace(self._encode(chunk, fitting(), first.schema), schema=schemas.to_text(first.schema))
        except _Drift:
            seen += [(table.schema, place) for table, place in placed]
            return Receipt({}, None, {}, schemas.to_text(schemas.unify(seen)))

    def _encode(self, chunk: OnePassChunk, tables: Iterable[pa.Table], schema: pa.Schema) -> Receipt:
        stored = ChunkSchemas.of(schema, self.format, None, [], self.published).stored
        self.format.check(chunk.planned.spec, stored)
        return _write(self.cache, self.format, chunk.planned, tables, stored)


class _Drift(Exception):
    pass


def conform_among(table: pa.Table, place: str, schema: pa.Schema, found: Sequence[tuple[pa.Schema, str]]) -> pa.Table:
    """`schemas.conform`, with an error that also says which of the `found` schemas called for the wider type."""
    try:
        return schemas.conform(table, schema)
    except DataError:
        for field in schema:
            try:
                schemas.conform(table, pa.schema([field]))
            except DataError as error:
                wide = (where for each, where in found if field.name in each.names and each.field(field.name) == field)
                raise DataError(f"{place}, beside {next(wide, 'other records')}: {error}") from None
        raise


def store(cache: Cache, data: bytes) -> StoredFile:
    """Put a small file, such as an index, among the chunks."""
    place = cache.chunks / digests.sha256([data])
    place.write(data)
    return _stored(place)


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
    with (cache.chunks / planned.key).scratch() as scratch:
        sink = Sink(scratch)
        try:
            encoded = writer.write(sink, ready, stored, planned.spec)
            if next(ready, None) is not None or rows != planned.spec.rows:
                raise BuildError(f"chunk {planned.index} of {planned.split} did not get exactly its planned rows")
            _, checksum = sink.finish()
        finally:
            sink.abandon()
        (cache.chunks / checksum).put(scratch)
    sidecars = {suffix: store(cache, data) for suffix, data in encoded.sidecars.items()}
    files = {"": _stored(cache.chunks / checksum)} | sidecars
    return Receipt(files, sum(tokens) if min(tokens) >= 0 else None, dict(encoded.details))


def _stored(place: Location) -> StoredFile:
    if (stat := place.stat()) is None:
        raise BuildError(f"{place} was deleted as soon as it was written")
    return StoredFile(place.name, stat.size, stat.stamp)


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


def _has_untyped_field(kind: pa.DataType) -> bool:
    children = (kind.field(place).type for place in range(kind.num_fields))
    empty = pa.types.is_null(kind) or (pa.types.is_struct(kind) and kind.num_fields == 0)
    return empty or any(map(_has_untyped_field, children))
