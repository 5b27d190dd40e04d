"""Remembering what each snapshot gave, so that a build with nothing to do does nothing."""

from shardwright.core import gc_pause, manifest
from shardwright.core.frozen import frozen
from shardwright.core.manifest import FileEntry, Manifest
from shardwright.core.storage import Location
from shardwright.engine.cache import checksummed
from shardwright.engine.inputs.snapshot import Piece, Snapshot
from shardwright.engine.output.base import name_of
from shardwright.engine.prepared import PreparedRecipe
from shardwright.engine.stage import Build


@frozen
class Published:
    folder: Location
    manifest: Manifest
    name: str
    """The version's id."""


def remember(build: Build, snapshot: Snapshot, name: str) -> None:
    checksummed.write(build.cache_as_seen.results / snapshot.id, name)


@gc_pause.paused()
def finished(build: Build, snapshot: Snapshot) -> Published | None:
    """The snapshot's dataset, if it is published and every file has its size."""
    if build.repair:
        return None
    if snapshot.base and not snapshot.new_files:
        name = None
    elif (name := checksummed.read_value(build.cache_as_seen.results / snapshot.id)) is None:
        return None
    destination = build.prepared.destination
    folder = destination.folder_of(name or "")
    data = (folder / manifest.NAME).remembering(destination.memory).read_if_any()
    if data is None or name not in (None, name_of(data)):
        return None
    found = Manifest.model_validate_json(data)
    return None if wrong_sizes(folder, found.entries) else Published(folder, found, name_of(data))


def confirmed(build: Build, snapshot: Snapshot) -> Published | None:
    """`finished`, and made the newest if it is."""
    done = finished(build, snapshot)
    return done if done and build.prepared.destination.confirm(done.name, snapshot.sequence_number) else None


def stored_pieces(prepared: PreparedRecipe) -> set[str]:
    """The keys of the pieces that the cache has. With `keep_pieces: false`, a piece's ledger is enough."""
    names = set(prepared.cache.pieces.children())
    keys = {name.removesuffix(".ledger") for name in names if name.endswith(".ledger")}
    return {key for key in keys if f"{key}.blocks" in names} if prepared.recipe.run.keep_pieces else keys


def missing_pieces(prepared: PreparedRecipe, wanted: dict[int, Piece]) -> dict[int, Piece]:
    stored = stored_pieces(prepared)
    return {number: piece for number, piece in wanted.items() if piece.key not in stored}


def wrong_sizes(folder: Location, entries: list[FileEntry]) -> list[FileEntry]:
    sizes = {name: stat.size for name, stat in folder.walk().items()} if entries else {}
    return [entry for entry in entries if sizes.get(entry.file) != entry.file_bytes]
