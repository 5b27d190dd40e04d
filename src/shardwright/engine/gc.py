"""Freeing space. Only this ever deletes a version."""

import os
import re
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from shardwright.core import manifest
from shardwright.core.errors import DataError
from shardwright.core.progress import counted, in_bytes
from shardwright.core.storage import LocalPath, Location, locate
from shardwright.core.storage.local import SCRATCH_PREFIX
from shardwright.engine.cache import Cache, announcing, checksummed
from shardwright.engine.cache.receipts import Receipt
from shardwright.engine.cache.untouched import relinking
from shardwright.engine.inputs import store
from shardwright.engine.inputs.downloads import Downloads
from shardwright.engine.inputs.store import StoredSnapshot
from shardwright.engine.output import Destination, destination_of
from shardwright.engine.output.base import is_version, name_of
from shardwright.engine.output.tags import tags_of
from shardwright.engine.plan.model import Plan
from shardwright.engine.purging import Kept, KeptDataset, purged

_OURS = re.compile(rf"[0-9a-f]{{32,64}}(\.blocks|\.extras|\.ledger)?|{re.escape(SCRATCH_PREFIX)}[0-9a-f]+")
"""`run.work` may be a folder that holds other things too."""
_OF_UNFINISHED_BUILDS = re.compile(r"(scans|downloads)(-[0-9a-f]{32})?")
_PIN_SECONDS = 7 * 24 * 3600
"""A Dagster run or backfill that has not reached `index` by then is taken to be abandoned."""


class _Pointer(NamedTuple):
    """An output's newest snapshot, or one that a Dagster run or a build with early pieces has pinned."""

    place: Location
    snapshot: StoredSnapshot

    @property
    def destination(self) -> Destination:
        return destination_of(locate(self.snapshot.output), self.snapshot.mode)


def collect(path: Location, keep: int, dry_run: bool, note: announcing.Note = lambda _: None) -> list[str]:
    """`path` is an output, or a cache that outputs share. Returns lines that say what was removed."""
    destination = _destination(path)
    cache = Cache(destination.last_cache() if destination else path)
    verb = "would remove" if dry_run else "removed"
    with ExitStack() as stack:
        folders = {cache.root, destination.control} if destination else {cache.root}
        for folder in [] if dry_run else sorted(folders, key=str):
            stack.enter_context(announcing.collecting(folder, note))
        if announcing.is_building(destination.control if destination else path, note):
            return [f"a build that uses {path} is running and may need any of it: nothing was removed"]

        pointers = _pointers(cache)
        deleted = {each.snapshot.output for each in pointers if _is_deleted(cache, each)}
        live = [each for each in pointers if each.snapshot.output not in deleted]
        old = _old_versions(destination, cache, live, keep) if destination else []
        lines = [f"{verb} {folder} ({in_bytes(_size(folder))})" for folder in old]
        kept = _what_stays(cache, live, destination, old)
        cached = destination.leftovers() if destination else []
        if announcing.is_building(cache.root, note):
            lines.append(f"a build of another output is running in {cache.root}: the cache was left as it is")
        else:
            lines += [
                f"{verb} the cached work of {locate(output)}, which has been deleted" for output in sorted(deleted)
            ]
            cached += [each.place for each in pointers if each.snapshot.output in deleted]
            cached += [*_unneeded(cache, live, destination, kept), *_downloads_elsewhere(cache)]
            if not dry_run:
                stack.enter_context(relinking(cache))
        size = sum(map(_size, dict.fromkeys(cached)))
        for place in [] if dry_run else [*old, *cached]:
            _remove(place)
    lines += [
        f"{folder} was built without this list of `exclude`, and may hold its records" for folder in kept.suspects
    ]
    return [*lines, f"{verb} {counted(len(old), 'version')} and {in_bytes(size)} of cached work"]


def _destination(path: Location) -> Destination | None:
    """None for a cache."""
    if manifest.is_pointer(path) or is_version(path):
        path = path.parent if path.name == "latest" else path.parent.parent
    for mode in ("replace",) if manifest.read(path) else ("versions", "replace"):
        destination = destination_of(path, mode)
        if (destination.control / "head").is_file() or (destination.published() and mode == "versions"):
            return destination
    if manifest.read(path):
        return destination_of(path, "replace")
    if "snapshots" in (names := path.children()) and ("running" in names or store.newest_pointers(Cache(path))):
        return None
    raise DataError(f"{path} is not an output of Shardwright's; to clear a deleted one's cache, give its `run.work`")


def _pointers(cache: Cache) -> list[_Pointer]:
    places = store.newest_pointers(cache)
    places += [
        cache.pins / name for name, stat in cache.pins.walk().items() if time.time() - stat.modified < _PIN_SECONDS
    ]
    return [_Pointer(place, _as_moved(cache, stored)) for place in places if (stored := store.read(cache, place))]


def _as_moved(cache: Cache, stored: StoredSnapshot) -> StoredSnapshot:
    """If the cache has been moved, its output may have come along."""
    if stored.cache == cache.root.url or not all(locate(each).is_local for each in (stored.output, stored.cache)):
        return stored
    beside = os.path.normpath(os.path.join(cache.root.url, os.path.relpath(stored.output, stored.cache)))
    return replace(stored, output=beside) if os.path.isdir(beside) else stored


def _is_deleted(cache: Cache, pointer: _Pointer) -> bool:
    """In doubt it is not: an output that cannot be reached from here may still be in use."""
    try:
        destination = pointer.destination
        path = destination.path
        if destination.control == cache.root or destination.versions() or destination.published():
            return False
        if path.is_local and pointer.snapshot.host != socket.gethostname() and not path.parent.children():
            return False
        # One that has yet to be published has its control files, and no result.
        return not destination.control.children() or (cache.results / pointer.snapshot.id).is_file()
    except OSError:
        return False


def _old_versions(destination: Destination, cache: Cache, live: list[_Pointer], keep: int) -> list[Location]:
    newest, folders = destination.published(), destination.versions()
    if not folders:
        return []
    if newest is None:
        raise DataError(
            f"{destination.path / 'latest'} names no whole version: build first, so that gc knows what to keep"
        )
    ranked = [folder for folder in folders if (folder / manifest.NAME).is_file()]
    own = [each.snapshot for each in live if each.snapshot.output == destination.path.url]
    awaited = {checksummed.read_value(cache.results / stored.id) for stored in own}
    spared = awaited | set(tags_of(destination.path).values())
    staying = ranked[:keep] + [folder for folder in ranked[keep:] if folder.name in spared]
    return [folder for folder in folders if folder not in staying]


def _what_stays(cache: Cache, live: list[_Pointer], own: Destination | None, old: list[Location]) -> Kept:
    datasets = list(_kept_datasets({each.destination for each in live} | ({own} if own else set()), old))
    of_versions = dict(_snapshots_of(cache, {each.name for each in datasets}))
    snapshots = {stored.id: stored for stored in (*of_versions.values(), *(each.snapshot for each in live))}
    kept = Kept(datasets, snapshots)
    if own is None:
        return kept
    mine = [each.snapshot for each in live if each.snapshot.output == own.path.url]
    return purged(kept, of_versions, own, max(mine, key=lambda each: each.sequence_number, default=None))


def _kept_datasets(destinations: set[Destination], old: list[Location]) -> Iterator[KeptDataset]:
    for destination in destinations:
        for folder in set(destination.versions() or [destination.path]).difference(old):
            with suppress(OSError, DataError):  # unreachable or damaged, which only costs it some reuse
                if found := manifest.read(folder):
                    yield KeptDataset(name_of((folder / manifest.NAME).read()), folder, found)


def _snapshots_of(cache: Cache, versions: Collection[str]) -> Iterator[tuple[str, StoredSnapshot]]:
    """For each version, the snapshot that gave it last."""
    results = sorted(cache.results.walk().items(), key=lambda each: each[1].modified)
    last = {checksummed.read_value(cache.results / snapshot_id): snapshot_id for snapshot_id, _ in results}
    names = {store.id_in(name): name for name in cache.snapshots.children()}
    for version in versions:
        if (name := names.get(last.get(version, ""))) and (stored := store.read_named(cache, name)):
            yield version, stored


def _unneeded(cache: Cache, live: list[_Pointer], own: Destination | None, kept: Kept) -> Iterator[Location]:
    """All but what the outputs' newest recipes and their kept versions' recipes would reuse."""
    snapshots, whole = kept.snapshots, kept.snapshots.keys() - kept.cut_down
    planned, plan_rows = {}, {}
    for name in whole:
        if plan := Plan.load(cache, name):
            planned[name] = {chunk.key for chunk in plan.chunks}
            plan_rows[cache.plans / f"{name}.blocks"] = {plan.key}
    published = {entry.sha256 for each in kept.datasets for entry in each.manifest.entries}
    versions = {each.name for each in kept.datasets}
    unfinished = [name for name in planned if checksummed.read_value(cache.results / name) not in versions]
    in_plans, awaited = set().union(*planned.values()), set().union(*map(planned.__getitem__, unfinished))
    receipts, chunks, spare = set(), kept.harmless_files(), set()
    if own and not (cache.root.is_local and own.path.is_local) and (newest := own.published()):
        # Here cached chunks are real copies, not hard links. They can go: the newest version has them too.
        spare = {entry.sha256 for entry in newest[1].entries}
    for key in cache.receipts.children():
        receipt = Receipt.load(cache, key)
        files = {file.sha256 for file in receipt.files.values()} if receipt else set()
        if key in in_plans or (files and files <= published):
            receipts.add(key)
        if key in in_plans:
            chunks |= files
        if key in awaited:
            spare -= files
    unplanned = whole - planned.keys()
    needed = {
        cache.root / "running": set(),
        **{cache.root / name: set() for name in cache.root.children() if _OF_UNFINISHED_BUILDS.fullmatch(name)},
        cache.pins: {each.place.name for each in live},
        cache.snapshots: {stored.name for stored in (*snapshots.values(), *(each.snapshot for each in live))},
        cache.summaries: {each.snapshot.name for each in live},
        cache.pieces: {
            f"{key}.{kind}"
            for each in snapshots.values()
            for key in each.pieces
            for kind in ("blocks", "extras", "ledger")
        },
        cache.lenders: {file.scan.digest for each in snapshots.values() for file in each.files},
        cache.checkpoints: {key for each in snapshots.values() for key in each.checkpoints},
        cache.shares: {key for name in unplanned for key in snapshots[name].checkpoints},
        cache.field_hashes: {key for each in snapshots.values() for key in each.field_hashes},
        cache.plans: {*whole, *(f"{name}.blocks" for name in whole)},
        **plan_rows,
        cache.scattered: {name for name in cache.scattered.children() if name.startswith((*unfinished, *unplanned))},
        cache.examples: whole,
        cache.results: set(snapshots),
        cache.receipts: receipts,
        cache.chunks: chunks - spare,
    }
    for folder, names in needed.items():
        yield from (folder / name for name in folder.children() if name not in names and _OURS.fullmatch(name))


def _downloads_elsewhere(cache: Cache) -> list[Location]:
    """Those of a cache on an object store are among this machine's temporary files."""
    owners = (
        []
        if cache.root.is_local
        else {"", *(each.name.removeprefix("newest") for each in store.newest_pointers(cache))}
    )
    return [own.folder for owner in owners if (own := Downloads.of(replace(cache, owner=owner))).is_ours()]


def _size(place: Location) -> int:
    stat = place.stat()
    return stat.size if stat else sum(each.size for each in place.walk().values())


def _remove(place: Location) -> None:
    if is_version(place):  # a version must never look whole while it is half gone
        if isinstance(place, LocalPath):
            place.make_writable()
        (place / manifest.NAME).remove()
    place.remove()
