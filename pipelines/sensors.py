"""The sensor that builds a recipe when its inputs change."""

import json
import time
from dataclasses import asdict
from typing import NamedTuple

import dagster as dg
from pydantic import TypeAdapter

from shardwright.assets.entries import Entry
from shardwright.assets.steps import STORAGE, attempt
from shardwright.core.errors import escaped
from shardwright.core.progress import counted
from shardwright.engine.output import Destination
from shardwright.engine.prepared import PreparedRecipe
from shardwright.pipelines.jobs import ALL_PARTITIONS, BuildJob, still_running
from shardwright.pipelines.listings import Listing, destination

TRIES = 3
PATIENCE_SECONDS = 600
"""How long a steady stream of uploads to an object store may put off a build."""
LISTING_SECONDS = 30
"""How long one tick lists. Dagster allows a tick 60 s, and the last request and the decision need some of those."""

_CHANGE_TAG = "shardwright/change"
Decision = dg.RunRequest | dg.SkipReason


class _SensorState(NamedTuple):
    """What the sensor keeps between ticks. It does not grow with the files, and Dagster tracks the runs."""

    listing: str = ""
    since: float = 0.0
    """When this listing was first seen, by our own clock: a store's may differ."""
    restless_since: float | None = None
    """When the first change was seen that no run has been started for."""
    unfinished: Listing | None = None
    """The next listing, if the last tick did not come to its end."""

    @property
    def change(self) -> str:
        """With the time in it, because inputs that return to an earlier state need a run again."""
        return f"{self.listing[:12]}-{self.since:.3f}"


_CURSOR = TypeAdapter(_SensorState)


def inputs_sensor(entry: Entry, job: BuildJob, quiet_seconds: int, *, broken: bool) -> dg.SensorDefinition:
    """`broken` says that the recipe could not be prepared when the definitions were loaded."""

    def look(context: dg.SensorEvaluationContext) -> Decision:
        nonlocal broken
        recipe = getattr(context.resources, STORAGE).placed(entry.load(), entry.name)
        if broken:  # too slow for every tick, since it imports the recipe's functions
            PreparedRecipe.prepare(recipe)
            broken = False
        cursor = _read_cursor(context.cursor)
        listing = cursor.unfinished or Listing(started=time.time())
        if not listing.go_on(recipe, LISTING_SECONDS):
            context.update_cursor(json.dumps(cursor._replace(unfinished=listing), default=asdict))
            return dg.SkipReason(f"still listing the inputs: {counted(listing.files, 'file')} so far")
        cursor, now = cursor._replace(unfinished=None), time.time()
        if listing.digest != cursor.listing:
            cursor = _SensorState(listing.digest, now, cursor.restless_since or now)
        decision = (
            _unsettled(listing, cursor, now, quiet_seconds)
            or still_running(context.instance, job)
            or _next_try(context.instance, job, destination(recipe), cursor, now, quiet_seconds)
        )
        if isinstance(decision, dg.RunRequest):
            cursor = cursor._replace(restless_since=None)
        context.update_cursor(json.dumps(cursor))
        return decision

    @dg.sensor(
        name=f"{entry.name}_sensor",
        job=job,
        description="Builds the recipe when input files are added, changed or removed.",
        minimum_interval_seconds=min(max(quiet_seconds, 1), 30),
        required_resource_keys={STORAGE},
    )
    def sensor(context: dg.SensorEvaluationContext) -> Decision:
        if isinstance(outcome := attempt(lambda: look(context)), dg.Failure):
            raise outcome
        return outcome

    return sensor


def _read_cursor(text: str | None) -> _SensorState:
    try:
        return _CURSOR.validate_json(text or "")
    except ValueError:  # none yet, or edited in the UI
        return _SensorState()


def _unsettled(listing: Listing, cursor: _SensorState, now: float, quiet_seconds: int) -> dg.SkipReason | None:
    if listing.empty_input:
        return dg.SkipReason(f"no file matches {escaped(listing.empty_input)}")
    # Each file was seen by `since`, and again after `started`, so it has been quiet for at least that long.
    if cursor.restless_since is None or max(listing.started - cursor.since, 0) >= quiet_seconds:
        return None
    if not listing.on_disk and now - cursor.restless_since >= max(PATIENCE_SECONDS, quiet_seconds):
        return None
    files = counted(listing.files, "file")
    return dg.SkipReason(f"the inputs ({files}) may still be being written: waiting for {quiet_seconds} s of quiet")


def _next_try(
    instance: dg.DagsterInstance,
    job: BuildJob,
    output: Destination,
    cursor: _SensorState,
    now: float,
    quiet_seconds: int,
) -> Decision:
    tags = {_CHANGE_TAG: cursor.change}
    tries = instance.get_run_records(dg.RunsFilter(job_name=job.name, tags=tags))
    if tries:
        last = tries[0].dagster_run
        if last.is_success:
            return dg.SkipReason(f"no input has changed since run {last.run_id}")
        if last.status == dg.DagsterRunStatus.CANCELED:
            return dg.SkipReason(f"run {last.run_id} was canceled: waiting for the inputs to change")
        if len(tries) >= TRIES:
            return dg.SkipReason(f"{len(tries)} runs failed, last {last.run_id}: waiting for the inputs to change")
        if (left := (tries[0].end_time or 0) + quiet_seconds * 4 ** (len(tries) - 1) - now) > 0:
            return dg.SkipReason(f"run {last.run_id} failed: trying again in {left:.0f} s")
    # On an object store each dead build would take seconds of the tick to tell. There the run waits instead.
    if output.path.is_local and output.is_building():
        return dg.SkipReason(f"waiting for another build of {escaped(str(output.path))} to end")
    return dg.RunRequest(f"{cursor.change}-{len(tries) + 1}", tags=ALL_PARTITIONS | tags)
