"""A pinned chunk, and how to get at its files on a local disk."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from shardwright.core import digests
from shardwright.core.frozen import frozen
from shardwright.core.storage import LocalPath
from shardwright.formats.base import Shard
from shardwright.loaders.cache import Held, ShardCache
from shardwright.loaders.pinning import PinnedFile
from shardwright.loaders.prefetch import Prefetcher

CHUNKS_AHEAD = 2
"""How many remote chunks are fetched ahead of a reader that goes in order."""

_SAMPLE_BYTES = 4096


class LocalShard(NamedTuple):
    """A shard that can be read from a local disk for as long as this object lives."""

    shard: Shard
    held: Held | None


@frozen
class PinnedChunk:
    shard: Shard
    files: tuple[PinnedFile, ...]
    """The shard's own file, then its sidecars."""

    @property
    def remote(self) -> bool:
        return not self.shard.location.is_local

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def key(self) -> str:
        return digests.of_json([(file.location.name, file.identity) for file in self.files])

    def fingerprint(self) -> str:
        """What tells a state which data it is on, wherever that is copied.

        Without a manifest, short of reading everything, that is the size and the first bytes.
        """
        if self.shard.files:
            return self.shard.files[0].sha256
        return f"{self.files[0].size}-{digests.of_bytes(self.shard.location.read(0, _SAMPLE_BYTES))}"

    def local(self, cache: ShardCache, spare: Container[str] | None = None) -> LocalShard:
        if not self.remote:
            return LocalShard(self.shard, None)
        held = cache.hold(self.key, self.size, self._download, spare)
        return LocalShard(replace(self.shard, location=LocalPath(str(held.folder / self.shard.location.name))), held)

    @contextmanager
    def failing_if_changed(self) -> Iterator[None]:
        """Wrap whatever reads the chunk by name: if a local file was replaced meanwhile, this raises."""
        try:
            yield
        finally:
            if not self.remote:
                for file in self.files:
                    file.open().close()

    def _download(self, folder: Path) -> None:
        for file in self.files:
            file.download(LocalPath(str(folder / file.location.name)))


def fetch_ahead(chunks: Sequence[PinnedChunk], cache: ShardCache, prefetcher: Prefetcher) -> None:
    """Download chunks in the background, in the order given, as far as they fit in the cache together."""
    wanted: dict[str, PinnedChunk] = {}
    room = cache.limit
    for chunk in chunks:
        if chunk.remote and chunk.key not in wanted:
            if (room := room - chunk.size) < 0:
                break
            wanted[chunk.key] = chunk
    prefetcher.want(partial(chunk.local, cache, wanted) for chunk in wanted.values())
