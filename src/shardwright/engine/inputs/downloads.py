"""Copies of remote input files, kept from their hashing to their parsing so that each is downloaded once.

A copy only saves a download: a worker that finds none reads from the store.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import BinaryIO, Self

from shardwright.core import digests
from shardwright.core.frozen import frozen
from shardwright.core.storage import LocalPath, Stat, locate
from shardwright.core.storage.local import sync
from shardwright.core.storage.memory import Span
from shardwright.core.storage.remote import RemotePath
from shardwright.engine.cache import Cache
from shardwright.sources.base import InputFile

SHARE_OF_FREE_DISK = 0.25


@frozen
class Downloads:
    folder: LocalPath
    mode: int = 0o777
    least_free: float | None = None
    """The bytes that new copies must leave free on the disk. With None, no copy is made."""

    @classmethod
    def of(cls, cache: Cache) -> Self:
        if cache.root.is_local:
            return cls(LocalPath(cache.downloads.url))
        name = f"shardwright-downloads-{digests.of_json(str(cache.downloads))}"
        return cls(LocalPath(tempfile.gettempdir()) / name, 0o700)

    def opened(self) -> Self:
        """For the driver, which alone makes the folder. So no copy is left where the driver cannot remove it."""
        try:
            os.makedirs(self.folder.url, self.mode, exist_ok=True)
            return replace(self, least_free=shutil.disk_usage(self.folder.url).free * (1 - SHARE_OF_FREE_DISK))
        except OSError:
            return self

    def through(self, file: InputFile) -> InputFile:
        """The same file, which reads itself, its companions and its attachments from their copies."""
        if not (may_copy(file) and self.is_ours()):
            return file
        stats: dict[str, Stat | None] = {file.location.url: file.stat, **file.companions}
        return replace(file, location=_Copied(file.location.url, downloads=self, stats=stats))

    def remove(self) -> None:
        if self.is_ours():
            shutil.rmtree(self.folder.url, ignore_errors=True)  # another build may be writing there

    def is_ours(self) -> bool:
        """Any user could have made a folder of this name among the temporary files."""
        try:
            return os.lstat(self.folder.url).st_uid == os.getuid()
        except OSError:
            return False


def may_copy(file: InputFile) -> bool:
    """The Hub's client keeps copies of its own."""
    return not (file.location.is_local or file.location.commit)


@dataclass(frozen=True, repr=False, kw_only=True)
class _Copied(RemotePath):
    downloads: Downloads
    stats: dict[str, Stat | None] = field(compare=False)
    """The version to read of each file, by URL. A copy is named by it, so that of another is never read."""

    @property
    def _original(self) -> RemotePath:
        place = locate(self.url).remembering(self.memory)
        assert isinstance(place, RemotePath)
        return place

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=(self._original / name).url)

    def _at(self, path: str) -> Self:
        return replace(self, url=self._original._at(path).url)

    def stat(self) -> Stat | None:
        self.stats.setdefault(self.url, stat := super().stat())
        return stat

    def open(self) -> BinaryIO:
        return self._open_copy() or self._original.open()

    def _span(self, start: int, stop: int | None) -> Span:
        if (stream := self._open_copy()) is None:
            return super()._span(start, stop)
        with stream:
            stream.seek(start)
            return Span(stream.read(-1 if stop is None else stop - start))

    def _stat(self) -> Stat | None:
        return self._original._stat()

    def _list(self, recursive: bool) -> dict[str, Stat | None]:
        return self._original._list(recursive)

    def _fetch(self, start: int, stop: int | None) -> Span:
        return self._original._fetch(start, stop)

    def _open_copy(self) -> BinaryIO | None:
        if (stat := self.stats.get(self.url)) is None:
            return None
        copy = self.downloads.folder / digests.of_json(self.url, stat.stamp)
        with suppress(FileNotFoundError):  # a build that has finished removes the folder
            if _is_whole(copy, stat) or self._download(copy, stat):
                return copy.open()
        self.stats[self.url] = None
        return None

    def _download(self, copy: LocalPath, stat: Stat) -> bool:
        least_free = self.downloads.least_free
        if least_free is None or shutil.disk_usage(self.downloads.folder.url).free - stat.size < least_free:
            return False
        source = self._original.remembering()
        with copy.scratch() as scratch:
            with open(scratch, "wb") as stream:
                stream.writelines(source.blocks())
            if (now := source.stat()) is None or now.stamp != stat.stamp:
                return False
            os.utime(scratch, (0, 0))
            sync(scratch)
            copy.put(scratch, durable=False)
        self.memory.learn(source.memory)
        return True


def _is_whole(copy: LocalPath, stat: Stat) -> bool:
    """A copy is synced and given the time 0, so any later write to it shows, as it would in a local input."""
    return copy.is_file() and (os.path.getsize(copy.url), os.path.getmtime(copy.url)) == (stat.size, 0)
