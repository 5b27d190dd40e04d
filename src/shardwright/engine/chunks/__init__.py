"""Stage 4: write each chunk that the cache lacks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import compress

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import schemas, varying
from shardwright.core.storage.memory import Memory
from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.cache.gathering import address_of
from shardwright.engine.cache.receipts import Receipt
from shardwright.engine.cache.untouched import Stamps
from shardwright.engine.chunks.reusing import whole_chunks
from shardwright.engine.chunks.writing import ChunksTask, ChunkWriter, SchemaMismatch
from shardwright.engine.inputs import results
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.plan import healing, replan, scattered, shapes_of, stored_plan
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.plan.model import Plan, PlannedChunk
from shardwright.engine.scattering import direct_bytes
from shardwright.engine.stage import Build, Partitions, StageProgress
from shardwright.executors import Task


def chunks(
    build: Build,
    snapshot: Snapshot,
    partitions: Partitions = None,
    progress: StageProgress | None = None,
    piece_progress: StageProgress | None = None,
) -> StageProgress:
    """Chunks that an earlier build wrote are checked and kept."""
    own = progress or StageProgress()

    def attempt(healed: bool) -> StageProgress:
        plan = replan(build, snapshot, afresh=True) if healed else stored_plan(build, snapshot)
        wanted = own.start(len(plan.chunks), partitions)
        if results.finished(build, snapshot):
            own.reuse(wanted)
            return own
        whole = _reusable(build, [plan.chunks[number] for number in wanted])
        own.reuse(number for number in wanted if plan.chunks[number].key in whole)
        if missing := [number for number in wanted if plan.chunks[number].key not in whole]:
            for done, receipts in _write(build, snapshot, plan, missing):
                own.build(done)
                build.written.learn(receipts)
        return own

    try:
        return healing(build, snapshot, piece_progress, attempt)
    except SchemaMismatch:
        _name_the_mismatch(build, snapshot)
        raise


def _reusable(build: Build, planned: Sequence[PlannedChunk]) -> set[str]:
    """The keys of those that are in the cache and right. Only those that have been touched are read."""
    written = set(build.prepared.cache.receipts.children()) if planned else set()
    candidates, untouched = [chunk for chunk in planned if chunk.key in written], set()
    if candidates and not build.repair:
        receipts = build.fetch_all(lambda chunk: Receipt.load(build.cache, chunk.key), candidates)
        untouched = {chunk.key for chunk in compress(candidates, map(Stamps(build.prepared.cache).confirm, receipts))}
    return untouched | check_chunks(build, [chunk for chunk in candidates if chunk.key not in untouched])


def check_chunks(build: Build, candidates: Sequence[PlannedChunk]) -> set[str]:
    """The keys of those that are in the cache and right, by content."""
    prepared = build.prepared
    if not candidates:
        return set()
    folder, newest = prepared.destination.published() or (prepared.destination.path, None)
    published = {entry.sha256: folder / entry.file for entry in (newest.entries if newest else [])}
    tasks = (
        Task(f"checking {name_chunk(group[0])}", [chunk.key for chunk in group], len(group))
        for group in build.in_groups(candidates, [chunk.size for chunk in candidates])
    )
    found = build.run("checking", whole_chunks, (prepared.cache, published), tasks, len(candidates), "chunks")
    whole = {key for keys in found for key in keys}
    build.written.forget(prepared.cache.receipts.url)  # the tasks may have changed them
    return whole


def name_chunk(chunk: PlannedChunk) -> str:
    return f"chunk {chunk.index} of {chunk.split}"


def _write(build: Build, snapshot: Snapshot, plan: Plan, numbers: list[int]) -> Iterator[tuple[list[int], Memory]]:
    """Yields the numbers of the chunks as they are done, with their receipts."""
    prepared, recipe = build.prepared, build.prepared.recipe
    regrouped = scattered(build, snapshot, plan) if plan.scatters else None
    gathers_widely = (recipe.shuffle or recipe.mix) and not plan.scatters
    keep_bytes = max(direct_bytes(build) if gathers_widely else 0, 2 * build.window_bytes)
    writer = ChunkWriter(prepared.cache, prepared.format, shapes_of(build, snapshot, plan), recipe.pack, keep_bytes)

    def task(group: list[int]) -> Task:
        own = [plan.chunks[number] for number in group]
        windows = {number: plan.windows[number] for chunk in own for number in chunk.windows}
        staged = (window.blocks.tolist() for window in windows.values() if window.blocks is not None)
        blocks = {number: plan.blocks[number] for numbers in staged for number in numbers}
        argument = ChunksTask(
            own, windows, blocks, {number: regrouped[number] for number in windows} if regrouped else {}
        )
        name = name_chunk(own[0]) + (f" and {len(group) - 1} more" if len(group) > 1 else "")
        return Task(name, (group, argument), sum(chunk.spec.rows for chunk in own))

    tasks = map(task, build.in_groups(numbers, [plan.chunks[number].size for number in numbers]))
    total = sum(plan.chunks[number].spec.rows for number in numbers)
    return build.run("chunks", _write_chunks, writer, tasks, total, "records")


def _write_chunks(writer: ChunkWriter, task: tuple[list[int], ChunksTask]) -> tuple[list[int], Memory]:
    (numbers, own), receipts = task, Memory()
    for chunk, receipt in zip(own.chunks, writer.write(own), strict=True):
        receipt.save(writer.cache.remembering(receipts), chunk.key)
    return numbers, receipts


def _name_the_mismatch(build: Build, snapshot: Snapshot) -> None:
    """Find the staged value that did not fit, and raise with its place and that of the wider type."""
    ledgers, reader = Ledgers(build, snapshot), BlockReader(build.prepared.cache.root, 0)
    schema = shapes_of(build, snapshot, stored_plan(build, snapshot)).gathered
    for block, table in enumerate(map(reader.table, ledgers.blocks)):
        for field in schema:
            if _mismatch(table, field):
                row = bisect_left(range(len(table)), True, key=lambda n: bool(_mismatch(table[: n + 1], field)))
                found = [(varying.struct_schema(each), where) for each, where in ledgers.placed_schemas()]
                wide = (where for each, where in found if field.name in each.names and each.field(field.name) == field)
                other = next(wide, "other records")
                raise DataError(
                    f"{ledgers.place(address_of(block, row))}, beside {other}: {_mismatch(table[row : row + 1], field)}"
                ) from None


def _mismatch(table: pa.Table, field: pa.Field) -> DataError | None:
    try:
        schemas.conform(table, pa.schema([field]))
    except DataError as error:
        return error
    return None
