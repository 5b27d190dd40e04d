"""Stage 3: decide every chunk."""

import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from shardwright import __version__
from shardwright.core import digests
from shardwright.core.errors import StageTooEarly
from shardwright.core.records import schemas
from shardwright.engine.cache import DamagedCache, checksummed
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.inputs import results
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.partitions import Workspace
from shardwright.engine.pieces import mend, name_piece
from shardwright.engine.plan import windows
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.plan.model import Plan
from shardwright.engine.plan.planner import make_plan
from shardwright.engine.plan.shapes import ChunkSchemas, published_schema
from shardwright.engine.scattering import direct_bytes, scatter
from shardwright.engine.stage import Build, StageProgress, name_missing

T = TypeVar("T")


def chunk_plan(build: Build, snapshot: Snapshot, piece_progress: StageProgress | None = None) -> Plan:
    """Plan from the pieces' ledgers, and scatter the records if the shuffle needs it."""
    seen = piece_progress.built | piece_progress.reused if piece_progress else set()
    unseen = {number: piece for number, piece in enumerate(snapshot.pieces) if number not in seen}
    if results.finished(build, snapshot):
        if plan := Plan.load(build.cache, snapshot.id):
            return plan
    elif unseen and (missing := results.missing_pieces(build.prepared, unseen)):
        raise StageTooEarly(name_missing(list(missing), partial(name_piece, snapshot), "pieces"))
    plan = mending(build, snapshot, piece_progress, partial(replan, build, snapshot))
    for warning in plan.warnings:
        build.progress.warn(warning)
    return plan


def compute_plan(build: Build, snapshot: Snapshot) -> Plan:
    """The plan's chunks and warnings, with nothing left in the cache."""
    space = Workspace(build, build.prepared.cache.scattered_for(os.urandom(16).hex()))
    try:
        return make_plan(space, Ledgers(build, snapshot), "", space.folder)
    finally:
        space.remove()


def replan(build: Build, snapshot: Snapshot, afresh: bool) -> Plan:
    """Unless `afresh`, a large plan that was made from the same ledgers is kept."""
    cache, ledgers = build.prepared.cache, Ledgers(build, snapshot)
    key = digests.of_json(__version__, ledgers.digest, build.window_bytes, direct_bytes(build))
    space = Workspace(build, cache.scattered_for(snapshot.id, key))
    plan = None if afresh or len(ledgers) <= space.partition_rows else Plan.load(cache, snapshot.id)
    if plan is None or plan.key != key:
        plan = make_plan(space, ledgers, key, f"{cache.plans.name}/{snapshot.id}.blocks/{key}")
        plan.save(build.cache, snapshot.id)
        space.remove()
    may_be_freed = not build.prepared.recipe.run.keep_pieces  # `chunks` rebuilds freed pieces, then scatters
    if plan.scatters and not may_be_freed and {chunk.key for chunk in plan.chunks} - set(cache.receipts.children()):
        scattered(build, snapshot, plan)
    return plan


def scattered(build: Build, snapshot: Snapshot, plan: Plan) -> list[list[StoredBlock]]:
    """The blocks that hold each window's records. They are made first if the cache lacks them."""
    space = Workspace(build, f"{build.prepared.cache.scattered_for(snapshot.id)}/{plan.key}")
    place = build.cache.root / space.folder / "windows"
    if (found := checksummed.read_object(place)) is None:
        schema = shapes_of(build, snapshot, plan).gathered
        found = scatter(space, plan.blocks, windows.wanted(plan.windows), len(plan.windows), schema)
        checksummed.write_object(place, found)
    return found


def stored_plan(build: Build, snapshot: Snapshot) -> Plan:
    if plan := Plan.load(build.cache, snapshot.id):
        return plan
    if not (build.prepared.cache.plans / snapshot.id).is_file():
        raise StageTooEarly("this snapshot of the inputs has no plan: materialize `pieces` and `chunk_plan` first")
    return chunk_plan(build, snapshot)


def shapes_of(build: Build, snapshot: Snapshot, plan: Plan) -> ChunkSchemas:
    assert plan.schema is not None
    prepared, published = build.prepared, published_schema(snapshot.base)
    return ChunkSchemas.of(
        schemas.from_text(plan.schema), prepared.format, prepared.recipe.pack, plan.per_token, published
    )


def mending(build: Build, snapshot: Snapshot, piece_progress: StageProgress | None, work: Callable[[bool], T]) -> T:
    """Run `work`. If it meets a damaged cache, mend that and run it again, telling it so."""
    try:
        return work(False)
    except DamagedCache as damage:
        mend(build, snapshot, None, piece_progress, damage)
    return work(True)
