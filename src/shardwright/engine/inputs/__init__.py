"""Stage 1: take a snapshot of the inputs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from shardwright.core import gc_pause, manifest
from shardwright.engine.cache import borrowing
from shardwright.engine.inputs import append, leaks, numbering, published_rows, reruns, results, store
from shardwright.engine.inputs.dividing import divide
from shardwright.engine.inputs.known import KnownScans
from shardwright.engine.inputs.listings import Listings
from shardwright.engine.inputs.matching import with_matches
from shardwright.engine.inputs.scanning import scan_inputs
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.stage import Build

HeadStart = Callable[[Build, store.StoredSnapshot, Listings, KnownScans], AbstractContextManager[None]]
"""It may hash some of the files itself, and build their pieces. It is left once the snapshot is stored."""


def raw_inputs(
    build: Build,
    pin: str | None = None,
    listings: Listings | None = None,
    head_start: HeadStart = lambda *_: nullcontext(),
) -> Snapshot:
    """List, hash and divide the inputs. `store.resume` finds the result again by `pin`."""
    prepared, listings = build.prepared, listings or Listings(build)
    with gc_pause.paused():
        earlier = store.nearest(build.cache_as_seen)
        known = KnownScans(build, earlier.files)
    # Hashing may take hours. Whether a step that is not new has work to do is known only after it.
    earlier_steps = {step["key"] for chain in earlier.chains for step in chain["steps"]}
    build.check_gpus(lambda step: step.own_key not in earlier_steps)
    with known.keeping(), head_start(build, earlier, listings, known), gc_pause.paused():
        snapshot = look(build, earlier, listings, known)
        store.save(prepared, snapshot, earlier, build.cache_as_seen.newest, pin)
        borrowing.follow(prepared.cache, ((each.scan.digest, each.lender) for each in snapshot.files))
    has_changed = earlier.id not in ("", snapshot.id) and snapshot.new_files
    if has_changed and not build.early_pieces and not results.finished(build, snapshot):
        for line in reruns.as_lines(reruns.reruns(prepared, snapshot, earlier.chains, set(earlier.checkpoints))):
            build.progress.note(line)
    listings.warn_of_unread()
    return snapshot


def look(build: Build, earlier: store.StoredSnapshot, listings: Listings, known: KnownScans | None = None) -> Snapshot:
    """The snapshot, with nothing written. Files that `earlier` knows unchanged are not read."""
    prepared = build.prepared
    base = manifest.read(prepared.destination.seen) if prepared.recipe.output.mode == "append" else None
    if base:
        append.check_recipe(prepared, base)
    files = scan_inputs(build, listings, known or KnownScans(build, earlier.files))
    if base:
        append.check_inputs(prepared, base, files)
    files = with_matches(build, listings, files, earlier.files, keeps_hashes=known is not None)
    snapshot = replace(divide(prepared, listings.sequence_number, files, base), passed_over=listings.passed_over)
    own_chains = earlier.chains if earlier.output == prepared.destination.path.url else []
    published = (
        prepared.destination.published(as_seen=True) if prepared.recipe.splits and snapshot.id != earlier.id else None
    )
    listings.warn_of_recipe((each.input, each.file) for each in files)
    for warning in (
        *(append.about_imports(prepared) if base and snapshot.new_files else ()),
        *(append.about_versions(prepared, base, snapshot.new_files) if base and snapshot.new_files else ()),
        *(append.about_namesakes(base, snapshot.new_files, earlier.files) if base else ()),
        *(append.about_copies(prepared, base, snapshot.new_files) if base else ()),
        *published_rows.about_unchecked(prepared, snapshot),
        *numbering.about_replacing(prepared),
        *(leaks.since(prepared, snapshot, published[1], own_chains) if published else ()),
    ):
        build.progress.warn(warning)
    return snapshot
