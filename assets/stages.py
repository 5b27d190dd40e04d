"""The five assets. They hand over through the cache, so any of them can run in a run of its own."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import dagster as dg

from shardwright.assets import metadata
from shardwright.assets.entries import Entry
from shardwright.assets.steps import COMPUTE, STORAGE, run_step
from shardwright.core import digests
from shardwright.engine import chunks as chunks_stage
from shardwright.engine import inputs, plan, publish
from shardwright.engine import pieces as pieces_stage
from shardwright.engine.inputs import store
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.prepared import PreparedRecipe
from shardwright.engine.stage import PARTITIONS, Build, Partitions, StageProgress

Context = dg.AssetExecutionContext
Result = dg.MaterializeResult[Any]

# Fixed, because keys that depend on the data would not exist yet when a fresh instance launches a run.
PARTITION_KEYS = [f"{number:02d}" for number in range(PARTITIONS)]
_PARTITIONED = dg.StaticPartitionsDefinition(PARTITION_KEYS)


def raw_inputs(context: Context, build: Build) -> Result:
    """The input files, listed and hashed."""
    snapshot = inputs.raw_inputs(build, _pin(context))
    return _result(snapshot.id, metadata.of_snapshot(snapshot))


def pieces(context: Context, build: Build) -> Result:
    """The records, after the steps."""
    snapshot = store.resume(build.prepared, _pin(context))
    version = digests.of_json([piece.key for piece in snapshot.pieces])
    return _by_partition(context, build, snapshot, pieces_stage.pieces, version)


def chunk_plan(context: Context, build: Build) -> Result:
    """Which records go in which chunk."""
    snapshot = store.resume(build.prepared, _pin(context))
    with build.turn(snapshot.id):
        return _result(snapshot.id, metadata.of_plan(plan.chunk_plan(build, snapshot), build.prepared.cache))


def chunks(context: Context, build: Build) -> Result:
    """The chunks, written and not yet published."""
    snapshot = store.resume(build.prepared, _pin(context))
    return _by_partition(context, build, snapshot, chunks_stage.chunks, snapshot.id)


def index(context: Context, build: Build) -> Result:
    """The published dataset, with its manifest."""
    snapshot = store.resume(build.prepared, _pin(context))
    with build.turn(snapshot.id):
        published = publish.index(build, snapshot)
    store.unpin(build.prepared.cache, _pin(context))
    build.progress.note(f"published {published.folder} (digest {published.manifest.digest})")
    return _result(published.manifest.digest, metadata.of_dataset(build.prepared, published))


def stage_assets(entry: Entry, prepared: PreparedRecipe | str, deps: Iterable[Any]) -> list[dg.AssetsDefinition]:
    """`prepared` may be what is wrong with the recipe. It only describes the assets: each run reads the recipe anew."""
    upstream: dict[Callable[[Context, Build], Result], list[Any]] = {
        raw_inputs: list(deps),
        pieces: [entry.key("raw_inputs")],
        chunk_plan: [entry.key("pieces")],
        # A chunk may draw on any piece. Without this edge the UI's backfills would leave `chunks` out:
        # they follow partitions only from one partitioned asset to the next.
        chunks: [entry.key("chunk_plan"), dg.AssetDep(entry.key("pieces"), partition_mapping=dg.AllPartitionMapping())],
        index: [entry.key("chunks")],
    }
    with warnings.catch_warnings():
        # Our choice, which the pinned Dagster supports: nothing that a user could act on.
        warnings.filterwarnings("ignore", ".*`backfill_policy`", dg.BetaWarning)
        return [_asset(entry, prepared, stage, above) for stage, above in upstream.items()]


def _asset(
    entry: Entry, prepared: PreparedRecipe | str, stage: Callable[[Context, Build], Result], deps: list[Any]
) -> dg.AssetsDefinition:
    if isinstance(prepared, str):
        version, description = None, f"Broken recipe:\n\n{metadata.verbatim(prepared)}"
    else:
        version = digests.of_json([chain.key for chain in prepared.chains]) if stage is pieces else prepared.fingerprint
        description = stage.__doc__ or ""

    @dg.asset(
        key=entry.key(stage.__name__),
        group_name=entry.name,
        description=description,
        deps=deps,
        code_version=version,
        partitions_def=_PARTITIONED if stage in (pieces, chunks) else None,
        # `--partition-range` asks this even of the assets without partitions.
        backfill_policy=dg.BackfillPolicy.single_run(),
        required_resource_keys={STORAGE, COMPUTE},
    )
    def materialize(context: Context) -> dg.MaterializeResult:  # type: ignore[type-arg]
        return run_step(context, entry, lambda build: stage(context, build))

    return materialize


def _by_partition(
    context: Context,
    build: Build,
    snapshot: Snapshot,
    stage: Callable[[Build, Snapshot, Partitions, StageProgress], StageProgress],
    version: str,
) -> Result:
    keys = {int(key): key for key in context.partition_keys}
    progress = StageProgress()
    try:
        # Runs of different partitions are meant to work side by side.
        with build.turn(snapshot.id) if len(keys) == PARTITIONS else nullcontext():
            stage(build, snapshot, keys, progress)
    except BaseException:
        # Dagster would mark the whole range as failed.
        for number in filter(progress.is_done, keys):
            facts, tags = metadata.of_partition(progress, number), {"dagster/data_version": version}
            context.log_event(dg.AssetMaterialization(context.asset_key, None, facts, keys[number], tags))
        raise
    for number, key in keys.items():
        context.add_asset_metadata(metadata.of_partition(progress, number), partition_key=key)
    build.progress.note(f"{context.asset_key.path[-1]}: {len(progress.built):,} built, {len(progress.reused):,} reused")
    return _result(version, {"built in the run": len(progress.built), "reused in the run": len(progress.reused)})


def _pin(context: Context) -> str:
    """What the runs of one backfill, or a run and its retries, have in common."""
    run = context.run
    return run.tags.get("dagster/backfill") or run.root_run_id or run.run_id


def _result(version: str, facts: metadata.Facts) -> Result:
    return dg.MaterializeResult(metadata=facts, data_version=dg.DataVersion(version))
