"""A file being written, hashed as it goes."""

import hashlib
import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from shardwright.core import digests
from shardwright.core.storage.local import LocalPath

_BUFFER_BYTES = 8 << 20


class Sink(io.RawIOBase):
    """A stream into a scratch file. `finish` closes it; `close`, which libraries call, does not.

    A thread hashes and writes each full buffer while the next is filled, so the encoder does not wait for the disk.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = io.BufferedWriter(io.FileIO(path, "w"))
        self._hasher: Any = hashlib.sha256()
        self._size = self._filled = 0
        self._buffer, self._spare = (memoryview(np.empty(_BUFFER_BYTES, np.uint8).data) for _ in range(2))
        self._thread = ThreadPoolExecutor(1)
        self._storing: Future[None] | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        size = rest.nbytes
        rest = rest.cast("B") if size else self._buffer[:0]
        while len(rest) > (room := _BUFFER_BYTES - self._filled):
            self._buffer[self._filled :], rest = rest[:room], rest[room:]
            self._wait()
            self._storing = self._thread.submit(self._store, self._buffer)
            self._buffer, self._spare, self._filled = self._spare, self._buffer, 0
        self._buffer[self._filled : self._filled + len(rest)] = rest
        self._filled += len(rest)
        self._size += size
        return size

    def reserve(self, size: int) -> None:
        """Leave room for a header that is known only at the end. The file is then hashed when finished."""
        self._wait()
        self._hasher = None
        self.write(bytes(size))

    def fill(self, offset: int, data: bytes) -> None:
        """Write into reserved room."""
        self._drain()
        self._file.seek(offset)
        self._file.write(data)
        self._file.seek(self._size)

    def close(self) -> None:
        pass

    def abandon(self) -> None:
        self._thread.shutdown()
        self._file.raw.close()

    def finish(self) -> tuple[int, str]:
        """The file's size and SHA-256."""
        self._drain()
        self._thread.shutdown()
        self._file.close()
        checksum = self._hasher.hexdigest() if self._hasher else digests.sha256(LocalPath(self._path).blocks())
        return self._size, checksum

    def _wait(self) -> None:
        if self._storing:
            self._storing.result()

    def _drain(self) -> None:
        self._wait()
        self._store(self._buffer[: self._filled])
        self._filled = 0

    def _store(self, data: memoryview) -> None:
        start = self._file.tell()
        self._file.write(data)
        # On Linux this starts writing dirty pages out, so the final fsync finds little left to wait for.
        # It also frees those already written for reuse, unless `finish` has yet to read them.
        if len(data) == _BUFFER_BYTES and hasattr(os, "posix_fadvise"):
            first = 0 if self._hasher else start
            os.posix_fadvise(self._file.fileno(), first, start + len(data) - first, os.POSIX_FADV_DONTNEED)
        if self._hasher:
            self._hasher.update(data)
