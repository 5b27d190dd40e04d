"""Opening one split of a dataset: `latest` and a Hub branch are resolved once, and every file is pinned."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, TypeVar

from shardwright.core import digests
from shardwright.core import manifest as manifests
from shardwright.core.errors import DataError, ShardwrightError
from shardwright.core.frozen import frozen
from shardwright.core.manifest import FileEntry, TokenizerEntry
from shardwright.core.progress import counted
from shardwright.core.storage import Location, Stat, locate, pinned
from shardwright.formats.base import Format, Shard
from shardwright.formats.finding import Dataset
from shardwright.loaders.cache import ShardCache
from shardwright.loaders.chunks import PinnedChunk
from shardwright.loaders.pinning import PinnedFile, Stamp, local_stamp

Item = TypeVar("Item")
Result = TypeVar("Result")
Finder = Callable[[Location, str], tuple[Dataset, list[Shard]]]

_ATTEMPTS = 3
_REQUESTS_AT_ONCE = 16


@frozen
class PinnedSplit:
    folder: Location
    name: str
    format: type[Format]
    chunks: list[PinnedChunk]
    cache: ShardCache
    appended: list[int]
    """How many chunks it had after each append; only the present number for other data."""
    tokens: list[int | None]
    """Of each chunk, where a manifest tells."""
    tokenizers: list[TokenizerEntry] | None
    pack: dict[str, Any] | None
    """The `pack` of the recipe that made it."""
    taken_back: int = 0
    """How many records `exclude` has taken out of the dataset's appends."""

    @property
    def label(self) -> str:
        """For a state that does not fit."""
        since = f", out of which `exclude` has taken {counted(self.taken_back, 'record')}" if self.taken_back else ""
        return f"{self}{since}"

    def __str__(self) -> str:
        return f"split {self.name!r} of {self.folder}"

    def each(self, question: Callable[[PinnedChunk], Result]) -> list[Result]:
        return _ask(self.folder, question, self.chunks)

    def editions(self) -> dict[str, int]:
        """The split as it stood after each append, oldest first: its fingerprint, and how many chunks it had."""
        fingerprints = self.each(PinnedChunk.fingerprint)
        return {digests.of_json(fingerprints[:count]): count for count in self.appended}


def open_split(path: str | os.PathLike[str] | Location, name: str, find: Finder) -> PinnedSplit:
    """`find` picks the split's shards at a place, or raises."""
    place, cache_folder = locate(path), None
    if place.url.startswith("hf://"):
        from shardwright.core.storage import hub

        place, cache_folder = locate(pinned(place.url)), hub.shard_cache_folder()
    cache = ShardCache.from_environment(cache_folder)
    # A build in mode `replace` may land between reading the manifest and pinning the files.
    for _ in range(_ATTEMPTS):
        before = _manifest_stamps(place)
        try:
            dataset, shards = find(place, name)
            split = _pin(dataset, shards, name, cache)
        except (ShardwrightError, FileNotFoundError):
            if _manifest_stamps(place) == before:
                raise
        else:
            if _manifest_stamps(place) == before:
                return split
    raise DataError(f"{place} was replaced {_ATTEMPTS} times while it was being opened")


def _manifest_stamps(place: Location) -> list[Stat | None]:
    folders = [place, place.parent] if place.is_local else [place]
    return [(folder / manifests.NAME).stat() for folder in folders]


def _pin(dataset: Dataset, shards: list[Shard], name: str, cache: ShardCache) -> PinnedSplit:
    folder, manifest = dataset.folder, dataset.manifest
    listing = _listing(folder, len(shards))

    def pin(shard: Shard) -> PinnedChunk:
        sidecars = (manifests.sidecar_name(shard.location.name, suffix) for suffix in dataset.format.sidecars)
        places = [shard.location, *map(shard.location.with_name, sidecars)]
        entries = {entry.file.rpartition("/")[2]: entry for entry in shard.files}
        return PinnedChunk(shard, tuple(_pin_file(place, entries.get(place.name), listing) for place in places))

    appended = [len(shards)]
    if manifest and manifest.history:
        own = {shard.files[0].file for shard in shards}
        so_far = [0, *accumulate(chunk.file in own for chunk in manifest.chunks)]
        appended = sorted({len(shards), *(so_far[end] for end in accumulate(each.chunks for each in manifest.history))})
    tokens = [getattr(shard.files[0], "tokens", None) if shard.files else None for shard in shards]
    made = (manifest.tokenizers, manifest.recipe.get("pack")) if manifest else (None, None)
    taken = sum(each.records for each in manifest.taken_back or ()) if manifest else 0
    return PinnedSplit(folder, name, dataset.format, _ask(folder, pin, shards), cache, appended, tokens, *made, taken)


def _listing(folder: Location, files: int) -> dict[str, Stat]:
    """On S3 one request lists a thousand files. Elsewhere each is asked about."""
    if files <= _REQUESTS_AT_ONCE or not folder.url.startswith("s3"):
        return {}
    return {(folder / name).url: stat for name, stat in folder.walk().items()}


def _pin_file(place: Location, entry: FileEntry | None, listing: dict[str, Stat]) -> PinnedFile:
    try:
        size, stamp = _size_and_stamp(place, listing)
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(f"{place} is missing") from None
    if entry and size != entry.file_bytes:
        fault = "cut off" if size < entry.file_bytes else "damaged"
        raise DataError(f"{place} is {fault}: it has {size} bytes, and the manifest says {entry.file_bytes}")
    return PinnedFile(place, size, stamp, entry.sha256 if entry else getattr(place, "sha256", None))


def _size_and_stamp(place: Location, listing: dict[str, Stat]) -> tuple[int, Stamp]:
    if place.is_local:
        status = os.stat(place.url)
        return status.st_size, local_stamp(status)
    if (stat := listing.get(place.url) or place.stat()) is None:
        raise FileNotFoundError
    return stat.size, stat.stamp


def _ask(folder: Location, question: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if folder.is_local:
        return list(map(question, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(question, items))
