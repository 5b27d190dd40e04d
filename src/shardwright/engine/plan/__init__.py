"""Stage 3: decide every chunk."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np

from shardwright.core.errors import StageTooEarly
from shardwright.core.records import schemas
from shardwright.core.records.arrays import offsets_of, under_ceiling
from shardwright.engine.cache import DamagedCache, checksummed
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.ledger import Ledger
from shardwright.engine.inputs import append, results
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.pieces import name_piece, pieces
from shardwright.engine.plan.ledgers import Ledgers, Numbers
from shardwright.engine.plan.model import Plan
from shardwright.engine.plan.planner import make_plan
from shardwright.engine.plan.shapes import ChunkSchemas, published_schema
from shardwright.engine.scattering import is_worth_scattering, scatter
from shardwright.engine.stage import Build, StageProgress, name_missing

T = TypeVar("T")

_GATHERING_BYTES = 32
"""What gathering holds for each record beside its values, which outweighs a small one."""


def chunk_plan(build: Build, snapshot: Snapshot, piece_progress: StageProgress | None = None) -> Plan:
    """Plan from the pieces' ledgers, and scatter the records if the shuffle needs it."""
    seen = piece_progress.built | piece_progress.reused if piece_progress else set()
    unseen = {number: piece for number, piece in enumerate(snapshot.pieces) if number not in seen}
    if results.finished(build, snapshot):
        if plan := Plan.load(build.cache, snapshot.id):
            return plan
    elif unseen and (missing := results.missing_pieces(build.prepared.cache, unseen)):
        raise StageTooEarly(name_missing(list(missing), partial(name_piece, snapshot), "pieces"))
    plan = healing(build, snapshot, piece_progress, lambda _: replan(build, snapshot))
    for warning in plan.warnings:
        build.progress.warn(warning)
    return plan


def compute_plan(build: Build, snapshot: Snapshot) -> Plan:
    """The plan alone, with nothing written."""
    published_keys = append.dedup_keys(build.prepared, snapshot.base)
    return make_plan(build.prepared, read_ledgers(build, snapshot), snapshot.base, published_keys)


def read_ledgers(build: Build, snapshot: Snapshot) -> Ledgers:
    loaded = build.fetch_all(lambda piece: Ledger.load(build.cache, piece.key), snapshot.pieces)
    if lost := [number for number, ledger in enumerate(loaded) if ledger is None]:
        raise DamagedCache(name_missing(lost, partial(name_piece, snapshot), "pieces"))
    return Ledgers(snapshot, [ledger for ledger in loaded if ledger])


def replan(build: Build, snapshot: Snapshot) -> Plan:
    cache = build.prepared.cache
    plan = compute_plan(build, snapshot)
    plan.save(build.cache, snapshot.id)
    if not (is_large_shuffle(build, plan) and {chunk.key for chunk in plan.chunks} - set(cache.receipts.children())):
        return plan
    windows = window_edges(build, plan)
    segments = windows if plan.rows.edges is None else plan.rows.edges[windows]
    bucket = np.repeat(np.arange(len(windows) - 1, dtype=np.int32), np.diff(segments))
    schema = shapes_of(build, snapshot, plan).gathered
    blocks, block, row = scatter(build, snapshot.id, plan.blocks, plan.rows.block, plan.rows.row, bucket, schema)
    header = {"chunks": [chunk.key for chunk in plan.chunks], "blocks": blocks}
    checksummed.write(
        cache.scattered / snapshot.id / "addresses", header, {"block": block, "row": row, "windows": windows}
    )
    return plan


def is_large_shuffle(build: Build, plan: Plan) -> bool:
    return bool(build.prepared.recipe.shuffle) and is_worth_scattering(build, int(plan.rows.size.sum()))


def stored_plan(build: Build, snapshot: Snapshot) -> Plan:
    if plan := Plan.load(build.cache, snapshot.id):
        return plan
    if not (build.prepared.cache.plans / snapshot.id).is_file():
        raise StageTooEarly("this snapshot of the inputs has no plan: materialize `pieces` and `chunk_plan` first")
    return chunk_plan(build, snapshot)


def with_best_addresses(build: Build, snapshot: Snapshot, plan: Plan) -> tuple[Plan, Numbers]:
    """The plan over the scattered records if there are any, and the edges of the windows to gather by."""
    place = build.prepared.cache.scattered / snapshot.id / "addresses"
    found = checksummed.read(place) if is_large_shuffle(build, plan) else None
    if found is None or found.value["chunks"] != [chunk.key for chunk in plan.chunks]:
        return plan, window_edges(build, plan)
    rows = replace(plan.rows, block=found.arrays["block"], row=found.arrays["row"])
    blocks = [StoredBlock(*each) for each in found.value["blocks"]]
    return replace(plan, rows=rows, blocks=blocks), found.arrays["windows"]


def window_edges(build: Build, plan: Plan) -> Numbers:
    """A window is some whole chunks or a part of one, so that no two tasks need the same window."""
    sizes = offsets_of(plan.rows.row_sizes() + _GATHERING_BYTES)
    chunks = np.unique([*(chunk.start for chunk in plan.chunks), 0, len(plan.rows)])
    runs = chunks[list(under_ceiling(sizes[chunks], build.window_bytes, 0, len(chunks) - 1))].tolist()
    return np.unique([edge for run in pairwise(runs) for edge in under_ceiling(sizes, build.window_bytes, *run)])


def shapes_of(build: Build, snapshot: Snapshot, plan: Plan) -> ChunkSchemas:
    assert plan.schema is not None
    prepared, published = build.prepared, published_schema(snapshot.base)
    return ChunkSchemas.of(
        schemas.from_text(plan.schema), prepared.format, prepared.recipe.pack, plan.per_token, published
    )


def healing(build: Build, snapshot: Snapshot, piece_progress: StageProgress | None, work: Callable[[bool], T]) -> T:
    """Run `work`. If it meets a damaged cache, mend that and run it again, telling it so."""
    try:
        return work(False)
    except DamagedCache as damage:
        build.progress.warn(f"{damage}: checking the cache, and building again what is damaged")
    build.written.forget()
    (build.prepared.cache.scattered / snapshot.id).remove()
    pieces(build, snapshot, None, piece_progress, audit=True)
    return work(True)
