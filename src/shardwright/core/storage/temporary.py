"""Folders in `TMPDIR` for large files, which do not pile up when their processes are killed.

A process holds a lock in each folder that it uses, so anyone can tell an abandoned folder and remove it.
"""

import functools
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardwright.core import digests
from shardwright.core.storage import locks

_LOCK = ".lock"


@contextmanager
def temporary_path() -> Iterator[str]:
    """A new name for a file or a folder, which is removed on exit."""
    _remove_abandoned_once(os.getpid())  # a worker may be the successor of one that was killed
    with ExitStack() as held:
        folder = tempfile.mkdtemp(prefix=_prefix())
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(locks.NoLocks):
            # Under another name at first, so that nobody finds the lock before it is taken.
            held.enter_context(locks.locked(taken := os.path.join(folder, "new")))
            os.rename(taken, os.path.join(folder, _LOCK))
        yield os.path.join(folder, "file")


def remove_abandoned() -> None:
    with suppress(OSError):  # a machine may have no temporary folder
        for lock in Path(tempfile.gettempdir()).glob(f"{_prefix()}*/{_LOCK}"):
            with suppress(OSError):  # in use, or gone already
                if lock.parent.lstat().st_uid == os.getuid() and locks.share_lock(str(lock), wait=False):
                    shutil.rmtree(lock.parent)


@functools.cache
def _remove_abandoned_once(process: int) -> None:
    remove_abandoned()


def _prefix() -> str:
    """Each machine has its own, since on a shared file system a lock may hold only within one machine."""
    return f"shardwright-{digests.of_json(socket.gethostname(), os.getuid())[:8]}-"
