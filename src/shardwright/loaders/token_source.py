"""One dataset's tokens as numbered sequences: their order in each epoch, and the shards that they need next."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest

import numpy as np

from shardwright.loaders.cache import SIZE_VARIABLE, ShardCache
from shardwright.loaders.chunks import CHUNKS_AHEAD, PinnedChunk, fetch_ahead
from shardwright.loaders.cursor import Cursor
from shardwright.loaders.order import Order, epoch_order
from shardwright.loaders.prefetch import Prefetcher
from shardwright.loaders.sequences import CarriedTails, DroppedTails
from shardwright.loaders.split import open_split
from shardwright.loaders.stream import ShardStream
from shardwright.loaders.token_shards import find_token_shards

# Part of the seeded order, so it never changes.
_WINDOW_TOKENS = 1 << 31


class TokenSource:
    def __init__(self, path: str | os.PathLike[str], split: str, seq_len: int, seed: int | None, among: int = 1):
        """`among` is how many sources share the loader's open files and cache."""
        self.seq_len, self.seed = seq_len, seed
        self.split = open_split(path, split, find_token_shards)
        self.remote = self.split.chunks[0].remote
        self.stream = ShardStream(self.split, scattered=seed is not None, among=among)
        self.sequences: CarriedTails | DroppedTails = CarriedTails(self.stream.counts, seq_len)

    def sizes(self) -> dict[str, int]:
        """The sequences there were after each append, by the fingerprint of the data then."""
        return {edition: self.sequences.count(shards) for edition, shards in self.split.editions().items()}

    def order(self, cursor: Cursor) -> Order:
        return epoch_order(cursor.size, max(_WINDOW_TOKENS // self.seq_len, 1), self.seed, cursor.epoch)

    def upcoming(self, cursor: Cursor) -> list[PinnedChunk]:
        """The shards in the order of their first use, on into the next epoch."""
        next_epoch = cursor.after(cursor.batches_left)
        now, later = (self.order(each).windows(each.place) for each in (cursor, next_epoch))
        if self.seed is not None:
            return [chunk for window in (now + later)[:2] for chunk in self.shards_of(window)]
        present = self.shards_of([range(cursor.place, cursor.place + cursor.stride)])
        return [*self.shards_of(now[0]), *self.shards_of(later[0])][: len(present) + CHUNKS_AHEAD]

    def shards_of(self, runs: Sequence[range]) -> list[PinnedChunk]:
        numbers: dict[int, None] = {}
        for run in filter(None, runs):
            first, last = self.sequences.first_tokens(np.array([run[0], run[-1]])).tolist()
            numbers |= dict.fromkeys(range(self.stream.shard_at(first), self.stream.shard_at(last + self.seq_len) + 1))
        return [self.split.chunks[number] for number in numbers]

    def within_shard(self, firsts: Sequence[int] | np.ndarray) -> int:
        """How many of these runs to read before fetching further: in order, those that begin in one shard."""
        if not self.remote or self.seed is not None:
            return len(firsts)
        shard = self.stream.shard_at(int(firsts[0]))
        self.stream.opened(shard)  # which lets go of the one before, and so makes room
        elsewhere = np.flatnonzero(np.searchsorted(self.stream.starts, firsts, side="right") != shard + 1)
        return int(elsewhere[0]) if len(elsewhere) else len(firsts)


class ShardFetcher:
    """Fetches what a loader's remote sources need next. Sources that share a cache take turns in it."""

    def __init__(self) -> None:
        self._prefetchers: dict[ShardCache, Prefetcher] = defaultdict(Prefetcher)

    def fetch_ahead(self, readers: Iterable[tuple[TokenSource, Cursor]]) -> None:
        for cache, remote in _by_cache(readers).items():
            turns = zip_longest(*(source.upcoming(cursor) for source, cursor in remote))
            fetch_ahead(list(filter(None, chain.from_iterable(turns))), cache, self._prefetchers[cache])


def warn_if_cache_is_small(readers: Iterable[tuple[TokenSource, Cursor]]) -> None:
    for cache, remote in _by_cache(readers).items():
        needed = sum(
            chunk.size
            for source, cursor in remote
            if source.seed is not None
            for chunk in source.shards_of(source.order(cursor).windows(cursor.place)[0])
        )
        if needed > cache.limit:
            warnings.warn(
                f"with a seed, batches are drawn from {needed:,} bytes of shards at a time, and the cache holds "
                f"{cache.limit:,}, so shards will be downloaded over and over: set {SIZE_VARIABLE} "
                f"to {2 * needed} or more",
                stacklevel=3,
            )


def _by_cache(readers: Iterable[tuple[TokenSource, Cursor]]) -> dict[ShardCache, list[tuple[TokenSource, Cursor]]]:
    remote = defaultdict(list)
    for source, cursor in readers:
        if source.remote:
            remote[source.split.cache].append((source, cursor))
    return remote
