"""Checking stored files by content, before anything trusts them again."""

from collections.abc import Mapping
from dataclasses import replace

from shardwright.core.faults import fault
from shardwright.core.storage import Location
from shardwright.engine.cache import Cache
from shardwright.engine.cache.receipts import Receipt, StoredFile


def whole_chunks(shared: tuple[Cache, Mapping[str, Location]], keys: list[str]) -> list[str]:
    """The keys whose chunks are in the cache and right. One that is not is taken from what is published."""
    cache, published = shared
    whole = []
    for key in keys:
        if (receipt := Receipt.load(cache, key)) is None:
            continue
        checked = {suffix: _checked(cache, file, published) for suffix, file in receipt.files.items()}
        files = {suffix: file for suffix, file in checked.items() if file}
        if len(files) < len(checked):
            (cache.receipts / key).remove()
            continue
        if files != receipt.files:
            replace(receipt, files=files).save(cache, key)
        whole.append(key)
    return whole


def _checked(cache: Cache, file: StoredFile, published: Mapping[str, Location]) -> StoredFile | None:
    place = cache.chunks / file.sha256
    stat = place.stat()  # before reading, so that a later write still shows
    if fault(place, file.size, file.sha256):
        source = published.get(file.sha256)
        if source is None or fault(source, file.size, file.sha256):
            return None
        place.copy_from(source)
        stat = place.stat()
    return stat and replace(file, stamp=stat.stamp)
