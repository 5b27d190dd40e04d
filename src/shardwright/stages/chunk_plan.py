"""Stage 3: decide every chunk."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from shardwright.builder import Builder
from shardwright.cache import DamagedCache, sealed
from shardwright.cache.blocks import Block
from shardwright.errors import BuildError
from shardwright.planning.catalog import Catalog, Numbers
from shardwright.planning.cutting import under_ceiling
from shardwright.planning.plan import Plan
from shardwright.planning.planner import make_plan
from shardwright.planning.shapes import Shapes, published_schema
from shardwright.records import schemas
from shardwright.records.arrays import offsets_of
from shardwright.snapshots.model import Snapshot
from shardwright.stages import carried, results
from shardwright.stages.pieces import missing_pieces, name_piece, pieces, read_catalog
from shardwright.stages.scattering import is_worth_scattering, scatter
from shardwright.stages.tally import Tally, name_missing

T = TypeVar("T")

_GATHERING_BYTES = 32
"""What gathering holds for each record beside its values, which outweighs a small one."""


def chunk_plan(builder: Builder, snapshot: Snapshot, piece_tally: Tally | None = None) -> Plan:
    """Plan from the pieces' ledgers, and scatter the records if the shuffle needs it."""
    cache = builder.job.cache
    if results.finished(builder, snapshot):
        if plan := Plan.load(cache, snapshot.id):
            return plan
    elif missing := missing_pieces(cache, dict(enumerate(snapshot.pieces))):
        raise BuildError(name_missing(list(missing), lambda n: name_piece(snapshot, n, missing[n]), "pieces"))
    plan = healing(builder, snapshot, piece_tally, lambda _: replan(builder, snapshot))
    for warning in plan.warnings:
        builder.progress.warn(warning)
    return plan


def compute_plan(builder: Builder, snapshot: Snapshot) -> Plan:
    """The plan alone, with nothing written."""
    job = builder.job
    if snapshot.one_pass:
        catalog = Catalog.of_row_counts(snapshot.units, snapshot.files, [len(each) for each in job.pipeline.steps])
    else:
        catalog = read_catalog(builder, snapshot, snapshot.pieces, snapshot.units)
    return make_plan(job, catalog, snapshot.base, carried.dedup_keys(job, snapshot.base))


def replan(builder: Builder, snapshot: Snapshot) -> Plan:
    cache = builder.job.cache
    plan = compute_plan(builder, snapshot)
    plan.save(cache, snapshot.id)
    written = set(cache.receipts.children())
    pending = any(chunk.key not in written for chunk in plan.chunks)
    if not (pending and builder.job.recipe.shuffle and is_worth_scattering(builder, int(plan.rows.size.sum()))):
        return plan
    windows = window_edges(builder, plan)
    segments = windows if plan.rows.edges is None else plan.rows.edges[windows]
    bucket = np.repeat(np.arange(len(windows) - 1, dtype=np.int32), np.diff(segments))
    schema = shapes_of(builder, snapshot, plan).gathered
    blocks, block, row = scatter(builder, snapshot.id, plan.blocks, plan.rows.block, plan.rows.row, bucket, schema)
    header = {"chunks": [chunk.key for chunk in plan.chunks], "blocks": [tuple(each) for each in blocks]}
    sealed.write(cache.scattered / snapshot.id / "addresses", header, {"block": block, "row": row, "windows": windows})
    return plan


def stored_plan(builder: Builder, snapshot: Snapshot) -> Plan:
    if not (builder.job.cache.plans / snapshot.id).is_file():
        raise BuildError("this snapshot of the inputs has no plan: materialize `pieces` and `chunk_plan` first")
    return Plan.load(builder.job.cache, snapshot.id) or chunk_plan(builder, snapshot)


def with_best_addresses(builder: Builder, snapshot: Snapshot, plan: Plan) -> tuple[Plan, Numbers]:
    """The plan over the scattered records if there are any, and the edges of the windows to gather by."""
    found = sealed.read(builder.job.cache.scattered / snapshot.id / "addresses")
    if found is None or found.value["chunks"] != [chunk.key for chunk in plan.chunks]:
        return plan, window_edges(builder, plan)
    rows = replace(plan.rows, block=found.arrays["block"], row=found.arrays["row"])
    return replace(plan, rows=rows, blocks=[Block(*each) for each in found.value["blocks"]]), found.arrays["windows"]


def window_edges(builder: Builder, plan: Plan) -> Numbers:
    """A window is some whole chunks or a part of one, so that no two tasks need the same window."""
    sizes = offsets_of(plan.rows.row_sizes() + _GATHERING_BYTES)
    chunks = np.unique([*(chunk.start for chunk in plan.chunks), 0, len(plan.rows)])
    runs = chunks[list(under_ceiling(sizes[chunks], builder.window_bytes, 0, len(chunks) - 1))].tolist()
    return np.unique([edge for run in pairwise(runs) for edge in under_ceiling(sizes, builder.window_bytes, *run)])


def shapes_of(builder: Builder, snapshot: Snapshot, plan: Plan) -> Shapes:
    assert plan.schema is not None
    job, published = builder.job, published_schema(snapshot.base)
    return Shapes.of(schemas.from_text(plan.schema), job.format, job.recipe.pack, plan.per_token, published)


def healing(builder: Builder, snapshot: Snapshot, piece_tally: Tally | None, work: Callable[[bool], T]) -> T:
    """Run `work`. If it meets a damaged cache, mend that and run it again, telling it so."""
    try:
        return work(False)
    except DamagedCache as damage:
        builder.progress.warn(f"{damage}: checking the cache, and building again what is damaged")
    (builder.job.cache.scattered / snapshot.id).remove()
    pieces(builder, snapshot, None, piece_tally, audit=True)
    return work(True)
