"""Reading a `sample`, whose records come from all over an input, in random order.

First each part's drawn records are copied to the cache exactly as they were read. From there, a reader
gathers each part of the sample. A copy is a table with a row for each record. A record that was read as
Arrow is a struct, in a column for its schema. Any other, a bad one too, is a pickle.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright import __version__
from shardwright.core import digests, ids, usercode
from shardwright.core.errors import DataError
from shardwright.core.frozen import frozen
from shardwright.core.records import arrays, canonical, measures, schemas, taking, values, varying
from shardwright.core.records.batch import INFERRED, Batch, Origins, Scope
from shardwright.core.records.offsets import Numbers
from shardwright.core.storage import Location
from shardwright.engine.cache import Cache, blocks, checksummed
from shardwright.engine.cache.blocks import BlockReader, StoredBlock
from shardwright.engine.cache.gathering import Selection, block_and_row, gather
from shardwright.engine.cache.ledger import ledger_file, records_file
from shardwright.engine.chain import KeyedPart
from shardwright.engine.inputs.drawing import with_chosen_rows
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.partitions import Workspace
from shardwright.engine.pieces.readers import Excluded, FileReader, FileReaders, PartReader, without_excluded
from shardwright.engine.pieces.sample_order import Copied, SampleOrder
from shardwright.engine.scattering import find_in_bucket, is_worth_scattering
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


@frozen
class SampleReader(PartReader):
    cache: Location
    addresses: Numbers
    copies: Mapping[int, StoredBlock]
    scattered: Sequence[StoredBlock]
    """The blocks to gather from: the copies by their numbers, or else the part's own."""
    sizes: Numbers
    wrapped: str
    """The schema of the copies."""
    schema: str | None
    """That of all the sample's records, if they have one."""
    origins: Origins

    @property
    def files(self) -> list[int]:
        return np.unique(self.origins.file).tolist()

    def batches(self, scope: Scope) -> Iterator[Batch]:
        """One batch, since the edges between gathered tables depend on the memory budget."""
        reader = BlockReader(self.cache, sum(block.size for block in self.scattered))
        located = find_in_bucket(reader, self.scattered, self.addresses) if self.scattered else None
        selection = located or Selection.at(self.copies, self.addresses)
        copies = pa.concat_tables(gather(reader, selection, schemas.from_text(self.wrapped), self.sizes))
        data = _unwrapped(copies)
        schema = schemas.from_text(self.schema) if self.schema else None
        inferred = _PICKLED in copies.column_names and not copies[_PICKLED].null_count
        batch = Batch(
            data, self.origins, scope, schema.with_metadata(INFERRED) if schema and inferred else schema, schema
        )
        batch = without_excluded(batch, _places_of(Excluded, batch))
        bad = _places_of(BadRecord, batch)
        for position in bad:
            batch.reject(position, batch.data[position].reason)
        yield batch.without(bad)


def _places_of(kind: type, batch: Batch) -> list[int]:
    return [n for n, each in enumerate(batch.data) if isinstance(each, kind)] if isinstance(batch.data, list) else []


def sample_readers(build: Build, snapshot: Snapshot, number: int) -> Callable[[KeyedPart], PartReader]:
    """Copy the records that input `number` draws, and return the maker of its parts' readers."""
    prepared, drawn = build.prepared, snapshot.samples[number]
    copies = _copy_all(build, snapshot, number)
    wrapped = _unified([text for copy in copies for text in copy.wrapped])
    schema = None
    if all(copy.as_tables is not None for copy in copies):
        texts = dict.fromkeys(text for copy in copies for text in copy.as_tables or ())
        one = varying.one_schema(list(map(schemas.from_text, texts)))  # if there is none, a step may yet settle them
        schema = None if one is None else schemas.to_text(one)

    stored: list[StoredBlock] = []
    numbered = []
    for key, parts, copy in zip(drawn.keys, drawn.groups, copies, strict=True):
        own = [StoredBlock(*block) for block in copy.blocks]
        numbered.append(Copied(key, parts, own, len(stored), prepared.recipe.seed))
        stored += own
    name = digests.of_json(__version__, number, [block.checksum for block in stored], build.window_bytes)
    order = SampleOrder(Workspace(build, f"{prepared.cache.scattered_for(snapshot.id)}/{name}"), numbered)
    is_large = is_worth_scattering(build, sum(block.size for block in stored))
    scattered = order.scattered(stored, drawn.part_rows, wrapped) if is_large else None

    def reader(part: KeyedPart) -> PartReader:
        rows = order.between(part.first_row, part.first_row + part.expected_rows)
        addresses, origins = rows["address"].copy(), Origins(rows["id"].copy(), rows["file"].copy(), rows["row"].copy())
        used = {} if scattered else {n: stored[n] for n in np.unique(block_and_row(addresses)[0]).tolist()}
        bucket = scattered[part.first_row // drawn.part_rows] if scattered else ()
        sizes, text = rows["size"].copy(), schemas.to_text(wrapped)
        return SampleReader(part, prepared.cache.root, addresses, used, bucket, sizes, text, schema, origins)

    return reader


def _unified(texts: list[str]) -> pa.Schema:
    return schemas.unify((schemas.from_text(text), "") for text in dict.fromkeys(texts))


def _copy_all(build: Build, snapshot: Snapshot, number: int) -> list[_Copy]:
    """In input order."""
    drawn, readers = snapshot.samples[number], FileReaders(build.prepared, snapshot)

    def reader(part: KeyedPart) -> FileReader:
        file_id = build.prepared.chains[number].file_id(snapshot.files[part.file or 0].name)
        return readers.of_part(with_chosen_rows(part, drawn, file_id, build.prepared.recipe.seed))

    tasks = (
        Task(
            f"sampling {snapshot.files[group[0].file or 0].shown}",
            (place, key, list(map(reader, group))),
            sum(part.expected_rows for part in group),
        )
        for place, (key, group) in enumerate(zip(drawn.keys, drawn.groups, strict=True))
    )
    shared = build.prepared.cache, build.prepared.recipe.inputs[number].in_memory
    total = sum(part.expected_rows for group in drawn.groups for part in group)
    done = dict(build.run("sample", _copy, shared, tasks, total, "records"))
    return [done[place] for place in range(len(done))]


def _copy(shared: tuple[Cache, bool], task: tuple[int, str, Sequence[FileReader]]) -> tuple[int, _Copy]:
    (cache, in_memory), (place, key, readers) = shared, task
    # Data in memory may hold the user's own classes, and their pickles are good for one build only.
    done = None if in_memory else checksummed.read(cache.root / ledger_file(key))
    if done and all(BlockReader(cache.root, 0).is_whole(StoredBlock(*each)) for each in _Copy(*done.value).blocks):
        return place, _Copy(*done.value)
    dumps = partial(usercode.dumps, label="an item of the input") if in_memory else _plain_pickle
    as_tables: list[str] | None = []
    sizes, wrapped, record_ids, rows = [], [], [], []
    with blocks.writing(cache.root, records_file(key)) as writer:

        def tables() -> Iterator[pa.Table]:
            nonlocal as_tables
            blanked = ((reader.file_id, *each) for reader in readers for each in reader.blanked_blocks())
            for file_id, own, block in blanked:
                record_ids.append(ids.child(file_id, own))
                rows.append(own)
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
    columns = {"id": np.concatenate(record_ids), "row": np.concatenate(rows), "size": np.concatenate(sizes)}
    checksummed.write(cache.root / ledger_file(key), copy, columns)
    return place, copy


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
        present = taking.take(column, arrays.from_numpy(rows))
        if name == _PICKLED:
            own = list(map(usercode.loads, present.to_pylist()))
        else:
            own = values.to_records(pa.Table.from_struct_array(present))
        for row, record in zip(rows.tolist(), own, strict=True):
            records[row] = record
    return records
