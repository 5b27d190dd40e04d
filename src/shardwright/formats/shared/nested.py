"""Array fields as the nested lists that readers of plain Arrow expect, and back.

A nested list has one depth for all rows, and forgets the 4 in an empty array of shape (0, 4). So the
rank is fixed for each field, and the shapes are kept beside the lists.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.manifest import ChunkEntry
from shardwright.core.records import arrays
from shardwright.formats.shared import fields

SHAPES = b"shardwright.shapes"
"""The key of the metadata that holds `Shapes`, as JSON."""

Ranks = dict[str, int]
"""By field path. A field that has held no array yet is absent."""

Shapes = dict[str, list[list[int]]]
"""By field path: the shape of each array in a table, or just one if all are alike."""


def paths(schema: pa.Schema) -> list[str]:
    """The fields that become nested lists."""
    return [path for path, arrow_type in fields.walk(schema) if _nests(arrow_type)]


def note_rank(ranks: Ranks, path: str, rank: int) -> None:
    if ranks.setdefault(path, rank) != rank:
        raise DataError(
            f"field {path!r} holds arrays of rank {ranks[path]} and of rank {rank}, and nested lists have "
            "one depth: reshape them in a step, or write parquet with its arrays as structs"
        )


def ranks_in(chunks: Iterable[ChunkEntry]) -> Ranks:
    """Readers join a split's files, and give a field that is null in some the type it has in the rest."""
    ranks: Ranks = {}
    for chunk in chunks:
        for path, rank in (chunk.details or {}).get("ranks", {}).items():
            note_rank(ranks, path, rank)
    return ranks


def nest_all(
    tables: Iterator[pa.Table], schema: pa.Schema, ranks: Ranks
) -> tuple[pa.Schema, Iterator[tuple[pa.Table, Shapes]]]:
    """The schema with lists for arrays, and `nest` of each table.

    A file begins with its schema, so tables wait until every array field has shown its rank.
    """
    unranked, waiting = paths(schema), []
    while any(path not in ranks for path in unranked) and (table := next(tables, None)) is not None:
        nest(table, ranks)
        waiting.append(table)
    return nested_schema(schema, ranks), (
        nest(each, ranks) if unranked else (each, {}) for each in chain(waiting, tables)
    )


def nested_schema(schema: pa.Schema, ranks: Mapping[str, int]) -> pa.Schema:
    empty = pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
    return nest(empty, dict(ranks))[0].schema


def nest(table: pa.Table, ranks: Ranks) -> tuple[pa.Table, Shapes]:
    """The table with lists for arrays. New ranks are added to `ranks`; a field with none is null."""
    shapes: Shapes = {}

    def convert(column: pa.Array, arrow_type: pa.DataType, path: str) -> pa.Array:
        missing = arrays.nulls_of(column)
        data, extents = column.flatten()
        numbers, _ = arrays.list_parts(data)
        extents, row_ranks = arrays.list_parts(extents)
        for rank in np.unique(row_ranks[~missing]).tolist():
            note_rank(ranks, path, rank)
        if path not in ranks:
            return pa.nulls(len(column))
        present = arrays.to_numpy(extents).reshape(len(column) - column.null_count, ranks[path])
        shapes[path] = (present[:1] if np.all(present == present[:1]) else present).tolist()
        return _lists(numbers, present, missing)

    columns = [arrays.rebuilt(arrays.single(table[f.name]), f.type, f.name, _nests, convert) for f in table.schema]
    schema = pa.schema(f.with_type(column.type) for f, column in zip(table.schema, columns, strict=True))
    return pa.Table.from_arrays(columns, schema=schema), shapes


def unnest(table: pa.Table, schema: pa.Schema, shapes: Shapes) -> pa.Table:
    """The reverse of `nest`."""

    def convert(column: pa.Array, arrow_type: pa.DataType, path: str) -> pa.Array:
        if column.null_count == len(column):
            return pa.nulls(len(column), arrow_type)
        missing, known = arrays.nulls_of(column), np.array(shapes[path], np.int64)
        present = np.broadcast_to(known, (len(column) - column.null_count, known.shape[1]))
        sizes = np.zeros(len(column), np.int64)
        sizes[~missing] = present.prod(axis=1)
        numbers = column.drop_null() if column.null_count else column
        for _ in range(known.shape[1]):
            numbers = numbers.flatten()
        if len(numbers) != sizes.sum():
            raise ValueError(f"the arrays in field {path!r} do not match their shapes")
        extents = arrays.list_array(arrays.from_numpy(present.reshape(-1)), ~missing * known.shape[1])
        names = [child.name for child in arrow_type]
        return arrays.struct_array([arrays.list_array(numbers, sizes), extents], names, missing)

    columns = [arrays.rebuilt(arrays.single(table[f.name]), f.type, f.name, _nests, convert) for f in schema]
    return pa.Table.from_arrays(columns, schema.names)


def _nests(arrow_type: pa.DataType) -> bool:
    """Numbers that Arrow lacks, such as bfloat16, stay in their struct, whose name says what they are."""
    kind = arrays.array_kind(arrow_type)
    return kind is not None and kind.is_native


def _lists(numbers: pa.Array, shapes: Any, missing: Any) -> pa.Array:
    """Wrap flat numbers in one level of lists for each axis, the innermost first."""
    if shapes.shape[1] == 0:
        places = arrays.from_numpy(np.cumsum(~missing) - 1)
        return numbers.take(_nulled(places, missing)) if missing.any() else numbers
    for axis in range(shapes.shape[1] - 1, 0, -1):
        numbers = arrays.list_array(numbers, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    lengths = np.zeros(len(missing), np.int64)
    lengths[~missing] = shapes[:, 0]
    return arrays.list_array(numbers, lengths, missing if missing.any() else None)


def _nulled(column: pa.Array, missing: Any) -> pa.Array:
    return arrays.struct_array([column], ["value"], missing).flatten()[0]
