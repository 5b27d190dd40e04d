"""Putting a dataset in its folder file by file, with the manifest last: on an object store, or in a mount point."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from shardwright.core import manifest
from shardwright.core.frozen import frozen
from shardwright.core.manifest import ChunkEntry, FileEntry
from shardwright.core.storage import Location
from shardwright.core.storage.base import check_size
from shardwright.core.storage.local import sync
from shardwright.engine.output.base import Release

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16
_FILES_IN_A_PAGE = 1000
_LARGEST_SWAPPED_BYTES = 32 << 20
"""A compare-and-swap holds the whole file in memory."""


@frozen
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
    check_stored(place, sizes)
    return replace(change, release=replace(change.release, store=place))


def fill(folder: Location, change: Change, may_write: Callable[[], bool] | None = None) -> bool:
    """Write chunks, then indexes, then the manifest. The copies happen on the server if the cache is there too.

    Give `may_write` if a later build may take over meanwhile. Nothing is written once it is false, and the result is
    then false too. Indexes and the manifest move by compare-and-swap, so that even a write that was on its way cannot
    undo the later build's. If `folder` remembers, that is only where the swaps start from.
    """
    release = change.release

    def allowed() -> bool:
        return may_write is None or may_write()

    def write(name: str, data: bytes) -> None:
        if may_write is None:
            (folder / name).write(data)
        elif (folder / name).update(lambda _: data if may_write() else None) != data:
            raise _TakenOver

    def copy(entry: FileEntry) -> None:
        source = release.store / entry.sha256
        if may_write and not isinstance(entry, ChunkEntry) and 0 < entry.file_bytes <= _LARGEST_SWAPPED_BYTES:
            write(entry.file, source.read())
        else:
            (folder / entry.file).copy_from(source, entry.file_bytes)

    def remove(name: str) -> None:
        (folder / name).unlink()

    def for_each(act: Callable[[T], None], items: Sequence[T]) -> None:
        """Requests that start together need to ask `may_write` only once."""
        step = _REQUESTS_AT_ONCE if may_write else max(len(items), 1)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            for start in range(0, len(items), step):
                if not allowed():
                    raise _TakenOver
                list(threads.map(act, items[start : start + step]))

    try:
        for name in change.withdrawn:
            for_each(remove, [name])
        for_each(copy, [entry for entry in change.fresh if isinstance(entry, ChunkEntry)])
        for_each(remove, change.outdated)
        for_each(copy, [entry for entry in change.fresh if not isinstance(entry, ChunkEntry)])
        check_stored(folder, {entry.file: entry.file_bytes for entry in change.fresh}, len(release.manifest.entries))
        if folder.is_local:
            for parent in {(folder / entry.file).parent for entry in change.fresh}:
                sync(parent.url)
        write(manifest.NAME, release.manifest_bytes)
        check_size(folder.remembering() / manifest.NAME, len(release.manifest_bytes))
    except _TakenOver:
        return False
    except OSError:
        if allowed():  # otherwise the later build has changed or removed these files, as it may
            raise
        return False
    return True


class _TakenOver(Exception):
    """`may_write` has turned false."""


def check_stored(folder: Location, sizes: dict[str, int], held: int = 0) -> None:
    """A store may accept a write, and keep less than it was sent. The folder holds about `held` files."""
    folder = folder.remembering()  # a new memory, so the store itself is asked
    stats = folder.walk() if not folder.is_local and held / _FILES_IN_A_PAGE < len(sizes) else {}
    for name, size in sizes.items():
        check_size(folder / name, size, stats.get(name))
