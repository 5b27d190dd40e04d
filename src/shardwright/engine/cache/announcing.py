"""How builds and `gc` keep out of each other's way. Each announces itself in a folder, then looks for the other."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from shardwright.core.storage import Location, lease

Note = Callable[[str], None]


@contextmanager
def building(folder: Location, note: Note) -> Iterator[None]:
    tell = _once(note, f"gc is running in {folder}, or was killed moments ago: waiting for it")
    with lease.announce(folder / "running"):
        while lease.is_held(folder / "leases" / "gc", tell):
            tell()
            time.sleep(0.2)
        yield


def collecting(folder: Location, note: Note) -> AbstractContextManager[None]:
    tell = _once(note, f"another gc is running in {folder}: waiting for it")
    return lease.hold((folder / "leases" / "gc").remembering(), tell)


def is_building(folder: Location, note: Note = lambda _: None) -> bool:
    tell = _once(note, f"a build was running in {folder} moments ago: watching whether it still is")
    with ThreadPoolExecutor(16) as threads:  # each that was killed moments ago has to be watched until it expires
        places = (folder / "running" / name for name in (folder / "running").children())
        return any(threads.map(lambda place: lease.is_held(place, tell), places))


def _once(note: Note, line: str) -> Callable[[], None]:
    lines = [line]
    return lambda: note(lines.pop()) if lines else None
