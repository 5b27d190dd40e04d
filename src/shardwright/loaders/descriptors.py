"""Open files that close when their last user lets go, and locks that a forked child does not keep."""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager


class Descriptor:
    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.number = os.open(path, flags, 0o666)
        self.close = weakref.finalize(self, os.close, self.number)
        self.close.atexit = False  # a background download may still be using it


_exclusive: weakref.WeakSet[Descriptor] = weakref.WeakSet()


def _close_exclusive() -> None:
    # A child shares its parent's locks, and would keep them locked after the parent was killed.
    for descriptor in list(_exclusive):
        descriptor.close()


os.register_at_fork(after_in_child=_close_exclusive)


def share_lock(path: str) -> Descriptor:
    """Hold a shared lock for as long as the result, or its process, lives."""
    descriptor = Descriptor(path, os.O_RDWR | os.O_CREAT)
    fcntl.flock(descriptor.number, fcntl.LOCK_SH)
    return descriptor


@contextmanager
def locked(path: str, *, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock. Unless `wait`, raise `BlockingIOError` if it is taken."""
    descriptor = Descriptor(path, os.O_RDWR | os.O_CREAT)
    _exclusive.add(descriptor)
    try:
        fcntl.flock(descriptor.number, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        fcntl.flock(descriptor.number, fcntl.LOCK_UN)
        descriptor.close()
