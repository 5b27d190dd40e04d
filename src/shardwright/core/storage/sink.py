"""A file being written, hashed as it goes."""

import hashlib
import io
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from shardwright.core import digests
from shardwright.core.storage.local import LocalPath, sync

_LARGE_BYTES = 1 << 20
_WRITE_OUT_BYTES = 2 << 20
"""With so few pages in flight the kernel uses the same ones again, which is several times cheaper than fresh ones."""
_SYNC_BYTES = 8 << 20


class Sink(io.RawIOBase):
    """A stream into a scratch file. `finish` closes it; `close`, which libraries call, does not.

    Small writes are gathered into large ones. One thread writes each of those, while another hashes it.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = io.BufferedWriter(io.FileIO(path, "w"))
        self._hasher: Any = hashlib.sha256()
        self._size = self._written_out = 0
        self._gathered = bytearray()
        self._threads = ThreadPoolExecutor(2)
        self._storing: list[Future[None]] = []

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if view.nbytes >= _LARGE_BYTES:
            self._drain()
            self._store(view)
            if not isinstance(data, bytes):  # the caller may reuse its memory
                self._wait()
        else:
            self._gathered += view
            if len(self._gathered) >= _LARGE_BYTES:
                gathered, self._gathered = self._gathered, bytearray()
                self._store(memoryview(gathered))
        self._size += view.nbytes
        return view.nbytes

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
        self._threads.shutdown()
        self._file.raw.close()

    def finish(self) -> tuple[int, str]:
        """The file's size and SHA-256."""
        self._drain()
        self._threads.shutdown()
        self._file.close()
        checksum = self._hasher.hexdigest() if self._hasher else digests.sha256(LocalPath(self._path).blocks())
        return self._size, checksum

    def _wait(self) -> None:
        for each in self._storing:
            each.result()

    def _drain(self) -> None:
        """What has gathered is too little to be worth the threads, so a small file never starts them."""
        self._wait()
        rest, self._gathered = memoryview(self._gathered), bytearray()
        for job in self._jobs():
            job(rest)

    def _store(self, data: memoryview) -> None:
        self._wait()
        self._storing = [self._threads.submit(job, data) for job in self._jobs()]

    def _jobs(self) -> list[Callable[[memoryview], None]]:
        return [self._write_out, *([self._hasher.update] if self._hasher else [])]

    def _write_out(self, data: memoryview) -> None:
        self._file.write(data)
        if (end := self._file.tell()) - self._written_out >= _WRITE_OUT_BYTES and hasattr(os, "posix_fadvise"):
            # On Linux this starts writing dirty pages out, so the final fsync finds little left to wait for.
            # It also frees those already written for reuse, unless `finish` has yet to read them.
            first = 0 if self._hasher else self._written_out
            os.posix_fadvise(self._file.fileno(), first, end - first, os.POSIX_FADV_DONTNEED)
            self._written_out = end


class SyncingSink(Sink):
    """Syncs on a thread as the file grows, so that the last sync has little left to do.

    Writing pages out is not enough: a disk may hold them in a cache of its own until a sync asks for them.
    A file that will only be uploaded needs no sync, and is given no thread.
    """

    def __init__(self, path: str, thread: ThreadPoolExecutor | None) -> None:
        super().__init__(path)
        self._thread, self._synced = thread, 0
        self._syncing: Future[None] | None = None

    def wait_for_sync(self) -> None:
        """Call it before the last sync. The kernel reports a lost write only once, so that one would not hear of it."""
        if self._syncing:
            self._syncing.result()

    def _write_out(self, data: memoryview) -> None:
        super()._write_out(data)
        end, is_idle = self._file.tell(), not self._syncing or self._syncing.done()
        if self._thread and is_idle and end - self._synced >= _SYNC_BYTES:
            self.wait_for_sync()
            self._synced, self._syncing = end, self._thread.submit(sync, self._path)
