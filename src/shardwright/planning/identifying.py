"""Giving each chunk its number, and the key under which it is cached."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from shardwright import cache, digests
from shardwright.job import Job
from shardwright.manifest import Manifest
from shardwright.planning.catalog import Catalog, Numbers
from shardwright.planning.cutting import Cut
from shardwright.planning.groups import SLAB
from shardwright.planning.plan import PlannedChunk, Rows
from shardwright.planning.shapes import Shapes
from shardwright.records import schemas


def identify(
    job: Job,
    catalog: Catalog,
    cuts: Mapping[str, list[Cut]],
    rows: Rows,
    records: Numbers,
    shapes: Shapes | None,
    base: Manifest | None,
) -> Iterator[PlannedChunk]:
    """`records` has the record of each of the rows' segments."""
    encoding = _encoding_key(job, shapes, base)
    identities = np.empty(len(records), np.uint64)
    for start in range(0, len(records), SLAB):
        identities[start : start + SLAB] = catalog.identities(records[start : start + SLAB])

    def series(split: str) -> str:
        return "" if job.format.layout == "flat" else split

    numbered = Counter(series(chunk.split) for chunk in (base.chunks if base else []))
    for split, its_cuts in cuts.items():
        for cut in its_cuts:
            index = job.recipe.output.start_index + numbered[series(split)]
            numbered[series(split)] += 1
            own = rows.between(cut.start, cut.stop)
            content = [identities[rows.segments(cut.start, cut.stop)], own.start, own.length, own.edges]
            key = {
                "encoding": encoding,
                "content": digests.of_stream(part for part in content if part is not None),
                "tokens": (cut.skip, cut.tokens),
                "place": (split, index) if job.format.positional else None,
            }
            size = int(own.size.sum()) if shapes else None
            yield PlannedChunk(
                digests.of_json(key), split, index, cut.start, cut.stop, cut.rows, cut.skip, cut.tokens, size
            )


def _encoding_key(job: Job, shapes: Shapes | None, base: Manifest | None) -> str:
    """All that decides a chunk's bytes beside its records."""
    writer, pack = job.format, job.recipe.pack
    return digests.of_json(
        {
            "version": cache.VERSION,
            "options": job.recipe.output.model_dump(mode="json", include={"format", *writer.options}),
            "encoders": writer.encoders(),
            "largest_token": writer.largest_token,
            "schemas": [schemas.to_text(shapes.rows), schemas.to_text(shapes.stored)] if shapes else None,
            "published_schema": base.arrow_schema if base else None,
            "padding": (pack.length, pack.pad_id) if pack and pack.pad_id is not None else None,
        }
    )
