"""Local disks, where we need more than fsspec offers: fsync, hard links, locks and change times."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Self

from shardwright.core.errors import StorageError
from shardwright.core.storage import locks
from shardwright.core.storage.base import Location, Stat

SCRATCH_PREFIX = ".partial-"


def _describe(status: os.stat_result) -> Stat:
    # The change time, unlike the modification time, cannot be set back by `touch` or `rsync -t`.
    stamp = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"
    return Stat(status.st_size, stamp, status.st_ctime)


def without_change_time(stamp: str) -> list[str]:
    """What a new hard link, or `chmod`, leaves of a stamp."""
    return stamp.rsplit("-", 2)[::2]


def sync(path: str) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalPath(Location):
    @property
    def is_local(self) -> bool:
        return True

    @property
    def is_writable(self) -> bool:
        return True

    def real(self) -> Self:
        return type(self)(os.path.realpath(self.url))

    def stat(self) -> Stat | None:
        try:
            status = os.stat(self.url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _describe(status) if stat.S_ISREG(status.st_mode) else None

    def children(self) -> list[str]:
        try:
            return sorted(os.listdir(self.url))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, skip: Callable[[str], bool] | None = None) -> dict[str, Stat]:
        found: dict[str, Stat] = {}

        def visit(folder: str, prefix: str, ancestors: frozenset[str]) -> None:
            real = os.path.realpath(folder)
            if real in ancestors:  # a loop of links
                return
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
                for entry in entries:
                    name = prefix + entry.name
                    if skip and skip(name):
                        continue
                    if entry.is_dir():
                        visit(entry.path, f"{name}/", ancestors | {real})
                    elif entry.is_file():
                        with suppress(FileNotFoundError):
                            found[name] = _describe(entry.stat())

        visit(self.url, "", frozenset())
        return found

    def walk_from(
        self, after: str | None, skip_folder: Callable[[str], bool] | None = None
    ) -> Iterator[tuple[str, Stat]]:
        def visit(prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, Stat]]:
            if (real := (self / prefix).real().url) in ancestors:  # a loop of links
                return
            names = []
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(real) as entries:
                names = [f"{prefix}{entry.name}/" if entry.is_dir() else prefix + entry.name for entry in entries]
            for name in sorted(names):
                if not name.endswith("/"):
                    if name > start and (found := (self / name).stat()):
                        yield name, found
                elif (name > start or start.startswith(name)) and not (skip_folder and skip_folder(name[:-1])):
                    yield from visit(name, ancestors | {real})

        start = after or ""
        return visit("", frozenset())

    def open(self) -> BinaryIO:
        return open(self.url, "rb")

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        with self.open() as stream:
            stream.seek(start)
            return stream.read(-1 if stop is None else max(stop - start, 0))

    def write(self, data: bytes, *, durable: bool = True) -> None:
        with self.scratch() as scratch:
            with open(scratch, "wb") as stream:
                stream.write(data)
            self.put(scratch, durable=durable)

    @contextmanager
    def scratch(self) -> Iterator[str]:
        path = os.path.join(self.parent.url, SCRATCH_PREFIX + os.urandom(8).hex())
        try:
            os.makedirs(self.parent.url, exist_ok=True)
            yield path
        except OSError as error:
            # A failed write() says nothing of where it failed.
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
                raise StorageError(f"cannot write {self}: {error.strerror}") from None
            raise
        finally:
            with suppress(OSError):
                os.unlink(path)

    def put(self, scratch: str, *, durable: bool = True) -> str:
        if durable:
            sync(scratch)
        os.replace(scratch, self.url)
        if durable:
            sync(self.parent.url)
        return stored.stamp if (stored := self.stat()) else ""

    def copy_from(self, source: Location, size: int | None = None) -> None:
        with self.scratch() as scratch:
            if not (source.is_local and _link(source.url, scratch)):
                with open(scratch, "wb") as stream:
                    stream.writelines(source.blocks())
                sync(scratch)
            self.put(scratch, durable=False)

    def update(self, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        with locks.exclusive(self.with_name(f".{self.name}.lock").url):
            current = self.read() if self.is_file() else None
            if (new := change(current)) is None:
                return current
            self.write(new)
            return new

    def make_writable(self) -> None:
        """Let this folder's entries be deleted: published folders are read-only."""
        for folder, _, _ in os.walk(self.url):
            os.chmod(folder, os.stat(folder).st_mode | 0o700)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.isdir(self.url) and not os.path.islink(self.url):
                self.make_writable()
                shutil.rmtree(self.url)
            else:
                os.unlink(self.url)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError:  # another device, or a file system without links: the copy reports anything worse
        return False
    return True
