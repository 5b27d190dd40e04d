"""How builds and `gc` keep out of each other's way. Each announces itself in a folder, then looks for the other."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from shardwright.core.storage import Location, lease


@contextmanager
def building(folder: Location) -> Iterator[None]:
    mine = folder / "running" / os.urandom(16).hex()
    try:
        with lease.hold(mine):
            while lease.is_held(folder / "leases" / "gc"):
                time.sleep(0.2)
            yield
    finally:
        with suppress(OSError):  # `gc` clears what is left
            mine.remove()


def collecting(folder: Location) -> AbstractContextManager[None]:
    return lease.hold(folder / "leases" / "gc")


def is_building(folder: Location) -> bool:
    return any(lease.is_held(folder / "running" / name) for name in (folder / "running").children())
