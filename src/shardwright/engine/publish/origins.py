"""Writing the folder `origins/`, from the plan alone."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwright.core import origins
from shardwright.core.origins import ChunkOrigins
from shardwright.core.records.offsets import Numbers, offsets_of
from shardwright.engine.cache import Cache
from shardwright.engine.cache.receipts import StoredFile
from shardwright.engine.chunks.writing import store
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.partitions.rows import Partition
from shardwright.engine.plan.model import Plan, PlannedChunk, PlannedRows, Window, per_row
from shardwright.engine.stage import Build
from shardwright.executors import Task

_ROW_BYTES = 64
"""About what a task holds for each row."""


class _Files(NamedTuple):
    chunks: Mapping[str, PlannedChunk]
    windows: Mapping[int, Window]
    drops: Mapping[str, Partition]


def store_origins(build: Build, snapshot: Snapshot, plan: Plan) -> dict[str, StoredFile]:
    """Put the files among the chunks, and return them by name.

    They have no receipts: making them again takes less time than checking the chunks that they describe.
    """
    if not build.prepared.recipe.output.origins:
        return {}
    earlier = len(snapshot.base.chunks) if snapshot.base else 0
    named = [(origins.rows_name(number), chunk) for number, chunk in enumerate(plan.chunks, earlier)]
    work = [
        _Files(dict(group), {n: plan.windows[n] for _, chunk in group for n in chunk.windows}, {})
        for group in build.in_groups(named, [chunk.spec.rows * _ROW_BYTES for chunk in plan.chunks])
    ]
    drops = list(plan.drop_files.items())
    work += [_Files({}, {}, dict(group)) for group in build.in_groups(drops, [each.rows for _, each in drops])]
    tasks = (
        Task(f"writing {[*each.chunks, *each.drops][0]}", each, len(each.chunks) + len(each.drops)) for each in work
    )
    shared = build.prepared.cache, snapshot.places_in_manifest
    done = build.run("origins", _store, shared, tasks, len(named) + len(drops), "files")
    return {name: file for files in done for name, file in files}


def _store(shared: tuple[Cache, Numbers], task: _Files) -> list[tuple[str, StoredFile]]:
    cache, in_manifest = shared
    rows_in = lru_cache(1)(lambda number: task.windows[number].load(cache))

    def contents() -> Iterator[tuple[str, bytes]]:
        yield from ((name, content.load(cache).tobytes()) for name, content in task.drops.items())
        for name, chunk in task.chunks.items():
            parts = [rows_in(number).between(*task.windows[number].rows_of(chunk)) for number in chunk.windows]
            yield name, _origins_of(parts, chunk.skip, in_manifest).to_bytes()

    return [(name, store(cache, [content])) for name, content in contents()]


def _origins_of(parts: Sequence[PlannedRows], skip: int, in_manifest: Numbers) -> ChunkOrigins:
    """`parts` are the chunk's rows, window by window."""

    def joined(name: str) -> Numbers | None:
        return None if getattr(parts[0], name) is None else np.concatenate([getattr(each, name) for each in parts])

    tokens, length = joined("tokens"), joined("length")
    columns = {"span": joined("span"), "tokens": tokens}
    if tokens is not None and length is not None:
        counts = np.concatenate([np.diff(each.edges) for each in parts if each.edges is not None])
        edges, padding = offsets_of(counts), np.zeros_like(tokens)
        padding[edges[1:] - 1] = per_row(tokens - length, edges)
        chunk_row = np.repeat(np.arange(len(counts)), counts)
        columns |= {"tokens": length, "first_token": joined("start"), "chunk_row": chunk_row, "padding": padding}
    return ChunkOrigins.of(in_manifest[joined("file")], joined("file_row"), skip, **columns)
