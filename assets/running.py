"""Running an asset's stage so that every way back from a failure leads to a finished build."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dagster as dg

from shardwright.assets import metadata
from shardwright.assets.entries import Entry
from shardwright.assets.launch import Launch
from shardwright.assets.stages import (
    PARTITION_KEYS,
    PARTITIONED,
    STAGES,
    Outcome,
    Stage,
    Work,
    partitions_so_far,
    raw_inputs,
)
from shardwright.core.errors import BuildError, DataError, StageTooEarly
from shardwright.core.storage.urls import without_credentials
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.stage import Build


class StageRunner:
    """Serves one step of a run. It runs other assets' stages where it must, and records those too."""

    def __init__(self, context: dg.AssetExecutionContext, entry: Entry, build: Build) -> None:
        self._context, self._entry, self._build = context, entry, build
        self._launch = Launch.of(context, entry)
        self._stood_in: set[Stage] = set()

    def materialize(self, stage: Stage) -> Iterator[dg.MaterializeResult[Any]]:
        outcome, _ = self._run(stage, self._context.partition_keys if stage in PARTITIONED else [])
        yield dg.MaterializeResult(metadata=outcome.facts, data_version=dg.DataVersion(outcome.data_version))
        for later in self._launch.left_over.get(stage, ()):
            self._stand_in(later)

    def _run(self, stage: Stage, keys: Sequence[str]) -> tuple[Outcome, Work]:
        while True:
            work = Work(self._build, self._launch.pin, list(map(int, keys)))
            try:
                outcome = stage(work)
                self._build.progress.note(f"{stage.__name__}: {outcome.summary}")
                return outcome, work
            except BaseException as caught:
                error = caught  # handled outside this block, or Dagster would show it beside any later error
            if stage is raw_inputs or not self._remove_cause(stage, work, error):
                self._record_failure(stage, work, error)
                raise error

    def _remove_cause(self, stage: Stage, work: Work, error: BaseException) -> bool:
        """Run the earlier stage that may cure the error, each at most once. Returns whether to try again."""
        if isinstance(error, StageTooEarly):
            earlier = STAGES[STAGES.index(stage) - 1]
            if earlier in self._stood_in or not (earlier in self._launch.asked or self._looks_done(earlier)):
                return False
            self._stand_in(earlier)
            return True
        if not isinstance(error, DataError | BuildError) or self._launch.lists_inputs or raw_inputs in self._stood_in:
            return False
        self._build.progress.note(f"{stage.__name__}: listing the inputs again, in case they have been mended")
        return _identity(self._stand_in(raw_inputs).snapshot) != _identity(work.snapshot)

    def _looks_done(self, stage: Stage) -> bool:
        """Whether Dagster shows the stage as done. If so, a user could not tell that it has to run again."""
        instance, key = self._context.instance, self._entry.key(stage.__name__)
        if stage in PARTITIONED:
            return instance.get_materialized_partitions(key) >= set(PARTITION_KEYS)
        return instance.get_latest_materialization_event(key) is not None

    def _stand_in(self, stage: Stage) -> Work:
        self._stood_in.add(stage)
        outcome, work = self._run(stage, PARTITION_KEYS if stage in PARTITIONED else [])
        for key in _keys(stage, work.partitions):
            self._context.log_event(self._materialization(stage, key, outcome))
        return work

    def _record_failure(self, stage: Stage, work: Work, error: BaseException) -> None:
        """Dagster would fail every partition of the run, and keep the reason in the run's log alone."""
        facts = {"failure": metadata.text_block(without_credentials(str(error)) or type(error).__name__)}
        if done := list(filter(work.progress.is_done, work.partitions)):
            outcome = partitions_so_far(stage, work)
            outcome = outcome._replace(facts=facts | outcome.facts)
            for key in _keys(stage, done):
                # Outside the run, or the asset's page would take the run for a success.
                self._context.instance.report_runless_asset_event(self._materialization(stage, key, outcome))
        for key in _keys(stage, sorted({*work.partitions} - {*done})):
            self._context.log_event(dg.AssetObservation(self._entry.key(stage.__name__), None, facts, key))

    def _materialization(self, stage: Stage, key: str | None, outcome: Outcome) -> dg.AssetMaterialization:
        tags = {"dagster/data_version": outcome.data_version}
        return dg.AssetMaterialization(self._entry.key(stage.__name__), None, outcome.facts, key, tags)


def _keys(stage: Stage, partitions: Iterable[int]) -> Sequence[str | None]:
    """One for each event that the stage needs."""
    return [PARTITION_KEYS[number] for number in partitions] if stage in PARTITIONED else [None]


def _identity(snapshot: Snapshot | None) -> object:
    """A file that was written again with the same bytes leaves the id as it was, and still fails the old snapshot."""
    return snapshot and (snapshot.id, [each.file and (each.file.stat, each.file.companions) for each in snapshot.files])
