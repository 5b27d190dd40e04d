"""Stage 4: write each chunk that the cache lacks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.builder import Builder
from shardwright.cache.blocks import BlockReader
from shardwright.cache.gathering import Selection, take
from shardwright.chunking.reusing import in_groups, whole_chunks
from shardwright.chunking.writing import FromInputs, FromStaged, Misfit, OnePassChunk, StagedChunk, conform_among
from shardwright.executors import Task
from shardwright.planning.plan import Plan, PlannedChunk
from shardwright.planning.shapes import published_schema
from shardwright.snapshots.feeding import Feeder
from shardwright.snapshots.model import Snapshot
from shardwright.stages import results
from shardwright.stages.chunk_plan import healing, replan, shapes_of, stored_plan, with_best_addresses
from shardwright.stages.pieces import read_catalog
from shardwright.stages.scattering import direct_bytes
from shardwright.stages.tally import Partitions, Tally


def chunks(
    builder: Builder,
    snapshot: Snapshot,
    partitions: Partitions = None,
    tally: Tally | None = None,
    piece_tally: Tally | None = None,
) -> Tally:
    """Chunks that an earlier build wrote are checked by content and kept."""
    own = tally or Tally()

    def attempt(healed: bool) -> Tally:
        plan = replan(builder, snapshot) if healed else stored_plan(builder, snapshot)
        wanted = {number: plan.chunks[number] for number in own.start(len(plan.chunks), partitions)}
        if results.finished(builder, snapshot):
            own.reuse(wanted)
        else:
            ensure_chunks(builder, snapshot, plan, wanted, own)
        return own

    try:
        return healing(builder, snapshot, piece_tally, attempt)
    except Misfit:
        _name_the_misfit(builder, snapshot)
        raise


def ensure_chunks(
    builder: Builder,
    snapshot: Snapshot,
    plan: Plan,
    wanted: dict[int, PlannedChunk],
    tally: Tally,
    found: Sequence[tuple[pa.Schema, str]] = (),
) -> None:
    """`found` is for the second try of a one-pass build; see `FromInputs`."""
    job = builder.job
    whole = check_chunks(builder, list(wanted.values()))
    tally.reuse(number for number, chunk in wanted.items() if chunk.key in whole)
    numbers = [number for number, chunk in wanted.items() if chunk.key not in whole]
    if not numbers:
        return
    writer: FromInputs | FromStaged
    if snapshot.one_pass:
        writer = FromInputs(job.cache, job.format, job.pipeline, published_schema(snapshot.base), found)
        sizes, make = _one_pass_chunks(builder, snapshot, plan, [wanted[number] for number in numbers])
    else:
        gathers_widely = job.recipe.shuffle or job.recipe.mix
        best, windows = with_best_addresses(builder, snapshot, plan)
        keep_bytes = max(direct_bytes(builder) * bool(gathers_widely and best is plan), 2 * builder.window_bytes)
        writer = FromStaged(job.cache, job.format, shapes_of(builder, snapshot, plan), job.recipe.pack, keep_bytes)
        sizes = [wanted[number].size or 0 for number in numbers]
        make = partial(_staged_chunk, best, windows)

    def tasks() -> Iterator[Task]:
        for group in in_groups(numbers, sizes, builder.window_bytes, builder.executor.workers):
            name = name_chunk(wanted[group[0]]) + (f" and {len(group) - 1} more" if len(group) > 1 else "")
            yield Task(
                name,
                (group, [make(wanted[number]) for number in group]),
                sum(wanted[number].spec.rows for number in group),
            )

    total = sum(wanted[number].spec.rows for number in numbers)
    for done in builder.run("chunks", _write_chunks, writer, tasks(), total, "records"):
        tally.build(done)


def check_chunks(builder: Builder, planned: Sequence[PlannedChunk]) -> set[str]:
    """The keys of those that are in the cache and right, by content."""
    job = builder.job
    written = set(job.cache.receipts.children())
    candidates = [chunk for chunk in planned if chunk.key in written]
    if not candidates:
        return set()
    folder, newest = job.destination.published() or (job.destination.path, None)
    published = {entry.sha256: folder / entry.file for entry in (newest.entries if newest else [])}
    sizes = [chunk.size or 0 for chunk in candidates]
    tasks = (
        Task(f"checking {name_chunk(group[0])}", [chunk.key for chunk in group], len(group))
        for group in in_groups(candidates, sizes, builder.window_bytes, builder.executor.workers)
    )
    found = builder.run("checking", whole_chunks, (job.cache, published), tasks, len(candidates), "chunks")
    return {key for keys in found for key in keys}


def name_chunk(chunk: PlannedChunk) -> str:
    return f"chunk {chunk.index} of {chunk.split}"


def _staged_chunk(plan: Plan, windows: Any, chunk: PlannedChunk) -> StagedChunk:
    rows = plan.rows.between(chunk.start, chunk.stop)
    inner = windows[np.searchsorted(windows, chunk.start, side="right") : np.searchsorted(windows, chunk.stop)]
    edges = [0, *(inner - chunk.start).tolist(), len(rows)]
    return StagedChunk(chunk, rows, Selection.of(plan.blocks, rows.block, rows.row), edges)


def _one_pass_chunks(
    builder: Builder, snapshot: Snapshot, plan: Plan, planned: list[PlannedChunk]
) -> tuple[list[int], Callable[[PlannedChunk], Any]]:
    """How much each chunk reads, and how to give one its feeds, which may hold data, when its turn comes."""
    feeder = Feeder(builder.job, snapshot)
    row_bytes = np.array([unit.size / (unit.rows or 1) for unit in snapshot.units])

    def with_feeds(chunk: PlannedChunk) -> OnePassChunk:
        rows = plan.rows.between(chunk.start, chunk.stop)
        feeds = []
        for start, stop in pairwise(np.flatnonzero(np.diff(rows.block, prepend=-1, append=-1)).tolist()):
            unit = snapshot.units[rows.block[start]]
            feeds.append(feeder.feed(unit, rows.row[start:stop].astype(np.int64) + unit.first_row))
        return OnePassChunk(chunk, feeds)

    sizes = [int(row_bytes[plan.rows.block[chunk.start : chunk.stop]].sum()) for chunk in planned]
    return sizes, with_feeds


def _write_chunks(writer: FromInputs | FromStaged, task: tuple[list[int], list[Any]]) -> list[int]:
    numbers, work = task
    writer.write(work)
    return numbers


def _name_the_misfit(builder: Builder, snapshot: Snapshot) -> None:
    """Search the staged records for the value that did not fit, and raise with its file and the other one."""
    catalog = read_catalog(builder, snapshot, snapshot.pieces, snapshot.units)
    reader = BlockReader(builder.job.cache.root, 0)
    found = catalog.placed_schemas()
    schema = shapes_of(builder, snapshot, stored_plan(builder, snapshot)).gathered
    for unit, (start, stop) in enumerate(pairwise(catalog.unit_starts.tolist())):
        blocks, rows = catalog.addresses(np.arange(start, stop))
        for block in np.unique(blocks).tolist():
            table = take(reader.table(catalog.blocks[block]), rows[blocks == block])
            conform_among(table, catalog.unit_place(unit), schema, found)
