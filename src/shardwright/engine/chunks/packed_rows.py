"""Putting packed rows together from their segments."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, measures
from shardwright.core.records.arrays import IGNORED_LABEL, LABELS
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.engine.plan.model import PlannedRows, per_row
from shardwright.engine.plan.shapes import POSITIONS, SEQ_LENGTHS
from shardwright.recipe.sections import Pack

_TOKENS_AT_ONCE = 1 << 19


def packed_rows(
    documents: pa.Table, document: Numbers, rows: PlannedRows, rule: Pack, schema: pa.Schema
) -> Iterator[pa.Table]:
    """`document` says which row of `documents` each segment of `rows` is cut from."""
    values = {}
    for name in documents.column_names:
        flat, lengths = arrays.list_parts(measures.token_lists(documents[name]))
        values[name] = flat.cast(schema.field(name).type.value_type)
    offsets = offsets_of(lengths)
    step = max(_TOKENS_AT_ONCE // rule.length, 1)
    for start in range(0, len(rows), step):
        stop = min(start + step, len(rows))
        yield _table(values, offsets[document[rows.segments(start, stop)]], rows.between(start, stop), rule, schema)


def _table(
    values: dict[str, pa.Array], document_starts: Numbers, rows: PlannedRows, rule: Pack, schema: pa.Schema
) -> pa.Table:
    import pyarrow.compute as pc

    assert rows.start is not None and rows.length is not None and rows.edges is not None
    filled = per_row(rows.length, rows.edges)
    widths = filled if rule.pad_id is None else np.full(len(rows), rule.length)
    # Padding is one more run at the end of each row. It reads the first token, and is overwritten below.
    runs = np.insert(rows.length, rows.edges[1:], widths - filled)
    sources = np.insert(document_starts + rows.start, rows.edges[1:], -1)
    positions = np.arange(runs.sum()) - np.repeat(offsets_of(runs)[:-1], runs)
    padding = np.repeat(sources < 0, runs)
    indices = arrays.from_numpy(np.where(padding, 0, np.repeat(sources, runs) + positions))

    columns = {}
    for name, flat in values.items():
        # Labels are unshifted: a document's first token must not be predicted from the one before it.
        blank = padding | (positions == 0) if name == LABELS else padding
        taken = flat.take(indices)
        if blank.any():
            taken = pc.if_else(arrays.from_numpy(blank), _filler(name, flat.type, rule), taken)
        columns[name] = arrays.list_array(taken, widths)
    columns[POSITIONS] = arrays.list_array(arrays.from_numpy(positions.astype(np.int32)), widths)
    lengths, segments = rows.length, np.diff(rows.edges)
    if rule.seq_lengths == "with_padding":
        lengths, segments = runs[(sources >= 0) | (runs > 0)], segments + (widths > filled)
    columns[SEQ_LENGTHS] = arrays.list_array(arrays.from_numpy(lengths.astype(np.int32)), segments)
    return pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema)


def _filler(name: str, kind: pa.DataType, rule: Pack) -> pa.Scalar:
    if not (arrays.is_number(kind) or pa.types.is_boolean(kind)):
        return pa.nulls(1, kind)[0]
    number = {arrays.TOKENS: rule.pad_id, LABELS: IGNORED_LABEL}.get(name, 0)
    return arrays.from_numpy(np.array([number])).cast(kind)[0]
