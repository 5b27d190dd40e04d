"""Putting a dataset in its folder file by file, with the manifest last: on an object store, or in a mount point."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from shardwright.core import manifest
from shardwright.core.manifest import ChunkEntry, FileEntry
from shardwright.core.storage import Location
from shardwright.core.storage.base import check_size
from shardwright.core.storage.local import sync
from shardwright.engine.output.base import Release

_REQUESTS_AT_ONCE = 16
_FILES_IN_A_PAGE = 1000
_LARGEST_SWAPPED_BYTES = 32 << 20
"""A compare-and-swap holds the whole file in memory."""


@dataclass(frozen=True)
class Change:
    """What turns a folder's present content into a release."""

    release: Release
    fresh: Sequence[FileEntry]
    """The files to write. The release's other files are there already."""
    outdated: Sequence[str] = ()
    withdrawn: Sequence[str] = ()
    """Removed first: no reader may find an index beside chunks that are half old and half new."""


def stage(change: Change, place: Location) -> Change:
    """The same change, made from copies in `place`."""
    sizes = {entry.sha256: entry.file_bytes for entry in change.fresh}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        list(threads.map(lambda name: (place / name).copy_from(change.release.store / name, sizes[name]), sizes))
    _check_stored(place, sizes, len(sizes))
    return replace(change, release=replace(change.release, store=place))


def fill(folder: Location, change: Change, may_write: Callable[[], bool] | None = None) -> None:
    """Write chunks, then indexes, then the manifest. The copies happen on the server if the cache is there too.

    Give `may_write` if a later build may take over meanwhile. Nothing is written once it is false. Indexes and the
    manifest then move by compare-and-swap, so that even a write that was on its way cannot undo the later build's.
    """
    release, allowed = change.release, may_write or (lambda: True)

    def write(name: str, data: bytes) -> None:
        if may_write:
            (folder / name).update(lambda _: data if may_write() else None)
        else:
            (folder / name).write(data)

    def copy(entry: FileEntry) -> None:
        source = release.store / entry.sha256
        if may_write and not isinstance(entry, ChunkEntry) and 0 < entry.file_bytes <= _LARGEST_SWAPPED_BYTES:
            write(entry.file, source.read())
        elif allowed():
            (folder / entry.file).copy_from(source, entry.file_bytes)

    def remove(name: str) -> None:
        if allowed():
            (folder / name).remove()

    try:
        for name in change.withdrawn:
            remove(name)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            list(threads.map(copy, [entry for entry in change.fresh if isinstance(entry, ChunkEntry)]))
            list(threads.map(remove, change.outdated))
            list(threads.map(copy, [entry for entry in change.fresh if not isinstance(entry, ChunkEntry)]))
        _check_stored(folder, {entry.file: entry.file_bytes for entry in change.fresh}, len(release.manifest.entries))
        if folder.is_local:
            for parent in {(folder / entry.file).parent for entry in change.fresh}:
                sync(parent.url)
        write(manifest.NAME, release.manifest_bytes)
        check_size(folder / manifest.NAME, len(release.manifest_bytes))
    except OSError:
        if allowed():  # otherwise the later build has changed or removed these files, as it may
            raise


def _check_stored(folder: Location, sizes: dict[str, int], held: int) -> None:
    """A store may accept a write, and keep less than it was sent. The folder holds about `held` files."""
    stats = folder.walk() if not folder.is_local and held / _FILES_IN_A_PAGE < len(sizes) else {}
    for name, size in sizes.items():
        check_size(folder / name, size, stats.get(name))
