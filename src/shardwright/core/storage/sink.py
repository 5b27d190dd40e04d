"""A file being written, hashed as it goes."""

import hashlib
import io
import os
from typing import Any

from shardwright.core import digests
from shardwright.core.storage.local import LocalPath

_WRITE_BACK_BYTES = 8 << 20


class Sink(io.RawIOBase):
    """A stream into a scratch file. `finish` closes it; `close`, which libraries call, does not."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = io.BufferedWriter(io.FileIO(path, "w"), 1 << 18)
        self._hasher: Any = hashlib.sha256()
        self._size = self._written_back = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        written = self._file.write(data)
        if self._hasher:
            self._hasher.update(data)
        self._size += written
        if self._size - self._written_back >= _WRITE_BACK_BYTES:
            self._start_write_back()
        return written

    def reserve(self, size: int) -> None:
        """Leave room for a header that is known only at the end. The file is then hashed when finished."""
        self._hasher = None
        self.write(bytes(size))

    def fill(self, offset: int, data: bytes) -> None:
        """Write into reserved room."""
        self._file.seek(offset)
        self._file.write(data)
        self._file.seek(self._size)

    def close(self) -> None:
        pass

    def abandon(self) -> None:
        self._file.raw.close()

    def finish(self) -> tuple[int, str]:
        """The file's size and SHA-256."""
        self._file.close()
        checksum = self._hasher.hexdigest() if self._hasher else digests.sha256(LocalPath(self._path).blocks())
        return self._size, checksum

    def _start_write_back(self) -> None:
        # On Linux this starts writing dirty pages out, so the final fsync finds little left to wait for.
        # It also frees those already written for reuse, unless `finish` has yet to read them.
        if hasattr(os, "posix_fadvise"):
            start = 0 if self._hasher else self._written_back
            os.posix_fadvise(self._file.fileno(), start, self._size - start, os.POSIX_FADV_DONTNEED)
        self._written_back = self._size
