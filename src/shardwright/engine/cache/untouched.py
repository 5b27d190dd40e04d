"""Telling from its stamp that a stored file is as it was when its content was last checked.

A published file is a hard link to the cache's. Adding or removing a link moves the file's change time, so the stamp
in its receipt no longer holds. Whoever does that therefore notes the new stamps.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from shardwright.core.storage.local import without_change_time
from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.cache.receipts import Receipt, StoredFile


class Stamps:
    """Those that the cache's chunks have now."""

    def __init__(self, cache: Cache) -> None:
        self.stats = cache.chunks.walk()
        self._noted = _noted(cache)

    def confirm(self, receipt: Receipt | None) -> bool:
        return receipt is not None and all(map(self.is_untouched, receipt.files.values()))

    def is_untouched(self, file: StoredFile) -> bool:
        if (stat := self.stats.get(file.sha256)) is None or stat.size != file.size:
            return False
        if stat.stamp == self._noted.get(file.sha256):
            return without_change_time(stat.stamp) == without_change_time(file.stamp)
        return stat.stamp == file.stamp


@contextmanager
def relinking(cache: Cache, checked: Collection[str] = ()) -> Iterator[None]:
    """Around adding or removing links. `checked` names the files that have just been found right."""
    if not cache.root.is_local:
        yield
        return
    noted = _noted(cache)
    right = {name for name, stat in cache.chunks.walk().items() if noted.get(name) == stat.stamp}.union(checked)
    yield
    if stamps := {name: stat.stamp for name, stat in cache.chunks.walk().items() if name in right}:
        checksummed.write(cache.stamps, stamps)
    elif noted:
        cache.stamps.unlink()


def _noted(cache: Cache) -> dict[str, str]:
    return (cache.root.is_local and checksummed.read_value(cache.stamps)) or {}
