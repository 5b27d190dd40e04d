"""Records in their final order, measured and perhaps packed: the rows that are cut into chunks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardwright.core.records.arrays import offsets_of
from shardwright.engine.cache.gathering import addresses_of
from shardwright.engine.plan import packing
from shardwright.engine.plan.ledgers import Ledgers, Numbers
from shardwright.engine.plan.model import PlannedRows, per_row
from shardwright.engine.plan.shapes import SEQ_LENGTHS, check_alignment
from shardwright.engine.prepared import PreparedRecipe

SLAB = 1 << 22
"""Records worked on at once where temporary arrays would dominate a huge plan's memory."""

_SEQ_LENGTH_BYTES = 4
_VARIABLE_WIDTH_BYTES = 8


@dataclass(frozen=True)
class Group:
    """One fraction, or the rest."""

    records: Numbers
    """For each segment."""
    sizes: Numbers
    """For each segment."""
    tokens: Numbers | None = None
    """For each row."""
    packed: packing.Packed | None = None

    @classmethod
    def of(cls, prepared: PreparedRecipe, ledgers: Ledgers, records: Numbers, stored: pa.Schema) -> Self:
        rule = prepared.recipe.pack
        tokens = ledgers.column("tokens")[records] if ledgers.has_tokens else None
        if tokens is None or not (rule or prepared.format.tokens_only):
            return cls(records, ledgers.column("size")[records], tokens)
        width = _bytes_per_token(stored)
        if rule is None:
            return cls(records, tokens * width, tokens)
        packed = packing.pack(tokens, rule, lambda place: ledgers.place(int(records[place])))
        filled = per_row(packed.length, packed.row_edges)
        sizes = packed.length * width + (_SEQ_LENGTH_BYTES if SEQ_LENGTHS in stored.names else 0)
        if rule.pad_id is not None:
            sizes[packed.row_edges[:-1]] += (rule.length - filled) * width
            filled = np.full(len(filled), rule.length)
        check_alignment(filled, rule, prepared.format)
        return cls(records[packed.document], sizes, filled, packed)

    def __len__(self) -> int:
        return len(self.packed.row_edges) - 1 if self.packed else len(self.records)

    def row_sizes(self) -> Numbers:
        return per_row(self.sizes, self.packed.row_edges) if self.packed else self.sizes


def rows_of(groups: Sequence[Group], ledgers: Ledgers) -> PlannedRows:
    """The groups' rows, one group after another."""
    records = joined([group.records for group in groups])
    block, row = np.empty(len(records), np.int32), np.empty(len(records), np.int32)
    for start in range(0, len(records), SLAB):
        slab = slice(start, start + SLAB)
        block[slab], row[slab] = addresses_of(ledgers.blocks, records[slab])
    sizes = joined([group.sizes for group in groups])
    if not (packs := [group.packed for group in groups if group.packed]):
        return PlannedRows(block, row, sizes)
    edges = offsets_of(joined([np.diff(each.row_edges) for each in packs]))
    starts, lengths = joined([each.start for each in packs]), joined([each.length for each in packs])
    return PlannedRows(block, row, sizes, starts, lengths, edges)


def joined(parts: list[Any]) -> Any:
    """`np.concatenate`, without the copy of a single part."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts) if parts else np.empty(0, np.int64)


def _bytes_per_token(stored: pa.Schema) -> int:
    kinds = (field.type.value_type for field in stored if field.name != SEQ_LENGTHS)
    return sum(max(kind.bit_width // 8, 1) if pa.types.is_primitive(kind) else _VARIABLE_WIDTH_BYTES for kind in kinds)
