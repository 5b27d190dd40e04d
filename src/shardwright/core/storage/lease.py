"""One holder at a time, while it lives. A lease only avoids duplicate work: nothing may rest on it."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from shardwright.core.storage import locks
from shardwright.core.storage.base import Location

RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 15.0
_POLL_SECONDS = 0.5
# Written on release: a delete cannot be made conditional everywhere, and could remove a successor's lease.
_FREE = b"free"


def hold(place: Location, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[None]:
    """Hold the lease in the file `place`. If another has it, call `on_wait` once, and wait.

    A place that is `remembering` saves a read before each write.
    """
    return (_lock if place.is_local else _lease)(place, on_wait or (lambda: None))


@contextmanager
def announce(folder: Location) -> Iterator[None]:
    """Hold a lease in a new file of this folder, which nobody else asks for. The file is removed afterwards."""
    mine = folder / os.urandom(16).hex()
    try:
        if mine.is_local:
            with hold(mine):
                yield
        else:
            mine.write(mine.name.encode())
            mine.check_updates()
            with _renewed(mine.name.encode(), mine.write):
                yield
    finally:
        with suppress(OSError):  # then it expires
            mine.unlink()


def is_held(place: Location, on_wait: Callable[[], None] | None = None) -> bool:
    """On an object store, a lease that has not expired is watched for a renewal. `on_wait` is called before that."""
    if place.is_local:
        try:
            with suppress(FileNotFoundError, locks.NoLocks):
                locks.share_lock(place.url, wait=False).close()
        except BlockingIOError:
            return True
        return False
    first, expiry = _look(place)
    if on_wait and first != _FREE and time.monotonic() < expiry:
        on_wait()
    while first != _FREE and time.monotonic() < expiry:
        time.sleep(_POLL_SECONDS)
        if (latest := _look(place)[0]) != first:
            return latest != _FREE
    return False


@contextmanager
def _lock(place: Location, on_wait: Callable[[], None]) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(locks.NoLocks):  # without locks, builds may repeat each other's work, which is safe
            try:
                held.enter_context(locks.locked(place.url, wait=False))
            except BlockingIOError:
                on_wait()
                held.enter_context(locks.locked(place.url))
        yield


def _look(place: Location) -> tuple[bytes, float]:
    """The lease, and when it expires by `time.monotonic` unless it changes."""
    place = place.remembering()
    try:
        content, stat = place.read(), place.stat()
    except FileNotFoundError:
        return _FREE, 0
    # Its age is by the store's own clock, which tells whole seconds. No machine's clock is compared with another's.
    age = max(place.now() - stat.modified - 1, 0) if stat else 0
    return content, time.monotonic() + EXPIRY_SECONDS - age


@contextmanager
def _lease(place: Location, on_wait: Callable[[], None]) -> Iterator[None]:
    holder = os.urandom(16).hex().encode()
    _acquire(place, holder, on_wait)

    def replace_ours(content: bytes) -> None:
        place.update(lambda current: content if current and current.startswith(holder) else None)

    try:
        with _renewed(holder, replace_ours):
            yield
    finally:
        with suppress(OSError):  # then it expires
            replace_ours(_FREE)


@contextmanager
def _renewed(holder: bytes, write: Callable[[bytes], None]) -> Iterator[None]:
    released = threading.Event()

    def renew() -> None:
        beat = 0
        while not released.wait(RENEW_SECONDS):
            beat += 1
            with suppress(OSError):
                write(b"%s %d" % (holder, beat))

    (renewing := threading.Thread(target=renew, name="shardwright-lease", daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        renewing.join(RENEW_SECONDS)  # or a renewal on its way would bring the lease back


def _acquire(place: Location, holder: bytes, on_wait: Callable[[], None]) -> None:
    seen, expiry, told = _FREE, 0.0, False

    def claim(current: bytes | None) -> bytes | None:
        expired = current == seen and time.monotonic() >= expiry
        return holder if current in (None, _FREE) or expired else None

    while (current := place.update(claim)) != holder:
        if current != seen:
            seen, expiry = _look(place)
        if time.monotonic() < expiry:
            if not told:
                on_wait()
            told = True
            time.sleep(_POLL_SECONDS)
