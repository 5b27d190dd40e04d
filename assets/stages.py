"""What each of the five assets does. They hand over through the cache, so any can run in a run of its own."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.assets import metadata
from shardwright.core import digests
from shardwright.core.progress import counted
from shardwright.engine import chunks as chunks_stage
from shardwright.engine import inputs, plan, publish
from shardwright.engine.earlier_appends import replay_appends, update_appends
from shardwright.engine.inputs import store
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.output import destination_of
from shardwright.engine.stage import ASSET_PARTITIONS, AssetPartitions, Build, StageProgress, is_whole

# Fixed, because keys that depend on the data would not exist yet when a fresh instance launches a run.
PARTITION_KEYS = [f"{number:02d}" for number in range(ASSET_PARTITIONS)]


@dataclass
class Work:
    """One call of a stage. What it fills in is still true after a failure."""

    build: Build
    pin: str
    """Names the snapshot that the stages share."""
    partitions: Collection[int]
    snapshot: Snapshot | None = None
    progress: StageProgress = field(default_factory=StageProgress)

    def resume(self) -> Snapshot:
        self.snapshot = store.resume(self.build.prepared, self.pin)
        return self.snapshot


class Outcome(NamedTuple):
    data_version: str
    facts: metadata.Facts
    summary: str
    """For the log."""


def raw_inputs(work: Work) -> Outcome:
    """The input files, listed and hashed."""
    snapshot, _ = update_appends(work.build, inputs.raw_inputs(work.build, work.pin), work.pin)
    work.snapshot = snapshot
    if work.build.repair:
        replay_appends(work.build, snapshot)
    facts = metadata.of_snapshot(snapshot)
    return Outcome(snapshot.id, facts, f"{counted(len(snapshot.files), 'file')}, {facts['size']}")


def pieces(work: Work) -> Outcome:
    """The records, after the steps."""
    return _by_partition(work, chunks_stage.pieces_and_first_chunks, pieces)


def chunk_plan(work: Work) -> Outcome:
    """Which records go in which chunk."""
    snapshot = work.resume()
    with work.build.turn(snapshot.id):
        made = plan.chunk_plan(work.build, snapshot)
    facts = metadata.of_plan(made, snapshot, work.build.prepared.cache)
    return Outcome(snapshot.id, facts, counted(len(made.chunks), "chunk"))


def chunks(work: Work) -> Outcome:
    """The chunks, written and not yet published."""
    return _by_partition(work, chunks_stage.chunks, chunks)


def index(work: Work) -> Outcome:
    """The published dataset, with its manifest."""
    prepared, snapshot = work.build.prepared, work.resume()
    with work.build.turn(snapshot.id):
        own = publish.index(work.build, snapshot)
    store.unpin(prepared.cache, work.pin)
    summary = f"published {own.folder} (digest {own.manifest.digest})"
    facts = metadata.of_dataset(prepared, own.folder, own.manifest)
    # Dagster shows the last event, and a build of newer inputs may have published first.
    afresh = destination_of(prepared.destination.path, prepared.recipe.output.mode)
    folder, newest = afresh.published() or (own.folder, own.manifest)
    if newest != own.manifest:
        note = f"This is the newest dataset. The run itself built older inputs, and {summary}."
        facts = {"note": note} | metadata.of_dataset(prepared, folder, newest)
        summary += f"; the newest dataset is {folder}"
    return Outcome(newest.digest, facts, summary)


Stage = Callable[[Work], Outcome]
STAGES: list[Stage] = [raw_inputs, pieces, chunk_plan, chunks, index]
PARTITIONED = (pieces, chunks)


def partitions_so_far(stage: Stage, work: Work) -> Outcome:
    """With the figures of all the call's partitions together, since Dagster shows those of only the last."""
    assert work.snapshot is not None
    version = digests.of_json([piece.key for piece in work.snapshot.pieces]) if stage is pieces else work.snapshot.id
    built, reused = len(work.progress.built), len(work.progress.reused)
    return Outcome(version, {"built": built, "reused": reused}, f"{built:,} built, {reused:,} reused")


def _by_partition(
    work: Work, make: Callable[[Build, Snapshot, AssetPartitions, StageProgress], StageProgress], stage: Stage
) -> Outcome:
    snapshot = work.resume()
    # Runs of different partitions are meant to work side by side.
    with work.build.turn(snapshot.id) if is_whole(work.partitions) else nullcontext():
        make(work.build, snapshot, work.partitions, work.progress)
    return partitions_so_far(stage, work)
