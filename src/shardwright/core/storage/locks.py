"""Locks on local files, which end when their holder dies."""

import errno
import fcntl
import os
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

ABANDONED_SECONDS = 15.0
_POLL_SECONDS = 0.01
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


@contextmanager
def exclusive(path: str) -> Iterator[None]:
    """A lock for a moment's work that correctness rests on. It leaves no file behind.

    Some file systems have no `flock`, and on some it holds only within one machine. So the holder also creates a
    file that only one process can create.
    """
    marker = f"{path}.holder"
    with ExitStack() as held:
        with suppress(NoLocks):
            held.enter_context(locked(path))
        _create_in_turn(marker)
        try:
            yield
        finally:
            for each in (marker, path):
                with suppress(FileNotFoundError):
                    os.unlink(each)


def _create_in_turn(marker: str) -> None:
    seen, since = None, 0.0
    while True:
        try:
            descriptor = Descriptor(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            break
        except FileExistsError:
            holder = _holder(marker)
        if holder != seen:
            seen, since = holder, time.monotonic()
        is_abandoned = holder is not None and (_has_died(holder) or time.monotonic() - since > ABANDONED_SECONDS)
        if is_abandoned and _holder(marker) == holder:
            with suppress(FileNotFoundError):
                os.unlink(marker)
        else:
            time.sleep(_POLL_SECONDS)
    with suppress(OSError):  # a full disk: the name only lets a successor take over sooner
        os.write(descriptor.number, f"{socket.gethostname()} {os.getpid()} {os.urandom(8).hex()}".encode())
    descriptor.close()


def _holder(marker: str) -> str | None:
    try:
        with open(marker, errors="replace") as stream:
            return stream.read()
    except FileNotFoundError:
        return None


def _has_died(holder: str) -> bool:
    """False if that cannot be told from here."""
    match holder.split():
        case [host, process, _] if host == socket.gethostname() and process.isdecimal():
            try:
                os.kill(int(process), 0)
            except OSError as error:
                return isinstance(error, ProcessLookupError)
    return False
