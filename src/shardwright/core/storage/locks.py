"""Locks on local files. The kernel frees them when their holder dies."""

import errno
import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


class NoLocks(OSError):
    """The file system has no `flock`."""


class Descriptor:
    """An open file that closes when its last user lets go."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.number = os.open(path, flags, 0o666)
        self.close = weakref.finalize(self, os.close, self.number)
        self.close.atexit = False  # a background download may still be using it

    def lock(self, kind: int, wait: bool) -> None:
        try:
            fcntl.flock(self.number, kind if wait else kind | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise NoLocks(error.errno, "the file system has no flock") from None
            raise


_exclusive: weakref.WeakSet[Descriptor] = weakref.WeakSet()


def _close_exclusive() -> None:
    # A child shares its parent's locks, and would keep them locked after the parent was killed.
    for descriptor in list(_exclusive):
        descriptor.close()


os.register_at_fork(after_in_child=_close_exclusive)


def share_lock(path: str, *, wait: bool = True) -> Descriptor:
    """Hold a shared lock on an existing file for as long as the result, or its process, lives."""
    descriptor = Descriptor(path)
    descriptor.lock(fcntl.LOCK_SH, wait)
    return descriptor


@contextmanager
def locked(path: str, *, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock. Unless `wait`, raise `BlockingIOError` if it is taken."""
    while True:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        _exclusive.add(descriptor := Descriptor(path, os.O_RDWR | os.O_CREAT))
        try:
            descriptor.lock(fcntl.LOCK_EX, wait)
            if os.fstat(descriptor.number).st_nlink:  # or it was removed meanwhile, and excludes nobody
                try:
                    yield
                finally:
                    if descriptor.close.alive:  # closing is not enough while a new child still has its copy
                        descriptor.lock(fcntl.LOCK_UN, wait)
                return
        finally:
            descriptor.close()
