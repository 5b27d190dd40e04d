"""Fetching staged records in any order."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.frozen import frozen
from shardwright.core.records import schemas, taking
from shardwright.core.records.canonical import Batching
from shardwright.core.records.flat_columns import FlatColumn
from shardwright.core.records.offsets import Numbers, offsets_of, run_edges
from shardwright.engine.cache.blocks import BlockReader, StoredBlock

_OUTPUT_BYTES = 4 << 20
_LONG_BYTES = 1 << 10
"""Smaller records are gathered block by block, since views of them would take much of the blocks' own room."""


@frozen
class Selection:
    """Records by block and row, with the blocks that they are in."""

    blocks: Mapping[int, StoredBlock]
    block: npt.NDArray[Any]
    row: npt.NDArray[Any]

    @classmethod
    def at(cls, blocks: Mapping[int, StoredBlock], addresses: npt.NDArray[np.int64]) -> Self:
        return cls(blocks, *block_and_row(addresses))

    def addresses(self) -> npt.NDArray[np.int64]:
        return address_of(self.block.astype(np.int64), self.row)

    def distinct(self) -> tuple["Selection", npt.NDArray[np.int64]]:
        """Each record once, in stored order, and where each of ours is among those."""
        addresses, places = np.unique(self.addresses(), return_inverse=True)
        return Selection.at(self.blocks, addresses), places


def address_of(block: Any, row: Any) -> Any:
    """A record's block and row as one number, or those of many as an array. Addresses ascend in stored order."""
    return block << 32 | row


def block_and_row(address: Any) -> tuple[Any, Any]:
    return address >> 32, address & 0xFFFFFFFF


def addresses_of(blocks: Sequence[StoredBlock], records: npt.NDArray[Any]) -> npt.NDArray[np.int64]:
    """Given the records' numbers among all the blocks' rows."""
    starts = offsets_of([block.rows for block in blocks])
    block = np.searchsorted(starts, records, side="right") - 1
    return address_of(block, records - starts[block])


def gather(
    reader: BlockReader, selection: Selection, schema: pa.Schema, sizes: Numbers, batching: Batching | None = None
) -> Iterator[pa.Table]:
    """The records in order, under `schema`. Each takes about its `sizes` in bytes, and all are held at once.

    Records that must be copied come in the batches of `batching`, so a writer that wants those need not copy again.
    """
    block, row, size = selection.block, selection.row, int(sizes.sum())
    ends = (batching or Batching(_OUTPUT_BYTES)).ends(sizes)  # before any return, since it must count every row
    if len(block) == 0:
        return
    if runs := taking.long_runs(selection.addresses(), size):  # they are passed on as they lie, without a copy
        for start, stop in runs:
            table = reader.table(selection.blocks[int(block[start])])
            yield schemas.conform(table.slice(int(row[start]), stop - start), schema)
        return
    distinct, places = selection.distinct()
    picked = _picked(reader, distinct, schema) if size >= _LONG_BYTES * len(block) else {}
    others = pa.schema([field for field in schema if field.name not in picked], schema.metadata)
    table = fetch(reader, distinct, others) if others.names or not picked else None
    for part in filter(len, np.split(places, ends)):
        taken: Any = None if table is None else taking.take_rows(table, part)
        columns = [picked[name].take(part).array() if name in picked else taken[name] for name in schema.names]
        yield pa.Table.from_arrays(columns, schema=schema) if picked else taken


def _picked(reader: BlockReader, distinct: Selection, schema: pa.Schema) -> dict[str, FlatColumn]:
    """The fields that are flat, and of their final type, in every block. The others take three copies."""
    stretches, found = list(_by_block(distinct)), {}
    if not reader.can_keep(block for block, _ in stretches):
        return {}
    blocks = [(reader.loaded(block).flat_columns, rows) for block, rows in stretches]
    for name, final_type in zip(schema.names, schema.types, strict=True):
        if all(name in columns and columns[name].type == final_type for columns, _ in blocks):
            found[name] = FlatColumn.joined([columns[name].take(rows) for columns, rows in blocks])
    return found


def _by_block(distinct: Selection) -> Iterator[tuple[StoredBlock, npt.NDArray[Any]]]:
    for start, stop in pairwise(run_edges(distinct.block).tolist()):
        yield distinct.blocks[int(distinct.block[start])], distinct.row[start:stop]


def fetch(reader: BlockReader, distinct: Selection, schema: pa.Schema) -> pa.Table:
    """Records that are in stored order, as one unchunked table."""
    parts = []
    for block, rows in _by_block(distinct):
        table = reader.table(block)
        if table.num_columns != len(schema):
            table = table.select([name for name in table.column_names if schema.get_field_index(name) >= 0])
        parts.append(schemas.conform(table if len(rows) == len(table) else taking.take_rows(table, rows), schema))
    return pa.concat_tables(parts).combine_chunks()
