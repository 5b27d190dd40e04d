"""The jobs that build and repair a whole recipe, and its schedule."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import dagster as dg

from shardwright.assets.entries import Entry
from shardwright.assets.heartbeat import end_if_dead
from shardwright.assets.metadata import launch_link
from shardwright.assets.stages import PARTITION_KEYS

BuildJob: TypeAlias = Any
"""What `define_asset_job` returns, for which Dagster has no public name."""

ALL_PARTITIONS = {
    "dagster/asset_partition_range_start": PARTITION_KEYS[0],
    "dagster/asset_partition_range_end": PARTITION_KEYS[-1],
}
"""The tags with which one run covers every partition."""

_ENDED = (dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED)


def build_job(entry: Entry, assets: Sequence[dg.AssetsDefinition]) -> BuildJob:
    return _job(entry.build_job, assets, "Build the recipe, redoing only what has changed.")


def repair_job(entry: Entry, assets: Sequence[dg.AssetsDefinition]) -> BuildJob:
    description = "Check all that is kept by content, and build again what is damaged."
    return _job(entry.repair_job, assets, description)


def _job(name: str, assets: Sequence[dg.AssetsDefinition], description: str) -> BuildJob:
    return dg.define_asset_job(
        name,
        dg.AssetSelection.assets(*assets),
        description=f"{description} {launch_link('Launch it as one run', name)}.",
        tags=ALL_PARTITIONS,  # the Launchpad passes these on to the run, and not `run_tags`
        executor_def=dg.in_process_executor,
    )


def build_schedule(entry: Entry, job: BuildJob, cron: str) -> dg.ScheduleDefinition:
    # On from the start, since the recipe asks for it.
    @dg.schedule(cron, name=f"{entry.name}_schedule", job=job, default_status=dg.DefaultScheduleStatus.RUNNING)
    def schedule(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return still_running(context.instance, job) or dg.RunRequest(tags=ALL_PARTITIONS)

    return schedule


def still_running(instance: dg.DagsterInstance, job: BuildJob) -> dg.SkipReason | None:
    unfinished = [status for status in dg.DagsterRunStatus if status not in _ENDED]
    records = instance.get_run_records(dg.RunsFilter(job_name=job.name, statuses=unfinished))
    alive = [record.dagster_run for record in records if not end_if_dead(instance, record)]
    return dg.SkipReason(f"waiting for run {alive[0].run_id} to end") if alive else None
