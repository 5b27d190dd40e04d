"""Fetching staged records in any order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays, schemas
from shardwright.core.records.leaves import Leaf
from shardwright.engine.cache.blocks import BlockReader, StoredBlock

_OUTPUT_BYTES = 4 << 20
_LONG_BYTES = 1 << 10
"""From this size of a record on, a little Python for each costs less than copying it once more."""


@dataclass(frozen=True)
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
    starts = arrays.offsets_of([block.rows for block in blocks])
    block = np.searchsorted(starts, records, side="right") - 1
    return address_of(block, records - starts[block])


def gather(reader: BlockReader, selection: Selection, schema: pa.Schema, size: int) -> Iterator[pa.Table]:
    """The records in order, under `schema`. They take about `size` bytes, which are held at once."""
    block, row = selection.block, selection.row
    if len(block) == 0:
        return
    if runs := arrays.long_runs(selection.addresses(), size):  # they are passed on as they lie, without a copy
        for start, stop in runs:
            table = reader.table(selection.blocks[int(block[start])])
            yield schemas.conform(table.slice(int(row[start]), stop - start), schema)
        return
    distinct, places = selection.distinct()
    long = _long_columns(reader, distinct, schema) if size >= _LONG_BYTES * len(block) else {}
    table = fetch(reader, distinct, pa.schema([field for field in schema if field.name not in long], schema.metadata))
    for part in np.array_split(places, min(size // _OUTPUT_BYTES + 1, len(places))):
        taken = take(table, part) if table.num_columns or not long else table
        columns = [long[name].take(part) if name in long else taken[name] for name in schema.names]
        yield pa.Table.from_arrays(columns, schema=schema) if long else taken


@dataclass(frozen=True)
class _LongColumn:
    """Texts, bytes or lists of numbers, left in their blocks until `take` copies each to its place."""

    type: pa.DataType
    values: list[memoryview]

    def take(self, places: npt.NDArray[np.int64]) -> pa.Array:
        chosen = [self.values[place] for place in places.tolist()]
        if not pa.types.is_list(self.type):
            return arrays.from_bytes(chosen, text=self.type in (pa.string(), pa.large_string())).cast(self.type)
        numbers, sizes = self.type.value_type, np.fromiter(map(len, chosen), np.int64, len(chosen))
        values = Leaf(numbers, pa.py_buffer(b"".join(chosen)), None)
        return arrays.list_array(values.array(), sizes // numbers.byte_width)


def _long_columns(reader: BlockReader, distinct: Selection, schema: pa.Schema) -> dict[str, _LongColumn]:
    """The columns for which a slice of each value is quicker than Arrow's `take`, which would copy it three times."""
    stretches = list(_by_block(distinct))
    if not reader.can_keep(block for block, _ in stretches):
        return {}
    tables, found = [(reader.table(block), rows) for block, rows in stretches], {}
    for field in schema:
        values: list[memoryview] = []
        for table, rows in tables:
            if (own := _slices(table, field, rows)) is None:
                break
            values += own
        else:
            found[field.name] = _LongColumn(field.type, values)
    return found


def _slices(table: pa.Table, field: pa.Field, rows: npt.NDArray[Any]) -> list[memoryview] | None:
    """None unless the block holds the field in just that type, without nulls."""
    number = table.schema.get_field_index(field.name)
    if number < 0 or (column := arrays.single(table.column(number))).type != field.type or column.null_count:
        return None
    is_list = pa.types.is_list(field.type)
    if (leaf := Leaf.of(column.values if is_list else column)) is None or (leaf.offsets is None) != is_list:
        return None
    offsets = arrays.to_numpy(column.offsets) * np.int64(leaf.type.byte_width) if leaf.offsets is None else leaf.offsets
    data = memoryview(leaf.data)
    return [data[start:stop] for start, stop in zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)]


def _by_block(distinct: Selection) -> Iterator[tuple[StoredBlock, npt.NDArray[Any]]]:
    for start, stop in pairwise(arrays.run_edges(distinct.block).tolist()):
        yield distinct.blocks[int(distinct.block[start])], distinct.row[start:stop]


def fetch(reader: BlockReader, distinct: Selection, schema: pa.Schema) -> pa.Table:
    """Records that are in stored order, as one unchunked table."""
    parts = []
    for block, rows in _by_block(distinct):
        table = reader.table(block)
        if table.num_columns != len(schema):
            table = table.select([name for name in table.column_names if schema.get_field_index(name) >= 0])
        parts.append(schemas.conform(table if len(rows) == len(table) else take(table, rows), schema))
    return pa.concat_tables(parts).combine_chunks()


def take(table: pa.Table, rows: npt.NDArray[Any]) -> pa.Table:
    indices = arrays.from_numpy(rows)
    if table.num_columns == 0:
        return table.take(indices)
    return pa.Table.from_arrays(
        [arrays.take(arrays.single(column), indices) for column in table.columns], schema=table.schema
    )
