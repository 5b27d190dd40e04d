"""Stage 1: take a snapshot of the inputs."""

from dataclasses import replace

from shardwright import manifest
from shardwright.builder import Builder
from shardwright.progress import counted, listed
from shardwright.snapshots import appending, store
from shardwright.snapshots.dividing import divide
from shardwright.snapshots.model import Snapshot
from shardwright.stages import collector
from shardwright.stages.scanning import scan_inputs


def raw_inputs(builder: Builder, pin: str | None = None) -> Snapshot:
    """List, hash and divide the inputs. `snapshots.store.resume` finds the result again by `pin`."""
    job = builder.job
    # Before listing, so that a build that saw older files always has the lower ticket.
    ticket = job.destination.issue_ticket(job.cache.root)
    with collector.paused():
        earlier = store.read(job.cache, job.cache.newest) or store.Stored()
        snapshot = look(builder, earlier, ticket)
        store.save(job, snapshot, earlier, pin)
    if snapshot.passed_over:
        builder.progress.warn(f"{counted(len(snapshot.passed_over), 'file')} not read: {listed(snapshot.passed_over)}")
    return snapshot


def look(builder: Builder, earlier: store.Stored, ticket: int = 0) -> Snapshot:
    """The snapshot, with nothing written. Files that `earlier` knows unchanged are not read."""
    job = builder.job
    base = manifest.read(job.destination.path) if job.recipe.output.mode == "append" else None
    if base:
        appending.check_recipe(job, base)
    files, passed_over = scan_inputs(builder, earlier.files)
    if base:
        appending.check_inputs(job, base, files)
    return replace(divide(job, ticket, files, earlier.runs, base), passed_over=passed_over)
