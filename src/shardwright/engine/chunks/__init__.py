"""Stage 4: write each chunk that the cache lacks."""

from bisect import bisect_left
from collections.abc import Iterator

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import schemas, varying
from shardwright.engine.cache.blocks import BlockReader
from shardwright.engine.cache.gathering import address_of
from shardwright.engine.chunks.early import EarlyChunks
from shardwright.engine.chunks.freeing import StagedPieces, freed_pieces
from shardwright.engine.chunks.guessing import Guesses, can_guess
from shardwright.engine.chunks.reusing import reusable
from shardwright.engine.chunks.tasks import Written, tasks_for, write_chunks, writer_of
from shardwright.engine.chunks.writing import SchemaMismatch
from shardwright.engine.inputs import results
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.pieces import build_pieces, pieces
from shardwright.engine.plan import mending, replan, shapes_of, stored_plan
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.plan.model import Plan
from shardwright.engine.stage import AssetPartitions, Build, StageProgress, is_whole

_OTHER_RECORDS = (
    "a step gave other records than last time, and the earlier ones were not kept, so all the records are made again: "
    "to avoid that, make the step repeatable, as with a seed, or add inputs in mode `append`"
)


def pieces_and_first_chunks(
    build: Build, snapshot: Snapshot, partitions: AssetPartitions = None, progress: StageProgress | None = None
) -> StageProgress:
    """The pieces stage, with the chunks that can be written before it ends."""
    is_counted = all(part.rows is not None for piece in snapshot.pieces for part in piece.parts)
    if not (is_whole(partitions) and can_guess(build.prepared, total_is_known=is_counted)):
        return pieces(build, snapshot, partitions, progress)
    with Guesses(build, snapshot) as guesses:
        return pieces(build, snapshot, partitions, progress, guesses)


def chunks(
    build: Build,
    snapshot: Snapshot,
    partitions: AssetPartitions = None,
    progress: StageProgress | None = None,
    piece_progress: StageProgress | None = None,
) -> StageProgress:
    """Chunks that an earlier build wrote are checked and kept."""
    own = progress or StageProgress()

    def missing_of(plan: Plan) -> list[int]:
        wanted = own.start(len(plan.chunks), partitions)
        if results.finished(build, snapshot):
            own.reuse(wanted)
            return []
        whole = reusable(build, [plan.chunks[number] for number in wanted])
        early = whole & build.early_chunks
        own.build([number for number in wanted if plan.chunks[number].key in early])
        own.reuse(number for number in wanted if plan.chunks[number].key in whole)
        return [number for number in wanted if plan.chunks[number].key not in whole]

    def with_pieces(numbers: list[int], early: EarlyChunks | None = None) -> tuple[Plan, list[int]]:
        """The plan and its missing chunks once these are built again, since a step may give other records now."""
        build_pieces(build, snapshot, numbers, piece_progress or StageProgress(), early)
        plan = replan(build, snapshot, afresh=False)
        return plan, missing_of(plan)

    def attempt(healed: bool) -> StageProgress:
        plan = replan(build, snapshot, afresh=True) if healed else stored_plan(build, snapshot)
        missing = missing_of(plan)
        if freed := freed_pieces(build, snapshot, plan, missing):
            overlaps = is_whole(partitions) and build.prepared.keeps_input_order
            plan, missing = with_pieces(freed, EarlyChunks(build, snapshot, plan, missing) if overlaps else None)
            # A piece that has changed spoils the chunks before it too, which need more pieces, and so on.
            if freed_pieces(build, snapshot, plan, missing):
                build.progress.warn(_OTHER_RECORDS)
                plan, missing = with_pieces(sorted(StagedPieces(build, snapshot).absent))
        if missing:
            writer, tasks = writer_of(build, snapshot, plan), tasks_for(build, snapshot, plan, missing)
            total = sum(plan.chunks[number].spec.rows for number in missing)
            written: Iterator[Written] = build.run("chunks", write_chunks, writer, tasks, total, "records")
            for done, receipts in written:
                own.build(done)
                build.written.learn(receipts)
        return own

    try:
        return mending(build, snapshot, piece_progress, attempt)
    except SchemaMismatch:
        mending(build, snapshot, piece_progress, lambda _: _name_the_mismatch(build, snapshot))
        raise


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
