"""Files as they were when a reader opened them. Other bytes under the same name are never read."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.storage import LocalPath, Location
from shardwright.core.storage.base import BLOCK_BYTES
from shardwright.core.storage.locks import Descriptor

Stamp = str | tuple[int, int, int]


# Not the change time, which moves whenever a new version links to the file.
local_stamp: Callable[[os.stat_result], Stamp] = attrgetter("st_size", "st_mtime_ns", "st_ino")


@dataclass
class PinnedFile:
    location: Location
    size: int
    stamp: Stamp
    sha256: str | None = None
    _seen: Stamp | None = field(default=None, repr=False)
    """A later stamp of the local file, under which its checksum was found to hold."""

    @property
    def identity(self) -> str:
        """The same for two files only if their bytes are."""
        return self.sha256 or f"{self.location.url}\t{self.stamp}"

    def open(self) -> Descriptor:
        """The local file. It stays readable if it is replaced later."""
        try:
            descriptor = Descriptor(self.location.url)
        except (FileNotFoundError, NotADirectoryError):
            raise self.gone() from None
        self.check(descriptor)
        return descriptor

    def check(self, descriptor: Descriptor) -> None:
        """Raise unless the open local file holds the pinned bytes, as it may after a rebuild too."""
        stamp = local_stamp(os.fstat(descriptor.number))
        if stamp == self.stamp or stamp == self._seen:
            return
        blocks = (os.pread(descriptor.number, BLOCK_BYTES, at) for at in range(0, self.size + 1, BLOCK_BYTES))
        if self.sha256 is None or digests.sha256(blocks) != self.sha256:
            raise self.gone()
        self._seen = stamp

    def download(self, target: LocalPath) -> None:
        """Copy the remote file, and check the copy. A bad one may be the network's fault, so it is tried twice."""
        for _ in range(2):
            try:
                self._copy(target)
            except OSError:
                if self._replaced():
                    raise self.gone() from None
                raise
            if self.sha256 and digests.sha256(target.blocks()) == self.sha256:
                return
            if self._replaced():
                raise self.gone()
            if not self.sha256 and os.path.getsize(target.url) == self.size:
                return
        expected = "SHA-256" if self.sha256 else "size"
        raise DataError(f"{self.location} is damaged: it does not have the {expected} that is listed for it")

    def gone(self) -> DataError:
        return DataError(
            f"{self.location} is gone: it was replaced or removed after the dataset was opened. Open the dataset "
            "again to read the new data, or build in mode `versions`, which leaves old data in place"
        )

    def _copy(self, target: LocalPath) -> None:
        if download := getattr(self.location, "download", None):
            download(target)
        else:
            target.copy_from(self.location)

    def _replaced(self) -> bool:
        stat = self.location.stat()
        return stat is None or stat.stamp != self.stamp
