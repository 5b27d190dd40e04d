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
    """Hold the lease in the file `place`. If another has it, call `on_wait` once, and wait."""
    return (_lock if place.is_local else _lease)(place, on_wait or (lambda: None))


def is_held(place: Location) -> bool:
    """On an object store this watches for a renewal, so a dead holder takes `EXPIRY_SECONDS` to tell."""
    if place.is_local:
        try:
            with suppress(FileNotFoundError, locks.NoLocks):
                locks.share_lock(place.url, wait=False).close()
        except BlockingIOError:
            return True
        return False
    first, since = _read(place), time.monotonic()
    while first != _FREE and time.monotonic() - since < EXPIRY_SECONDS:
        time.sleep(_POLL_SECONDS)
        if (latest := _read(place)) != first:
            return latest != _FREE
    return False


@contextmanager
def _lock(place: Location, on_wait: Callable[[], None]) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(locks.NoLocks):  # then everyone works, which is safe
            try:
                held.enter_context(locks.locked(place.url, wait=False))
            except BlockingIOError:
                on_wait()
                held.enter_context(locks.locked(place.url))
        yield


def _read(place: Location) -> bytes:
    try:
        return place.read()
    except FileNotFoundError:
        return _FREE


@contextmanager
def _lease(place: Location, on_wait: Callable[[], None]) -> Iterator[None]:
    holder = os.urandom(16).hex().encode()
    _acquire(place, holder, on_wait)
    released = threading.Event()

    def replace_ours(content: bytes) -> None:
        with suppress(OSError):  # then it expires
            place.update(lambda current: content if current and current.startswith(holder) else None)

    def renew() -> None:
        beat = 0
        while not released.wait(RENEW_SECONDS):
            beat += 1
            replace_ours(b"%s %d" % (holder, beat))

    threading.Thread(target=renew, name="shardwright-lease", daemon=True).start()
    try:
        yield
    finally:
        released.set()
        replace_ours(_FREE)


def _acquire(place: Location, holder: bytes, on_wait: Callable[[], None]) -> None:
    """A lease has expired when it stays the same for long enough by our own clock."""
    seen, since = None, 0.0

    def claim(current: bytes | None) -> bytes | None:
        expired = current == seen and time.monotonic() - since >= EXPIRY_SECONDS
        return holder if current in (None, _FREE) or expired else None

    while (current := place.update(claim)) != holder:
        if seen is None:
            on_wait()
        if current != seen:
            seen, since = current, time.monotonic()
        time.sleep(_POLL_SECONDS)
