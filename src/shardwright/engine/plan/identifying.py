"""Giving each chunk its number, and the key under which it is cached."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from shardwright.core import digests, ids
from shardwright.core.manifest import Manifest
from shardwright.core.records import schemas
from shardwright.core.records.offsets import Numbers, runs_of
from shardwright.engine import cache
from shardwright.engine.cache.gathering import block_and_row
from shardwright.engine.inputs.numbering import Numbering
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import Rows, TaskStore, rows_of, total_rows
from shardwright.engine.plan.cutting import Cut
from shardwright.engine.plan.model import PlannedChunk, PlannedRows, Window
from shardwright.engine.plan.shapes import ChunkSchemas
from shardwright.engine.prepared import PreparedRecipe

_PACKING = ("start", "length", "opens")


class _Hashing(NamedTuple):
    cuts: list[tuple[Cut, range]]
    windows: dict[int, Window]


class Content(NamedTuple):
    """A cut's records."""

    digest: str
    """The same wherever the edges of its windows lie."""
    blocks: range
    """From the first staged block that holds any of them to the last."""


def contents_of(
    space: Workspace, owned: Mapping[Cut, range], windows: Sequence[Window], checksums: ids.Ids
) -> dict[Cut, Content]:
    cuts = list(owned.items())
    segments_in_row = total_rows(each.segments for each in windows) / max(sum(w.stop - w.start for w in windows), 1)
    rows = [int((cut.stop - cut.start) * segments_in_row) for cut in owned]
    runs = runs_of(rows, space.partition_rows)
    tasks = [_Hashing(cuts[run], {n: windows[n] for _, own in cuts[run] for n in own}) for run in runs]
    found = space.map("plan", partial(_contents, checksums), tasks, [sum(rows[run]) for run in runs])
    return dict(zip(owned, (content for own in found for content in own), strict=True))


def _contents(checksums: ids.Ids, store: TaskStore, task: _Hashing) -> list[Content]:
    @lru_cache(1)
    def loaded(number: int) -> tuple[PlannedRows, Numbers, Rows]:
        segments = task.windows[number].segments.load(store.cache)
        block, row = block_and_row(segments["address"])
        planned = PlannedRows.of(segments)
        packing = {} if planned.edges is None else {name: segments[name].astype(np.int64) for name in _PACKING}
        return planned, block, rows_of(block=checksums[block], row=row, **packing)

    def content(cut: Cut, windows: range) -> Content:
        hasher, ends = digests.Hasher(), []
        for number in windows:
            planned, block, rows = loaded(number)
            own = planned.segments(*task.windows[number].rows_of(cut))
            hasher.update(rows[own].view(np.uint8).data)
            ends += [int(block[own].min()), int(block[own].max())]
        return Content(hasher.hexdigest(), range(min(ends), max(ends) + 1))

    return [content(*each) for each in task.cuts]


def identify(
    prepared: PreparedRecipe,
    cuts: Mapping[str, list[Cut]],
    contents: Mapping[Cut, Content],
    windows: Mapping[Cut, range],
    shapes: ChunkSchemas,
    base: Manifest | None,
) -> Iterator[PlannedChunk]:
    encoding, numbering = _encoding_key(prepared, shapes, base), Numbering(prepared, base)
    for split, its_cuts in cuts.items():
        for cut in its_cuts:
            index = numbering.next_in(split)
            key = {
                "encoding": encoding,
                "content": contents[cut].digest,
                "tokens": (cut.skip, cut.tokens),
                "place": (split, index) if prepared.format.positional else None,
            }
            blocks = contents[cut].blocks
            yield PlannedChunk(digests.of_json(key), split, index, **vars(cut), windows=windows[cut], blocks=blocks)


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
