"""What the programs in this folder share.

Each is a *floor*: the quickest program that we could write for one job alone. It hashes its input files, does the
work on two processes, and writes the records once, with a checksum, synced. It checks no record, cuts no exact
chunks, and keeps nothing for a rebuild.

With `KEEP_A_COPY` set, it also writes the records a second time, unsynced, as a cache for rebuilds must.
"""

import gc
import hashlib
import multiprocessing
import os
import threading

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
gc.disable()

_WRITE_OUT_BYTES = 2 << 20
_SYNC_BYTES = 8 << 20


def on_two(function, tasks):
    """The workers are forked, so they have all that the program has loaded so far."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(function, tasks, chunksize=1)


class Synced:
    """A file that is hashed as it is written, and synced at the end."""

    closed = False  # Arrow asks

    def __init__(self, path):
        self._path, self._hasher, self._waiting = path, hashlib.sha256(), 0
        self._synced, self._syncing = 0, None

    def __enter__(self):
        self._file = open(self._path, "wb")
        self._copy = open(f"{self._path}.kept" if os.environ.get("KEEP_A_COPY") else os.devnull, "wb")
        return self

    def write(self, data):
        self._hasher.update(data)
        self._copy.write(data)
        self._waiting += self._file.write(data)
        if self._waiting >= _WRITE_OUT_BYTES:
            # This starts writing to the disk, so the sync has little left, and frees the pages that are written.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._waiting = 0
            if self._file.tell() - self._synced >= _SYNC_BYTES and not (self._syncing and self._syncing.is_alive()):
                self._synced, self._syncing = self._file.tell(), threading.Thread(target=self._sync)
                self._syncing.start()

    def _sync(self):
        os.fsync(self._file.fileno())

    def __exit__(self, *error):
        with self._file, self._copy:
            self._file.flush()
            if self._syncing:
                self._syncing.join()
            self._sync()
        print(self._hasher.hexdigest(), self._path)
