"""Writing chunks into the cache."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
import pyarrow as pa

from shardwright.core.errors import BuildError, DataError
from shardwright.core.frozen import frozen
from shardwright.core.records import arrays, canonical, measures, media, schemas
from shardwright.core.records.arrays import TOKENS
from shardwright.core.records.offsets import offsets_of
from shardwright.core.storage.sink import Sink, SyncingSink
from shardwright.engine.cache import Cache
from shardwright.engine.cache.blocks import BlockReader, StoredBlock
from shardwright.engine.cache.gathering import Selection, fetch, gather
from shardwright.engine.cache.receipts import Receipt, StoredFile
from shardwright.engine.chunks.packed_rows import packed_rows
from shardwright.engine.plan.model import PlannedChunk, PlannedRows, Window
from shardwright.engine.plan.shapes import ChunkSchemas
from shardwright.engine.scattering import find_in_bucket
from shardwright.executors import Pending, report_progress
from shardwright.formats import Format
from shardwright.formats.base import Encoded
from shardwright.recipe.sections import Pack

T = TypeVar("T")


class SchemaMismatch(DataError):
    """A staged value that the unified schema does not hold. The driver finds out where it came from."""


@frozen
class ChunksTask:
    """Some neighbouring chunks, with their share of the plan."""

    chunks: Sequence[PlannedChunk]
    windows: Mapping[int, Window]
    staged: Mapping[int, StoredBlock]
    scattered: Mapping[int, Sequence[StoredBlock]]
    """The blocks to gather from: the staged ones by their numbers, or else each window's own."""


@frozen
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

    def write(self, task: ChunksTask) -> Iterator[Pending[Receipt]]:
        @lru_cache(1)
        def opened(number: int) -> tuple[PlannedRows, Selection]:
            rows = task.windows[number].load(self.cache)
            if task.scattered:
                return rows, find_in_bucket(self._reader, task.scattered[number], rows.address)
            return rows, Selection.at(task.staged, rows.address)

        def gathered(reader: BlockReader, planned: PlannedChunk) -> Iterator[pa.Table]:
            batching = canonical.Batching(self.format.batch_bytes) if self.format.batch_bytes else None
            for number in planned.windows:
                yield from self._gather(reader, batching, *opened(number), *task.windows[number].rows_of(planned))

        for planned in task.chunks:
            with ExitStack() as watch:
                tables = gathered(watch.enter_context(self._reader.watching()), planned)
                if self.format.token_stream:
                    tables = _trimmed(tables, planned.skip, planned.tokens or 0)
                receipt = write_chunk(self.cache, self.format, planned, tables, self.shapes.stored)
                yield receipt.closing(watch)

    def _gather(
        self,
        reader: BlockReader,
        batching: canonical.Batching | None,
        window: PlannedRows,
        located: Selection,
        start: int,
        stop: int,
    ) -> Iterator[pa.Table]:
        rows, own = window.between(start, stop), window.segments(start, stop)
        selection = replace(located, block=located.block[own], row=located.row[own])
        try:
            if self.pack:
                distinct, document = selection.distinct()
                documents = fetch(reader, distinct, self.shapes.gathered)
                yield from packed_rows(documents, document, rows, self.pack, self.shapes.rows)
            else:
                for table in gather(reader, selection, self.shapes.gathered, rows.size, batching):
                    yield _as_token_lists(table) if self.format.tokens_only else table
        except DataError as error:
            raise SchemaMismatch(str(error)) from None
        report_progress(stop - start)


def store(cache: Cache, content: Iterable[bytes]) -> StoredFile:
    """Put a file that is no chunk, such as an index, among the chunks."""
    return _filled(cache, lambda sink: sink.writelines(content))[0].finish()


def _filled(cache: Cache, fill: Callable[[Sink], T]) -> tuple[Pending[StoredFile], T]:
    """What `fill` writes, to be stored under its checksum, and its result."""
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context((cache.chunks / "new").scratch())
        syncs = cleanup.enter_context(ThreadPoolExecutor(1)) if cache.root.is_local else None
        sink = SyncingSink(scratch, syncs)
        try:
            result = fill(sink)
            size, checksum = sink.finish()
        finally:
            sink.abandon()

        def put() -> StoredFile:
            sink.wait_for_sync()
            return StoredFile(checksum, size, (cache.chunks / checksum).put(scratch))

        return Pending(put).closing(cleanup), result


def write_chunk(
    cache: Cache, writer: Format, planned: PlannedChunk, tables: Iterable[pa.Table], stored: pa.Schema
) -> Pending[Receipt]:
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

    def with_sidecars(chunk: StoredFile) -> Receipt:
        files = {"": chunk} | {suffix: store(cache, [data]) for suffix, data in encoded.sidecars.items()}
        return Receipt(files, sum(tokens) if min(tokens) >= 0 else None, dict(encoded.details))

    chunk, encoded = _filled(cache, encode)
    return chunk.then(with_sidecars)


def _as_stored(table: pa.Table, stored: pa.Schema, writer: Format) -> pa.Table:
    try:
        return _with_image_files(schemas.conform(table, stored).combine_chunks(), writer)
    except DataError:
        if writer.tokens_only or writer.output.dtype:
            _check_ids_fit(table[TOKENS], stored.field(TOKENS).type)
        raise


def _check_ids_fit(tokens: pa.ChunkedArray, stored: pa.DataType) -> None:
    ids, lists = arrays.to_numpy(measures.token_lists(tokens).flatten().drop_null()), measures.token_type(stored)
    if lists is not None and (ids.astype(str(lists.value_type)) != ids).any():
        raise DataError(
            f"field {TOKENS!r} holds values from {ids.min()} to {ids.max()}, which do not fit "
            f"{lists.value_type}: set a wider output.dtype"
        ) from None


def _with_image_files(table: pa.Table, writer: Format) -> pa.Table:
    """Pillow images may have been staged unencoded, for another format or before the field turned out to hold files."""
    kinds = {media.Image.kind} if writer.stores_pixels else {media.Image.kind, media.Pixels.kind}

    def is_stored_as_file(arrow_type: pa.DataType) -> bool:
        return arrays.media_kind(arrow_type) in kinds

    for number, field in enumerate(table.schema):
        is_field_of_record = media.is_media(field.type) or arrays.is_tuple(field.type)
        if is_field_of_record and arrays.holds(field.type, is_stored_as_file):
            column = arrays.single(table.column(number))
            column = arrays.rebuilt(column, field.type, "", is_stored_as_file, lambda own, *_: media.as_files(own))
            table = table.set_column(number, field, arrays.cast(column, field.type))
    return table


def _as_token_lists(table: pa.Table) -> pa.Table:
    return pa.Table.from_arrays([measures.token_lists(table[TOKENS])], [TOKENS])


def _trimmed(tables: Iterable[pa.Table], skip: int, tokens: int) -> Iterator[pa.Table]:
    """The same rows, less the tokens before `skip` and after `skip + tokens`."""
    for table in tables:
        values, lengths = arrays.list_parts(arrays.single(table[TOKENS]))
        offsets = np.clip(offsets_of(lengths), max(skip, 0), skip + tokens)
        kept = values.slice(min(int(offsets[0]), len(values)), int(offsets[-1] - offsets[0]))
        yield pa.Table.from_arrays([arrays.list_array(kept, np.diff(offsets))], [TOKENS])
        skip -= len(values)
