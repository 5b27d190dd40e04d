"""An input's `fields` and `schema`, applied to its records."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardwright.core.errors import DataError, suggest
from shardwright.core.records import casting, features, nesting, schemas, type_names, values, varying, widening
from shardwright.sources.base import BadRecord, Block
from shardwright.sources.shared.lines import in_blocks


def shape(blocks: Iterable[Block], fields: Sequence[str] | None, types: Mapping[str, Any] | None) -> Iterator[Block]:
    """Keep `fields`, in their order, and cast to `types`. Every record keeps its row, as a bad one if need be."""
    if fields:
        blocks = (each for block in blocks for each in _selected(block, fields))
    if types:
        declared = type_names.parse_schema(types)
        blocks = (each for block in blocks for each in _typed(block, declared))
    return iter(blocks)


def _selected(block: Block, fields: Sequence[str]) -> Iterable[Block]:
    """A field may be absent, as schemas drift, but a record with none of them is a mistake."""
    if isinstance(block, BadRecord):
        return [block]
    block = nesting.lifted(block, fields)
    if isinstance(block, list):
        wanted = set(fields)
        return in_blocks(
            {name: record.get(name) for name in fields}
            if isinstance(record, dict | Mapping) and not wanted.isdisjoint(record)
            else _lacking(fields, record if isinstance(record, Mapping) else ())
            for record in block
        )
    present = set(block.column_names)
    if present.isdisjoint(fields):
        return [_lacking(fields, present)] * block.num_rows
    wanted_fields = [block.field(name) if name in present else (name, pa.null()) for name in dict.fromkeys(fields)]
    return [schemas.conform(block, pa.schema(wanted_fields))]


def _lacking(fields: Sequence[str], present: Iterable[Any]) -> BadRecord:
    hint = suggest(fields[0], map(str, present))
    return BadRecord(f"the record has none of the `fields` {', '.join(map(repr, fields))}: {hint}")


def _typed(block: Block, declared: Mapping[str, pa.DataType]) -> Iterator[Block]:
    if isinstance(block, BadRecord):
        yield block
        return
    try:
        cast = _cast_records(block, declared) if isinstance(block, list) else _cast_table(block, declared)
    except casting.Misfit as misfit:
        start = 0
        for row in [*sorted(misfit.reasons), len(block)]:
            if start < row:
                yield from _typed(block[start:row], declared)
            if row < len(block):
                yield BadRecord(misfit.reasons[row])
            start = row + 1
    else:
        yield cast


def _cast_table(table: pa.Table, declared: Mapping[str, pa.DataType]) -> pa.Table:
    fields, columns = list(table.schema), table.columns
    targets = type_names.by_field(declared, table.column_names)
    for name, target in targets.items():
        feature, place = features.of_field(table.field(name)), table.schema.get_field_index(name)
        column = casting.cast_column(table[name], target, name, feature)
        if column.type != table[name].type or target == type_names.JSON or pa.types.is_nested(target):
            fields[place], columns[place] = casting.cast_field(name, column, target, feature), column
    return pa.Table.from_arrays(columns, schema=pa.schema(fields)) if targets else table


def _cast_records(records: list[Any], declared: Mapping[str, pa.DataType]) -> Block:
    """Only Arrow can carry a type such as float32, so the records become a table if they can."""
    if not all(isinstance(record, dict | Mapping) for record in records):
        return records
    try:
        names = values.keys_of(records, "")
    except values.Unstorable as error:
        raise DataError(f"`schema` cannot be applied: {error}") from None
    targets = type_names.by_field(declared, names)
    columns = {name: [record.get(name) for record in records] for name in names}
    try:
        cast = [
            casting.cast_values(column, targets[name], name) if name in targets else varying.to_array(column, name)
            for name, column in columns.items()
        ]
    except values.Unstorable as clash:
        # A clash that the schema leaves open is for a step to settle, or for the build to name with its rows.
        if marked := [name for name, target in targets.items() if casting.needs_a_field(target)]:
            raise DataError(f"`schema` cannot be applied to {marked[0]!r} while {clash}: {values.ADVICE}") from None
        settled = {name: casting.convert_values(columns[name], target, name) for name, target in targets.items()}
        return [
            {name: settled[name][row] if name in settled else value for name, value in record.items()}
            for row, record in enumerate(records)
        ]
    fields = [
        casting.cast_field(name, each, targets.get(name, pa.null())) for name, each in zip(names, cast, strict=True)
    ]
    return widening.marked(pa.Table.from_arrays(cast, schema=pa.schema(fields)), records, targets) if names else records
