"""Stage 4: write each chunk that the cache lacks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.cache.gathering import Selection, take
from shardwright.engine.chunks.reusing import in_groups, whole_chunks
from shardwright.engine.chunks.writing import (
    FromInputs,
    FromStaged,
    OnePassChunk,
    SchemaMismatch,
    StagedChunk,
    conform_among,
)
from shardwright.engine.inputs import results
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.pieces import read_ledgers
from shardwright.engine.pieces.feeding import Feeder
from shardwright.engine.plan import healing, replan, shapes_of, stored_plan, with_best_addresses
from shardwright.engine.plan.model import Plan, PlannedChunk
from shardwright.engine.plan.shapes import published_schema
from shardwright.engine.scattering import direct_bytes
from shardwright.engine.stage import Build, Partitions, StageProgress
from shardwright.executors import Task


def chunks(
    build: Build,
    snapshot: Snapshot,
    partitions: Partitions = None,
    tally: StageProgress | None = None,
    piece_progress: StageProgress | None = None,
) -> StageProgress:
    """Chunks that an earlier build wrote are checked by content and kept."""
    own = tally or StageProgress()

    def attempt(healed: bool) -> StageProgress:
        plan = replan(build, snapshot) if healed else stored_plan(build, snapshot)
        wanted = {number: plan.chunks[number] for number in own.start(len(plan.chunks), partitions)}
        if results.finished(build, snapshot):
            own.reuse(wanted)
        else:
            ensure_chunks(build, snapshot, plan, wanted, own)
        return own

    try:
        return healing(build, snapshot, piece_progress, attempt)
    except SchemaMismatch:
        _name_the_misfit(build, snapshot)
        raise


def ensure_chunks(
    build: Build,
    snapshot: Snapshot,
    plan: Plan,
    wanted: dict[int, PlannedChunk],
    tally: StageProgress,
    found: Sequence[tuple[pa.Schema, str]] = (),
) -> None:
    """`found` is for the second try of a one-pass build; see `FromInputs`."""
    prepared = build.prepared
    whole = check_chunks(build, list(wanted.values()))
    tally.reuse(number for number, chunk in wanted.items() if chunk.key in whole)
    numbers = [number for number, chunk in wanted.items() if chunk.key not in whole]
    if not numbers:
        return
    writer: FromInputs | FromStaged
    if snapshot.one_pass:
        writer = FromInputs(prepared.cache, prepared.format, prepared.pipeline, published_schema(snapshot.base), found)
        sizes, make = _one_pass_chunks(build, snapshot, plan, [wanted[number] for number in numbers])
    else:
        gathers_widely = prepared.recipe.shuffle or prepared.recipe.mix
        best, windows = with_best_addresses(build, snapshot, plan)
        keep_bytes = max(direct_bytes(build) * bool(gathers_widely and best is plan), 2 * build.window_bytes)
        writer = FromStaged(
            prepared.cache, prepared.format, shapes_of(build, snapshot, plan), prepared.recipe.pack, keep_bytes
        )
        sizes = [wanted[number].size or 0 for number in numbers]
        make = partial(_staged_chunk, best, windows)

    def tasks() -> Iterator[Task]:
        for group in in_groups(numbers, sizes, build.window_bytes, build.executor.workers):
            name = name_chunk(wanted[group[0]]) + (f" and {len(group) - 1} more" if len(group) > 1 else "")
            yield Task(
                name,
                (group, [make(wanted[number]) for number in group]),
                sum(wanted[number].spec.rows for number in group),
            )

    total = sum(wanted[number].spec.rows for number in numbers)
    for done in build.run("chunks", _write_chunks, writer, tasks(), total, "records"):
        tally.build(done)


def check_chunks(build: Build, planned: Sequence[PlannedChunk]) -> set[str]:
    """The keys of those that are in the cache and right, by content."""
    prepared = build.prepared
    written = set(prepared.cache.receipts.children())
    candidates = [chunk for chunk in planned if chunk.key in written]
    if not candidates:
        return set()
    folder, newest = prepared.destination.published() or (prepared.destination.path, None)
    published = {entry.sha256: folder / entry.file for entry in (newest.entries if newest else [])}
    sizes = [chunk.size or 0 for chunk in candidates]
    tasks = (
        Task(f"checking {name_chunk(group[0])}", [chunk.key for chunk in group], len(group))
        for group in in_groups(candidates, sizes, build.window_bytes, build.executor.workers)
    )
    found = build.run("checking", whole_chunks, (prepared.cache, published), tasks, len(candidates), "chunks")
    return {key for keys in found for key in keys}


def name_chunk(chunk: PlannedChunk) -> str:
    return f"chunk {chunk.index} of {chunk.split}"


def _staged_chunk(plan: Plan, windows: Any, chunk: PlannedChunk) -> StagedChunk:
    rows = plan.rows.between(chunk.start, chunk.stop)
    inner = windows[np.searchsorted(windows, chunk.start, side="right") : np.searchsorted(windows, chunk.stop)]
    edges = [0, *(inner - chunk.start).tolist(), len(rows)]
    return StagedChunk(chunk, rows, Selection.of(plan.blocks, rows.block, rows.row), edges)


def _one_pass_chunks(
    build: Build, snapshot: Snapshot, plan: Plan, planned: list[PlannedChunk]
) -> tuple[list[int], Callable[[PlannedChunk], Any]]:
    """How much each chunk reads, and how to give one its feeds, which may hold data, when its turn comes."""
    feeder = Feeder(build.prepared, snapshot)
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


def _name_the_misfit(build: Build, snapshot: Snapshot) -> None:
    """Search the staged records for the value that did not fit, and raise with its file and the other one."""
    ledgers = read_ledgers(build, snapshot, snapshot.pieces, snapshot.units)
    reader = BlockReader(build.prepared.cache.root, 0)
    found = ledgers.placed_schemas()
    schema = shapes_of(build, snapshot, stored_plan(build, snapshot)).gathered
    for unit, (start, stop) in enumerate(pairwise(ledgers.unit_starts.tolist())):
        blocks, rows = ledgers.addresses(np.arange(start, stop))
        for block in np.unique(blocks).tolist():
            table = take(reader.table(ledgers.blocks[block]), rows[blocks == block])
            conform_among(table, ledgers.unit_place(unit), schema, found)
