"""Reading a `sample`, whose records come from all over an input, in random order.

First each part's drawn records are copied to the cache exactly as they were read. From there, a reader
gathers each part of the sample. A copy is a table with a row for each record. A record that was read as
Arrow is a struct, in a column for its schema. Any other, a bad one too, is a pickle.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.core import digests, ids, usercode
from shardwright.core.errors import DataError
from shardwright.core.records import arrays, canonical, measures, schemas, values, varying
from shardwright.core.records.batch import INFERRED, Batch, Origins, Scope
from shardwright.core.storage import Location
from shardwright.engine.cache import Cache, blocks, checksummed
from shardwright.engine.cache.blocks import BlockReader, StoredBlock
from shardwright.engine.cache.gathering import Selection, addresses_of, gather
from shardwright.engine.chain import KeyedPart
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.pieces.readers import FileReader, FileReaders, PartReader
from shardwright.engine.scattering import is_worth_scattering, scatter
from shardwright.engine.stage import Build
from shardwright.executors import Task
from shardwright.sources.base import BadRecord, Block

_PICKLED = "pickled"


class _Copy(NamedTuple):
    blocks: list[Any]
    wrapped: list[str]
    """The schemas of its blocks."""
    as_tables: list[str] | None
    """The schemas that its records have as tables. None if they fit no table."""


@dataclass(frozen=True)
class SampleReader(PartReader):
    cache: Location
    selection: Selection
    size: int
    wrapped: str
    """The schema of the copies."""
    schema: str | None
    """That of all the sample's records, if they have one."""
    origins: Origins

    def batches(self, scope: Scope) -> Iterator[Batch]:
        """One batch, since the edges between gathered tables depend on the memory budget."""
        tables = gather(BlockReader(self.cache, 0), self.selection, schemas.from_text(self.wrapped), self.size)
        copies = pa.concat_tables(tables)
        data = _unwrapped(copies)
        schema = schemas.from_text(self.schema) if self.schema else None
        inferred = _PICKLED in copies.column_names and not copies[_PICKLED].null_count
        batch = Batch(
            data, self.origins, scope, schema.with_metadata(INFERRED) if schema and inferred else schema, schema
        )
        bad = [n for n, each in enumerate(data) if isinstance(each, BadRecord)] if isinstance(data, list) else []
        for position in bad:
            batch.reject(position, data[position].reason)
        yield batch.without(bad)


def sample_readers(build: Build, snapshot: Snapshot, number: int) -> Callable[[KeyedPart], PartReader]:
    """Copy the records that input `number` draws, and return the maker of its parts' readers."""
    prepared, drawn = build.prepared, snapshot.samples[number]
    copies, sizes = _copy_all(build, snapshot, number)
    wrapped = _unified([text for copy in copies for text in copy.wrapped])
    schema = None
    if all(copy.as_tables is not None for copy in copies):
        texts = dict.fromkeys(text for copy in copies for text in copy.as_tables or ())
        one = varying.one_schema(list(map(schemas.from_text, texts)))  # if there is none, a step may yet settle them
        schema = None if one is None else schemas.to_text(one)

    stored = [StoredBlock(*block) for copy in copies for block in copy.blocks]
    block, row = addresses_of(stored, drawn.place)
    if is_worth_scattering(build, int(sizes.sum())):
        starts = [piece.parts[0].first_row for piece in snapshot.pieces if piece.input == number]
        bucket = np.searchsorted(starts, np.arange(len(block)), side="right") - 1
        stored, block, row = scatter(build, snapshot.id, stored, block, row, bucket, wrapped)
    file_ids = np.array([prepared.chains[number].file_id(each.name) for each in snapshot.files], np.uint64)

    def reader(part: KeyedPart) -> PartReader:
        own = slice(part.first_row, part.first_row + part.expected_rows)
        origins = Origins(ids.child(file_ids[drawn.file[own]], drawn.row[own]), drawn.file[own], drawn.row[own])
        selection, size = Selection.of(stored, block[own], row[own]), int(sizes[drawn.place[own]].sum())
        return SampleReader(part, prepared.cache.root, selection, size, schemas.to_text(wrapped), schema, origins)

    return reader


def _unified(texts: list[str]) -> pa.Schema:
    return schemas.unify((schemas.from_text(text), "") for text in dict.fromkeys(texts))


def _copy_all(build: Build, snapshot: Snapshot, number: int) -> tuple[list[_Copy], Any]:
    """The copies in input order, and the size of each record in them."""
    drawn, readers = snapshot.samples[number], FileReaders(build.prepared, snapshot)
    tasks = (
        Task(
            f"sampling {snapshot.files[group[0].file or 0].shown}",
            (place, key, list(map(readers.of_part, group))),
            sum(part.expected_rows for part in group),
        )
        for place, (key, group) in enumerate(zip(drawn.keys, drawn.groups, strict=True))
    )
    shared = build.prepared.cache, build.prepared.recipe.inputs[number].in_memory
    done = dict(build.run("sample", _copy, shared, tasks, len(drawn.place), "records"))
    in_order = [done[place] for place in range(len(done))]
    return [_Copy(*each.value) for each in in_order], np.concatenate([each.arrays["size"] for each in in_order])


def _copy(shared: tuple[Cache, bool], task: tuple[int, str, Sequence[FileReader]]) -> tuple[int, checksummed.Contents]:
    (cache, in_memory), (place, key, readers) = shared, task
    # Data in memory may hold the user's own classes, and their pickles are good for one build only.
    done = None if in_memory else checksummed.read(cache.pieces / f"{key}.ledger")
    if done and all(BlockReader(cache.root, 0).is_whole(StoredBlock(*each)) for each in _Copy(*done.value).blocks):
        return place, done
    dumps = partial(usercode.dumps, label="an item of the input") if in_memory else _plain_pickle
    as_tables: list[str] | None = []
    sizes, wrapped = [], []
    with blocks.writing(cache.root, f"{cache.pieces.name}/{key}.blocks") as writer:

        def tables() -> Iterator[pa.Table]:
            nonlocal as_tables
            for _, block in (each for reader in readers for each in reader.blocks()):
                if as_tables is not None and not isinstance(block, BadRecord):
                    try:
                        as_tables.append(schemas.to_text(_as_table(block).schema))
                    except DataError:
                        as_tables = None
                yield _wrapped(block, dumps)

        for table in blocks.joined(tables()):
            writer.add(table)
            sizes.append(measures.row_sizes(table))
            wrapped.append(schemas.to_text(table.schema))
    copy = _Copy(writer.blocks, wrapped, as_tables and list(dict.fromkeys(as_tables)))
    done = checksummed.Contents(copy, {"size": np.concatenate(sizes)})
    checksummed.write(cache.pieces / f"{key}.ledger", *done)
    return place, done


def _as_table(block: pa.Table | list[Any]) -> pa.Table:
    return canonical.plain(varying.to_table(block) if isinstance(block, list) else block)


def _plain_pickle(record: Any) -> bytes:
    """In the form that `usercode.loads` takes."""
    return pickle.dumps((record,), pickle.HIGHEST_PROTOCOL)


def _wrapped(block: Block, dumps: Callable[[Any], bytes]) -> pa.Table:
    if isinstance(block, pa.Table) and block.num_columns:
        table = canonical.plain(block)
        return pa.Table.from_arrays([table.to_struct_array()], [digests.of_bytes(table.schema.serialize())])
    records = (
        [block] if isinstance(block, BadRecord) else block if isinstance(block, list) else values.to_records(block)
    )
    return pa.Table.from_arrays([arrays.from_bytes(list(map(dumps, records)), text=False)], [_PICKLED])


def _unwrapped(table: pa.Table) -> pa.Table | list[Any]:
    """Tables of several schemas become Python records, because one table for all would change their values."""
    records: list[Any] = [None] * len(table)
    for name, column in zip(table.column_names, map(arrays.single, table.columns), strict=True):
        if name != _PICKLED and not column.null_count:
            return pa.Table.from_struct_array(column)
        rows = np.flatnonzero(arrays.to_numpy(column.is_valid()))
        present = arrays.take(column, arrays.from_numpy(rows))
        if name == _PICKLED:
            own = list(map(usercode.loads, present.to_pylist()))
        else:
            own = values.to_records(pa.Table.from_struct_array(present))
        for row, record in zip(rows.tolist(), own, strict=True):
            records[row] = record
    return records
