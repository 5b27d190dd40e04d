"""Copies of a dataset's records that lie outside its output and its cache."""

from collections.abc import Iterator

from shardwright.core import manifest
from shardwright.core.errors import DataError
from shardwright.core.progress import counted, in_bytes
from shardwright.core.storage import Location
from shardwright.loaders.cache import ShardCache


def clear_reader_caches(dry_run: bool) -> Iterator[str]:
    """An entry does not tell which dataset it is of, so all go."""
    for cache in _reader_caches():
        before = cache.entries()
        if not dry_run:
            cache.clear()
        left = {} if dry_run else cache.entries()
        size = in_bytes(sum(size for entry, size in before.items() if entry not in left))
        in_use = f"; running loaders still use {counted(len(left), 'shard')}" if left else ""
        yield f"{'would remove' if dry_run else 'removed'} {size} from the loaders' cache {cache.folder}{in_use}"


def out_of_reach(output: Location) -> Iterator[str]:
    """Nothing, unless the dataset was built with `exclude`."""
    try:
        if "exclude" not in manifest.find(output)[1].recipe:
            return
    except DataError:  # a shared cache, or an output that has yet to be published
        return
    yield "excluded records may remain where gc does not reach:"
    yield "  the input files, and downloads of them"
    for cache in _reader_caches():
        yield f"  the loaders' cache {cache.folder}: empty it with --reader-cache"
    yield "  readers' caches on other machines, and those of datasets, litdata, streaming and wids"
    yield "  the sample rows and examples that earlier Dagster runs show"
    yield "  copies and backups of earlier versions, and the history of any repository that they were pushed to"
    if not output.is_local:
        yield "  earlier versions of objects, if the bucket keeps them"


def _reader_caches() -> list[ShardCache]:
    """Those that hold anything."""
    from shardwright.core.storage import hub

    caches = dict.fromkeys(ShardCache.from_environment(folder) for folder in (None, hub.shard_cache_folder()))
    return [cache for cache in caches if cache.entries()]
