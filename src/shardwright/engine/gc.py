"""Freeing space. Only this ever deletes a version."""

import re
import time
from collections.abc import Iterator
from contextlib import nullcontext

from shardwright.core import manifest
from shardwright.core.errors import DataError
from shardwright.core.manifest import Manifest
from shardwright.core.progress import counted, in_bytes
from shardwright.core.storage import LocalPath, Location, lease
from shardwright.core.storage.local import SCRATCH_PREFIX
from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.cache.receipts import Receipt
from shardwright.engine.inputs import store
from shardwright.engine.output import Destination, destination_of
from shardwright.engine.output.base import is_version
from shardwright.engine.plan.model import Plan

_OURS = re.compile(rf"[0-9a-f]{{32,64}}(\.blocks|\.ledger)?|{re.escape(SCRATCH_PREFIX)}[0-9a-f]+")
"""`run.work` may be a folder that holds other things too."""
_PIN_SECONDS = 7 * 24 * 3600
"""A Dagster run or backfill that has not reached `index` by then is taken to be abandoned."""


def collect(path: Location, keep: int, dry_run: bool) -> list[str]:
    """Lines that say what was removed."""
    destination = _destination(path)
    with nullcontext() if dry_run else lease.hold(destination.lease("gc")):
        if destination.is_building():
            return [f"a build of {destination.path} is running and may need any of it: nothing was removed"]
        cache = Cache(destination.last_cache())
        pins = [
            cache.pins / name for name, stat in cache.pins.walk().items() if time.time() - stat.modified < _PIN_SECONDS
        ]
        newest = [cache.root / name for name in cache.root.children() if name.startswith(cache.newest.name)]
        live = [stored for pointer in (*newest, *pins) if (stored := store.read(cache, pointer))]
        kept, old = _versions(destination, cache, live, keep)
        cached = [*_unneeded(cache, live, pins, kept, destination), *destination.leftovers()]
        size = sum(map(_size, cached))
        verb = "would remove" if dry_run else "removed"
        lines = [f"{verb} {folder} ({in_bytes(_size(folder))})" for folder in old]
        for place in [] if dry_run else [*old, *cached]:
            _remove(place)
    return [*lines, f"{verb} {counted(len(old), 'version')} and {in_bytes(size)} of cached work"]


def _destination(path: Location) -> Destination:
    if path.name == "latest" or is_version(path):
        path = path.parent if path.name == "latest" else path.parent.parent
    for mode in ("replace",) if manifest.read(path) else ("versions", "replace"):
        destination = destination_of(path, mode)
        if (destination.control / "head").is_file() or (destination.published() and mode == "versions"):
            return destination
    if manifest.read(path):
        return destination_of(path, "replace")
    raise DataError(f"{path} is not an output of Shardwright's")


def _versions(
    destination: Destination, cache: Cache, live: list[store.StoredSnapshot], keep: int
) -> tuple[list[Manifest], list[Location]]:
    """The manifests that stay, and the folders that go."""
    newest, folders = destination.published(), destination.versions()
    if not folders:
        return [newest[1]] if newest else [], []
    if newest is None:
        raise DataError(
            f"{destination.path / 'latest'} names no whole version: build first, so that gc knows what to keep"
        )
    written = {folder: stat.modified for folder in folders if (stat := (folder / manifest.NAME).stat())}
    ranked = sorted(written, key=lambda folder: (folder != newest[0], -written[folder]))
    awaited = {checksummed.read_value(cache.results / stored.id) for stored in live}
    staying = ranked[:keep] + [folder for folder in ranked[keep:] if folder.name in awaited]
    manifests = [found for folder in staying if (found := manifest.read(folder))]
    return manifests, [folder for folder in folders if folder not in staying]


def _unneeded(
    cache: Cache, live: list[store.StoredSnapshot], pins: list[Location], kept: list[Manifest], destination: Destination
) -> Iterator[Location]:
    snapshots = {stored.id for stored in live}
    plans = [plan for name in snapshots if (plan := Plan.load(cache, name))]
    planned = {chunk.key for plan in plans for chunk in plan.chunks}
    published = {entry.sha256 for each in kept for entry in each.entries}
    receipts, chunks = set(), set(published)
    for key in cache.receipts.children():
        receipt = Receipt.load(cache, key)
        files = {file.sha256 for file in receipt.files.values()} if receipt else set()
        if key in planned or (files and files <= published):
            receipts.add(key)
            chunks |= files
    if kept and not (isinstance(cache.root, LocalPath) and isinstance(destination.path, LocalPath)):
        # Not hard links but second copies, and a build can take them back from the newest version.
        chunks -= {entry.sha256 for entry in kept[0].entries}
    needed = {
        cache.pins: {pin.name for pin in pins},
        cache.snapshots: {stored.name for stored in live},
        cache.pieces: {f"{key}.{kind}" for stored in live for key in stored.pieces for kind in ("blocks", "ledger")},
        cache.plans: snapshots,
        cache.scattered: snapshots,
        cache.results: snapshots,
        cache.receipts: receipts,
        cache.chunks: chunks,
    }
    for folder, names in needed.items():
        yield from (folder / name for name in folder.children() if name not in names and _OURS.fullmatch(name))


def _size(place: Location) -> int:
    stat = place.stat()
    return stat.size if stat else sum(each.size for each in place.walk().values())


def _remove(place: Location) -> None:
    if is_version(place):  # a version must never look whole while it is half gone
        if isinstance(place, LocalPath):
            place.make_writable()
        (place / manifest.NAME).remove()
    place.remove()
