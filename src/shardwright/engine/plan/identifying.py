"""Giving each chunk its number, and the key under which it is cached."""

from collections.abc import Iterator, Mapping

import numpy as np

from shardwright.core import digests
from shardwright.core.manifest import Manifest
from shardwright.core.records import schemas
from shardwright.engine import cache
from shardwright.engine.inputs.numbering import Numbering
from shardwright.engine.plan.cutting import Cut
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.plan.model import PlannedChunk, PlannedRows
from shardwright.engine.plan.shapes import ChunkSchemas
from shardwright.engine.prepared import PreparedRecipe


def identify(
    prepared: PreparedRecipe,
    ledgers: Ledgers,
    cuts: Mapping[str, list[Cut]],
    rows: PlannedRows,
    shapes: ChunkSchemas,
    base: Manifest | None,
) -> Iterator[PlannedChunk]:
    encoding = _encoding_key(prepared, shapes, base)
    # A record's content is settled by its block's checksum and its row there.
    checksums = np.array([int(block.checksum[:16], 16) for block in ledgers.blocks], np.uint64)
    numbering = Numbering(prepared, base)
    for split, its_cuts in cuts.items():
        for cut in its_cuts:
            index = numbering.next_in(split)
            own = rows.between(cut.start, cut.stop)
            content = [checksums[own.block], own.row, own.start, own.length, own.edges]
            key = {
                "encoding": encoding,
                "content": digests.of_stream(part for part in content if part is not None),
                "tokens": (cut.skip, cut.tokens),
                "place": (split, index) if prepared.format.positional else None,
            }
            size = int(own.size.sum())
            yield PlannedChunk(
                digests.of_json(key), split, index, cut.start, cut.stop, cut.rows, cut.skip, cut.tokens, size
            )


def _encoding_key(prepared: PreparedRecipe, shapes: ChunkSchemas, base: Manifest | None) -> str:
    """All that decides a chunk's bytes beside its records."""
    writer, pack = prepared.format, prepared.recipe.pack
    return digests.of_json(
        {
            "version": cache.VERSION,
            "options": prepared.recipe.output.model_dump(mode="json", include={"format", *writer.options}),
            "encoders": writer.encoders(),
            "largest_token": writer.largest_token,
            "schemas": [schemas.to_text(shapes.rows), schemas.to_text(shapes.stored)],
            "published_schema": base.arrow_schema if base else None,
            "padding": (pack.length, pack.pad_id) if pack and pack.pad_id is not None else None,
            "seq_lengths": pack and pack.seq_lengths,
        }
    )
