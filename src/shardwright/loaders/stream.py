"""A split's token shards as one stream: where each lies in it, and those that are open."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np

from shardwright.core.errors import DataError
from shardwright.core.storage.locks import Descriptor
from shardwright.formats.shared.tokens import DocumentIndex, TokenFormat, TokenSpan, stored_dtype
from shardwright.loaders.chunks import LocalShard, PinnedChunk
from shardwright.loaders.pinning import PinnedFile
from shardwright.loaders.split import PinnedSplit

MOST_OPEN = 128


@dataclass
class OpenShard:
    split: PinnedSplit
    chunk: PinnedChunk
    local: LocalShard
    descriptor: Descriptor
    files: list[tuple[PinnedFile, Descriptor]]
    """All of its files that are open."""
    byte_offset: int
    into_append: int
    """How many tokens before it the same build wrote."""

    @cached_property
    def documents(self) -> DocumentIndex:
        """Where the dataset itself says that documents or packed rows begin."""
        split, held = self.split, self.local.held
        if split.format.token_stream:
            return _RowEdges(split.pack["length"] if split.pack else None, self.into_append)
        file = self.chunk.files[1]
        descriptor = Descriptor(str(held.folder / file.location.name)) if held else file.open()
        self.files.append((file, descriptor))
        with self.chunk.failing_if_changed():
            return cast(type[TokenFormat], split.format).document_index(self.local.shard, descriptor)


class _RowEdges(NamedTuple):
    length: int | None
    """Of a packed row, if the stream has any."""
    before: int

    def starts(self, start: int, stop: int) -> Sequence[int]:
        return range(start + -(self.before + start) % self.length, stop, self.length) if self.length else ()


class ShardStream:
    """Opens the shards as they are needed. `scattered` reads keep many open, others only one. `among` is how many
    streams share the open files and the cache."""

    def __init__(self, split: PinnedSplit, scattered: bool, among: int = 1) -> None:
        self.split = split
        self._scattered, self._among = scattered, among
        self.counts, self.dtype = _measure(split)
        self.starts = [0, *accumulate(self.counts)]
        self._start_opening()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "opened"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_opening()

    def shard_at(self, token: int) -> int:
        return bisect_right(self.starts, token) - 1

    def _start_opening(self) -> None:
        # A shard takes up to three of the process's open files, and the training needs some too.
        allowed = os.sysconf("SC_OPEN_MAX") // (4 * self._among)
        capacity = max(min(MOST_OPEN, allowed), 1) if self._scattered else 1
        if self.split.chunks[0].remote:  # what is open cannot be evicted
            largest = max(chunk.size for chunk in self.split.chunks)
            capacity = max(min(capacity, self.split.cache.limit // (2 * largest * self._among)), 1)
        self.opened = lru_cache(capacity)(partial(_open, self.split, self.starts, self.dtype, {}))


def _span(split: PinnedSplit, chunk: PinnedChunk, local: LocalShard | None = None) -> TokenSpan:
    with chunk.failing_if_changed():
        return cast(type[TokenFormat], split.format).token_span(local.shard if local else chunk.shard)


def _measure(split: PinnedSplit) -> tuple[list[int], np.dtype[Any]]:
    """Each shard's tokens, and their type: from the manifest if there is one, else from the headers."""
    if None in split.tokens:
        spans = split.each(partial(_span, split))
        counts, dtypes = [span.count for span in spans], [span.dtype for span in spans]
    else:
        counts, dtypes = cast(list[int], split.tokens), [stored_dtype(chunk.shard.schema) for chunk in split.chunks]
    for chunk, dtype in zip(split.chunks, dtypes, strict=True):
        if dtype != dtypes[0]:
            raise DataError(
                f"the shards have mixed dtypes: {split.chunks[0].shard.location} is {dtypes[0]}, "
                f"and {chunk.shard.location} is {dtype}"
            )
    return counts, dtypes[0]


def _open(
    split: PinnedSplit, starts: list[int], dtype: np.dtype[Any], offsets: dict[int, int], number: int
) -> OpenShard:
    chunk, count = split.chunks[number], starts[number + 1] - starts[number]
    local = chunk.local(split.cache)
    if number not in offsets:
        span = _span(split, chunk, local)
        if (span.count, span.dtype) != (count, dtype):
            raise DataError(
                f"{chunk.shard.location} is damaged: its header says {span.count} tokens of {span.dtype}, "
                f"and it should hold {count} of {dtype}"
            )
        offsets[number] = span.byte_offset
    descriptor = Descriptor(local.shard.location.url) if local.held else chunk.files[0].open()
    files, append = [(chunk.files[0], descriptor)], max(first for first in (0, *split.appended) if first <= number)
    return OpenShard(split, chunk, local, descriptor, files, offsets[number], starts[number] - starts[append])
