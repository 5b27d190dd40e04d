"""Remembering what each snapshot gave, so that a build with nothing to do does nothing."""

from dataclasses import dataclass

from shardwright import manifest
from shardwright.builder import Builder
from shardwright.cache import sealed
from shardwright.manifest import FileEntry, Manifest
from shardwright.publishing.base import name_of
from shardwright.snapshots.model import Snapshot
from shardwright.stages import collector
from shardwright.storage import Location


@dataclass(frozen=True)
class Published:
    folder: Location
    manifest: Manifest
    name: str
    """The version's id."""


def remember(builder: Builder, snapshot: Snapshot, name: str) -> None:
    sealed.write(builder.job.cache.results / snapshot.id, name)


@collector.paused()
def finished(builder: Builder, snapshot: Snapshot) -> Published | None:
    """The snapshot's dataset, if it is published and every file has its size."""
    if builder.repair:
        return None
    if snapshot.base and not snapshot.new_files:
        name = None
    elif (name := sealed.read_value(builder.job.cache.results / snapshot.id)) is None:
        return None
    folder = builder.job.destination.folder_of(name or "")
    try:
        data = (folder / manifest.NAME).read()
    except FileNotFoundError:
        return None
    if name not in (None, name_of(data)):
        return None
    found = Manifest.model_validate_json(data)
    return None if wrong_sizes(folder, found.entries) else Published(folder, found, name_of(data))


def confirmed(builder: Builder, snapshot: Snapshot) -> Published | None:
    """`finished`, and made the newest if it is."""
    done = finished(builder, snapshot)
    return done if done and builder.job.destination.confirm(done.name, snapshot.ticket) else None


def wrong_sizes(folder: Location, entries: list[FileEntry]) -> list[FileEntry]:
    sizes = {name: stat.size for name, stat in folder.walk().items()}
    return [entry for entry in entries if sizes.get(entry.file) != entry.file_bytes]
