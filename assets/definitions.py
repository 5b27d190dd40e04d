"""The five stages as Dagster assets."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import dagster as dg

from shardwright.assets import metadata
from shardwright.assets.entries import Entry
from shardwright.assets.running import StageRunner
from shardwright.assets.stages import PARTITION_KEYS, PARTITIONED, Stage, chunk_plan, chunks, index, pieces, raw_inputs
from shardwright.assets.steps import COMPUTE, STORAGE, run_step
from shardwright.core import digests
from shardwright.engine.prepared import PreparedRecipe

_PARTITIONS = dg.StaticPartitionsDefinition(PARTITION_KEYS)


def stage_assets(entry: Entry, prepared: PreparedRecipe | str, deps: Iterable[Any]) -> list[dg.AssetsDefinition]:
    """`prepared` may be what is wrong with the recipe. It only describes the assets: each run reads the recipe anew."""
    upstream: dict[Stage, list[Any]] = {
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


def _asset(entry: Entry, prepared: PreparedRecipe | str, stage: Stage, deps: list[Any]) -> dg.AssetsDefinition:
    if isinstance(prepared, str):
        version, description = None, f"Broken recipe:\n\n{metadata.verbatim(prepared)}"
    else:
        version = digests.of_json([chain.key for chain in prepared.chains]) if stage is pieces else prepared.fingerprint
        description = f"{stage.__doc__} {metadata.launch_link('Build the recipe in one run', entry.build_job)}."

    @dg.asset(
        key=entry.key(stage.__name__),
        group_name=entry.name,
        description=description,
        deps=deps,
        code_version=version,
        partitions_def=_PARTITIONS if stage in PARTITIONED else None,
        # `--partition-range` asks this even of the assets without partitions.
        backfill_policy=dg.BackfillPolicy.single_run(),
        required_resource_keys={STORAGE, COMPUTE},
    )
    def materialize(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult]:  # type: ignore[type-arg]
        yield from run_step(context, entry, lambda build: StageRunner(context, entry, build).materialize(stage))

    return materialize
