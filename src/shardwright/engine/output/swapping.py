"""Putting a dataset in its folder on a disk: build a new folder beside the cache, and swap the two in one step."""

import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shardwright.core import manifest
from shardwright.core.storage import LocalPath, Location
from shardwright.core.storage.local import sync
from shardwright.engine.output.folders import Change


def can_swap(folder: Location, staging: Location) -> bool:
    """Not if `folder` is a mount point, or `staging` is on another mount."""
    if os.path.ismount(folder.url):
        return False
    # `ismount` misses a bind mount of the same disk. Linux compares the mounts before it looks for the file.
    absent = os.urandom(8).hex()
    os.makedirs(staging.url, exist_ok=True)
    try:
        os.rename((staging / absent).url, (folder / absent).url)
    except OSError as error:
        return error.errno != errno.EXDEV
    return True


class _Identity(NamedTuple):
    inode: int
    size: int
    modified: int


def _identity(path: str) -> _Identity | None:
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _Identity(status.st_ino, status.st_size, status.st_mtime_ns)


class NewFolder:
    """The next content of `folder`. Whatever else that holds, a user's own files included, is carried over."""

    def __init__(self, folder: Location, change: Change, staging: Location) -> None:
        self._folder, self._change = folder, change
        self._place = staging / os.urandom(8).hex()
        self._left_behind = {manifest.NAME, *change.outdated, *(entry.file for entry in change.fresh)}
        self._carried: dict[str, _Identity | None] = {}
        self._holds_users_files = False

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Do the slow part, which changes nothing that a reader sees."""
        try:
            self._carry_over()
            for entry in self._change.fresh:
                (self._place / entry.file).copy_from(self._change.release.store / entry.sha256)
            (self._place / manifest.NAME).write(self._change.release.manifest_bytes)
            for parent, _, _ in os.walk(self._place.url):
                sync(parent)
            yield
        finally:
            if not self._holds_users_files:
                self._place.remove()

    def swap_in(self) -> None:
        """For a folder that its user may be writing to."""
        _move_into_place(self._place.url, self._folder.url)
        self._holds_users_files = True
        LocalPath(self._place.url).make_writable()
        unseen = set(self._carried)
        while os.path.isdir(self._place.url):  # again, if a process that has it as its working folder wrote more
            unseen -= self._empty_old_folder()
        self._holds_users_files = False
        for name in unseen:  # deleted or renamed after it was carried over
            if _identity((self._folder / name).url) == self._carried[name]:
                (self._folder / name).remove()

    def swap_in_read_only(self) -> None:
        for parent, _, files in os.walk(self._place.url):
            for name in files if parent == self._place.url else [*files, "."]:
                _take_write_permission(os.path.join(parent, name))
        _move_into_place(self._place.url, self._folder.url)
        _take_write_permission(self._folder.url)  # only now: moving a folder needs permission to write to it

    def _carry_over(self) -> None:
        """Links, empty folders and permissions stay as they are."""
        for name, is_folder in _contents(self._folder):
            source, target = self._folder / name, self._place / name
            with suppress(FileNotFoundError):  # its user has just deleted it
                if is_folder:
                    os.makedirs(target.url, exist_ok=True)
                    shutil.copystat(source.url, target.url)
                    os.chmod(target.url, os.stat(target.url).st_mode | 0o700)
                elif name not in self._left_behind:
                    if os.path.islink(source.url):
                        os.symlink(os.readlink(source.url), target.url)
                    else:
                        target.copy_from(source)
                    self._carried[name] = _identity(target.url)
        remove_emptied(self._place, self._left_behind)

    def _empty_old_folder(self) -> set[str]:
        """Bring over what was written to the old folder after `_carry_over`. Returns the names that it held."""
        contents = list(_contents(self._place))
        emptied = {os.path.dirname(name) for name in self._left_behind}
        # New files go first: a kill would leave them behind, and deleting the old chunks takes a while.
        for name, is_folder in sorted(
            contents, key=lambda each: each[0] in self._left_behind or each[0] in self._carried
        ):
            if not is_folder:
                with suppress(FileNotFoundError):
                    self._bring_over(name)
            elif name not in emptied:
                os.makedirs((self._folder / name).url, exist_ok=True)
        for name in reversed([name for name, is_folder in contents if is_folder]):
            try:
                os.rmdir((self._place / name).url)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
        return {name for name, _ in contents}

    def _bring_over(self, name: str) -> None:
        source, target, carried = self._place / name, self._folder / name, self._carried.get(name)
        if name in self._left_behind or (carried and carried.inode == os.lstat(source.url).st_ino):
            os.unlink(source.url)
            return
        if _identity(target.url) not in (None, carried):  # written both before and after the swap: keep both
            target = target.with_name(f"{target.name}.before-{self._place.name}")
        os.makedirs(target.parent.url, exist_ok=True)
        os.rename(source.url, target.url)


def remove_emptied(folder: Location, gone: set[str]) -> None:
    """Remove the folders that held these files and nothing else."""
    for name in {os.path.dirname(name) for name in gone} - {""}:
        with suppress(OSError):
            os.rmdir((folder / name).url)


def _contents(folder: Location) -> Iterator[tuple[str, bool]]:
    """Each relative path, and whether it is a folder. A folder comes before what it holds, and no link is followed."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for parent, folders, files in os.walk(folder.url, onerror=fail):
        prefix = parent[len(folder.url) + 1 :]
        yield prefix, True
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from ((os.path.join(prefix, name), False) for name in (*files, *links))


def _take_write_permission(path: str) -> None:
    if (mode := os.stat(path).st_mode) & 0o222:
        os.chmod(path, mode & ~0o222)


def _move_into_place(new: str, target: str) -> None:
    """Afterwards `new` holds what `target` held, if anything."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.rename(new, target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        os.chmod(target, os.stat(target).st_mode | 0o200)
        if not _exchange(os.fsencode(new), os.fsencode(target)):
            # On NFS, say. For a moment the dataset is absent, but it is never partial.
            os.rename(target, f"{new}.old")
            os.rename(new, target)
            os.rename(f"{new}.old", new)
    sync(os.path.dirname(target))


def _exchange(one: bytes, other: bytes) -> bool:
    """Swap two paths atomically. Python has no call for it."""
    library, here, swap = ctypes.CDLL(None), -100, 2
    if hasattr(library, "renameat2"):  # Linux
        return library.renameat2(here, one, here, other, swap) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(one, other, swap) == 0  # macOS
