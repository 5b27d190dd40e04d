"""Filling a dataset's folder: one atomic swap on a disk, the manifest last on an object store."""

import ctypes
import errno
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from shardwright.core import manifest
from shardwright.core.manifest import ChunkEntry, FileEntry
from shardwright.core.storage import LocalPath, Location
from shardwright.core.storage.local import sync
from shardwright.engine.output.base import Release


def swap_in(
    folder: Location,
    release: Release,
    fresh: Sequence[FileEntry],
    outdated: Sequence[str],
    staging: Location,
    read_only: bool,
) -> None:
    """Whatever else the folder holds, a user's own files included, is carried over."""
    new = staging / os.urandom(8).hex()
    try:
        if os.path.isdir(folder.url):
            _carry_over(folder, new, {manifest.NAME, *outdated, *(entry.file for entry in fresh)})
        for entry in fresh:
            (new / entry.file).copy_from(release.store / entry.sha256)
        (new / manifest.NAME).write(release.manifest_bytes)
        for parent, _, files in os.walk(new.url):
            if read_only:
                for name in files if parent == new.url else [*files, "."]:
                    _take_write_permission(os.path.join(parent, name))
            sync(parent)
        os.makedirs(folder.parent.url, exist_ok=True)
        _move_into_place(new.url, folder.url)
        if read_only:  # only now: moving a folder needs permission to write to it
            _take_write_permission(folder.url)
        sync(folder.parent.url)
    finally:
        new.remove()


def upload(folder: Location, release: Release, fresh: Sequence[FileEntry], outdated: Sequence[str] = ()) -> None:
    """Chunks, then indexes, then the manifest. The copies happen on the server if the cache is there too."""

    def copy(entry: FileEntry) -> None:
        (folder / entry.file).copy_from(release.store / entry.sha256)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(copy, [entry for entry in fresh if isinstance(entry, ChunkEntry)]))
        list(threads.map(lambda name: (folder / name).remove(), outdated))
        list(threads.map(copy, [entry for entry in fresh if not isinstance(entry, ChunkEntry)]))
    (folder / manifest.NAME).write(release.manifest_bytes)


def _carry_over(old: Location, new: Location, left_behind: set[str]) -> None:
    """Links, empty folders and permissions stay as they are."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if os.path.relpath(os.path.join(folder, name), old.url) in left_behind]

    def link(source: str, target: str) -> None:
        LocalPath(target).copy_from(LocalPath(source))

    shutil.copytree(old.url, new.url, symlinks=True, ignore=ignored, copy_function=link)
    LocalPath(new.url).make_writable()
    for name in {os.path.dirname(name) for name in left_behind} - {""}:
        with suppress(OSError):  # unless it still holds something
            os.rmdir((new / name).url)


def _take_write_permission(path: str) -> None:
    if (mode := os.stat(path).st_mode) & 0o222:
        os.chmod(path, mode & ~0o222)


def _move_into_place(new: str, target: str) -> None:
    """Afterwards `new` holds what `target` held, if anything."""
    try:
        os.rename(new, target)
        return
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    os.chmod(target, os.stat(target).st_mode | 0o200)
    if not _exchange(os.fsencode(new), os.fsencode(target)):
        # On NFS, say. For a moment the dataset is absent, but it is never partial.
        os.rename(target, f"{new}.old")
        os.rename(new, target)
        os.rename(f"{new}.old", new)


def _exchange(one: bytes, other: bytes) -> bool:
    """Swap two paths atomically. Python has no call for it."""
    library, here, swap = ctypes.CDLL(None), -100, 2
    if hasattr(library, "renameat2"):  # Linux
        return library.renameat2(here, one, here, other, swap) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(one, other, swap) == 0  # macOS
