"""The schemas that records pass through on their way into a chunk."""

from typing import Self

import pyarrow as pa

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.manifest import Manifest
from shardwright.core.progress import counted
from shardwright.core.records import arrays, measures, schemas, varying
from shardwright.core.records.arrays import LABELS, TOKENS
from shardwright.formats import Format
from shardwright.recipe.sections import Pack

POSITIONS, SEQ_LENGTHS = "position_ids", "seq_lengths"

_SEQ_LENGTH_BYTES = 4
_VARIABLE_WIDTH_BYTES = 8


@frozen
class ChunkSchemas:
    gathered: pa.Schema
    """The staged fields that are needed, in their unified types."""
    rows: pa.Schema
    """Those after packing."""
    stored: pa.Schema
    """What the format writes."""
    left_out: list[str]

    @classmethod
    def of(
        cls, staged: pa.Schema, writer: Format, pack: Pack | None, per_token: list[str], published: pa.Schema | None
    ) -> Self:
        if not staged.names:
            raise DataError("the records have no fields, so there is nothing to write")
        gathered = rows = staged
        if pack or writer.tokens_only:
            names = [TOKENS] if writer.tokens_only else per_token
            gathered = pa.schema([staged.field(name) for name in names])
            rows = pa.schema([(field.name, _list_type(field, pack)) for field in gathered])
            if pack and not writer.tokens_only:
                added = [POSITIONS] if pack.seq_lengths == "omit" else [POSITIONS, SEQ_LENGTHS]
                rows = pa.schema([*rows, *((name, pa.list_(pa.int32())) for name in added)])
        stored = writer.stored_schema(rows)
        if published is not None:
            stored = _appendable(stored, published, writer)
        return cls(gathered, rows, stored, [name for name in staged.names if stored.get_field_index(name) < 0])

    @property
    def token_bytes(self) -> int:
        """What a token takes in the output, where all the stored fields are lists."""
        kinds = (field.type.value_type for field in self.stored if field.name != SEQ_LENGTHS)
        return sum(max(k.bit_width // 8, 1) if pa.types.is_primitive(k) else _VARIABLE_WIDTH_BYTES for k in kinds)

    @property
    def segment_bytes(self) -> int:
        return _SEQ_LENGTH_BYTES if SEQ_LENGTHS in self.stored.names else 0


def published_schema(base: Manifest | None) -> pa.Schema | None:
    return schemas.from_text(base.arrow_schema) if base else None


def check_alignment(short: int, pack: Pack, writer: Format) -> None:
    """A stream keeps no edges between rows, so after a short row all the others start in the wrong place."""
    if writer.token_stream and short:
        raise RecipeError(
            f"pack.pad_id: without it, {counted(short, 'row')} would be shorter than {pack.length:,} tokens, and the "
            f"format {writer.name} joins rows end to end, so a reader could not tell where each starts: set "
            "`pad_id`, use `strategy: concat`, or write megatron, which keeps rows apart"
        )


def _list_type(field: pa.Field, pack: Pack | None) -> pa.DataType:
    lists = measures.token_type(field.type)
    assert lists is not None
    values, kind = lists.value_type, arrays.array_kind(field.type)
    is_only_bits = kind is not None and not kind.is_native
    if field.name == TOKENS and (is_only_bits or not (pa.types.is_integer(values) or pa.types.is_null(values))):
        raise DataError(f"field {TOKENS!r} must hold integers, and is {schemas.describe(field.type)}")
    if is_only_bits:
        raise DataError(
            f"`pack` makes lists, which cannot hold the {kind} values of field {field.name!r}: "
            "convert them to float32 in a step, or leave the field out with `select`"
        )
    if pack and pa.types.is_integer(values):
        # The filler must fit too: the ignored label is negative, and a pad may lie outside the vocabulary.
        unsigned = pa.types.is_unsigned_integer(values)
        if field.name == LABELS and unsigned:
            values = pa.int32() if values.bit_width < 32 else pa.int64()
        if field.name == TOKENS and (pack.pad_id or 0) >= 2 ** (values.bit_width - (not unsigned)):
            values = pa.int64()
    return pa.list_(values)


def _appendable(new: pa.Schema, published: pa.Schema, writer: Format) -> pa.Schema:
    if writer.keeps_objects:  # its published objects read as `any` just as well
        as_text = {field.name for field in new if varying.is_any(field.type)}
        published = pa.schema(
            pa.field(field.name, varying.text_type(field.type)) if field.name in as_text else field
            for field in published
        )
    both = schemas.unify([(published, "the published chunks"), (new, "the new records")])
    for field in both:
        if published.get_field_index(field.name) < 0 or published.field(field.name).type != field.type:
            raise DataError(
                f"the new records have field {field.name!r} as {schemas.describe(field.type)}, and the published "
                "chunks do not. Mode `append` keeps one schema: fix the new input, or build into a new output path"
            )
    return published
