"""Finding out which stored chunks are right, before anything trusts them again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from shardwright.core.faults import fault
from shardwright.core.storage import Location
from shardwright.engine.cache import Cache
from shardwright.engine.cache.receipts import Receipt, StoredFile
from shardwright.engine.cache.untouched import Stamps
from shardwright.engine.chunks.tasks import name_chunk
from shardwright.engine.plan.model import PlannedChunk
from shardwright.engine.stage import Build
from shardwright.executors import Task


def reusable(build: Build, planned: Sequence[PlannedChunk]) -> set[str]:
    """The keys of those that are in the cache and right."""
    written = set(build.prepared.cache.receipts.children()) if planned else set()
    candidates = [chunk for chunk in planned if chunk.key in written]
    if build.repair or not candidates:
        return _check_contents(build, candidates)
    return check_chunks(build, candidates, Stamps(build.prepared.cache))[1]


def check_chunks(build: Build, planned: Sequence[PlannedChunk], stamps: Stamps) -> tuple[dict[str, Receipt], set[str]]:
    """The receipts by key, and the keys of the chunks that are right. Only those that have been touched are read."""
    loaded = build.fetch_all(lambda chunk: Receipt.load(build.cache, chunk.key), planned)
    receipts = {chunk.key: receipt for chunk, receipt in zip(planned, loaded, strict=True) if receipt}
    untouched = {key for key, receipt in receipts.items() if stamps.confirm(receipt)}
    touched = [chunk for chunk in planned if chunk.key in receipts and chunk.key not in untouched]
    # One of a chunk's files may be touched alone, as when another chunk writes a Megatron index with the same bytes.
    trusted = {file for chunk in touched for file in receipts[chunk.key].files.values() if stamps.is_untouched(file)}
    return receipts, untouched | _check_contents(build, touched, trusted)


def _check_contents(build: Build, candidates: Sequence[PlannedChunk], trusted: Collection[StoredFile] = ()) -> set[str]:
    prepared = build.prepared
    if not candidates:
        return set()
    folder, newest = prepared.destination.published() or (prepared.destination.path, None)
    published = {entry.sha256: folder / entry.file for entry in (newest.entries if newest else [])}
    tasks = (
        Task(f"checking {name_chunk(group[0])}", [chunk.key for chunk in group], len(group))
        for group in build.in_groups(candidates, [chunk.size for chunk in candidates])
    )
    shared = prepared.cache, published, trusted
    found = build.run("checking", _whole_chunks, shared, tasks, len(candidates), "chunks")
    whole = {key for keys in found for key in keys}
    build.written.forget(prepared.cache.receipts.url)  # the tasks may have changed them
    return whole


def _whole_chunks(shared: tuple[Cache, Mapping[str, Location], Collection[StoredFile]], keys: list[str]) -> list[str]:
    """The keys whose chunks are in the cache and right. One that is not is taken from what is published."""
    cache, published, trusted = shared
    whole = []
    for key in keys:
        if (receipt := Receipt.load(cache, key)) is None:
            continue
        checked = {
            suffix: file if file in trusted else _checked(cache, file, published)
            for suffix, file in receipt.files.items()
        }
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
